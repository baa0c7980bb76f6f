"""Sizes the passes of a trainer on a GPU by its memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from peft.utils import AuxiliaryTrainingWrapper

from orchestrator.models.architecture import uses_fused_path
from orchestrator.models.device import choose_dtype, device_kind, free_memory, total_memory
from orchestrator.models.pass_memory import PassMemory, base_pass_tokens
from orchestrator.models.shape import Architecture
from orchestrator.models.sharded_weights import local_shard
from orchestrator.models.text_model import Model, output_head
from orchestrator.training.spec import TrainerSpec

USUAL_OVERHEAD_BYTES = 2_000_000_000
"""Up to this much of a GPU may be in use for other things without changing the passes."""


@dataclass(frozen=True)
class PassSizer:
    """The models of a worker share one, so that the policy and its reference pack alike. It never
    changes, so that a forward pass and a later update do too."""

    models: Sequence[PassMemory | None]
    spare_bytes: int

    def tokens(self, longest: int) -> int:
        return min(
            each.default_tokens(longest, self.spare_bytes)
            if each
            else base_pass_tokens("gpu", longest)
            for each in self.models
        )


def memory_beside(models: Iterable[Model], device: torch.device) -> int:
    """The GPU's memory less these models' weights. It depends only on the card and the models, and
    so is the same when a run resumes, unless something else holds much of the GPU."""
    weights = {weight for model in models for weight in (*model.parameters(), *model.buffers())}
    unused = total_memory(device) - sum(local_shard(weight).nbytes for weight in weights)
    return min(unused, free_memory(device) + USUAL_OVERHEAD_BYTES)


def pass_memory(
    model: Model, spec: TrainerSpec, has_linear_head: bool, takes_trees: bool = True
) -> PassMemory | None:
    """None if the model's config does not state its sizes."""
    config: Any = model.config
    if (shape := Architecture(config.to_dict()).shape) is None:
        return None
    is_wrapped = isinstance(output_head(model), AuxiliaryTrainingWrapper)
    return PassMemory(
        shape,
        "tuned" if uses_fused_path(model) else "general",
        device_kind(model.device),
        dtype_bytes=choose_dtype(spec.model, model.device).itemsize,
        has_lora=isinstance(model, PeftModel),
        has_linear_head=has_linear_head,
        gradient_checkpointing=spec.training.gradient_checkpointing,
        takes_trees=takes_trees,
        has_wrapped_head=is_wrapped and not spec.has_value_head,
        has_value_head=spec.has_value_head,
    )
