"""Chooses the layers that LoRA adapts by default."""

import re
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from orchestrator.models.tensor_files import tensor_shapes

ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.|$)")
MIXTURE = re.compile(r"\.(experts|router)$")


def mixture_targets(model: PreTrainedModel) -> list[str] | None:
    """For a mixture of experts, the names of its linear layers except the routers and the output
    head. None for a dense model, where peft's `all-linear` is right.

    In some mixtures, `all-linear` also adapts the routers, so that a small update sends tokens to
    other experts, and the experts' stacked weights, in a format that vLLM does not load by default.
    """
    modules = dict(model.named_modules())
    if not any(map(MIXTURE.search, modules)):
        return None
    head = model.get_output_embeddings()
    return [
        name
        for name, module in modules.items()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and not ROUTER.search(name)
    ]


def adapts_routers(folder: Path) -> bool:
    """Whether the folder holds an adapter with weights for routers, as the default once gave."""
    with suppress(OSError, SafetensorError):  # a damaged checkpoint is reported when it is restored
        return any(map(ROUTER.search, tensor_shapes(folder / "adapter_model.safetensors")))
    return False
