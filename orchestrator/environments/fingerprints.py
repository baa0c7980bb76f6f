"""Hashes of a row by which its task is recognised in another file, template or run.

Run folders keep them, so what goes into a hash can't change within a format."""

import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple
from unicodedata import normalize

from orchestrator.environments.demonstration_rows import demonstration, opening_of
from orchestrator.environments.prompts import Prompter
from orchestrator.records import Message, Task
from orchestrator.tables.columns import fold

ID_COLUMNS = ("task_id", "id")
SENTENCE_END = re.compile(r'[.?:](?<=[\w)$][.?:])(?![^\s<"`”])|(?<=!)\s|[\n"`“”。？：]|</?\w+>')  # noqa: RUF001
PHRASE_CHARACTERS = 20
"""A shorter text of one word, such as a number, may well be in two different tasks."""
END = 0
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


Identify = Callable[[Task], Fingerprint]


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
        offset, numbers = Fingerprint._fields.index(field), self._numbers
        return array("Q", (numbers[start + offset] for start in self._bounds[:-1]))

    def to_bytes(self) -> bytes:
        return (array("Q", [len(self._bounds)]) + self._bounds + self._numbers).tobytes()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Fingerprints":
        numbers, result = array("Q", content), cls()
        result._bounds, result._numbers = numbers[1 : numbers[0] + 1], numbers[numbers[0] + 1 :]
        return result


def prompt_fingerprint(
    task: Task, prompter: Prompter, messages: list[Message] | None = None
) -> Fingerprint:
    """Pass the task's `messages` if they have been rendered already."""
    messages = messages or prompter.messages(task)
    values = prompter.prompt.values(task.row) if prompter.prompt else {}
    used = values | prompter.system.values(task.row) if prompter.system else values
    own = [] if prompter.prompt else _contents(messages[bool(prompter.system) :])
    key = digest(own + _texts([used[name] for name in sorted(used, key=fold)]))
    row = digest(_cells(task.row, [name for name in ID_COLUMNS if name not in used]))
    return _of_messages(key, row, messages, messages, _texts(values.values()))


def demonstration_fingerprint(task: Task) -> Fingerprint:
    messages = demonstration(task)
    opening, shown = opening_of(messages), [m for m in messages if m["role"] != "assistant"]
    return _of_messages(digest(_contents(opening)), digest(_cells(task.row)), opening, shown, [])


def row_fingerprint(task: Task) -> Fingerprint:
    """For tasks that hold more than their prompt shows. Each cell counts as a sentence, so that a
    row is still recognised after a column has been added."""
    cells = _cells(task.row)
    whole, hashes = digest(cells), [digest([cell]) for cell in cells]
    values = [number for cell in hashes for number in (cell, END)]
    return Fingerprint(whole, whole, whole, whole, [*hashes, END, *values])


def content_id(row: dict[str, Any]) -> int:
    """Of the whole row, in 48 bits."""
    return digest([CANONICAL.encode(row)]) >> 16


def digest(texts: Iterable[str]) -> int:
    return _hash("\0".join(texts))


def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest())


def _of_messages(
    key: int, row: int, opening: list[Message], shown: list[Message], values: list[str]
) -> Fingerprint:
    contents = _contents(opening)
    roles = [message["role"] for message in opening]
    asked = [text for role, text in zip(roles, contents, strict=True) if role != "system"]
    telling = values if _has_phrase(values) else asked if _has_phrase(asked) else []
    whole = "\n".join(contents if shown is opening else _contents(shown))
    sentences = _sentences(whole)
    if telling == [whole]:
        sentences.append(END)
    else:
        sentences += [number for text in telling for number in _sentences(text)]
    return Fingerprint(key, row, digest(roles + contents), digest(asked or contents), sentences)


def _sentences(text: str) -> list[int]:
    pieces = filter(None, map(str.strip, SENTENCE_END.split(text)))
    return [*map(_hash, pieces), END]


def _has_phrase(texts: list[str]) -> bool:
    return any(len(text) >= PHRASE_CHARACTERS or " " in text for text in texts)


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
    return sorted(
        [
            f"{fold(name)}={text}"
            for name, value in row.items()
            if fold(name) not in without and (text := _as_text(value))
        ]
    )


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
