"""Reads the images that rows name or hold, and puts an `Image` in the place of each.

No image's content stays in memory, and none is decoded twice."""

import ast
import hashlib
import json
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from orchestrator.config.section import HubData, ImageColumns, ListedRows, is_python_source
from orchestrator.data.fingerprints import hash_texts
from orchestrator.data.readers import ParsedRow, RowReader, RowSource
from orchestrator.data.row_images import convert_images
from orchestrator.data.rows import (
    ABSENT,
    FileMessage,
    MalformedRowError,
    MappedRow,
    Row,
    column_value,
    decode_messages,
    find_column,
    list_columns,
    row_to_json,
)
from orchestrator.errors import require_extra
from orchestrator.images.files import ImageError, identify_image, read_image
from orchestrator.images.values import image_source, is_image_part, looks_like_image, unwrapped
from orchestrator.records import Image
from orchestrator.store import files

REFERENCE = "\0image"
"""The one key of the object that stands for an image in a row's text."""
MAX_CHECKED_IMAGES = 500_000


class ImageReader(RowReader):
    """Gives the rows of another reader with their images."""

    def __init__(self, rows: RowReader, columns: ImageColumns, is_checked_only: bool) -> None:
        """With `is_checked_only`, the images cannot be opened later, and Pillow may be missing."""
        super().__init__(rows.source)
        self.images: dict[str, Image] = {}
        """Those that have been read, by their hash."""
        self._rows, self._columns, self._is_checked_only = rows, columns, is_checked_only
        self._image_columns: set[str] = set()
        self._other_values: dict[str, FileMessage] = {}
        """For each usual column, its first value that is no image."""

    def scan(self) -> Iterator[ParsedRow | FileMessage]:
        named, is_found, last = self._columns.named, False, None
        for item in self._rows.scan():
            self.format = self._rows.format
            if isinstance(item, FileMessage) or not (named or _mentions_image(item.text)):
                yield item
                continue
            is_found = is_found or not named or column_value(item.row, named) is not ABSENT
            last = item.row
            try:
                yield from self._with_images(item)
            except ImageError as error:
                yield FileMessage(item.number, str(error))
        if last is not None and not is_found:
            reason = f"no row has the column `{named}` that `images` names"
            yield FileMessage(None, f"{reason}; the last has {list_columns(last)}")

    def parse(self, text: str, source: int) -> Row:
        row = self._rows.parse(text, source)
        if self.images:
            self._restore(row)
        return row

    def _restore(self, value: dict[str, Any] | list[Any]) -> None:
        places: Any = value
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(each, dict) and (image := self.images.get(str(each.get(REFERENCE)))):
                places[key] = image
            elif isinstance(each, dict | list):
                self._restore(each)

    def _with_images(self, item: ParsedRow) -> Iterator[ParsedRow | FileMessage]:
        row, found = item.row, list[Image]()
        if self._columns.named:
            found += self._read_column(row, self._columns.named)
        for column in self._columns.usual:
            if self._holds_images(item, column):
                yield from filter(None, [self._other_values.pop(column, None)])
                found += self._read_usual_column(row, column, found)
        for column in self._columns.of_messages:
            found += self._read_parts(row, column)
        if not found:
            yield item
            return
        if isinstance(row, MappedRow) and (own := [e for e in found if isinstance(e.source, Path)]):
            # The same path may name another picture in another folder.
            row.source = hash_texts([str(row.source), *(each.sha256 for each in own)])
        text = row_to_json(convert_images(row, lambda image: {REFERENCE: image.sha256}))
        yield ParsedRow(item.number, text, row)

    def _holds_images(self, item: ParsedRow, column: str) -> bool:
        """A column of that name may hold anything. But if one value is an image, all must be."""
        if not (values := _listed(item.row.get(column))):
            return False
        if column in self._image_columns or any(looks_like_image(v, self._folders) for v in values):
            self._image_columns.add(column)
            return True
        if column not in self._other_values:
            reason = f"`{column}` holds images in other rows, but here {values[0]!r:.60}"
            fix = "correct it, or set `images = false` if the column is not to be shown"
            self._other_values[column] = FileMessage(item.number, f"{reason}; {fix}")
        return False

    def _read_usual_column(self, row: Row, column: str, earlier: list[Image]) -> list[Image]:
        if not earlier:
            return self._read_column(row, column)
        if all(self._read(each, column) in earlier for each in _listed(row[column])):
            return []
        names = " and ".join(f"`{each}`" for each in self._columns.usual)
        raise ImageError(f"{names} hold different images; choose one with the key `images`")

    def _read_column(self, row: Row, column: str) -> list[Image]:
        holder, key = _place_of(row, column)
        if key is None:
            return []
        images = [self._read(each, column) for each in _listed(holder[key])]
        if images:
            is_list = isinstance(_decoded(holder[key]), list)
            holder[key] = images if is_list else images[0]
        return images

    def _read_parts(self, row: Row, column: str) -> list[Image]:
        """Reads the image parts that carry their own image."""
        if (key := find_column(row, column)) is None:
            return []
        found, messages = [], row[key]
        with suppress(MalformedRowError):  # it is reported when the messages are read
            messages = decode_messages(messages)
        listed = messages.get("messages", [messages]) if isinstance(messages, dict) else messages
        for number, message in enumerate(listed if isinstance(listed, list) else ()):
            content = message.get("content") if isinstance(message, dict) else None
            for part in content if isinstance(content, list) else [content]:
                if is_image_part(part) and (given := unwrapped(part) or part.get("value")):
                    found.append(self._read(given, f"{column}.{number}.content"))
                    held = "value" if part.get("value") else "image"
                    part.clear()
                    part |= {"type": "image", held: found[-1]}
            if isinstance(message, dict) and isinstance(message.get("images"), list):  # Ollama's
                where = f"{column}.{number}.images"
                message["images"] = [self._read(each, where) for each in message["images"]]
                found += message["images"]
        if found:
            row[key] = messages
        return found

    def _read(self, value: Any, column: str) -> Image:
        try:
            source = image_source(value, self._folders)
            image = source if isinstance(source, Image) else self._checked(source)
        except ImageError as error:
            raise ImageError(f"`{column}`: {error}") from None
        if image.sha256 not in self.images:
            if isinstance(content := image.source, bytes):
                kept = b"" if self._is_checked_only else self._spool.add(content)
                image = replace(image, source=kept)
            self.images[image.sha256] = image
        return image if isinstance(image.source, Path) else self.images[image.sha256]

    def _checked(self, source: bytes | Path) -> Image:
        if self._is_checked_only and not self._has_pillow:
            return identify_image(source)
        require_extra("vision", "PIL")
        if isinstance(source, bytes):
            return _checked_content(source)
        try:
            status = source.stat()
        except OSError:
            return read_image(source)  # which says why
        return _checked_file(source, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @cached_property
    def _has_pillow(self) -> bool:
        return find_spec("PIL") is not None

    @cached_property
    def _folders(self) -> list[Path]:
        return image_folders(self.source)

    @cached_property
    def _spool(self) -> "_Spool":
        return _Spool()


def with_images(rows: RowReader, columns: ImageColumns, is_checked_only: bool = False) -> RowReader:
    return ImageReader(rows, columns, is_checked_only) if any(columns) else rows


def image_folders(source: RowSource) -> list[Path]:
    """Where a relative path starts: beside the rows or, failing that, in the working folder."""
    if isinstance(source, HubData):
        own = [Path(source.hub).absolute()] * Path(source.hub).is_dir()
    elif isinstance(source, ListedRows):
        own = []
    else:
        file = str(source).rpartition(":")[0] if is_python_source(source) else source
        own = [Path(file).absolute().parent]
    return [*own, Path.cwd()]


def _mentions_image(text: str) -> bool:
    """Most rows are told to have none at the cost of this search."""
    return "mage" in text or "MAGE" in text


def _place_of(holder: dict[str, Any], column: str) -> tuple[dict[str, Any], str | None]:
    """The object that has the column, which may be nested as in `a.b`, and its key there."""
    if (key := find_column(holder, column)) is not None:
        return holder, key
    outer, _, inner = column.partition(".")
    nested = column_value(holder, outer)
    return _place_of(nested, inner) if inner and isinstance(nested, dict) else (holder, None)


def _decoded(value: Any) -> Any:
    """A CSV cell has a list or an object as JSON or, if pandas wrote it, as Python."""
    if isinstance(value, str) and value[:1] + value[-1:] in ("[]", "{}"):
        for decode in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                return decode(value)
    return value


def _listed(value: Any) -> list[Any]:
    """Nulls are left out, as tables pad short lists with them."""
    values = each if isinstance(each := _decoded(value), list) else [each]
    return [each for each in values if not _is_empty(each)]


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict):
        return all(each in (None, "") for each in value.values())
    return value is None or (isinstance(value, str) and not value.strip())


# Validation and then the run read the same rows, so what has been decoded is remembered.


@lru_cache(maxsize=MAX_CHECKED_IMAGES)
def _checked_file(path: Path, *version: int) -> Image:
    return read_image(path)


_checked_contents: dict[bytes, Image] = {}


def _checked_content(content: bytes) -> Image:
    if (digest := hashlib.sha256(content).digest()) not in _checked_contents:
        if len(_checked_contents) >= MAX_CHECKED_IMAGES:
            _checked_contents.clear()
        _checked_contents[digest] = replace(read_image(content), source=b"")
    return replace(_checked_contents[digest], source=content)


class _Spool:
    """Images end to end in a temporary file, which has no name and so outlives no process."""

    def __init__(self) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def add(self, content: bytes) -> "_Spooled":
        start = self.file.tell()
        with files.explaining_write_errors(Path(tempfile.gettempdir())):
            self.file.write(content)
            self.file.flush()
        return _Spooled(self, start, len(content))


@dataclass(frozen=True, slots=True)
class _Spooled:
    spool: _Spool
    start: int
    size: int

    def __bytes__(self) -> bytes:
        return os.pread(self.spool.file.fileno(), self.size, self.start)

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (bytes(self),)
