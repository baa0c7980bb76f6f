"""Prefix sharing: between the turns of an episode, and between the rows of a batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.inference.builtin.kv_cache import BatchKV
from orchestrator.inference.builtin.sampling import Request, Tokens

# A pass of its own costs about as much as this many tokens, plus this share in lost efficiency.
TOLERATED_PADDING_TOKENS = 32
TOLERATED_PADDING_SHARE = 1 / 8


@dataclass(frozen=True, eq=False)
class WeightsTag:
    """One engine's weights from one update to the next. Equal only to itself, since a version
    number may come again."""

    version: int


@dataclass(frozen=True)
class CachedPrefix:
    """The `state` of an `EpisodeCache`."""

    weights: WeightsTag
    tokens: Tokens
    states: Any
    """In the form that its decoder keeps."""

    def reusable(self, prompt: Tokens) -> int:
        """Never the prompt's last token, whose logits are needed."""
        return common_prefix_length(self.tokens, prompt[:-1])


def common_prefix_length(one: Tokens, other: Tokens) -> int:
    shorter = min(len(one), len(other))
    if one[:shorter] == other[:shorter]:
        return shorter
    return next(index for index in range(shorter) if one[index] != other[index])


@dataclass(frozen=True)
class PrefillPass:
    """One pass over the last `new_tokens` of each prompt. A prompt that needs fewer computes
    some again, which costs what padding would and leaves no gap in its row."""

    requests: list[Request]
    known: dict[Tokens, BatchKV]
    new_tokens: int


def plan_prefills(requests: Sequence[Request], weights: WeightsTag) -> Iterator[PrefillPass]:
    """Empties the requests' caches, so that a sequence isn't held twice while it is decoded."""
    new_tokens = {r.prompt: len(r.prompt) for r in requests if r.cache is not None}
    known: dict[Tokens, BatchKV] = {}
    for request in requests:
        if prefix := take_prefix(request, weights):
            remaining = len(request.prompt) - prefix.reusable(request.prompt)
            if remaining < new_tokens[request.prompt]:
                new_tokens[request.prompt], known[request.prompt] = remaining, prefix.states
    if single_turn := [r for r in requests if r.prompt not in new_tokens]:
        yield PrefillPass(single_turn, {}, max(len(r.prompt) for r in single_turn))
    for prompts in _group_by_length(new_tokens):
        yield PrefillPass(
            [r for r in requests if r.prompt in prompts],
            {prompt: known.pop(prompt) for prompt in prompts if prompt in known},
            max(prompts.values()),
        )


def take_prefix(request: Request, weights: WeightsTag) -> CachedPrefix | None:
    if request.cache is None:
        return None
    state, request.cache.state = request.cache.state, None
    return state if isinstance(state, CachedPrefix) and state.weights is weights else None


def _group_by_length(lengths: Mapping[Tokens, int]) -> Iterator[dict[Tokens, int]]:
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


MIN_SHARED_TOKENS = 8


@dataclass
class PrefixGroup:
    rows: list[int]
    shared: int
    """Tokens."""

    @property
    def saved(self) -> int:
        return (len(self.rows) - 1) * self.shared


def prefix_groups(prompts: Sequence[Tokens]) -> Iterator[PrefixGroup]:
    """In sorted order, a prompt joins those before it unless less would then be saved."""
    family: PrefixGroup | None = None
    for row in sorted(range(len(prompts)), key=prompts.__getitem__):
        prompt = prompts[row]
        if family:
            shared = common_prefix_length(prompts[family.rows[0]][: family.shared], prompt)
            if shared >= MIN_SHARED_TOKENS and len(family.rows) * shared >= family.saved:
                family.rows.append(row)
                family.shared = shared
                continue
            yield family
        family = PrefixGroup([row], len(prompt))
    if family:
        yield family
