"""Where a player's replies come from: a script, or standard input."""

import asyncio
import math
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from json import JSONDecodeError
from pathlib import Path
from typing import Any, Protocol

from orchestrator.data.messages import MessageError, read_messages
from orchestrator.errors import InputError
from orchestrator.heartbeat import expected_wait
from orchestrator.images.messages import with_pieces
from orchestrator.images.values import image_parts
from orchestrator.plain_data import JSON_DECODER, MAX_DEPTH, to_plain_data
from orchestrator.records import Message
from orchestrator.rollout.tool_calls.values import skip_space
from orchestrator.runtime.user_calls import FunctionCaller
from orchestrator.text_files import open_text

MAX_SCRIPT_CHARACTERS = 2**24
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
HEREDOC = re.compile(r"(?P<call>/[\w.-]+ +)?<<(?P<end>[A-Za-z_]\w*)\s*")


class Replies(Protocol):
    async def next(self) -> Message | None:
        """Returns None once there are no more."""


def _reply(text: str) -> Message:
    return {"role": "assistant", "content": text}


class LineReader:
    """A reply is one line that is not blank, or all the lines between `<<END` and `END`."""

    def __init__(self, source: str) -> None:
        self._source, self._count = source, 0
        self._opening: tuple[re.Match[str], int] | None = None
        self._lines: list[str] = []

    @property
    def is_within_reply(self) -> bool:
        return self._opening is not None

    def add(self, line: str) -> Message | None:
        """Returns the reply that this line completes, if it completes one."""
        self._count += 1
        if not self._opening:
            if not (opening := HEREDOC.fullmatch(line)):
                return _reply(line) if line.strip() else None
            self._opening, self._lines = (opening, self._count), []
        elif line.rstrip() == self._opening[0]["end"]:
            call, self._opening = self._opening[0]["call"] or "", None
            return _reply(call + "\n".join(self._lines))
        else:
            self._lines.append(line)
        return None

    def finish(self) -> None:
        if self._opening:
            opening, number = self._opening
            raise InputError(
                f"{self._source}:{number}: the reply that starts here never ends; close it with "
                f"a line that says `{opening['end']}`"
            )


class Script:
    def __init__(self, path: Path) -> None:
        with open_text(path) as file:
            text = file.read(MAX_SCRIPT_CHARACTERS + 1)
        if len(text) > MAX_SCRIPT_CHARACTERS:
            raise InputError(f"{path}: a script may have {MAX_SCRIPT_CHARACTERS:,} characters")
        read = _from_json if path.suffix.lower() in JSON_SUFFIXES else _from_lines
        self.path, self.left = path, deque(read(text, path))
        if not self.left:
            raise InputError(f"{path}: has no reply")

    async def next(self) -> Message | None:
        return self.left.popleft() if self.left else None


def _from_lines(text: str, path: Path) -> Iterator[Message]:
    reader = LineReader(str(path))
    yield from filter(None, map(reader.add, text.split("\n")))
    reader.finish()


def _from_json(text: str, path: Path) -> Iterator[Message]:
    """Reads one value after another, which covers both JSON and JSON Lines."""
    position, line = 0, 1
    while (start := skip_space(text, position)) < len(text):
        line += text.count("\n", position, start)
        try:
            value, position = JSON_DECODER.raw_decode(text, start)
            yield from _from_value(to_plain_data(value))
        except JSONDecodeError as error:
            raise InputError(
                f"{path}:{error.lineno}: not valid JSON ({error.msg}); for a plain reply on each "
                "line, name the file .txt"
            ) from None
        except RecursionError:
            raise InputError(f"{path}:{line}: nested more than {MAX_DEPTH} deep") from None
        except (ValueError, MessageError) as error:
            raise InputError(f"{path}:{line}: {error}") from None
        line += text.count("\n", start, position)


def _from_value(value: Any) -> Iterable[Message]:
    """The environment writes the other roles' messages, so only the assistant's are taken."""
    match value:
        case bool():
            pass
        case str() | int():
            return [_reply(str(value))]
        case list():
            return [reply for each in value for reply in _from_value(each)]
        case {"messages": messages}:
            said = list(map(_without_images, messages)) if isinstance(messages, list) else messages
            own = [each for each in read_messages(said) if each["role"] == "assistant"]
            if isinstance(turns := value.get("turns"), list) and len(turns) != len(own):
                raise ValueError(
                    "the rollout's messages hold other replies than its turns; list its turns' "
                    "replies instead"
                )
            return own
        case {"content": _} | {"tool_calls": _}:
            (message,) = read_messages([{"role": "assistant"} | value])
            if message["role"] not in ("assistant", "system", "user", "tool"):
                raise ValueError(f"a reply's role is `assistant`, not `{message['role']:.40}`")
            return [message] if message["role"] == "assistant" else []
        case {"completion": str(text)}:
            return [_reply(text)]
    raise ValueError(
        f"{value!r:.60} is not a reply; give text in quotes, or a message with `content` or "
        "`tool_calls`"
    )


def _without_images(message: Any) -> Any:
    """Only the replies of a saved rollout are used, so its images need not be at hand."""
    if not isinstance(message, dict) or message.get("role") == "assistant":
        return message
    has_images = message.get("images") or image_parts(message)
    return with_pieces(message, ["[image]"]) if has_images else message


class Keyboard:
    """Standard input, which may also be a pipe."""

    def __init__(self, prompt: Callable[[str], object]) -> None:
        self.is_terminal = bool(sys.stdin and sys.stdin.isatty())
        self._prompt, self._lines, self._thread = prompt, LineReader("stdin"), FunctionCaller()
        self._reading: asyncio.Future[bytes] | None = None
        self._has_ended = not sys.stdin

    async def next(self) -> Message | None:
        while not self._has_ended:
            if self.is_terminal:
                self._prompt("... " if self._lines.is_within_reply else "> ")
            if not (line := await self._read_line()):
                self._has_ended = True
                if self.is_terminal:
                    self._prompt("\n")
                self._lines.finish()
            elif reply := self._lines.add(_decoded(line)):
                return reply
        return None

    async def _read_line(self) -> bytes:
        """If an agent gives up on its call, the line is kept for its next one."""
        # Python aborts at its exit if a thread is still waiting inside the buffered stream.
        stream = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
        self._reading = self._reading or asyncio.ensure_future(self._thread.call(stream.readline))
        with expected_wait(math.inf):
            line = await asyncio.shield(self._reading)
        self._reading = None
        return line

    def close(self) -> None:
        """Drops the rest of a pasted text, which the shell would otherwise run as commands."""
        self._thread.close()
        if self.is_terminal:
            import termios

            with suppress(termios.error):
                termios.tcflush(sys.stdin.fileno(), termios.TCIFLUSH)


def _decoded(line: bytes) -> str:
    try:
        text = line.decode(sys.stdin.encoding)
    except UnicodeError:
        raise InputError(f"stdin is not {sys.stdin.encoding} text") from None
    return text.removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")
