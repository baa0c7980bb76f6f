"""Moves files into and out of sandboxes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from orchestrator.errors import GraderError, InputError, did_you_mean_file
from orchestrator.sandbox.protocol import (
    FILE_DEADLINE_S,
    MAX_OUTPUT_BYTES,
    Sandbox,
    SandboxFileError,
    last_line,
)

Files = Mapping[str, bytes]

NOT_THERE = 3
# Inside the sandbox, so that it can reach nothing that the model's commands could not.
READ_OUTPUT = (
    f'[ -e "$1" ] || [ -L "$1" ] || exit {NOT_THERE}; '
    '[ -f "$1" ] && [ ! -L "$1" ] || { echo "is not a regular file" >&2; exit 1; }; exec cat < "$1"'
)


def load(paths: Sequence[str]) -> Files:
    """The config's files, by their names."""
    files = {}
    for path in map(Path, paths):
        try:
            files[path.name] = path.read_bytes()
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}{did_you_mean_file(path)}") from None
    return files


async def put(sandbox: Sandbox, files: Files) -> None:
    """One that starts with `#!` is made executable."""
    for path, content in files.items():
        await sandbox.write_file(path, content)
    if programs := [f"./{path}" for path, content in files.items() if content.startswith(b"#!")]:
        run = await sandbox.exec(["chmod", "+x", *programs], FILE_DEADLINE_S)
        if run.exit_code:
            raise SandboxFileError(f"chmod: {last_line(run.stderr) or run.exit_code}")


async def put_given(sandbox: Sandbox, shared: Files, own: Mapping[str, str]) -> None:
    """The config's files and the row's. It is never the model's fault if they don't fit."""
    try:
        await put(sandbox, {**shared, **{path: text.encode() for path, text in own.items()}})
    except SandboxFileError as error:
        raise GraderError(f"{error}; if the files don't fit, raise sandbox.disk_mb") from None


async def take_outputs(sandbox: Sandbox, paths: Sequence[str]) -> Files:
    """Those that exist. Raises `SandboxFileError` for one that is no plain file of a fair size."""
    files, room = {}, MAX_OUTPUT_BYTES
    for path in paths:
        run = await sandbox.exec(["sh", "-c", READ_OUTPUT, "sh", path], FILE_DEADLINE_S)
        if run.exit_code == NOT_THERE:
            continue
        room -= len(run.stdout)
        if run.is_truncated or room < 0:
            raise SandboxFileError(f"{path}: the outputs exceed {MAX_OUTPUT_BYTES // 2**20} MiB")
        if run.exit_code:
            reason = last_line(run.stderr) or f"can't be read (exit code {run.exit_code})"
            raise SandboxFileError(f"{path}: {reason:.200}")
        files[path] = run.stdout
    return files
