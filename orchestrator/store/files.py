"""Atomic file writes, which a reader never sees half done, even after a power cut."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.redaction import redact, redact_data

DRAFTS = ".*.partial"

# Libraries in Rust and C++ pass on only the message, without the error number.
DISK_FULL = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))


@contextmanager
def atomically(path: Path, is_shared: bool = False) -> Iterator[Path]:
    """Yields a temporary path for a file or a folder, which is renamed to `path` once it is
    complete. Set `is_shared` if another process may be writing the same `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft(f"{path.name}.{os.urandom(4).hex()}" if is_shared else path.name, path.parent)
    _delete(draft)
    try:
        yield draft
        for part in (*draft.rglob("*"), draft):
            _sync(part)
        if path.is_dir() and draft.is_dir():
            remove(path)
        draft.replace(path)
        _sync(path.parent)
    finally:
        _delete(draft)


def remove(path: Path) -> None:
    """A folder is renamed first, so that nobody finds it half deleted."""
    if path.is_dir() and not path.is_symlink():
        aside = _draft(f"{path.name}.old", path.parent)
        _delete(aside)
        path = path.rename(aside)
    _delete(path)


def write_text(path: Path, text: str, is_shared: bool = False) -> None:
    with atomically(path, is_shared) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def copy(source: Path, target: Path) -> None:
    with atomically(target) as draft:
        shutil.copyfile(source, draft)


def link_tree(source: Path, target: Path) -> None:
    """Copies a folder, but hard-links the weights, which are never modified in place. A folder
    that is missing is passed over."""

    def link_or_copy(file: str, new: str) -> None:
        beat()
        with suppress(OSError):
            if file.endswith(".safetensors"):
                os.link(file, new)
                return
        shutil.copy(file, new)

    if source.is_dir():
        with atomically(target) as draft:
            shutil.copytree(source, draft, copy_function=link_or_copy)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_text(value))


def write_status(path: Path, record: dict[str, Any]) -> None:
    """Replaces the record of a run or a sweep, in which `error` may say why it failed.

    A full disk has no room for a second file. A failure is then written over the old record,
    without indentation and with only the start of its cause, so that it fits in the same space.
    That cannot work on a file system that copies on every write, such as Btrfs or ZFS.
    """
    if error := record.get("error"):
        record = record | {"error": redact(error)}
    try:
        write_json(path, record)
    except OSError:
        if record.get("status") not in ("failed", "interrupted"):
            raise
        brief = record | {"error": error and record["error"].partition(";")[0][:100]}
        _overwrite(path, json.dumps(brief, separators=(",", ":")).encode())


def json_text(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def write_lines(path: Path, values: Iterable[Any]) -> None:
    """Writes a JSON Lines file, with secrets redacted."""
    with atomically(path) as draft, draft.open("w") as file:
        file.writelines(map(_line, values))


def fields_of(record: Any) -> dict[str, Any]:
    """Unlike `asdict`, it doesn't copy every token of a rollout."""
    return {
        field.name: getattr(record, field.name)
        for field in fields(record)
        if (is_saved := field.metadata.get("is_saved", True))
        and (is_saved != "unless empty" or getattr(record, field.name))
    }


def append_line(path: Path, value: Any) -> None:
    """Appends a JSON line, with secrets redacted, and syncs it to disk."""
    with path.open("ab") as file:
        drop_torn_line(path)
        file.write(_line(value).encode())
        file.flush()
        os.fsync(file.fileno())


def drop_torn_line(path: Path) -> None:
    """Removes a last line that a killed writer left unfinished."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if file.seek(0, os.SEEK_END) and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
            os.truncate(path, path.read_bytes().rfind(b"\n") + 1)


def read_lines(path: Path) -> Iterator[Any]:
    """Skips a last line that a killed writer left unfinished."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                if line.endswith(b"\n"):
                    yield json.loads(line)
            except ValueError:
                raise InputError(f"{path}:{number}: this line is damaged; remove it") from None


def sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as content:
        while chunk := content.read(2**22):
            digest.update(chunk)
            beat()
    return digest.hexdigest()


def checksums(folder: Path, pattern: str = "*") -> dict[str, str]:
    found = sorted(file for file in folder.rglob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix(): sha256(file) for file in found}


def find_damage(folder: Path, expected: dict[str, str]) -> str | None:
    """Describes the first file that is missing or does not match its checksum, if there is one."""
    for name, checksum in expected.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if sha256(folder / name) != checksum:
            return f"{name} does not match its checksum"
    return None


@contextmanager
def explaining_write_errors(folder: Path) -> Iterator[None]:
    """Turns an `OSError` into an `InputError`, for writes that come before any job."""
    try:
        yield
    except OSError as error:
        advice = "; the disk is full, so free some space" * (error.strerror in DISK_FULL)
        raise InputError(f"cannot write in {folder}: {error.strerror}{advice}") from None


def _overwrite(path: Path, content: bytes) -> None:
    """Spaces after JSON are harmless, so the file stays valid whether or not it can grow."""
    with path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.write(b" " * (len(content) - size))
        file.seek(0)
        file.write(content.ljust(size))


def _draft(name: str, folder: Path) -> Path:
    return folder / DRAFTS.replace("*", name)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _line(value: Any) -> str:
    text = json.dumps(value, allow_nan=False, default=fields_of)
    if redact(text) != text:  # only its strings may change, and most lines have nothing to hide
        text = json.dumps(redact_data(json.loads(text)))
    return text + "\n"
