"""Saves a model or its adapter, in the layout of the checkpoint that it came from."""

import json
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from peft import PeftModel, get_peft_model_state_dict
from torch import Tensor
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from orchestrator.models.adapters import has_own_embeddings
from orchestrator.models.passthrough import INDEX_FILE, passthrough
from orchestrator.models.quantization import record_quantization
from orchestrator.models.tensor_files import FetchTensor, write_tensors
from orchestrator.models.text_model import Model


def stored_names(model: Any) -> dict[str, str | None]:
    """Maps the name under which each tensor is saved to its name in the model, or to None if
    `transformers` rearranges it, as it splits stacked experts."""
    own = {
        name: torch.empty(each.shape, dtype=each.dtype, device="meta")
        for name, each in model.state_dict().items()
    }
    names = {id(tensor): name for name, tensor in own.items()}
    stored = revert_weight_conversion(model, dict(own))
    return {name: names.get(id(tensor)) for name, tensor in stored.items()}


def save_streamed(meta_model: Model, folder: Path, fetch: FetchTensor) -> None:
    """Saves a model whose weights `fetch` supplies. They are fetched one at a time, except for an
    adapter, and for a model whose tensors `transformers` rearranges when saving."""
    own = meta_model.state_dict(keep_vars=True)  # in which tied weights are one object
    if isinstance(meta_model, PeftModel):
        saved = get_peft_model_state_dict(
            meta_model, own, save_embedding_layers=has_own_embeddings(meta_model)
        )
        needed = set(saved.values())
        own = {name: tensor for name, tensor in own.items() if tensor in needed}
    elif all((names := stored_names(meta_model)).values()):
        save_model(meta_model, folder, fetch=lambda name: fetch(str(names[name])))
        return
    distinct = {tensor: name for name, tensor in own.items()}
    values = {tensor: fetch(name).to("cpu", tensor.dtype) for tensor, name in distinct.items()}
    save_model(meta_model, folder, {name: values[tensor] for name, tensor in own.items()})


def save_model(
    model: Model,
    folder: Path,
    state: dict[str, Tensor] | None = None,
    fetch: FetchTensor | None = None,
) -> None:
    """Saves the model, or with LoRA only its adapter. `fetch` takes the names on disk."""
    if isinstance(model, PeftModel):
        # peft would write a set in an order that differs between processes.
        settings = vars(model.active_peft_config)
        ordered = {key: sorted(each) for key, each in settings.items() if isinstance(each, set)}
        with patch.dict(settings, ordered):
            # By default, peft asks the hub whether the embeddings were resized.
            model.save_pretrained(
                str(folder), save_embedding_layers=has_own_embeddings(model), state_dict=state
            )
        record_quantization(model.get_base_model(), folder)
    else:
        _save_whole(model, folder, state, fetch)
    passthrough(model).write_files(folder)


def _save_whole(
    model: Any, folder: Path, state: dict[str, Tensor] | None, fetch: FetchTensor | None
) -> None:
    kept = passthrough(model)
    unused = kept.tensors_beside(stored_names(model)) if kept.candidates else {}
    shards: list[str] = []

    def write(tensors: dict[str, Tensor], file: str, metadata: dict[str, str]) -> None:
        def values(name: str) -> Tensor:
            return unused[name] if name in unused else (fetch or tensors.__getitem__)(name)

        write_tensors(tensors if shards else tensors | unused, file, metadata, values)
        shards.append(Path(file).name)

    # transformers loads contradictory sampling defaults, but refuses to save them.
    shipped = getattr(model, "generation_config", None)  # a classifier has none
    model.generation_config = shipped and GenerationConfig()
    try:
        # save_pretrained accepts no writer, and its own copies all weights to the host at once.
        with patch("transformers.modeling_utils.safe_save_file", write, create=True):
            model.save_pretrained(folder, state_dict=state)
    finally:
        model.generation_config = shipped
    if shipped:
        shipped.to_json_file(folder / "generation_config.json")
    if unused and len(shards) > 1:
        index = json.loads((folder / INDEX_FILE).read_bytes())
        index["weight_map"] |= dict.fromkeys(unused, shards[0])
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
