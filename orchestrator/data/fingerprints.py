"""Hashes of a row by which its task is recognised in another file, template or run.

Run folders keep them, so what goes into a hash can't change within a format."""

import json
import re
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from hashlib import blake2b
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from unicodedata import normalize

from orchestrator.data.prompts import PromptBuilder
from orchestrator.data.rows import normalize_column
from orchestrator.data.sft import prompt_messages, sft_messages
from orchestrator.records import Message, Task

ID_COLUMNS = ("task_id", "id")
SENTENCE_END = re.compile(
    r"""[.?:<\n"`“”。？：]  # one class comes first, since a search for that is fastest
    (?: (?<=[\w)$][.?:]) (?![^\s<"`”]) | (?<=<) /?\w+> | (?<![.?:<]) )""",  # noqa: RUF001
    re.VERBOSE,
)
PHRASE_CHARACTERS = 20
"""A shorter text of one word, such as a number, may well be in two different tasks."""
END_OF_TEXT = 0
"""In `Fingerprint.sentences`, what follows each text."""
CANONICAL = json.JSONEncoder(sort_keys=True, ensure_ascii=False, check_circular=False, default=repr)


class Fingerprint(NamedTuple):
    key: int
    """Of the values that the prompt is made from, and not of the template. The split goes by it,
    so a corrected gold or a further column moves no row."""
    row: int
    """Of every column but the id."""
    prompt: int
    """Of the rendered messages."""
    question: int
    """Of the rendered messages without the system message."""
    sentences: Sequence[int] = ()
    """Of each sentence in the rendered messages, and then in each value that fills them in.
    A value that is the whole prompt, as it mostly is, is written as a second `END`."""


Fingerprinter = Callable[[Task], Fingerprint]


class Fingerprints:
    """A list of them in flat arrays, since there may be millions."""

    def __init__(self, fingerprints: Iterable[Fingerprint] = ()) -> None:
        self._numbers = array("Q")
        self._bounds = array("Q", [0])
        for each in fingerprints:
            self.append(each)

    def append(self, fingerprint: Fingerprint) -> None:
        self._numbers.extend(fingerprint[:4])
        self._numbers.extend(fingerprint.sentences)
        self._bounds.append(len(self._numbers))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Fingerprint:
        own = self._numbers[self._bounds[index] : self._bounds[index + 1]]
        return Fingerprint(own[0], own[1], own[2], own[3], own[4:])

    def __iter__(self) -> Iterator[Fingerprint]:
        return self.at(range(len(self)))

    def at(self, indices: Iterable[int]) -> Iterator[Fingerprint]:
        return map(self.__getitem__, indices)

    def column(self, field: str) -> Sequence[int]:
        """One of the four single hashes, for every row."""
        with memoryview(self._numbers)[Fingerprint._fields.index(field) :] as shifted:
            return array("Q", map(shifted.__getitem__, self._bounds[:-1]))

    def to_bytes(self) -> bytes:
        """Compressed, since every row repeats the sentences of its template."""
        lengths = array("Q", (end - start for start, end in pairwise(self._bounds)))
        packer = zlib.compressobj(level=1)
        parts = array("Q", [len(self)]), lengths, self._numbers
        return b"".join([*map(packer.compress, parts), packer.flush()])

    @classmethod
    def from_bytes(cls, content: bytes) -> "Fingerprints":
        try:
            numbers, result = array("Q", zlib.decompress(content)), cls()
        except zlib.error as error:
            raise ValueError(error) from None
        result._bounds.extend(accumulate(numbers[1 : numbers[0] + 1]))
        del numbers[: numbers[0] + 1]
        result._numbers = numbers
        return result


def prompt_fingerprint(
    task: Task,
    prompter: PromptBuilder,
    messages: list[Message] | None = None,
    is_compared: bool = True,
) -> Fingerprint:
    """Pass the task's `messages` if they have been rendered already. A row that is not compared
    with those of another file or run gets only what the split needs, in half the time."""
    messages = messages or prompter.messages(task)
    contents = _contents(messages)
    values = prompter.prompt.values(task.row) if prompter.prompt else {}
    used = values | prompter.system.values(task.row) if prompter.system else values
    own = [] if prompter.prompt else contents[bool(prompter.system) :]
    filling = _texts(values.values())
    is_sorted = used is values and len(used) < 2
    key = hash_texts(
        own + (filling if is_sorted else _texts(map(used.get, sorted(used, key=normalize_column))))
    )
    if not is_compared:
        return Fingerprint(key, key, _prompt_hash(messages, contents), key)
    row = hash_texts(_cells(task.row, [name for name in ID_COLUMNS if name not in used]))
    return _of_messages(key, row, messages, contents, contents, filling)


def sft_fingerprint(task: Task) -> Fingerprint:
    messages = sft_messages(task)
    opening, shown = prompt_messages(messages), [m for m in messages if m["role"] != "assistant"]
    contents, row = _contents(opening), hash_texts(_cells(task.row))
    return _of_messages(hash_texts(contents), row, opening, contents, _contents(shown), [])


def row_fingerprint(task: Task) -> Fingerprint:
    """For tasks that hold more than their prompt shows. Each cell counts as a sentence, so that a
    row is still recognised after a column has been added."""
    cells = _cells(task.row)
    whole, hashes = hash_texts(cells), [hash_texts([cell]) for cell in cells]
    values = [number for cell in hashes for number in (cell, END_OF_TEXT)]
    return Fingerprint(whole, whole, whole, whole, [*hashes, END_OF_TEXT, *values])


def content_id(row: dict[str, Any]) -> int:
    """Of the whole row, however its file was saved, in 48 bits."""
    return hash_texts(_cells(row, without=())) >> 16


def hash_texts(texts: Iterable[str]) -> int:
    return _hash("\0".join(texts))


@lru_cache(maxsize=32)  # a row's hashes are often of one text, and a template's recur
def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest())


def _prompt_hash(messages: list[Message], contents: list[str]) -> int:
    return hash_texts([message["role"] for message in messages] + contents)


def _of_messages(
    key: int,
    row: int,
    opening: list[Message],
    contents: list[str],
    shown: list[str],
    values: list[str],
) -> Fingerprint:
    """`contents` are the texts of the opening, and `shown` all that the model reads."""
    asked = [text for n, text in enumerate(contents) if opening[n]["role"] != "system"]
    telling = values if _has_phrase(values) else asked if _has_phrase(asked) else []
    whole = "\n".join(shown)
    sentences = _sentences(whole)
    if telling == [whole]:
        sentences.append(END_OF_TEXT)
    else:
        for text in telling:
            sentences += _sentences(text)
    prompt = _prompt_hash(opening, contents)
    return Fingerprint(key, row, prompt, hash_texts(asked or contents), sentences)


def _sentences(text: str) -> list[int]:
    # An exclamation mark stays in its sentence, since it may be a factorial.
    pieces = SENTENCE_END.split(text.replace("! ", "!\n"))
    return [*map(_hash, filter(None, map(str.strip, pieces))), END_OF_TEXT]


def _has_phrase(texts: list[str]) -> bool:
    return " " in "".join(texts) or any(len(text) >= PHRASE_CHARACTERS for text in texts)


def _contents(messages: list[Message]) -> list[str]:
    return [_as_read(message["content"]) for message in messages]


def _texts(values: Iterable[Any]) -> list[str]:
    """With those inside lists and objects."""
    texts = []
    for value in values:
        if isinstance(value, str):
            texts.append(_as_read(value))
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
    """The same whether the value came from CSV or from JSON."""
    if isinstance(value, str):
        return _as_read(value)
    if isinstance(value, dict | list):
        return CANONICAL.encode(value)
    return "" if value is None else str(value)


def _as_read(text: str) -> str:
    if text.isascii():
        return text.strip()
    return normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()
