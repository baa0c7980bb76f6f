"""Asks a model's own processor for the tokens that stand for an image, and for its pixels."""

import inspect
import re
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

from orchestrator.errors import InputError, describe_error, require_extra
from orchestrator.images.files import ImageError, pixels
from orchestrator.models.families import VISION_FAMILIES
from orchestrator.models.vision.processor_settings import (
    BUDGET_KEYS,
    ProcessorSettings,
    read_settings,
)
from orchestrator.records import Image

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from orchestrator.models.source import ModelSource

_MARKS_IN_CONFIG = ("image", "video", "vision_start", "vision_end", "boi", "eoi")
_OTHER_MARKS = re.compile(
    r"<fake_token_around_image>|<global-img>|<row_\d+_col_\d+>|<\|vision_pad\|>"
)
_TEXT_KEYS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True, slots=True)
class _Expansion:
    text: str
    ids: tuple[int, ...]
    grid: tuple[int, int] | None


class Processor:
    """The processor of `transformers` is loaded at the first image, so text needs no Pillow."""

    def __init__(
        self,
        source: "ModelSource",
        settings: ProcessorSettings,
        placeholder_id: int,
        tokens: dict[str, int],
    ) -> None:
        self._source, self.settings = source, settings
        self.placeholder_id = placeholder_id
        """The token whose positions take the vision tower's output."""
        self.tokens = tokens
        """That and the other vision tokens, by their text. Only an image may bring them."""
        self.token_ids = frozenset(tokens.values())
        self._expansions: dict[Hashable, _Expansion] = {}

    def __deepcopy__(self, _: object) -> Self:
        return self

    @cached_property
    def changed_settings(self) -> dict[str, Any]:
        """What the pixel budget has set in the image processor. An adapter may have been saved with
        one, which a server that loads its base does not know."""
        base, own = read_settings(self._source.base.find_file), self.settings.image
        saved = (key for key in BUDGET_KEYS if base and own.get(key) != base.image.get(key))
        return {key: own[key] for key in saved if key in own} | dict(self.settings.changed)

    @property
    def image_token(self) -> str:
        """What a chat template writes for an image, and the processor expands."""
        return str(self._own.image_token)

    @property
    def tokenizer(self) -> Any:
        return self._own.tokenizer

    def expansion(self, image: Image) -> str:
        """The text that takes the place of `image_token`."""
        return self._expansion(image).text

    def expansion_ids(self, image: Image) -> tuple[int, ...]:
        """Its tokens on their own. Line breaks at its ends may merge with those around it."""
        return self._expansion(image).ids

    def token_count(self, image: Image) -> int:
        return len(self.expansion_ids(image))

    def grid(self, image: Image) -> tuple[int, int] | None:
        """The rows and columns of its placeholders, for a model whose positions count them."""
        return self._expansion(image).grid

    def tensors(self, image: Image) -> dict[str, Any]:
        """The model's arguments for a batch with this one image, other than the text's."""
        expected, picture = self.expansion_ids(image), pixels(image)
        with _naming(image):
            inputs = self._process(picture, return_tensors="pt")
            if tuple(inputs["input_ids"][0].tolist()) != expected:
                raise ValueError("its tokens do not follow from its size")
        return {name: each for name, each in inputs.items() if name not in _TEXT_KEYS}

    def _expansion(self, image: Image) -> _Expansion:
        own = self._own
        with _naming(image):
            # Preparing pixels is slow, so it is done once for all images that take the same tokens.
            key: Hashable = (image.width, image.height)
            if self.settings.has_fixed_size:
                key = None
            elif self.settings.counts_patches_exactly:
                count = own.image_processor.get_number_of_image_patches
                key = self.settings.grid(image.width, image.height) or count(
                    image.height, image.width, {}
                )
            if key not in self._expansions:
                import PIL.Image

                blank = PIL.Image.new("RGB", (image.width, image.height))
                inputs = self._process(blank, return_text_replacement_offsets=True)
                ((replaced,),), (ids,) = inputs["text_replacement_offsets"], inputs["input_ids"]
                if self.placeholder_id not in ids:
                    raise ValueError("it gets no placeholder token")
                grid = None
                if "image_grid_thw" in inputs:
                    ((_, rows, columns),) = inputs["image_grid_thw"]
                    merged = own.image_processor.merge_size
                    grid = int(rows // merged), int(columns // merged)
                self._expansions[key] = _Expansion(replaced["replacement"], tuple(ids), grid)
        return self._expansions[key]

    def _process(self, picture: Any, **options: Any) -> Any:
        return self._own(
            images=[picture], text=[self.image_token], add_special_tokens=False, **options
        )

    @cached_property
    def _own(self) -> Any:
        require_extra("vision", "PIL")
        try:
            return _load(self._source, self.settings)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"cannot load the processor of {self._source.location}, so the model cannot read "
                f"images: {' '.join(describe_error(error).split()):.300}"
            ) from error


def load_processor(
    source: "ModelSource", tokenizer: "PreTrainedTokenizerBase | None" = None
) -> Processor | None:
    """Returns None for a model that cannot read images. `tokenizer` saves loading the source's."""
    config = source.config()
    if config.model_type not in VISION_FAMILIES:
        return None
    if not (settings := read_settings(source.find_file)):
        return None
    named = {getattr(config, f"{name}_token_id", None) for name in _MARKS_IN_CONFIG}
    added = (source.tokenizer() if tokenizer is None else tokenizer).get_added_vocab()
    tokens = {text: n for text, n in added.items() if n in named or _OTHER_MARKS.fullmatch(text)}
    if (placeholder_id := config.image_token_id) not in tokens.values():
        return None
    return Processor(source, settings.with_budget(source.max_pixels), placeholder_id, tokens)


def check_sees_alike(other: "ModelSource", policy: Processor | None, image: Image) -> None:
    """For a model that is to read the policy's tokens. Raises `InputError`, with the end of a
    sentence about that model, unless their processors give the image the same ones."""
    if not (theirs := load_processor(other)):
        raise InputError("cannot read images, and the prompts have some; choose one that sees")
    if policy and theirs.expansion_ids(image) != policy.expansion_ids(image):
        raise InputError(
            f"has another processor: an image is {theirs.token_count(image):,} tokens to it, and "
            f"{policy.token_count(image):,} to the policy; set model.max_pixels, which applies to "
            "both, or choose a model with the policy's processor"
        )


def _load(source: "ModelSource", settings: ProcessorSettings) -> Any:
    """Leaves out the parts for video and sound, since `AutoProcessor` needs torchvision for those.
    Pillow prepares the images even if torchvision is there, whose pixels differ slightly."""
    from unittest.mock import patch

    import transformers

    config = source.config()
    name = settings.own.get("processor_class") or settings.image.get("processor_class")
    named = getattr(transformers, name or "", None)
    family: Any = named or transformers.PROCESSOR_MAPPING[type(config)]
    accepted = inspect.signature(family.__init__).parameters
    arguments = {key: value for key, value in settings.own.items() if key in accepted}
    arguments |= dict.fromkeys(family.get_attributes())
    arguments["image_processor"] = _image_processor(str(settings.family)).from_dict(
        dict(settings.image)
    )
    arguments["tokenizer"] = source.tokenizer()  # a new one, since some processors change theirs
    for_images = type(family.__name__, (family,), {"check_argument_for_proper_class": _accept})
    with ExitStack() as patches:
        # SmolVLM2's refuses to start without this package, which only counts a video's frames.
        if getattr(module := inspect.getmodule(family), "num2words", True) is None:
            patches.enter_context(patch.object(module, "num2words", str))
        return for_images(**arguments)


def _image_processor(family: str) -> Any:
    """Imported from its own module, since `transformers` 5.17 hides it without torchvision."""
    module = "qwen2_vl" if family == "Qwen2VL" else family.lower()
    own = import_module(f"transformers.models.{module}.image_processing_pil_{module}")
    return getattr(own, f"{family}ImageProcessorPil")


def _accept(*_: object) -> None:
    pass


@contextmanager
def _naming(image: Image) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise ImageError(
            f"the model's processor fails on an image of {image.width} by {image.height} pixels: "
            f"{describe_error(error)}"
        ) from error
