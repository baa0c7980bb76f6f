"""The optimizer: its state and where that is kept, gradient clipping, and the schedule."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from orchestrator.config.training import OFFLOAD_BUCKET_PARAMETERS, TrainingConfig
from orchestrator.errors import InputError
from orchestrator.models.device import has_own_memory
from orchestrator.models.quantization import require_bitsandbytes
from orchestrator.models.sharded_weights import copy_into, full_tensor, local_shard
from orchestrator.models.tensor_files import read_tensors, write_tensors
from orchestrator.training.adamw import BLOCK_SIZE, MOMENTS, SCALES, STEP, Operands, adamw_step
from orchestrator.training.pinned_memory import PinnedMemory

MASTER = "master"
# As in transformers' trainer, small tensors and embeddings keep float32 moments. An embedding's
# gradients are too uneven for 8 bits.
MIN_8BIT_PARAMETERS = 4096
EMBEDDING = re.compile(r"embed(?!_out)|\bw[tp]e\b")


def learning_rate(config: TrainingConfig, step: int) -> float:
    """Steps count from 1. A decay reaches 0 one step after the last, so that no step is wasted."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    progress = (step - config.warmup_steps - 1) / (config.steps - config.warmup_steps)
    factor = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return config.learning_rate * factor[config.schedule]


class Optimizer:
    """AdamW. It keeps master weights and gradients in float32 whatever the model's dtype, because
    an RL update is smaller than bfloat16's rounding error.

    With `offload_optimizer`, the master weights and moments live in host memory. An update passes
    them through the GPU a few tensors at a time, so they take none of its memory while the model
    samples or runs its passes.
    """

    def __init__(self, parameters: Mapping[str, Tensor], config: TrainingConfig) -> None:
        self.updates = 0
        """The number of updates that have begun to change the weights."""
        self._config, self._parameters = config, parameters
        self._device = next(iter(parameters.values())).device
        is_on_gpu = has_own_memory(self._device)
        self._is_8bit = config.optimizer == "adamw_8bit"
        self._is_offloaded = is_on_gpu and bool(config.offload_optimizer)
        # The 8-bit kernel cannot skip an update, and needs its step count on the host.
        self._skips_on_device = is_on_gpu and not self._is_8bit
        self._pinned = PinnedMemory()
        self._states: dict[str, dict[str, Tensor]] = {name: {} for name in parameters}
        self._float32_gradients: dict[str, Tensor] = {}
        """Those of the parameters that are not float32 themselves."""

        if self._is_8bit:
            require_bitsandbytes()
            if any(local_shard(each).shape != each.shape for each in parameters.values()):
                raise InputError("training.optimizer: `adamw_8bit` cannot train a sharded model")
        for name, parameter in parameters.items():
            if parameter.dtype != torch.float32:
                self._states[name][MASTER] = self._zeros_like(parameter).copy_(parameter.detach())
                hook = partial(_move_gradient, self._float32_gradients, name)
                parameter.register_post_accumulate_grad_hook(hook)
            # Allocated later, among a pass's activations, they would fragment the memory.
            self._state(name)

    @property
    def peak_bytes(self) -> int:
        """What this rank's gradients and state take of its GPU while an update's passes run."""
        gradients = 4 * sum(local_shard(each).numel() for each in self._parameters.values())
        state = (local_shard(each) for parts in self._states.values() for each in parts.values())
        return gradients + sum(each.nbytes for each in state if not each.is_cpu)

    def gradients(self) -> dict[str, Tensor]:
        """The float32 gradient so far of each parameter that has one."""
        found = {
            name: self._float32_gradients.get(name, parameter.grad)
            for name, parameter in self._parameters.items()
        }
        return {name: gradient for name, gradient in found.items() if gradient is not None}

    @torch.no_grad()
    def update(self, step: int) -> Tensor:
        """Applies the accumulated gradient unless it is not finite, and returns its norm before
        clipping. This does not wait for a GPU, so a caller that finds the norm not finite must call
        `note_skipped`."""
        gradients, limit = self.gradients(), self._config.max_grad_norm
        norm = full_tensor(torch.nn.utils.get_total_norm(gradients.values()))
        if self._skips_on_device:
            applies, clips, skip = True, limit > 0, norm.isfinite().logical_not().float()
        else:
            value = float(norm)
            applies, clips, skip = math.isfinite(value), 0 < limit < value, None
        if applies:
            shards = {name: local_shard(gradient) for name, gradient in gradients.items()}
            if clips and shards:
                torch._foreach_mul_(list(shards.values()), (limit / (norm + 1e-6)).clamp(max=1.0))
            self.updates += 1
            for bucket in self._buckets(shards):
                self._apply(bucket, learning_rate(self._config, step), skip)
            # The fused kernels do not count their changes, by which images' features go stale.
            torch.autograd.graph.increment_version([self._parameters[name] for name in shards])
        self._float32_gradients.clear()
        for parameter in self._parameters.values():
            parameter.grad = None
        return norm

    def note_skipped(self) -> None:
        """Takes back the count of the last update, if only the GPU knew that it was skipped."""
        self.updates -= self._skips_on_device

    def tensors(self) -> dict[str, Tensor]:
        """Returns the state, keyed by a parameter's name and a part such as `exp_avg`."""
        self._finish_copies()
        return {
            f"{name}.{part}": value
            for name, parts in self._states.items()
            for part, value in parts.items()
        }

    def states(self) -> list[tuple[Tensor, Mapping[str, Tensor]]]:
        """Returns each parameter with its state."""
        self._finish_copies()
        return [(self._parameters[name], parts) for name, parts in self._states.items()]

    def save(self, file: Path) -> None:
        file.parent.mkdir(exist_ok=True)
        write_tensors(self.tensors(), file)

    def load(self, file: Path, own_name: Callable[[str], str | None] = str) -> None:
        """Restores the state. The model's weights must have been restored first. `own_name` gives
        a saved parameter's name here, or None if it is no longer trained."""
        self._finish_copies()
        for name, parts in self._states.items():
            if MASTER in parts:
                parts[MASTER].copy_(self._parameters[name].detach())
        for key, value in read_tensors(file):
            saved_name, _, part = key.rpartition(".")
            if not (name := own_name(saved_name) or ""):
                continue
            target = ({MASTER: self._parameters[name]} | self._state(name)).get(part)
            if target is None or target.dtype != value.dtype:
                raise InputError(f"{file} was not written by `{self._config.optimizer}`")
            copy_into(target, value)

    def _buckets(self, gradients: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Groups the parameters whose state is on the device at the same time."""
        bucket: dict[str, Tensor] = {}
        count = 0
        for name, gradient in gradients.items():
            count += gradient.numel()
            if self._is_offloaded and bucket and count > OFFLOAD_BUCKET_PARAMETERS:
                yield bucket
                bucket, count = {}, gradient.numel()
            bucket[name] = gradient
        yield bucket

    def _apply(self, gradients: dict[str, Tensor], rate: float, skip: Tensor | None) -> None:
        operands, copies_back = [], []
        for name, gradient in gradients.items():
            state = {part: local_shard(value) for part, value in self._state(name).items()}
            for part in [part for part in state if part != STEP and self._is_offloaded]:
                kept, state[part] = state[part], state[part].to(self._device, non_blocking=True)
                copies_back.append((kept, state[part]))
            parameter = local_shard(self._parameters[name])
            if MASTER in state:
                copies_back.append((parameter, state[MASTER]))
            operands.append(Operands(state.get(MASTER, parameter), gradient, state))
        adamw_step(operands, self._config, rate, skip)
        for target, value in copies_back:
            target.copy_(value, non_blocking=True)

    def _state(self, name: str) -> dict[str, Tensor]:
        """Returns a parameter's state, and gives it moments if it has none yet."""
        state, parameter = self._states[name], self._parameters[name]
        if STEP in state:
            return state
        is_large = parameter.numel() >= MIN_8BIT_PARAMETERS
        if self._is_8bit and is_large and not EMBEDDING.search(name):
            blocks = torch.empty(math.ceil(parameter.numel() / BLOCK_SIZE))
            state |= {part: self._zeros_like(parameter, torch.uint8) for part in MOMENTS}
            state |= {part: self._zeros_like(blocks) for part in SCALES}
            state[STEP] = torch.zeros((), dtype=torch.float32)
        else:
            state |= {part: self._zeros_like(parameter) for part in MOMENTS}
            state[STEP] = torch.zeros((), dtype=torch.float32, device=self._device)
        return state

    def _zeros_like(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocates a part of the state. It is sharded if `tensor` is."""
        device = torch.device("cpu") if self._is_offloaded else self._device
        zeros = torch.zeros_like(tensor, dtype=dtype, device=device)
        if self._is_offloaded and self._device.type == "cuda":
            self._pinned.pin(local_shard(zeros))
        return zeros

    def _finish_copies(self) -> None:
        if self._is_offloaded:
            torch.cuda.synchronize()


def _move_gradient(gradients: dict[str, Tensor], name: str, parameter: Tensor) -> None:
    assert parameter.grad is not None
    if name in gradients:
        gradients[name].add_(parameter.grad)
    else:
        gradients[name] = parameter.grad.float()
    parameter.grad = None
