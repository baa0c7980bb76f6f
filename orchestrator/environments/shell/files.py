"""Moves files into sandboxes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from orchestrator.errors import GraderError, InputError, did_you_mean_file
from orchestrator.sandbox.protocol import FILE_DEADLINE_S, Sandbox, SandboxFileError, last_line

Files = Mapping[str, bytes]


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
