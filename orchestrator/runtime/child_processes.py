"""Helps to start long-lived child processes, reports how they ended, and limits their restarts."""

import logging
import os
import re
import signal
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.config.compute import ComputeConfig
from orchestrator.errors import RunError
from orchestrator.redaction import looks_secret, redact

log = logging.getLogger(__name__)

LAST_LINES, LAST_BYTES = 10, 4096
API_KEY = re.compile(r"(sk-|hf_|ghp_|gsk_|xai-|AIza)[\w-]{12}")
"""How the common providers' keys start, whatever their variable is called."""

_limit = ComputeConfig().max_restarts


def python_module(module: str, *arguments: str) -> list[str]:
    """The command that runs a module. With `-P`, no file in the working folder can shadow it."""
    return [sys.executable, "-P", "-m", module, *arguments]


def supervised(command: Sequence[str]) -> list[str]:
    """Wraps a command, so that none of the processes that it starts outlives it, or this process.
    Send the wrapper SIGTERM to end them all. The streams and the exit code are the command's."""
    script = Path(__file__).with_name("supervisor.py")
    return [sys.executable, "-I", "-S", str(script), str(os.getpid()), *command]


def variables_without_secrets(pass_env: Collection[str] = ()) -> dict[str, str]:
    """This process's environment variables, without the secrets that are not named."""

    def is_secret(name: str, value: str) -> bool:
        return looks_secret(name) or bool(API_KEY.match(value)) or redact(value) != value

    variables = os.environ.items()
    return {name: text for name, text in variables if name in pass_env or not is_secret(name, text)}


class ChildLog:
    """A file for a child's output. Unlike a pipe, it needs no reader and never fills."""

    def __init__(self) -> None:
        if sys.platform == "linux":  # a file in memory needs no writable folder
            self._file = os.fdopen(os.memfd_create("log"), "r+b", buffering=0)
        else:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def fileno(self) -> int:
        return self._file.fileno()

    def last_lines(self) -> str:
        return _last_lines(self.fileno())

    def close(self) -> None:
        self._file.close()


def read_last_lines(log_file: Path) -> str:
    """The end of a child's log, or an empty string if it cannot be read."""
    with suppress(OSError), log_file.open("rb") as file:
        return _last_lines(file.fileno())
    return ""


def _last_lines(descriptor: int) -> str:
    start = max(0, os.fstat(descriptor).st_size - LAST_BYTES)
    text = os.pread(descriptor, LAST_BYTES, start).decode(errors="replace")
    return "\n".join(text.strip().splitlines()[-LAST_LINES:])


def quote_last_lines(lines: str) -> str:
    return f"Its last lines:\n{lines}" if lines else "It had printed nothing."


def describe_exit(exit_code: int | None) -> str:
    if exit_code is None:
        return "stopped answering"
    if exit_code < 0:
        return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with code {exit_code}"


@contextmanager
def restarts_limited(limit: int) -> Iterator[None]:
    """Sets the limit of every `RestartCounter` inside this block."""
    global _limit
    before, _limit = _limit, limit
    try:
        yield
    finally:
        _limit = before


class RestartCounter:
    """Counts the restarts of one child process, over all of its replacements."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._count = 0
        self._failure = ""

    def record(self, what_happened: str, last_lines: str) -> None:
        """Records that the child has died or stalled. Raises `RunError` if it has no restarts
        left."""
        self._count += 1
        event = f"{self._name} {what_happened}"
        output = quote_last_lines(last_lines)
        if self._count > _limit:
            self._failure = f"{event}, and compute.max_restarts ({_limit}) is used up. {output}"
        self.check()
        log.warning("%s; restart %d of %d. %s", event, self._count, _limit, output)

    def check(self) -> None:
        """Raises the same `RunError` again, for other callers who are about to start the child."""
        if self._failure:
            raise RunError(self._failure)
