import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from orchestrator.inference.protocol import EpisodeCache, NewWeights, Sample, SamplingParams
from orchestrator.inference.replicas.connection import LostError, Publication, Terms
from orchestrator.inference.replicas.origins import Attached, Launched
from orchestrator.inference.replicas.replica import Replica
from orchestrator.inference.replicas.routing import Router
from orchestrator.inference.vllm.client import VllmClient
from orchestrator.processes.tasks import map_concurrently

Result = TypeVar("Result")


class Replicas:
    def __init__(
        self, origins: Sequence[Attached | Launched], terms: Terms, shares_devices: bool = False
    ) -> None:
        """They begin to start. Only those that share a trainer's devices ever sleep."""
        self._replicas = [Replica(origin, terms) for origin in origins]
        self._router = Router(len(origins))
        self._shares_devices = shares_devices
        self.in_waves = False
        """Whether what is batched with what must not depend on timing."""
        self.has_adapter = self.has_new_weights = False
        """What has been published to them."""

    async def clients(self) -> list[VllmClient]:
        """Once all are up."""
        return await self._each(Replica.client)

    async def sample(
        self,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        affinity: str = "",
        cache: EpisodeCache | None = None,
        on_token: Callable[[int], None] | None = None,
    ) -> Sample:
        """`on_token` is called once the reply is whole."""
        if cache and cache.state is None:
            cache.state = secrets.token_hex(8)  # the name under which a server keeps it
        sample = await self._sample(prompt_ids, params, affinity, cache.state if cache else None)
        if on_token:
            for token in sample.token_ids:
                on_token(token)
        return sample

    async def publish(self, weights: NewWeights, version: int) -> None:
        assert isinstance(weights, Path)
        if (weights / "adapter_config.json").is_file():
            self.has_adapter = True
        else:
            self.has_new_weights = True
        if self.in_waves:  # a resumed run would not know the routes so far
            self._router.forget()
        publication = Publication(weights, version)
        await self._each(lambda replica: replica.publish(publication))

    async def sleep(self) -> None:
        if self._shares_devices:
            await self._each(Replica.sleep)

    async def wake(self) -> None:
        if self._shares_devices:
            await self._each(Replica.wake)

    async def close(self) -> None:
        await self._each(Replica.close)

    async def _sample(
        self, prompt_ids: Sequence[int], params: SamplingParams, affinity: str, episode: str | None
    ) -> Sample:
        while True:
            starting = {n for n, replica in enumerate(self._replicas) if replica.is_starting}
            with (
                self._router.route(affinity, () if self.in_waves else starting) as number,
                suppress(LostError),
            ):
                replica = self._replicas[number]
                return await replica.sample(prompt_ids, params, episode, self.in_waves)

    async def _each(self, work: Callable[[Replica], Awaitable[Result]]) -> list[Result]:
        return await map_concurrently(work, self._replicas, len(self._replicas))
