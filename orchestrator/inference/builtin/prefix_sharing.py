"""Prefix sharing: between the turns of an episode, and between the rows of a batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.inference.builtin.gpu_memory import CPU_PREFILL_TOKENS, PREFILL_TOKENS
from orchestrator.inference.builtin.padded_cache import RowState
from orchestrator.inference.builtin.sampling import Request, Tokens, WeightsTag

# A separate prefill pass costs about this many tokens, plus this fraction in lost efficiency.
PASS_COST_TOKENS = {"cpu": 32, "gpu": 1024}
TOLERATED_PADDING_SHARE = 1 / 8
MAX_PASS_TOKENS = {"cpu": CPU_PREFILL_TOKENS, "gpu": PREFILL_TOKENS}
MIN_SHARED_TOKENS = 8


@dataclass(eq=False)
class CachedPrefix:
    """The KV cache of an episode's previous turn. It is the `state` of an `EpisodeCache`."""

    weights: WeightsTag
    tokens: Tokens
    states: Any
    """The keys and values, in the format of the decoder that computed them."""

    @property
    def is_recurrent(self) -> bool:
        """A recurrent state sums up all its tokens, and so is of no use for only some of them."""
        return isinstance(self.states, RowState) and bool(self.states.recurrent)

    def reusable_tokens(self, prompt: Tokens) -> int:
        """Never counts the prompt's last token, whose logits have to be computed."""
        common = common_prefix_length(self.tokens, prompt[:-1])
        return 0 if common < len(self.tokens) and self.is_recurrent else common


def common_prefix_length(one: Tokens, other: Tokens) -> int:
    shorter = min(len(one), len(other))
    if one[:shorter] == other[:shorter]:
        return shorter
    return next(index for index in range(shorter) if one[index] != other[index])


@dataclass(frozen=True)
class PrefillPass:
    """One padded pass over the last `new_tokens` of each prompt. A prompt that needs fewer
    recomputes some cached tokens, which costs the same as padding and leaves no gap in its row."""

    prompts: list[Tokens]
    cached: dict[Tokens, RowState]
    new_tokens: int


def plan_prefills(
    prefixes: dict[Tokens, CachedPrefix | None], may_pad: bool, device_kind: str
) -> Iterator[PrefillPass]:
    """Groups the prompts into passes with little padding. It empties `prefixes` as it goes, so that
    no sequence is held twice while it is decoded."""
    paddable: dict[Tokens, int] = {}
    exact: dict[tuple[int, bool], dict[Tokens, int]] = {}
    for prompt, prefix in prefixes.items():
        count = len(prompt) - (prefix.reusable_tokens(prompt) if prefix else 0)
        if may_pad and not (prefix and prefix.is_recurrent):
            paddable[prompt] = count
        else:
            exact.setdefault((count, prefix is None), {})[prompt] = count
    for counts in (paddable, *exact.values()):
        for group in _group_by_length(counts, device_kind):
            cached = {prompt: each.states for prompt in group if (each := prefixes.pop(prompt))}
            yield PrefillPass(list(group), cached, max(group.values()))


def take_best_prefixes(
    requests: Sequence[Request], weights: WeightsTag
) -> dict[Tokens, CachedPrefix | None]:
    """Returns each distinct prompt with its longest cached prefix, and empties all caches."""
    prefixes: dict[Tokens, CachedPrefix | None] = {request.prompt: None for request in requests}
    longest = dict.fromkeys(prefixes, 0)
    for request in requests:
        prompt, prefix = request.prompt, take_prefix(request, weights)
        if prefix and (reusable := prefix.reusable_tokens(prompt)) > longest[prompt]:
            prefixes[prompt], longest[prompt] = prefix, reusable
    return prefixes


def common_start(prompts: Sequence[Tokens], is_recurrent: bool, device_kind: str) -> Tokens:
    """The tokens that start all these prompts, such as a system message, if a pass for them alone
    saves time. After it, a recurrent model needs a pass for each length."""
    if len(prompts) < 2:
        return ()
    length = min(common_prefix_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)
    while length and max(prompts[0][length - 1 : length + 1]) < 0:
        length -= 1  # an image's first tokens may attend to its last
    passes = len(set(map(len, prompts))) if is_recurrent else 1
    pays = (len(prompts) - 1) * length > 2 * passes * PASS_COST_TOKENS[device_kind]
    return prompts[0][:length] if pays and length >= MIN_SHARED_TOKENS else ()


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


def _group_by_length(
    lengths: Mapping[Tokens, int], device_kind: str
) -> Iterator[dict[Tokens, int]]:
    group: dict[Tokens, int] = {}
    for prompt, length in sorted(lengths.items(), key=lambda item: -item[1]):
        together = [*group.values(), length]
        padded, needed = len(together) * together[0], sum(together)
        tolerated = PASS_COST_TOKENS[device_kind] + (1 + TOLERATED_PADDING_SHARE) * needed
        if group and padded > min(tolerated, MAX_PASS_TOKENS[device_kind]):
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
