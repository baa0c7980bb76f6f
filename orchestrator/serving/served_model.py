"""A model that this process serves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from orchestrator.inference.engine import Engine, EpisodeCache, Sample, SamplingParams
from orchestrator.rollout.chat_templates import Renderer


class ControlledEngine(Engine, Protocol):
    """Its `publish` replaces the model's own weights, and forgets its adapters."""

    max_batch: int
    is_paused: bool
    is_sleeping: bool
    fault: str
    """Why the weights are not to be sampled from."""

    @property
    def adapters(self) -> list[str]: ...

    async def sample(
        self,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        affinity: str = "",
        cache: EpisodeCache | None = None,
        on_token: Callable[[int], None] | None = None,
        adapter: str | None = None,
    ) -> Sample: ...

    async def load_adapter(self, name: str, folder: Path) -> None: ...

    def unload_adapter(self, name: str) -> None: ...

    async def forget_prefixes(self) -> None: ...

    async def pause(self) -> None:
        """Holds new requests, and waits for the running ones."""

    async def resume(self) -> None: ...


@dataclass(frozen=True)
class ServedModel:
    name: str
    engine: ControlledEngine
    chat: Renderer
    vocabulary_size: int
    context_length: int
    seed: int = 0
