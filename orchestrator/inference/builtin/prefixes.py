"""What an episode's earlier turn has computed, and the passes that compute the rest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.inference.builtin.cache import States
from orchestrator.inference.builtin.request import Request, Tokens

# A pass of its own costs about as much as this many tokens, plus this share in lost efficiency.
TOLERATED_PADDING_TOKENS = 32
TOLERATED_PADDING_SHARE = 1 / 8


@dataclass(frozen=True, eq=False)
class Weights:
    """One engine's weights from one `publish` to the next. Equal only to itself, since a version
    number may come again."""

    version: int


@dataclass(frozen=True)
class Prefix:
    """The `state` of an `EpisodeCache`."""

    weights: Weights
    tokens: Tokens
    states: Any
    """In the form that its decoder keeps."""

    def reusable(self, prompt: Tokens) -> int:
        """Never the prompt's last token, whose logits are needed."""
        return common_length(self.tokens, prompt[:-1])


def common_length(one: Tokens, other: Tokens) -> int:
    shorter = min(len(one), len(other))
    if one[:shorter] == other[:shorter]:
        return shorter
    return next(index for index in range(shorter) if one[index] != other[index])


@dataclass(frozen=True)
class Prefill:
    """One pass over the last `new_tokens` of each prompt. A prompt that needs fewer computes
    some again, which costs what padding would and leaves no gap in its row."""

    requests: list[Request]
    known: dict[Tokens, States]
    new_tokens: int


def plan_prefills(requests: Sequence[Request], weights: Weights) -> Iterator[Prefill]:
    """Empties the requests' caches, so that a sequence isn't held twice while it is decoded."""
    new_tokens = {r.prompt: len(r.prompt) for r in requests if r.cache is not None}
    known: dict[Tokens, States] = {}
    for request in requests:
        if prefix := take_prefix(request, weights):
            remaining = len(request.prompt) - prefix.reusable(request.prompt)
            if remaining < new_tokens[request.prompt]:
                new_tokens[request.prompt], known[request.prompt] = remaining, prefix.states
    if single_turn := [r for r in requests if r.prompt not in new_tokens]:
        yield Prefill(single_turn, {}, max(len(r.prompt) for r in single_turn))
    for prompts in _of_like_lengths(new_tokens):
        yield Prefill(
            [r for r in requests if r.prompt in prompts],
            {prompt: known.pop(prompt) for prompt in prompts if prompt in known},
            max(prompts.values()),
        )


def take_prefix(request: Request, weights: Weights) -> Prefix | None:
    if request.cache is None:
        return None
    state, request.cache.state = request.cache.state, None
    return state if isinstance(state, Prefix) and state.weights is weights else None


def _of_like_lengths(lengths: Mapping[Tokens, int]) -> Iterator[dict[Tokens, int]]:
    group: dict[Tokens, int] = {}
    for prompt, length in sorted(lengths.items(), key=lambda item: -item[1]):
        together = [*group.values(), length]
        padding = len(together) * together[0] - sum(together)
        if padding > TOLERATED_PADDING_TOKENS + TOLERATED_PADDING_SHARE * sum(together):
            yield group
            group = {}
        group[prompt] = length
    if group:
        yield group
