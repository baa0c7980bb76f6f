from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, PositiveFloat, PositiveInt, model_validator

from orchestrator.config.section import ModelSource, Section, Text, absolute
from orchestrator.errors import InputError
from orchestrator.text_files import open_text


def _template_source(value: object) -> object:
    """A file is read now, so that the resolved config holds the template itself."""
    if not isinstance(value, str) or "{" in value:
        return value
    try:
        with open_text(Path(absolute(value, value))) as file:
            return file.read()
    except InputError as error:
        raise ValueError(f"is neither Jinja source nor a readable file ({error})") from None


class LoraConfig(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat | None = None
    """Left out: twice the rank."""
    target_modules: Annotated[list[Text], Field(min_length=1)] | None = None
    """Left out: every linear layer but the output head."""

    @model_validator(mode="after")
    def _default_alpha(self) -> Self:
        self.alpha = self.alpha or 2.0 * self.rank
        return self


class ModelConfig(Section):
    base: ModelSource
    """A hub id or a folder."""
    revision: Text | None = None
    """A branch, tag or commit on the hub."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is float32 on CPU and bfloat16 on GPU."""
    lora: LoraConfig | None = None
    """Left out: all weights are trained."""
    chat_template: Annotated[Text, BeforeValidator(_template_source)] | None = None
    """Jinja source, or a file of it, that replaces the tokenizer's template."""
    chat_template_kwargs: dict[str, JsonValue] = {}

    def with_base(self, base: str) -> Self:
        """The same settings for another model, to which this one's revision means nothing."""
        if not base:
            raise InputError("the model's name is empty")
        return self.model_validate(self.model_dump() | {"base": base, "revision": None})
