"""The interfaces of a sandbox and its backend, and what all backends share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

MAX_OUTPUT_BYTES = 10 * 2**20
FILE_DEADLINE_S = 30.0
PYTHON = "python"
"""As the first word of a command, this stands for the back end's interpreter."""

ResourceLimit = Literal["time", "memory", "processes"]


class TrustedSource(str):
    """Python source of rlrun's own, for `-c`, which a back end may therefore compile outside."""


class SandboxError(Exception):
    """The sandbox failed, which says nothing about the code in it."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind
        """A word to count failures by."""

    def __reduce__(self) -> tuple[type["SandboxError"], tuple[str, str]]:
        return type(self), (self.kind, str(self))


class SandboxFileError(Exception):
    """A file can't be written or read, though the sandbox is well."""


@dataclass(frozen=True, slots=True)
class CommandResult:
    exit_code: int
    """As a shell gives it: 128 and the number for a signal, 127 for no such program."""
    stdout: bytes = b""
    stderr: bytes = b""
    is_truncated: bool = False
    """Whether a stream was longer than `MAX_OUTPUT_BYTES`, and so lost its beginning."""
    exceeded: ResourceLimit | None = None
    """The limit for which it was killed. One that only makes a call fail is not named here."""


class Sandbox(ABC):
    """Files last as long as it does, and processes as long as their command. It runs one
    command at a time, in its scratch folder."""

    @abstractmethod
    async def exec(
        self, command: Sequence[str], timeout_s: float, stdin: bytes = b""
    ) -> CommandResult:
        """The command reads `stdin` and then its end. No other process in the sandbox is left
        with a copy. Whatever the command does, this returns; `SandboxError` is for the rest."""

    @abstractmethod
    async def close(self) -> None:
        """Ends every process and drops every file. It may be called twice."""

    # Through commands, so that a link that the code left behind can't lead outside.

    async def write_file(self, path: str, content: bytes) -> None:
        script = 'case "$1" in */*) mkdir -p -- "${1%/*}/";; esac && exec cat > "$1"'
        await self._file_command(script, path, content)

    async def read_file(self, path: str) -> bytes:
        script = '[ -f "$1" ] || { echo "no such file" >&2; exit 1; }; exec cat < "$1"'
        return await self._file_command(script, path)

    async def _file_command(self, script: str, path: str, stdin: bytes = b"") -> bytes:
        result = await self.exec(["sh", "-c", script, "sh", path], FILE_DEADLINE_S, stdin)
        if result.is_truncated:
            raise SandboxFileError(f"{path}: is larger than {MAX_OUTPUT_BYTES // 2**20} MiB")
        if result.exit_code:
            reason = result.stderr.decode(errors="replace").strip()[-200:]
            raise SandboxFileError(f"{path}: {reason or f'exit code {result.exit_code}'}")
        return result.stdout


class SandboxBackend(Protocol):
    async def start(self) -> None:
        """Raises `InputError`, with the remedy, if it can't work here."""

    async def open(self) -> Sandbox: ...

    async def close(self) -> None:
        """Also ends the sandboxes that are still open."""

    @property
    def caveats(self) -> Sequence[str]:
        """After `start`: what it can't enforce here, as sentences."""


def last_line(output: bytes) -> str:
    return output[-2000:].decode(errors="replace").strip().rpartition("\n")[2]


def command_environment(scratch: str) -> dict[str, str]:
    """A verdict should not depend on the order of a set, nor on the number of cores."""
    threads = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    return dict.fromkeys(threads, "1") | {
        "HOME": scratch,
        "TMPDIR": scratch,
        "PYTHONHASHSEED": "0",
        "PYTHONUTF8": "1",
    }


class OutputTail:
    """The end of a stream."""

    def __init__(self) -> None:
        self._kept = bytearray()
        self.is_truncated = False

    def add(self, chunk: bytes) -> None:
        self._kept += chunk
        if len(self._kept) > MAX_OUTPUT_BYTES:
            del self._kept[:-MAX_OUTPUT_BYTES]
            self.is_truncated = True

    def __bytes__(self) -> bytes:
        return bytes(self._kept)
