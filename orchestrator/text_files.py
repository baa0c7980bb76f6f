"""Opens the text files that users hand in, and writes those that they ask for."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from orchestrator.errors import InputError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, or UTF-16 with a byte order mark, with any line ending."""
    try:
        with path.open("rb") as raw:
            is_utf16 = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(raw, "utf-16" if is_utf16 else "utf-8-sig") as text:
                yield text
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 text; save it again as UTF-8") from None


def write_new(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError as error:
        raise InputError(f"{error.filename} already exists; move it, or choose another") from None
    except OSError as error:
        raise InputError(f"can't write {path}: {error.strerror}") from None
