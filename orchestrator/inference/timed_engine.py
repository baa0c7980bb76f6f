"""An engine that records how long its calls take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from orchestrator.inference.engine import Engine, EpisodeCache, NewWeights, Sample, SamplingParams
from orchestrator.models.profiling import Stopwatch


@dataclass(frozen=True)
class TimedEngine:
    """Times an engine's work. The rest of sampling is the wait for environments and graders."""

    engine: Engine
    stopwatch: Stopwatch

    async def sample(
        self,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        affinity: str = "",
        cache: EpisodeCache | None = None,
        on_token: Callable[[int], None] | None = None,
    ) -> Sample:
        with self.stopwatch.phase("generating"):
            return await self.engine.sample(prompt_ids, params, affinity, cache, on_token)

    async def publish(self, weights: NewWeights, version: int) -> None:
        with self.stopwatch.phase("publishing"):
            await self.engine.publish(weights, version)

    async def sleep(self) -> None:
        with self.stopwatch.phase("publishing"):
            await self.engine.sleep()

    async def wake(self) -> None:
        with self.stopwatch.phase("publishing"):
            await self.engine.wake()
