"""Hashes by which a row's task is recognised in another file, template or run.

Run folders store them, so what goes into a hash cannot change within a folder format."""

import json
import re
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple
from unicodedata import normalize

from orchestrator.data.prompts import (
    PROMPT_COLUMNS,
    PromptBuilder,
    RowError,
    prompt_messages,
    without_started_reply,
)
from orchestrator.data.row_images import row_images
from orchestrator.data.rows import (
    ABSENT,
    MappedRow,
    column_value,
    list_columns,
    normalize_column,
    without_labels,
)
from orchestrator.images.messages import images_in
from orchestrator.records import IMAGE_MARK, Image, Message, Task

ID_COLUMNS = ("task_id", "id")
TASK_COLUMNS = (*PROMPT_COLUMNS, "question", "problem")
SENTENCE_END = re.compile(
    r"""[.?:<\n"`“”。？：]  # one class comes first, since a search for that is fastest
    (?: (?<=[\w)$][.?:]) (?![^\s<"`”]) | (?<=<) /?\w+> | (?<![.?:<]) )""",  # noqa: RUF001
    re.VERBOSE,
)
PHRASE_CHARACTERS = 20
"""A single word shorter than this, such as a number, may well occur in unrelated tasks."""
END_OF_TEXT = 0
"""Follows the sentences of each text in `Fingerprint.sentences`."""
CANONICAL = json.JSONEncoder(
    sort_keys=True,
    ensure_ascii=False,
    check_circular=False,
    default=lambda value: value.sha256 if isinstance(value, Image) else repr(value),
)


class Fingerprint(NamedTuple):
    key: int
    """Hashes the values that fill the prompt, but not the template. The split depends on this
    alone, so correcting a gold or adding a column moves no row to the other side."""
    row: int
    """Hashes every column except the id. For a mapped row, it is `MappedRow.source`."""
    prompt: int
    """Hashes the rendered messages."""
    question: int
    """Hashes the rendered messages without the system message."""
    sentences: Sequence[int] = ()
    """A hash of each sentence in the rendered messages, and then in each value that fills them.
    A value that is the whole prompt, which is common, is written as a second `END_OF_TEXT`."""
    images: Sequence[int] = ()
    """A hash of each image."""


Fingerprinter = Callable[[Task], Fingerprint]


class Fingerprints:
    """A list of fingerprints, stored in flat arrays because there may be millions."""

    def __init__(self, fingerprints: Iterable[Fingerprint] = ()) -> None:
        self._numbers = array("Q")
        self._bounds = array("Q", [0])
        self.images: dict[int, Sequence[int]] = {}
        """By the index of each row that has some."""
        for each in fingerprints:
            self.append(each)

    def append(self, fingerprint: Fingerprint) -> None:
        if fingerprint.images:
            self.images[len(self)] = fingerprint.images
        self._numbers.extend(fingerprint[:4])
        self._numbers.extend(fingerprint.sentences)
        self._bounds.append(len(self._numbers))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Fingerprint:
        own = self._numbers[self._bounds[index] : self._bounds[index + 1]]
        return Fingerprint(own[0], own[1], own[2], own[3], own[4:], self.images.get(index, ()))

    def __iter__(self) -> Iterator[Fingerprint]:
        return self.at(range(len(self)))

    def at(self, indices: Iterable[int]) -> Iterator[Fingerprint]:
        return map(self.__getitem__, indices)

    def column(self, field: str) -> Sequence[int]:
        """One of `key`, `row`, `prompt` and `question`, for every row."""
        with memoryview(self._numbers)[Fingerprint._fields.index(field) :] as shifted:
            return array("Q", map(shifted.__getitem__, self._bounds[:-1]))

    def to_bytes(self) -> bytes:
        """Compressed, since every row repeats the sentences of its template."""
        lengths = array("Q", (end - start for start, end in pairwise(self._bounds)))
        packer = zlib.compressobj(level=1)
        parts = array("Q", [len(self)]), lengths, self._numbers
        return b"".join([*map(packer.compress, parts), packer.flush()])

    def images_to_bytes(self) -> bytes:
        """Pairs of a row's index and an image's hash, which `to_bytes` leaves out."""
        pairs = ((index, image) for index, own in sorted(self.images.items()) for image in own)
        return array("Q", chain.from_iterable(pairs)).tobytes()

    @classmethod
    def from_bytes(cls, content: bytes, images: bytes = b"") -> "Fingerprints":
        try:
            numbers, result = array("Q", zlib.decompress(content)), cls()
        except zlib.error as error:
            raise ValueError(error) from None
        result._bounds.extend(accumulate(numbers[1 : numbers[0] + 1]))
        del numbers[: numbers[0] + 1]
        result._numbers = numbers
        pairs = array("Q", images)
        for index, image in zip(pairs[::2], pairs[1::2], strict=True):
            result.images[index] = (*result.images.get(index, ()), image)
        return result


def prompt_fingerprint(
    task: Task,
    prompt_builder: PromptBuilder,
    messages: list[Message] | None = None,
    is_compared: bool = True,
) -> Fingerprint:
    """For a task that its prompt identifies. Pass `messages` if they are already rendered, with
    `keep_roles`. A started reply is left out, so that one question stays on one side of a split.

    Without `is_compared`, only what the split needs is computed, in half the time. The result then
    cannot be compared with the rows of another file or run."""
    messages = without_started_reply(messages or prompt_builder.messages(task, keep_roles=True))
    contents, images = _contents(messages), images_in(messages)
    values = prompt_builder.prompt.values(task.row) if prompt_builder.prompt else {}
    used = values | prompt_builder.system.values(task.row) if prompt_builder.system else values
    own = [] if prompt_builder.prompt else contents[bool(prompt_builder.system) :]
    filling = _texts(values.values())
    is_sorted = used is values and len(used) < 2
    key = hash_texts(
        own + (filling if is_sorted else _texts(map(used.get, sorted(used, key=normalize_column))))
    )
    if not is_compared:
        row = task.row.source if isinstance(task.row, MappedRow) else key ^ _images_hash(images)
        found = Fingerprint(key, row, _prompt_hash(messages, contents), key)
        return _with_images(found, images) if images else found
    shown = {normalize_column(column.partition(".")[0]) for column in used}
    row = _row_hash(task.row, [name for name in ID_COLUMNS if name not in shown])
    found = _from_messages(key, row, messages, contents, contents, filling)
    return _with_images(found, images, are_values=bool(prompt_builder.prompt) and not values)


def conversation_fingerprint(task: Task, messages: list[Message]) -> Fingerprint:
    """For an SFT row, which holds a whole conversation."""
    prompt, shown = prompt_messages(messages), [m for m in messages if m["role"] != "assistant"]
    contents, row = _contents(prompt), _row_hash(task.row)
    found = _from_messages(hash_texts(contents), row, prompt, contents, _contents(shown), [])
    return _with_images(found, images_in(shown))


def _images_hash(images: list[Image]) -> int:
    return hash_texts(each.sha256 for each in images) if images else 0


def _each_image(images: list[Image]) -> Sequence[int]:
    return tuple(_hash(each.sha256) for each in images)


def _with_images(text: Fingerprint, shown: list[Image], are_values: bool = False) -> Fingerprint:
    """Mixes the images into the hashes of the text, which then match only beside the same images.

    If they `are_values`, nothing else fills the prompt, so they alone identify the task."""
    if not shown:
        return text
    images = _images_hash(shown)
    own = [END_OF_TEXT if each == END_OF_TEXT else each ^ images for each in text.sentences]
    if own:
        end = own.index(END_OF_TEXT)
        own = [images, *own[: end + 1], *([images, END_OF_TEXT] if are_values else own[end + 1 :])]
    key, prompt, question = (each ^ images for each in (text.key, text.prompt, text.question))
    return Fingerprint(key, text.row, prompt, question, own, _each_image(shown))


def row_fingerprint(task: Task) -> Fingerprint:
    """For a task that holds more than its prompt shows.

    Each cell counts as a sentence, so a row is still recognised after a column is added."""
    cells = _cells(without_labels(task.row))
    whole, hashes = hash_texts(cells), [hash_texts([cell]) for cell in cells]
    values = [number for cell in hashes for number in (cell, END_OF_TEXT)]
    row = task.row.source if isinstance(task.row, MappedRow) else whole
    images = _each_image(row_images(task.row))
    return Fingerprint(whole, row, whole, whole, [*hashes, END_OF_TEXT, *values], images)


@dataclass(frozen=True)
class ColumnFingerprinter:
    """For a task whose prompt only the user's program knows. It takes some columns for the prompt,
    so a row matches the same row of a data set whose prompt is made of those."""

    columns: tuple[str, ...] = ()
    """By default, the first of `TASK_COLUMNS` that the row has, or else the whole row."""

    def __call__(self, task: Task) -> Fingerprint:
        for name in self.columns:
            if column_value(task.row, name) is ABSENT:
                reason = f"no column `{name}` for `task_columns`; the row has "
                raise RowError(task, reason + list_columns(task.row))
        if not self.columns:
            with suppress(RowError):
                return prompt_fingerprint(task, PromptBuilder(None, None, True))
        usual = (
            name for name in TASK_COLUMNS if column_value(task.row, name) not in (ABSENT, None)
        )
        if not (columns := self.columns or tuple(usual)[:1]):
            return row_fingerprint(task)
        texts = _texts(column_value(task.row, name) for name in columns)
        shown, row = ["\n".join(texts)], _row_hash(task.row)
        found = _from_messages(hash_texts(texts), row, [{"role": "user"}], shown, shown, texts)
        return _with_images(found, row_images(task.row))


def content_id(row: dict[str, Any]) -> int:
    """A 48-bit hash of the whole row, which does not depend on its file's format."""
    return source_hash(row) >> 16


def source_hash(row: dict[str, Any]) -> int:
    """Includes the row's id, since a `map` may make the whole task from that."""
    return hash_texts(_cells(row, without=()))


def hash_without_id(row: dict[str, Any]) -> int:
    """`Fingerprint.row` of a row that has an id and some text beside it. 0 for any other row."""
    others = [value for name, value in row.items() if normalize_column(name) not in ID_COLUMNS]
    return _row_hash(row) if len(others) < len(row) and _has_phrase(_texts(others)) else 0


def _row_hash(row: dict[str, Any], without: Sequence[str] = ID_COLUMNS) -> int:
    if isinstance(row, MappedRow):
        return row.source
    return hash_texts(_cells(without_labels(row), without))


def hash_texts(texts: Iterable[str]) -> int:
    return _hash("\0".join(texts))


@lru_cache(maxsize=32)  # a row often hashes one text twice, and a template's sentences recur
def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest())


def _prompt_hash(messages: list[Message], contents: list[str]) -> int:
    return hash_texts([message["role"] for message in messages] + contents)


def _from_messages(
    key: int,
    row: int,
    initial: list[Message],
    contents: list[str],
    shown: list[str],
    values: list[str],
) -> Fingerprint:
    """`contents` are the texts of `initial`, and `shown` is all that the model reads."""
    asked = [text for n, text in enumerate(contents) if initial[n]["role"] != "system"]
    distinctive = values if _has_phrase(values) else asked if _has_phrase(asked) else []
    whole = "\n".join(shown)
    sentences = _sentences(whole)
    if distinctive == [whole]:
        sentences.append(END_OF_TEXT)
    else:
        for text in distinctive:
            sentences += _sentences(text)
    prompt = _prompt_hash(initial, contents)
    return Fingerprint(key, row, prompt, hash_texts(asked or contents), sentences)


def _sentences(text: str) -> list[int]:
    # An exclamation mark stays in its sentence, since it may be a factorial.
    pieces = SENTENCE_END.split(text.replace("! ", "!\n"))
    return [*map(_hash, filter(None, map(str.strip, pieces))), END_OF_TEXT]


def _has_phrase(texts: list[str]) -> bool:
    return " " in "".join(texts) or any(len(text) >= PHRASE_CHARACTERS for text in texts)


def _contents(messages: list[Message]) -> list[str]:
    return [
        _normalize(each["content"].replace(IMAGE_MARK, "") if "images" in each else each["content"])
        for each in messages
    ]


def _texts(values: Iterable[Any]) -> list[str]:
    """The values as texts, including those inside lists and objects."""
    texts = []
    for value in values:
        if isinstance(value, str):
            texts.append(_normalize(value))
        elif isinstance(value, dict):
            texts += _texts(value[name] for name in sorted(value))
        elif isinstance(value, list):
            texts += _texts(value)
        else:
            texts.append(_as_text(value))
    return texts


def _cells(row: dict[str, Any], without: Sequence[str] = ID_COLUMNS) -> list[str]:
    cells = []
    for name, value in row.items():
        if (column := normalize_column(name)) not in without and (text := _as_text(value)):
            cells.append(f"{column}={text}")
    cells.sort()
    return cells


def _as_text(value: Any) -> str:
    """Gives the same text whether the value came from CSV or from JSON."""
    if isinstance(value, str):
        return _normalize(value)
    if isinstance(value, dict | list):
        return CANONICAL.encode(value)
    if isinstance(value, Image):
        return value.sha256
    return "" if value is None else str(value)


def _normalize(text: str) -> str:
    if text.isascii():
        return text.strip()
    return normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()
