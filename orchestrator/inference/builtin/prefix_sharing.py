"""Prefix sharing: between the turns of an episode, and between the rows of a batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.inference.builtin.kv_cache import BatchKV
from orchestrator.inference.builtin.sampling import Request, Tokens, WeightsTag

# A separate prefill pass costs about this many tokens, plus this fraction in lost efficiency.
TOLERATED_PADDING_TOKENS = 32
TOLERATED_PADDING_SHARE = 1 / 8
MIN_SHARED_TOKENS = 8


@dataclass(eq=False)
class CachedPrefix:
    """The KV cache of an episode's previous turn. It is the `state` of an `EpisodeCache`."""

    weights: WeightsTag
    tokens: Tokens
    states: Any
    """The keys and values, in the format of the decoder that computed them."""

    def reusable_tokens(self, prompt: Tokens) -> int:
        """Never counts the prompt's last token, whose logits have to be computed."""
        return common_prefix_length(self.tokens, prompt[:-1])


def common_prefix_length(one: Tokens, other: Tokens) -> int:
    shorter = min(len(one), len(other))
    if one[:shorter] == other[:shorter]:
        return shorter
    return next(index for index in range(shorter) if one[index] != other[index])


@dataclass(frozen=True)
class PrefillPass:
    """One padded pass over the last `new_tokens` of each prompt. A prompt that needs fewer
    recomputes some cached tokens, which costs the same as padding and leaves no gap in its row."""

    requests: list[Request]
    cached: dict[Tokens, BatchKV]
    new_tokens: int


def plan_prefills(requests: Sequence[Request], weights: WeightsTag) -> Iterator[PrefillPass]:
    """Groups the requests into passes with little padding. It empties their caches, so that no
    sequence is held twice while it is decoded."""
    new_tokens = {r.prompt: len(r.prompt) for r in requests if r.cache is not None}
    cached: dict[Tokens, BatchKV] = {}
    for request in requests:
        if prefix := take_prefix(request, weights):
            remaining = len(request.prompt) - prefix.reusable_tokens(request.prompt)
            if remaining < new_tokens[request.prompt]:
                new_tokens[request.prompt], cached[request.prompt] = remaining, prefix.states
    if single_turn := [r for r in requests if r.prompt not in new_tokens]:
        yield PrefillPass(single_turn, {}, max(len(r.prompt) for r in single_turn))
    for prompts in _group_by_length(new_tokens):
        yield PrefillPass(
            [r for r in requests if r.prompt in prompts],
            {prompt: cached.pop(prompt) for prompt in prompts if prompt in cached},
            max(prompts.values()),
        )


def cached_prefix(request: Request, weights: WeightsTag) -> CachedPrefix | None:
    """Returns the prefix in the request's cache, if these weights computed it."""
    state = request.cache.state if request.cache else None
    return state if isinstance(state, CachedPrefix) and state.weights is weights else None


def take_prefix(request: Request, weights: WeightsTag) -> CachedPrefix | None:
    """Like `cached_prefix`, and it empties the request's cache."""
    prefix = cached_prefix(request, weights)
    if request.cache:
        request.cache.state = None
    return prefix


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


@dataclass
class PrefixGroup:
    """Rows of a batch whose prompts start with the same tokens."""

    rows: list[int]
    shared: int
    """The length of the common prefix."""

    @property
    def saved(self) -> int:
        """The number of tokens that sharing keeps out of the KV cache."""
        return (len(self.rows) - 1) * self.shared


def prefix_groups(prompts: Sequence[Tokens]) -> Iterator[PrefixGroup]:
    """Goes through the prompts in sorted order. Each joins the group before it, unless the shorter
    common prefix would save fewer tokens."""
    group: PrefixGroup | None = None
    for row in sorted(range(len(prompts)), key=prompts.__getitem__):
        prompt = prompts[row]
        if group:
            shared = common_prefix_length(prompts[group.rows[0]][: group.shared], prompt)
            if shared >= MIN_SHARED_TOKENS and len(group.rows) * shared >= group.saved:
                group.rows.append(row)
                group.shared = shared
                continue
            yield group
        group = PrefixGroup([row], len(prompt))
    if group:
        yield group
