"""The built-in engine as a server holds it, with vLLM's controls."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import torch

from orchestrator.errors import InputError, RunError, describe
from orchestrator.inference.builtin.engine import BuiltinEngine
from orchestrator.inference.builtin.request import Detokenize
from orchestrator.inference.builtin.variants import Adapter, Variants, read_adapter
from orchestrator.inference.protocol import EpisodeCache, NewWeights, Sample, SamplingParams
from orchestrator.models.loading import Model, restore_weights


class ServedEngine:
    """A request names its adapter. One for another adapter than the running ones waits for them."""

    def __init__(self, model: Model, detokenize: Detokenize, max_batch: int) -> None:
        self._variants, self._device = Variants(model), model.device
        self._detokenize, self.max_batch = detokenize, max_batch
        self._engine: BuiltinEngine | None = None
        self._adapters: dict[str, Adapter] = {}
        self._door = asyncio.Lock()
        self._running = 0
        self._idle, self._open = asyncio.Event(), asyncio.Event()
        self._idle.set()
        self._open.set()
        self.is_paused = self.is_sleeping = False
        self.fault = ""

    @property
    def adapters(self) -> list[str]:
        return list(self._adapters)

    async def sample(
        self,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        affinity: str = "",
        cache: EpisodeCache | None = None,
        on_token: Callable[[int], None] | None = None,
        adapter: str | None = None,
    ) -> Sample:
        engine = await self._admit(self._adapters[adapter] if adapter else None)
        self._running += 1
        self._idle.clear()
        try:
            return await engine.sample(prompt_ids, params, affinity, cache, on_token)
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    async def publish(self, weights: NewWeights, version: int) -> None:
        assert isinstance(weights, Path)
        if not any(weights.glob("model*.safetensors")):
            raise InputError(f"{weights} holds no model*.safetensors, as this server sees it")
        async with self._alone():
            self._adapters.clear()
            self._variants.wear(None)
            try:
                restore_weights(self._variants.base, weights)
            except Exception as error:
                reason = " ".join(describe(error).split())
                self.fault = f"loading {weights} failed, perhaps halfway: {reason:.300}"
                raise RunError(self.fault) from None
            self.fault = ""

    async def load_adapter(self, name: str, folder: Path) -> None:
        adapter = read_adapter(folder)
        async with self._alone():
            self._variants.wear(adapter)
            self._adapters[name] = adapter

    def unload_adapter(self, name: str) -> None:
        """The requests that have named it still get it."""
        del self._adapters[name]

    async def forget_prefixes(self) -> None:
        async with self._alone():
            pass

    async def pause(self) -> None:
        self._hold(is_paused=True, is_sleeping=self.is_sleeping)
        await self._idle.wait()

    async def resume(self) -> None:
        self._hold(is_paused=False, is_sleeping=self.is_sleeping)

    async def sleep(self) -> None:
        async with self._alone():
            self._hold(self.is_paused, is_sleeping=True)
            self._variants.model.to("cpu")
            torch.cuda.empty_cache()

    async def wake(self) -> None:
        self._variants.model.to(self._device)
        self._hold(self.is_paused, is_sleeping=False)

    def _hold(self, is_paused: bool, is_sleeping: bool) -> None:
        self.is_paused, self.is_sleeping = is_paused, is_sleeping
        (self._open.clear if is_paused or is_sleeping else self._open.set)()

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        """Nothing runs meanwhile, and no prefix from before is used afterwards."""
        async with self._door:
            await self._idle.wait()
            self._engine = None
            yield

    async def _admit(self, adapter: Adapter | None) -> BuiltinEngine:
        while True:
            await self._open.wait()
            async with self._door:
                if adapter is not self._variants.adapter:
                    await self._idle.wait()
                if self._open.is_set():
                    return self._engine_for(adapter)

    def _engine_for(self, adapter: Adapter | None) -> BuiltinEngine:
        if self.fault:
            raise RunError(self.fault)
        if adapter is not self._variants.adapter:
            self._engine = None
            self._variants.wear(adapter)
        if not self._engine:
            self._engine = BuiltinEngine(self._variants.model, self._detokenize, 0, self.max_batch)
        return self._engine
