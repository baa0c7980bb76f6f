"""The built-in engine inside a server, with vLLM's controls for adapters, pausing and sleep."""

import asyncio
import copy
import warnings
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import load_peft_weights
from torch import Tensor

from orchestrator.errors import InputError, RunError, describe_error
from orchestrator.inference.builtin.engine import BuiltinEngine
from orchestrator.inference.builtin.sampling import Detokenize
from orchestrator.inference.engine import EpisodeCache, NewWeights, Sample, SamplingParams
from orchestrator.models.loading import Model, restore_weights
from orchestrator.records import ModelInput


@dataclass(frozen=True, eq=False)
class Adapter:
    """Held in memory, since its folder may be removed."""

    config: LoraConfig
    tensors: dict[str, Tensor]


def read_adapter(folder: Path) -> Adapter:
    if not all((folder / f"adapter_{n}").is_file() for n in ("config.json", "model.safetensors")):
        raise InputError(f"{folder} lacks adapter_config.json or adapter_model.safetensors")
    try:
        config = PeftConfig.from_pretrained(str(folder))
        tensors = load_peft_weights(str(folder), device="cpu")
    except Exception as error:
        raise InputError(f"can't read the adapter {folder}: {describe_error(error):.300}") from None
    if not isinstance(config, LoraConfig) or _changes_its_base(config, tensors):
        raise InputError(f"{folder} is no plain LoRA adapter; merge it into its model")
    return Adapter(config, {name: tensor.clone() for name, tensor in tensors.items()})


def _changes_its_base(config: LoraConfig, tensors: dict[str, Tensor]) -> bool:
    """Taking such an adapter off would not undo it."""
    return (
        config.init_lora_weights not in (True, False, "gaussian")
        or bool(config.layer_replication)
        or any(".lora_" not in name for name in tensors)
    )


class AdapterSwitcher:
    def __init__(self, base: Model) -> None:
        self.base = self.model = base
        self.adapter: Adapter | None = None

    def wear(self, adapter: Adapter | None) -> None:
        """One that does not fit raises `InputError`, and leaves the bare model."""
        if not (adapter and self.adapter and adapter.config == self.adapter.config):
            self._take_off()
        if adapter:
            try:
                self._put_on(adapter)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._take_off()
                reason = " ".join(describe_error(error).split())
                raise InputError(f"the adapter does not fit the model: {reason:.300}") from None

    def _put_on(self, adapter: Adapter) -> None:
        if not self.adapter:
            with warnings.catch_warnings(action="ignore"):  # of the base's name, which may differ
                self.model = get_peft_model(self.base, copy.deepcopy(adapter.config)).eval()
        self.adapter = adapter
        found: Any = set_peft_model_state_dict(self.model, adapter.tensors)
        if odd := [*found.unexpected_keys, *(n for n in found.missing_keys if ".lora_" in n)]:
            raise ValueError(f"only one of them has {odd[0]}")

    def _take_off(self) -> None:
        """peft's own `unload` needs a wrapper, and a failure halfway leaves none."""
        for name, module in list(self.base.named_modules()):
            if isinstance(module, BaseTunerLayer):
                self.base.set_submodule(name, module.get_base_layer())
        vars(self.base).pop("peft_config", None)
        self.model, self.adapter = self.base, None


class ServedEngine:
    """A request names its adapter. One for another adapter than the running ones waits for them."""

    def __init__(self, model: Model, detokenize: Detokenize, max_batch: int) -> None:
        self._variants, self._device = AdapterSwitcher(model), model.device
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
        prompt: ModelInput,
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
            return await engine.sample(prompt, params, affinity, cache, on_token)
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    async def update_weights(self, weights: NewWeights, version: int) -> None:
        assert isinstance(weights, Path)
        if not any(weights.glob("model*.safetensors")):
            raise InputError(f"{weights} holds no model*.safetensors, as this server sees it")
        async with self._alone():
            self._adapters.clear()
            self._variants.wear(None)
            try:
                restore_weights(self._variants.base, weights)
            except Exception as error:
                reason = " ".join(describe_error(error).split())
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
