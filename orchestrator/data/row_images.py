"""The images of a row that has been read: where it holds them, and where its messages show them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from orchestrator.data.messages import MessageError
from orchestrator.images.values import is_image_part, is_placeholder, parts_of, unwrapped
from orchestrator.records import Image
from orchestrator.wording import counted

IMAGE_TAG = "<image>"
"""Stands for an image in the rows of LLaVA, LlamaFactory and verl."""


def row_images(row: Mapping[str, Any]) -> list[Image]:
    """Those of its images column, which is whichever one holds `Image`s."""
    found: list[Image] = []
    for value in row.values():
        if (kind := type(value)) is str:
            continue
        if kind is Image:
            found.append(value)
        elif kind is list and value and type(value[0]) is Image:
            found += value
        elif kind is dict:
            found += row_images(value)
    return found


def with_row_images(messages: Any, images: Sequence[Image], path: str = "messages") -> Any:
    """Puts a column's images into stored messages, for `read_messages`. They go where image parts
    have none, or else where the text has tags, or else before the first text of the user."""
    if not images or not isinstance(messages, list):
        return messages
    parts = [part for message in messages for part in parts_of(message)]
    if placeholders := list(filter(is_placeholder, parts)):
        _require_one_each(len(placeholders), "image part", images, path)
        waiting = iter(_in_order(placeholders, images, path))
        return [_with_parts(each, _filled(parts_of(each), waiting)) for each in messages]
    texts = (_text(part) for each in messages if _may_have_tags(each) for part in parts_of(each))
    if tags := sum(text.count(IMAGE_TAG) for text in texts):
        _require_one_each(tags, f"`{IMAGE_TAG}` tag", images, path)
        waiting = iter(images)
        return [
            _with_parts(each, _untagged(parts_of(each), waiting)) if _may_have_tags(each) else each
            for each in messages
        ]
    carried = [unwrapped(part) for part in parts if is_image_part(part)]
    if all(image in carried for image in images):  # the column only repeats them
        return messages
    for number, message in enumerate(messages):
        if isinstance(message, dict) and message.get("role") == "user":
            shown = _with_parts(message, [*map(_part, images), *parts_of(message)])
            return [*messages[:number], shown, *messages[number + 1 :]]
    raise MessageError(path, "has no message of the user to show the row's images in; add one")


def _require_one_each(places: int, noun: str, images: Sequence[Image], path: str) -> None:
    if places != len(images):
        found = f"has {counted(places, noun)}, but the row has {counted(len(images), 'image')}"
        raise MessageError(path, f"{found}; give it one for each")


def _in_order(placeholders: list[Any], images: Sequence[Image], path: str) -> Sequence[Image]:
    indices = [each.get("index") for each in placeholders]
    if all(index is None for index in indices):
        return images
    if not all(type(n) is int for n in indices) or sorted(indices) != list(range(len(images))):
        reason = f"the `index` of its image parts must count from 0, not be {indices!r:.60}"
        raise MessageError(path, reason)
    return [images[index] for index in indices]


def _with_parts(message: Any, parts: list[Any]) -> Any:
    return message if parts == parts_of(message) else message | {"content": parts}


def _part(image: Image) -> dict[str, Any]:
    return {"type": "image", "image": image}


def _may_have_tags(message: Any) -> bool:
    """In a reply or a system message, the tag is only spoken of."""
    return isinstance(message, dict) and message.get("role") in ("user", "tool", "function")


def _text(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    return text if isinstance(text, str) else ""


def _filled(parts: list[Any], images: Iterator[Image]) -> list[Any]:
    return [_part(next(images)) if is_placeholder(each) else each for each in parts]


def _untagged(parts: list[Any], images: Iterator[Image]) -> list[Any]:
    result = []
    for part in parts:
        first, *others = _text(part).split(IMAGE_TAG)
        result += [{"type": "text", "text": first}] * bool(first) if others else [part]
        for text in others:
            result += [_part(next(images)), *[{"type": "text", "text": text}] * bool(text)]
    return result
