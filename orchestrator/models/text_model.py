"""Finds the parts of a model that compute text. A multimodal model also has towers for images or
sound, and the layers that connect them to its text decoder."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

Model: TypeAlias = PreTrainedModel | PeftModel

PEFT_PREFIX = "base_model.model."
VALUE_HEAD = "score"
"""Its name in the classifiers of `transformers`."""


def unwrap_peft(model: Model) -> Any:
    """Returns the model inside peft's wrapper. Its layers keep their adapters."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def has_value_head(model: Model) -> bool:
    return hasattr(unwrap_peft(model), VALUE_HEAD)


def output_head(model: Model) -> Any:
    """The layer that turns hidden states into logits, or into values."""
    base = unwrap_peft(model)
    return getattr(base, VALUE_HEAD) if has_value_head(base) else base.get_output_embeddings()


def text_config(model: Model) -> Any:
    return unwrap_peft(model).config.get_text_config(decoder=True)


def is_multimodal(model: Model) -> bool:
    return text_config(model) is not unwrap_peft(model).config


def text_decoder(model: Model) -> Any:
    """The embeddings, layers and final norm, without the output head."""
    decoder = unwrap_peft(model).get_decoder()
    # A few multimodal models hold a whole causal language model, with its head.
    return decoder.get_decoder() if hasattr(decoder, "lm_head") else decoder


def text_modules(model: Model) -> dict[str, nn.Module]:
    """The modules outside the towers, by their names in the model without peft's wrapper."""
    base = unwrap_peft(model)
    modules: dict[str, nn.Module] = dict(base.named_modules())
    if not is_multimodal(base):
        return modules
    parts = (text_decoder(base), base.get_input_embeddings(), output_head(base))
    own = {module for part in parts if part is not None for module in part.modules()}
    return {name: module for name, module in modules.items() if module in own}


def tower_modules(model: Model) -> dict[str, nn.Module]:
    """All others, among which are also those that merely hold the decoder."""
    text = text_modules(model)
    return {name: each for name, each in unwrap_peft(model).named_modules() if name not in text}


def tower_parameters(model: Model) -> set[nn.Parameter]:
    own = {each for module in text_modules(model).values() for each in module.parameters(False)}
    return set(model.parameters()) - own


def freeze_towers(model: Model) -> None:
    """They then need no optimizer state, and do not decay."""
    for parameter in tower_parameters(model):
        parameter.requires_grad_(False)


def outside_decoder(model: Model) -> list[str]:
    """The names of the outermost modules beside the text decoder: the towers and the head."""
    path = name_of(text_decoder(model), model).split(".")
    return [
        ".".join([*path[:depth], name])
        for depth in range(len(path))
        for name, _ in unwrap_peft(model).get_submodule(".".join(path[:depth])).named_children()
        if name != path[depth]
    ]


def matching(ending: str, names: Iterable[str]) -> list[str]:
    """The names that peft takes `ending` to mean."""
    return [name for name in names if f".{name}".endswith(f".{ending}")]


def name_of(module: nn.Module, model: Model) -> str:
    """The module's name in the model without peft's wrapper."""
    return next(str(name) for name, each in unwrap_peft(model).named_modules() if each is module)


def from_text_only_names(model: Model) -> Callable[[str], str]:
    """Returns a function that translates a name in a family's text-only class, such as
    `model.layers.0`, to the name in this model. Any other name is left as it is.

    `AutoModelForCausalLM` loads some multimodal checkpoints with that class, so adapters and
    optimizer states may have been saved under its names.
    """
    prefixes: dict[str, str] = {}
    if is_multimodal(model):
        base, decoder = unwrap_peft(model), text_decoder(model)
        path, taken = name_of(decoder, base), dict(base.named_modules())
        prefixes = {f"model.{name}": f"{path}.{name}" for name, _ in decoder.named_children()}
        if not has_value_head(base):
            prefixes["lm_head"] = name_of(output_head(base), base)
        prefixes = {old: new for old, new in prefixes.items() if old not in taken}

    def translate(name: str) -> str:
        rest = name.removeprefix(PEFT_PREFIX)
        for old, new in prefixes.items():
            if f"{rest}.".startswith(f"{old}."):
                return name.removesuffix(rest) + new + rest.removeprefix(old)
        return name

    return translate


def has_tied_head(model: Model) -> bool:
    base = unwrap_peft(model)
    head = base.get_output_embeddings()
    return head is not None and head.weight is base.get_input_embeddings().weight


def record_untied_head(model: Model) -> None:
    """transformers reads this from the outer config, and vLLM from the decoder's."""
    for config in (unwrap_peft(model).config, text_config(model)):
        config.tie_word_embeddings = False
