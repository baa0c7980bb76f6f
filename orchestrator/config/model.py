"""The `[model]` table."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, PositiveFloat, PositiveInt, model_validator

from orchestrator.config.section import ModelSource, Section, Text, resolve_path
from orchestrator.config.traits import Trait
from orchestrator.errors import InputError
from orchestrator.text_files import open_text

MAX_TEMPLATE_CHARACTERS = 500_000

Quantization = Literal["nf4"]


def _template_source(value: object) -> object:
    """Reads a template's file right away, so that the saved config holds the template itself."""
    if not isinstance(value, str) or "{" in value:
        return value
    try:
        with open_text(Path(resolve_path(value, value))) as file:
            source = file.read(MAX_TEMPLATE_CHARACTERS + 1)
    except InputError as error:
        raise ValueError(f"is neither Jinja source nor a readable file ({error})") from None
    if "{" not in source or len(source) > MAX_TEMPLATE_CHARACTERS:
        raise ValueError(
            f"names a file that is not Jinja, or has over {MAX_TEMPLATE_CHARACTERS:,} characters"
        )
    return source


def _false_as_none(value: object) -> object:
    return None if value is False else value


class LoraConfig(Section):
    """Trains a LoRA adapter instead of all the weights."""

    rank: PositiveInt = 16
    """The adapter's rank."""
    alpha: PositiveFloat | None = None
    """The adapter's output is scaled by alpha / rank. Default: twice the rank."""
    target_modules: Annotated[list[Text], Field(min_length=1)] | None = None
    """The layers of the text decoder that get an adapter. Default: every linear layer except the
    output head, and except the routers and routed experts of a mixture of experts."""
    modules_to_save: Annotated[list[Text], Field(min_length=1)] | None = None
    """Layers that are trained whole and saved with the adapter, such as `embed_tokens` and
    `lm_head`."""

    @model_validator(mode="after")
    def _default_alpha(self) -> Self:
        self.alpha = self.alpha or 2.0 * self.rank
        return self


class ModelConfig(Section):
    """The model to start from."""

    base: Annotated[ModelSource, Trait.RUN_WIDE]
    """A hub id or a folder: any causal language model that `transformers` loads without remote
    code, a vision-language model, or the folder of a peft adapter."""
    revision: Annotated[Text | None, Trait.RUN_WIDE] = None
    """A branch, tag or commit on the hub. The config saved with a run pins the commit that was
    used."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], Trait.FIXED_ONCE_BEGUN] = "auto"
    """`auto` is bfloat16 on a GPU that supports it, and otherwise float32."""
    lora: Annotated[LoraConfig | None, BeforeValidator(_false_as_none), Trait.FIXED_ONCE_BEGUN] = (
        None
    )
    """LoRA settings. Without them, or with `false`, all weights are trained."""
    quantization: Annotated[Quantization | None, Trait.RUN_WIDE, Trait.FIXED_ONCE_BEGUN] = None
    """`nf4` holds the frozen linear layers in 4 bits (QLoRA), in training and in every evaluation.
    It needs `lora`, the built-in engine, and the `quantization` extra."""
    added_tokens: Annotated[
        Annotated[list[Text], Field(min_length=1)] | None, Trait.RUN_WIDE, Trait.FIXED_ONCE_BEGUN
    ] = None
    """Special tokens to add to the tokenizer and the embeddings, if they lack them, such as the
    marks of a new chat template. Their rows are trained with LoRA too."""
    chat_template: Annotated[Text, BeforeValidator(_template_source)] | None = None
    """A Jinja chat template, or a file that holds one. It replaces the tokenizer's, and is saved
    with the model. If there is no template at all, the model continues the messages' text, joined
    by blank lines."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Variables for the chat template, such as `{ enable_thinking = false }`."""
    max_pixels: Annotated[PositiveInt | None, Trait.RUN_WIDE, Trait.FIXED_ONCE_BEGUN] = None
    """The most pixels that the model's processor may make of one image, which decides how many
    tokens it takes. It is saved with the processor. Default: the processor's own limit."""
    train_vision: Annotated[bool, Trait.FIXED_ONCE_BEGUN] = False
    """Whether the vision tower, and the layers that connect it to the decoder, are trained too."""
