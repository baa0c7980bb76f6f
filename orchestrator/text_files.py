"""Opens the text files that users hand in, and writes those that they ask for."""

import errno
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from json import detect_encoding
from pathlib import Path
from typing import TextIO

from orchestrator.errors import InputError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens UTF-8 or UTF-16 text, with any line ending."""
    try:
        with path.open("rb") as raw, io.TextIOWrapper(raw, detect_encoding(raw.peek(4))) as text:
            yield text
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 text; save it again as UTF-8") from None


def write_new_file(path: Path, text: str) -> None:
    try:
        create_files({path: text.encode(errors="backslashreplace")})
    except FileExistsError as error:
        taken = error.filename2 or error.filename
        raise InputError(f"{taken} already exists; move it, or choose another") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def create_files(contents: Mapping[Path, bytes]) -> None:
    """Writes all of the files completely, or leaves nothing behind. Never overwrites a file."""
    with ExitStack() as undo:
        for path, content in contents.items():
            for folder in reversed(path.parents):
                if not folder.is_dir():
                    folder.mkdir()
                    undo.callback(_remove_if_empty, folder)
            _create(path, content)
            undo.callback(path.unlink, missing_ok=True)
        undo.pop_all()


def _create(path: Path, content: bytes) -> None:
    with new_file(path) as draft:
        draft.write_bytes(content)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields an empty file, which appears at `path` when the block ends. Raises `FileExistsError`
    if that name is taken."""
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
    draft = path.parent / f".rlrun-{os.urandom(4).hex()}.partial"
    try:
        with draft.open("xb") as file:
            yield draft
            os.fsync(file.fileno())
        try:
            path.hardlink_to(draft)  # unlike a rename, it fails if the name has been taken since
        except FileExistsError:
            raise
        except OSError:  # some file systems have no links
            draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
