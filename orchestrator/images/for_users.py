"""Gives rows and messages the forms in which users' code and other programs expect images."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.images.files import data_url
from orchestrator.images.messages import with_content_parts
from orchestrator.records import Image


def with_pictures(value: Any) -> Any:
    """Each image becomes a PIL image, which in a message is in a part like TRL's."""
    return _converted(value, _picture, lambda image: {"type": "image", "image": _picture(image)})


def with_data_urls(value: Any) -> Any:
    """Each image becomes a `data:` URL, which in a message is in a part like OpenAI's."""
    return _converted(
        value, data_url, lambda image: {"type": "image_url", "image_url": {"url": data_url(image)}}
    )


def images_within(value: Any) -> Iterator[Image]:
    if isinstance(value, Image):
        yield value
    for _, each in _items(value):
        yield from images_within(each)


def _picture(image: Image) -> object:
    from orchestrator.images.lazy_picture import LazyPicture

    return LazyPicture.of(image)


def _converted(value: Any, alone: Callable[[Image], Any], part: Callable[[Image], Any]) -> Any:
    """What holds no image is returned itself."""
    match value:
        case Image():
            return alone(value)
        case {"role": str(), "content": str(), "images": [Image(), *_]}:
            return with_content_parts(value, part)
        case {"type": "image", "image": Image() as image, **rest} if not any(rest.values()):
            return part(image)
    changed = value
    for key, each in _items(value):
        if (new := _converted(each, alone, part)) is not each:
            changed = copy.copy(value) if changed is value else changed
            changed[key] = new
    return changed


def _items(value: Any) -> list[tuple[Any, Any]]:
    """Those that are or may hold an image. A list of numbers may have thousands of token ids."""
    is_list = isinstance(value, list) and not (value and isinstance(value[0], int | float))
    items = value.items() if isinstance(value, dict) else enumerate(value) if is_list else ()
    return [(key, each) for key, each in items if isinstance(each, Image | dict | list)]
