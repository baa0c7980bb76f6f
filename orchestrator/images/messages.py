"""Converts between a message's text with its images, and the content parts of the chat APIs."""

from collections.abc import Callable, Iterable
from typing import Any

from orchestrator.records import IMAGE_MARK, Image, Message

Piece = str | Image


def with_pieces(message: Message, pieces: Iterable[Piece]) -> Message:
    """Sets a message's content. A mark in its text is replaced, so that it stands for no image."""
    pieces = list(pieces)
    others = {key: value for key, value in message.items() if key != "images"}
    if not (images := [each for each in pieces if isinstance(each, Image)]):
        return others | {"content": "".join(map(str, pieces))}
    texts = (
        each.replace(IMAGE_MARK, "\N{REPLACEMENT CHARACTER}")
        if isinstance(each, str)
        else IMAGE_MARK
        for each in pieces
    )
    return others | {"content": "".join(texts), "images": images}


def pieces_of(message: Message) -> list[Piece]:
    """A message's texts and images, in order."""
    if not (images := message.get("images")):
        return [message.get("content") or ""]
    first, *texts = message["content"].split(IMAGE_MARK)
    later = (each for pair in zip(images, texts, strict=True) for each in pair)
    return [each for each in (first, *later) if each != ""]


def text_without_images(message: Message) -> str:
    return "".join(each for each in pieces_of(message) if isinstance(each, str))


def with_text_cut(message: Message, max_characters: int | None) -> Message:
    """Every image stays. One that came after the cut follows what is left of the text."""
    kept = message["content"][:max_characters]
    cut_off = len(images) - kept.count(IMAGE_MARK) if (images := message.get("images")) else 0
    return message | {"content": kept + IMAGE_MARK * cut_off}


def images_in(messages: Iterable[Message]) -> list[Image]:
    found: list[Image] = []
    for message in messages:  # every row comes here, and a comprehension takes twice as long
        if "images" in message:
            found += message["images"]
    return found


def with_text_part(message: Message) -> Message:
    """A content that is text becomes a list with one part."""
    if not isinstance(text := message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": text}]}


def with_content_parts(message: Message, image_part: Callable[[Image], Any]) -> Message:
    """A message that has images gets a list of parts as its content. Any other stays as it is."""
    if not message.get("images"):
        return message
    parts = [
        {"type": "text", "text": each} if isinstance(each, str) else image_part(each)
        for each in pieces_of(message)
    ]
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts}
