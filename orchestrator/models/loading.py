"""Loads models with their own class, gives them adapters, and restores saved weights."""

import logging
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig as PeftLoraConfig
from peft import PeftModel
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PreTrainedModel,
)

from orchestrator.config.model import LoraConfig, Quantization
from orchestrator.errors import InputError
from orchestrator.models.adapters import Adapter, add_adapter, load_adapter, read_adapter
from orchestrator.models.lora_targets import peft_settings
from orchestrator.models.passthrough import keep_passthrough, passthrough
from orchestrator.models.quantization import enable_fused_kernel, finish_loading, loading_options
from orchestrator.models.saving import stored_names
from orchestrator.models.source import ModelSource, context_of, downloading, explaining_load_errors
from orchestrator.models.tensor_files import read_tensors, tensor_shapes
from orchestrator.models.text_model import (
    Model,
    freeze_towers,
    from_text_only_names,
    has_tied_head,
    has_value_head,
    is_multimodal,
    output_head,
    outside_decoder,
    record_untied_head,
    text_config,
    tower_parameters,
)
from orchestrator.models.value_head import load_classifier, meta_classifier
from orchestrator.models.vision.tower import attach_processor

log = logging.getLogger(__name__)


def auto_classes(config: Any) -> list[Any]:
    """The auto classes that can load the checkpoint, the one for the class that it names first. For
    some multimodal checkpoints `AutoModelForCausalLM` has no class, and for others it has one
    without the towers, whose weights have other names."""
    mappings = {
        AutoModelForCausalLM: MODEL_FOR_CAUSAL_LM_MAPPING,
        AutoModelForMultimodalLM: MODEL_FOR_MULTIMODAL_LM_MAPPING,
    }
    classes: dict[str, Any] = {}
    for auto, mapping in mappings.items():
        if type(config) in mapping:
            classes.setdefault(getattr(mapping[type(config)], "__name__", ""), auto)
    if not classes:
        raise ValueError(f"transformers has no causal language model of type `{config.model_type}`")
    named = config.architectures or ()
    return [classes[name] for name in sorted(classes, key=lambda name: name not in named)]


def load_model(
    source: ModelSource,
    device: torch.device,
    dtype: torch.dtype,
    quantization: Quantization | None = None,
) -> Model:
    """Loads a model in eval mode, where it stays even in training. Dropout would make the trainer's
    logprobs differ from the sampler's."""
    config = source.causal_config()
    _log_shortened_context(config.get_text_config(decoder=True))

    def read(options: dict[str, Any]) -> Any:
        model, unexpected = _from_pretrained(config, source.base.location, options)
        keep_passthrough(model, source, unexpected)
        if getattr(model.config, "tie_word_embeddings", False) and not has_tied_head(model):
            record_untied_head(model)  # Mistral 3's config ties them by default, unlike its weights
        return model

    return _load(source, device, dtype, quantization, read, partial(_unquantized_modules, config))


def load_value_model(
    source: ModelSource,
    device: torch.device,
    dtype: torch.dtype,
    quantization: Quantization | None = None,
    seed: int = 0,
) -> Model:
    """Loads a classifier with one label, or an adapter of one. A language model becomes one, with a
    new head that `seed` determines."""
    config = source.causal_config(has_value_head=True)
    read = partial(load_classifier, source, config, seed)
    return _load(
        source, device, dtype, quantization, read, lambda: outside_decoder(meta_classifier(config))
    )


def _load(
    source: ModelSource,
    device: torch.device,
    dtype: torch.dtype,
    quantization: Quantization | None,
    read: Callable[[dict[str, Any]], Any],
    unquantized: Callable[[], list[str] | None],
) -> Model:
    """`read` loads the base model, given the arguments for `from_pretrained`."""
    base = source.base
    options = base.options | loading_options(source, device, dtype, quantization, unquantized)
    with explaining_load_errors(source), downloading(base):
        model = read(options | {"dtype": dtype})
        finish_loading(model, dtype, options)
        model = _complete(model, source)
    loaded: Model = model.to(device).eval()
    enable_fused_kernel(loaded, dtype)
    return loaded


def _log_shortened_context(config: Any) -> None:
    if (context := context_of(config)) and context < getattr(config, "max_position_embeddings", 0):
        log.info("this model has long RoPE, so it is held to its original %d tokens", context)


def _from_pretrained(config: Any, location: str, options: dict[str, Any]) -> tuple[Any, set[str]]:
    """Returns the model, and the names of the tensors that were left over. A model that was tuned
    on text may have been saved without the towers of the class that it names."""
    for auto in auto_classes(config):
        # By default, a model that loads onto a GPU would get layers from the hub, for inference.
        model, report = auto.from_pretrained(
            location, output_loading_info=True, use_kernels=False, **options
        )
        if not (missing := sorted(report["missing_keys"])):
            return model, report["unexpected_keys"]
        del model
    raise ValueError(f"it has no weights for {len(missing)} tensors, such as {missing[0]}")


def load_meta_model(source: ModelSource, has_value_head: bool = False) -> Model:
    """Builds the model's layers without weights, which needs no download and no memory."""
    config = source.causal_config(has_value_head)
    build = meta_classifier if has_value_head else _without_weights
    # torch warns that an adapter's values go nowhere.
    with explaining_load_errors(source), warnings.catch_warnings(action="ignore"):
        return _complete(build(config), source)


def _without_weights(config: Any) -> Any:
    with torch.device("meta"):
        return auto_classes(config)[0].from_config(config, trust_remote_code=False)


def _unquantized_modules(config: Any) -> list[str] | None:
    """Towers are saved again, so they must not be rounded."""
    model = _without_weights(config)
    return outside_decoder(model) if is_multimodal(model) else None


def _complete(model: Any, source: ModelSource) -> Model:
    """Gives a base model the source's vocabulary and adapter."""
    if output_head(model) is None:
        raise ValueError(f"{type(model).__name__} has no output head for text")
    if source.added_tokens or source.is_adapter:
        _resize_vocabulary(model, source.vocabulary_size())
    freeze_towers(model)
    attach_processor(model, source)
    if not source.is_adapter:
        loaded: Model = model
        return loaded
    adapter = read_adapter(Path(source.location)).named_for(model)
    if has_value_head(model):
        adapter = adapter.with_value_head(output_head(model).weight.detach())
    adapted = add_adapter(model, adapter.config, source.base.revision)
    load_adapter(adapted, adapter)
    return adapted


@torch.no_grad()
def _resize_vocabulary(model: Any, size: int) -> None:
    """A new token's rows start as the mean of the others, which leaves the predictions almost as
    they were. transformers would add noise to that, and then every process had its own model."""
    if (old := getattr(text_config(model), "vocab_size", size)) == size:
        return
    shapes = {name: each.shape for name, each in model.named_parameters()}
    model.resize_token_embeddings(size, mean_resizing=False)
    for name, table in model.named_parameters():
        if table.shape != shapes[name]:
            table[old:] = table[:old].mean(0, dtype=torch.float32)


def add_lora(
    model: Model,
    config: LoraConfig,
    revision: str | None,
    seed: int,
    token_ids: Sequence[int] = (),
    like: Adapter | None = None,
    adapts_tower: bool = False,
) -> Model:
    """The rows of `token_ids` in the embeddings and the head are trained too. Given a saved
    adapter as `like`, the new one has its layers, whatever `config` would choose today."""
    assert isinstance(model, PreTrainedModel)
    torch.manual_seed(seed)
    try:
        if like:
            return add_adapter(model, like.named_for(model).config, revision)
        settings = peft_settings(model, config, token_ids, adapts_tower)
        return add_adapter(model, PeftLoraConfig(**settings), revision)
    except ValueError as error:
        raise InputError(f"model.lora: {error}") from None


def trained_weights(model: Model) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def trained_names(model: Model) -> Callable[[str], str | None]:
    """Returns a function that gives a saved parameter's name in this model, or None if it is in a
    frozen tower. A run may have begun with the text-only class, or with the towers unfrozen."""
    translate, towers = from_text_only_names(model), tower_parameters(model)
    frozen = {
        n for n, each in model.named_parameters() if each in towers and not each.requires_grad
    }
    return lambda name: None if name in frozen else translate(name)


def restore_weights(model: Model, folder: Path) -> None:
    """Loads what `save_model` wrote. The values are copied into the model's existing memory,
    because a matrix product can round differently at another address."""
    if isinstance(model, PeftModel):
        try:
            load_adapter(model, read_adapter(folder))
        except ValueError as error:
            raise InputError(f"{folder} does not fit the model: {error}") from None
        return
    own = model.state_dict(keep_vars=True)
    stream_weights(model, folder, lambda name, value: own[name].detach().copy_(value))


def stream_weights(model: Model, folder: Path, receive: Callable[[str, Tensor], object]) -> None:
    """Passes each of a saved model's tensors to `receive`, under its name in `model`, which may be
    on the meta device. Tied ones come at least once, and the towers' only if they were saved."""
    if names := directly_stored(model, folder):
        for file in sorted(folder.glob("*.safetensors")):
            for name, value in read_tensors(file):
                if name in names:
                    receive(names[name], value)
        return
    load = load_value_model if has_value_head(model) else load_model
    saved = load(ModelSource(str(folder)), torch.device("cpu"), model.dtype).state_dict()
    translate, own = from_text_only_names(model), model.state_dict(keep_vars=True)
    values = {translate(name): value for name, value in saved.items()}
    towers = tower_parameters(model)
    needed = (name for name, each in model.named_parameters() if each not in towers)
    for name in (*needed, *values):
        if name not in values or name not in own or values[name].shape != own[name].shape:
            raise InputError(f"{folder} does not fit the model: they differ in {name}")
    for name, value in values.items():
        receive(name, value)


def directly_stored(model: Model, folder: Path) -> dict[str, str]:
    """Maps the folder's tensors to the model's, if they are the same ones. Otherwise it is empty,
    and the folder must be loaded as a model. Tied tensors are saved under one name."""
    own, files = model.state_dict(keep_vars=True), folder.glob("*.safetensors")
    shapes = {name: shape for file in files for name, shape in tensor_shapes(file).items()}
    stored = {name: name for name in own} if shapes.keys() <= own.keys() else stored_names(model)
    unused = passthrough(model).candidates.keys() - stored.keys()
    names = {name: stored.get(name) or "" for name in shapes if name not in unused}
    if any(name not in own or own[name].shape != shapes[key] for key, name in names.items()):
        return {}
    return names if {own[name] for name in names.values()} == set(own.values()) else {}
