"""The interfaces of a sandbox and its backend, and what all backends share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import Literal, Protocol

from orchestrator.errors import InputError
from orchestrator.sandbox.supervision import MAX_OUTPUT_BYTES

FILE_DEADLINE_S = 30.0
PYTHON = "python"
"""As the first word of a command, this stands for the backend's interpreter."""

OWN_IMPORT = re.compile(r"(?m)^from orchestrator\.\S+ import (?:\([^)]*\)|.*)")

ResourceLimit = Literal["time", "memory", "processes", "disk"]


@dataclass(frozen=True, slots=True)
class CommandResult:
    exit_code: int
    """As a shell reports it: 128 plus the number of a signal, or 127 for a missing program."""
    stdout: bytes = b""
    stderr: bytes = b""
    is_truncated: bool = False
    """Whether a stream was longer than `MAX_OUTPUT_BYTES`, and so lost its beginning."""
    exceeded: ResourceLimit | None = None
    """The limit at which it was killed. A limit that only makes a system call fail is not named."""
    duration_s: float = field(default=0.0, compare=False)
    """Without any wait for its turn. Only the sandboxes of `SandboxPool.lasting` measure it."""


class Sandbox(ABC):
    """Runs one command at a time, in its scratch folder.

    Files last as long as the sandbox, and processes only as long as their command.
    """

    @abstractmethod
    async def exec(
        self, command: Sequence[str], timeout_s: float, stdin: bytes = b""
    ) -> CommandResult:
        """Runs a command. No other process in the sandbox can read its `stdin`.

        Whatever the command does, this returns a result. It raises `SandboxError` only if the
        sandbox itself fails.
        """

    @abstractmethod
    async def close(self) -> None:
        """Kills every process and deletes every file. It may be called twice."""

    async def switch(self, user: str | None, has_network: bool) -> None:
        """From now on, runs commands on the same files as this user, with or without a network.
        None is the image's own user."""
        raise InputError(
            "only a writable `container` or `prime` sandbox can change its user or network"
        )

    # Files go through commands, so that a symbolic link cannot lead outside the sandbox.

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
    """It is made from a config with the spec's image and limits, the hidden files and the spec."""

    async def build(self) -> None:
        """Builds or fetches what `start` needs, unless that is cached. The pool sets no deadline
        for this. Raises `InputError` with the reason if it fails."""

    async def start(self) -> None:
        """Raises `InputError`, saying how to fix it, if the backend cannot work here."""

    async def open(self) -> Sandbox: ...

    async def close(self) -> None:
        """Also closes the sandboxes that are still open."""

    @property
    def caveats(self) -> Sequence[str]:
        """Warnings about the limits that it cannot enforce here. Known after `start`."""


class SandboxError(Exception):
    """The sandbox itself failed. This says nothing about the code that ran in it."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind
        """A short label by which `rlrun burst` counts failures."""

    def __reduce__(self) -> tuple[type["SandboxError"], tuple[str, str]]:
        return type(self), (self.kind, str(self))


class SandboxFileError(Exception):
    """A file cannot be written or read, although the sandbox works."""


class TrustedSource(str):
    """rlrun's own Python source, for `python -c`. A backend may compile it outside the sandbox."""


class StdlibSource(TrustedSource):
    """Trusted source that needs only the standard library. A container runs it on rlrun's own
    Python, since the image may have none, or one that an earlier command has changed."""


class PreloadableSource(TrustedSource):
    """Trusted source that only defines things, and starts its work on its last line. A backend may
    run the definitions once for all sandboxes, so they must hold no secret."""


def last_line(output: bytes) -> str:
    return output[-2000:].decode(errors="replace").strip().rpartition("\n")[2]


def command_environment(scratch: str) -> dict[str, str]:
    """Variables that keep a reward from depending on hash order or on the number of cores."""
    threads = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    return dict.fromkeys(threads, "1") | {
        "HOME": scratch,
        "TMPDIR": scratch,
        "PYTHONHASHSEED": "0",
        "PYTHONUTF8": "1",
    }


@cache
def standalone_source(*modules: str) -> TrustedSource:
    """Joins modules into one program for a sandbox, where rlrun cannot be imported.

    The modules then share one namespace, so their imports of each other are dropped.
    """
    texts = []
    for module in modules:
        package, _, name = module.rpartition(".")
        texts.append(resources.files(package).joinpath(f"{name}.py").read_text("utf-8"))
    return TrustedSource(OWN_IMPORT.sub("", "\n".join(texts)))
