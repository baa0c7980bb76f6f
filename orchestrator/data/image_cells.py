"""Finds the cells of a stored row that may hold images, before any is read."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.data.row_images import IMAGE_TAG
from orchestrator.data.rows import (
    ABSENT,
    MalformedRowError,
    Row,
    column_value,
    decode_messages,
    find_column,
)
from orchestrator.images.values import image_parts

FOLDER_COLUMNS = {"file_name": "image", "file_names": "images"}
"""The columns of an image folder's `metadata` file, and the names that `datasets` gives them."""
ASKING_COLUMNS = ("messages", "conversations", "prompt", "question", "problem", "instruction")
METADATA_FILE = re.compile(r"metadata\.(jsonl?|csv|parquet)", re.IGNORECASE)


def is_folder_metadata(source: object) -> bool:
    return isinstance(source, str | Path) and bool(METADATA_FILE.fullmatch(Path(source).name))


def add_folder_columns(row: Row) -> None:
    for given, column in FOLDER_COLUMNS.items():
        if row.get(given) and row.get(column) is None:
            row[find_column(row, column) or column] = row[given]


def place_of(holder: dict[str, Any], column: str) -> tuple[dict[str, Any], str | None]:
    """The object that has the column, which may be nested as in `a.b`, and its key there."""
    if (key := find_column(holder, column)) is not None:
        return holder, key
    outer, _, inner = column.partition(".")
    nested = column_value(holder, outer)
    return place_of(nested, inner) if inner and isinstance(nested, dict) else (holder, None)


def decoded(value: Any) -> Any:
    """A CSV cell has a list or an object as JSON or, if pandas wrote it, as Python."""
    if isinstance(value, str) and (text := value.strip())[:1] + text[-1:] in ("[]", "{}"):
        for decode in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                return decode(text)
    return value


def listed_values(value: Any) -> list[Any]:
    """Nulls are left out, as tables pad short lists with them."""
    values = found if isinstance(found := decoded(value), list) else [found]
    return [each for each in values if not _is_empty(each)]


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict):
        return all(each in (None, "") for each in value.values())
    return value is None or value is ABSENT or (isinstance(value, str) and not value.strip())


def decoded_messages(value: Any) -> Any:
    with suppress(MalformedRowError):  # it is reported when the messages are read
        return decode_messages(value)
    return value


def messages_in(value: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    """A cell has a list of messages, one message, or a request as OpenAI's preference rows do."""
    listed = value.get("messages", [value]) if isinstance(value, dict) else value
    for number, message in enumerate(listed if isinstance(listed, list) else ()):
        if isinstance(message, dict):
            yield number, message


def asks_about_image(row: Row) -> bool:
    """Whether the user's text has a tag for an image, or a message has a part for one."""
    for column in ASKING_COLUMNS:
        if isinstance(value := decoded_messages(row.get(column)), str) and IMAGE_TAG in value:
            return True
        for _, message in messages_in(value):
            is_asked = (message.get("role") or message.get("from")) in ("user", "human")
            text = str(message.get("content") or message.get("value"))
            if image_parts(message) or (is_asked and IMAGE_TAG in text):
                return True
    return False
