"""The `Engine` protocol, and the requests and samples that pass through it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from orchestrator.records import FinishReason

NewWeights = Mapping[str, Any] | Path
"""The folder of a saved model or adapter; within one process, also tensors by parameter name."""


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """Every setting is explicit: the defaults that a model ships with never apply."""

    max_new_tokens: int
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    seed: int = 0
    kept_stop: tuple[str, ...] = ()
    """Those of `stop` that stay in the reply's text where they close an open tag. They are the
    run's own; a client of the chat endpoint expects its stop strings to be removed."""


@dataclass(frozen=True, slots=True)
class Sample:
    token_ids: list[int]
    """With the token that stopped the reply."""
    logprobs: list[float]
    """Over the whole vocabulary: after temperature (1 if greedy), before top-p."""
    finish_reason: FinishReason
    weights_version: int


@dataclass(slots=True)
class EpisodeCache:
    """What an engine keeps of one episode between its turns. It goes when the episode does."""

    state: Any = None


class Engine(Protocol):
    async def sample(
        self,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        affinity: str = "",
        cache: EpisodeCache | None = None,
        on_token: Callable[[int], None] | None = None,
    ) -> Sample:
        """Requests with the same `affinity` are likely to share a prefix."""

    async def publish(self, weights: NewWeights, version: int) -> None:
        """Samples that begin after this has returned come from these."""

    async def sleep(self) -> None:
        """Give memory back to a trainer on the same device. Requests wait until `wake`."""

    async def wake(self) -> None: ...
