"""The settings of a model's processor, as its JSON files hold them, and the pixel budget.

The budget is written into those settings, so that any program that loads a saved model prepares
its images as they were prepared in training."""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from orchestrator.errors import InputError
from orchestrator.models.families import VISION_FAMILIES

IMAGE_FILE, PROCESSOR_FILE = "preprocessor_config.json", "processor_config.json"
PROCESSOR_FILES = (IMAGE_FILE, PROCESSOR_FILE, "video_preprocessor_config.json")
BUDGET_KEYS = ("size", "do_image_splitting", "min_pixels", "max_pixels")
_FAMILIES = dict.fromkeys(VISION_FAMILIES, "Qwen2VL") | {
    "gemma3": "Gemma3",
    "idefics3": "Idefics3",
    "smolvlm": "SmolVLM",
}
"""The image processor for each `model_type`. All of Qwen's use Qwen2-VL's."""
_TOKEN_COUNT_KEYS = {
    "Idefics3": "image_seq_len",
    "SmolVLM": "image_seq_len",
    "Gemma3": "image_seq_length",
}


class ImageCost(NamedTuple):
    tokens: int
    """With the marks around them. Line breaks that merge make it a few less."""
    pixels: int
    """What the tower is given, in all tiles."""
    tiles: int


@dataclass(frozen=True)
class ProcessorSettings:
    own: Mapping[str, Any]
    """The content of `processor_config.json`, which newer checkpoints nest the image's in."""
    image: Mapping[str, Any]
    """The image processor's."""
    family: str | None
    """That of the image processor, if it is known. It follows from the model, since the files name
    a class in many ways, or not at all."""
    changed: Mapping[str, Any] = field(default_factory=dict)
    """Those of `image` that the budget has set."""

    def with_budget(self, max_pixels: int | None) -> Self:
        if max_pixels is None:
            return self
        if not (sizing := self._sizing()):
            raise InputError(
                "model.max_pixels: rlrun does not know how to give a budget to this model; "
                "leave the key out, or change the size in the processor's own files"
            )
        if max_pixels < sizing.least_pixels:
            raise InputError(
                f"model.max_pixels is {max_pixels:,}, but this model's processor makes at least "
                f"{sizing.least_pixels:,} pixels of an image"
            )
        changed = sizing.within(max_pixels)
        return replace(self, image={**self.image, **changed}, changed=changed)

    def cost(self, size: tuple[int, int] | None = None) -> ImageCost | None:
        """Of an image of this width and height, or the most of any, if the family is known."""
        sizing = self._sizing()
        return sizing.cost(self.own, size) if sizing else None

    def grid(self, width: int, height: int) -> tuple[int, int] | None:
        """The rows and columns of an image's tokens, for a model whose positions count them."""
        sizing = self._sizing()
        return sizing.grid(width, height) if isinstance(sizing, _Patches) else None

    def changed_files(self) -> dict[str, bytes]:
        """The files that differ from the checkpoint's. Older readers look only at the first."""
        if not self.changed:
            return {}
        files = {IMAGE_FILE: self.image}
        if "image_processor" in self.own:
            files[PROCESSOR_FILE] = {**self.own, "image_processor": self.image}
        return {name: f"{json.dumps(each, indent=2)}\n".encode() for name, each in files.items()}

    @property
    def counts_patches_exactly(self) -> bool:
        """Whether the image processor's `get_number_of_image_patches` decides an image's tokens."""
        sizing = self._sizing()
        if not self.image.get("do_resize", True):
            return False
        if isinstance(sizing, _Tiles):
            return sizing.longest_edge % sizing.tile == 0
        return isinstance(sizing, _Patches)

    @property
    def has_fixed_size(self) -> bool:
        return isinstance(self._sizing(), _Fixed)

    def _sizing(self) -> "_Sizing | None":
        image, size = self.image, self.image.get("size")
        size = size if isinstance(size, Mapping) else {}
        match self.family:
            case "Idefics3" | "SmolVLM":
                tile = (image.get("max_image_size") or {}).get("longest_edge") or 364
                is_split = image.get("do_image_splitting", True)
                return _Tiles(tile, (size.get("longest_edge") or 4 * 364) if is_split else tile)
            case "Qwen2VL":
                return _Patches(
                    image.get("patch_size", 14) * image.get("merge_size", 2),
                    image.get("min_pixels") or size.get("shortest_edge") or 56 * 56,
                    image.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280,
                )
            case "Gemma3":
                return _Fixed(size.get("height", 224) * size.get("width", 224))
        return None


def read_settings(find_file: Callable[[str], Path | None]) -> ProcessorSettings | None:
    """Returns None for a checkpoint that has no image processor."""

    def read(name: str) -> Any:
        if not (path := find_file(name)):
            return {}
        try:
            if isinstance(content := json.loads(path.read_bytes()), dict):
                return content
        except ValueError:
            pass
        raise InputError(f"{path} does not hold a JSON object")

    own = read(PROCESSOR_FILE)
    image = own.get("image_processor") or read(IMAGE_FILE)
    if not image:
        return None
    config = read("config.json")
    family = _FAMILIES.get(str(config.get("model_type")))
    if (key := _TOKEN_COUNT_KEYS.get(family or "")) and (count := _tokens_of_tower(config)):
        own = {key: count} | own
    return ProcessorSettings(own, image, family)


def _tokens_of_tower(config: Mapping[str, Any]) -> int | None:
    """For an image or a tile. A processor's default fits only the family's first model."""
    with suppress(LookupError, TypeError, ValueError, ZeroDivisionError):
        if "mm_tokens_per_image" in config:
            return int(config["mm_tokens_per_image"])
        tower = config["vision_config"]
        return int((tower["image_size"] // tower["patch_size"] // config["scale_factor"]) ** 2)
    return None


class _Sizing(Protocol):
    @property
    def least_pixels(self) -> int: ...

    def within(self, max_pixels: int) -> dict[str, Any]: ...

    def cost(self, processor: Mapping[str, Any], size: tuple[int, int] | None) -> ImageCost: ...


@dataclass(frozen=True)
class _Tiles:
    """SmolVLM scales an image to its longest edge and cuts it into tiles. If there are several, one
    more shows the whole image."""

    tile: int
    longest_edge: int

    @property
    def least_pixels(self) -> int:
        return self.tile**2

    @property
    def across(self) -> int:
        return math.ceil(self.longest_edge / self.tile)

    def within(self, max_pixels: int) -> dict[str, Any]:
        across = max(1, math.isqrt(max_pixels // self.least_pixels - 1))
        if across >= self.across:  # a larger size would enlarge every image
            return {}
        return {"size": {"longest_edge": across * self.tile}, "do_image_splitting": across > 1}

    def cost(self, processor: Mapping[str, Any], size: tuple[int, int] | None) -> ImageCost:
        each = int(processor.get("image_seq_len", 169)) + 2
        if (across := self.across) == 1:
            return ImageCost(each + 1, self.least_pixels, 1)
        width, height = size or (1, 1)
        shorter = max(1, self.longest_edge * min(width, height) // max(width, height))
        other = math.ceil(across * shorter / self.longest_edge)
        tiles, rows = across * other + 1, other if width >= height else across
        return ImageCost(tiles * each + rows + 2, tiles * self.least_pixels, tiles)


@dataclass(frozen=True)
class _Patches:
    """Qwen keeps an image's shape, and makes a token of each square with this side."""

    side: int
    min_pixels: int
    max_pixels: int

    @property
    def least_pixels(self) -> int:
        return self.side**2

    def within(self, max_pixels: int) -> dict[str, Any]:
        # A small image is enlarged to the minimum and then rounded up, which can double each side.
        least = min(self.min_pixels, max_pixels // 4)
        size = {"shortest_edge": least, "longest_edge": max_pixels}
        return {"size": size, "min_pixels": least, "max_pixels": max_pixels}

    def cost(self, processor: Mapping[str, Any], size: tuple[int, int] | None) -> ImageCost:
        """A strip that is scaled to less than one square across can exceed the most."""
        most = max(self.max_pixels, 4 * self.min_pixels) // self.least_pixels
        squares = math.prod(self.grid(*size)) if size else most
        return ImageCost(squares + 2, squares * self.least_pixels, 1)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        side, area = self.side, width * height
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.max_pixels:
            scale = math.sqrt(area / self.max_pixels)
            rows, columns = (max(1, math.floor(each / scale / side)) for each in (height, width))
        elif rows * columns * side**2 < self.min_pixels:
            scale = math.sqrt(self.min_pixels / area)
            rows, columns = (math.ceil(each * scale / side) for each in (height, width))
        return rows, columns


@dataclass(frozen=True)
class _Fixed:
    """Gemma 3 scales every image to one size. It adds crops only if a call asks for them."""

    least_pixels: int

    def within(self, max_pixels: int) -> dict[str, Any]:
        return {}

    def cost(self, processor: Mapping[str, Any], size: tuple[int, int] | None) -> ImageCost:
        tokens = int(processor.get("image_seq_length", 256)) + 6  # two marks, four line breaks
        return ImageCost(tokens, self.least_pixels, 1)
