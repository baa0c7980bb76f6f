"""An engine that records how long its calls take."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.inference.engine import Engine, EpisodeCache, NewWeights, Sample, SamplingParams
from orchestrator.models.profiling import Stopwatch
from orchestrator.records import ModelInput


@dataclass(frozen=True)
class TimedEngine:
    """The rest of a step's sampling time is spent waiting for environments and graders."""

    engine: Engine
    stopwatch: Stopwatch

    async def sample(
        self,
        prompt: ModelInput,
        params: SamplingParams,
        affinity: str = "",
        cache: EpisodeCache | None = None,
        on_token: Callable[[int], None] | None = None,
    ) -> Sample:
        with self.stopwatch.phase("generating"):
            return await self.engine.sample(prompt, params, affinity, cache, on_token)

    async def update_weights(self, weights: NewWeights, version: int) -> None:
        with self.stopwatch.phase("publishing"):
            await self.engine.update_weights(weights, version)

    async def sleep(self) -> None:
        with self.stopwatch.phase("publishing"):
            await self.engine.sleep()

    async def wake(self) -> None:
        with self.stopwatch.phase("publishing"):
            await self.engine.wake()
