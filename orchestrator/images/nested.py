"""Finds the images in rows and messages, and gives them the forms that other code expects."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.images.files import data_url
from orchestrator.images.messages import with_content_parts
from orchestrator.records import IMAGE_MARK, Image

Convert = Callable[[Image], Any]
HOLDERS = (Image, dict, list)


def images_within(value: Any) -> Iterator[Image]:
    if isinstance(value, Image):
        yield value
    for _, each in _items(value):
        yield from images_within(each)


def holds_image(value: Any) -> bool:
    return isinstance(value, HOLDERS) and any(images_within(value))


def convert_images(value: Any, convert: Convert, as_part: Convert | None = None) -> Any:
    """Replaces each image, and returns a value that has none itself. Given `as_part`, an image in a
    message becomes that content part."""
    match value:
        case Image():
            return convert(value)
        # A row's message may also list its images beside a text without marks, as Ollama's do.
        case {"content": str(text), "images": [Image(), *_] as images} if as_part:
            if text.count(IMAGE_MARK) == len(images):
                return with_content_parts(value, as_part)
        case {"type": "image", "image": Image() as image, **rest} if as_part:
            if not any(rest.values()):
                return as_part(image)
    changed = value
    for key, each in _items(value):
        if (new := convert_images(each, convert, as_part)) is not each:
            changed = copy.copy(value) if changed is value else changed
            changed[key] = new
    return changed


def with_pil_images(value: Any) -> Any:
    """For users' functions. The parts are like TRL's."""
    return convert_images(value, _pil, lambda image: {"type": "image", "image": _pil(image)})


def with_data_urls(value: Any) -> Any:
    """For other programs. The parts are like OpenAI's."""
    return convert_images(
        value, data_url, lambda image: {"type": "image_url", "image_url": {"url": data_url(image)}}
    )


def with_image_paths(value: Any, path_of: Convert) -> Any:
    """For files of rows. The parts are like those of `transformers`."""

    def path(image: Image) -> str:
        return str(path_of(image))

    return convert_images(value, path, lambda image: {"type": "image", "path": path(image)})


def _pil(image: Image) -> object:
    from orchestrator.images.pil import LazyImage

    return LazyImage.of(image)


def _items(value: Any) -> list[tuple[Any, Any]]:
    """Those that are or may hold an image. A list of numbers may have thousands of token ids."""
    is_list = isinstance(value, list) and not (value and isinstance(value[0], int | float))
    items = value.items() if isinstance(value, dict) else enumerate(value) if is_list else ()
    return [(key, each) for key, each in items if isinstance(each, HOLDERS)]
