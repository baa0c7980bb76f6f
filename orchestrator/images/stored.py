"""Writes a PIL image in the form that `datasets` stores one in, with its bytes as Base64."""

import base64
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.images.files import encode_png
from orchestrator.images.formats import FORMATS

if TYPE_CHECKING:
    import PIL.Image


def stored_form(picture: "PIL.Image.Image") -> dict[str, Any]:
    """A picture whose pixels were never touched keeps its file, which is the smaller."""
    from orchestrator.images.lazy_picture import StoredPicture

    if isinstance(picture, StoredPicture) and picture.unread:
        return picture.stored
    content = _unread_file(picture) or encode_png(picture)
    return {"bytes": base64.b64encode(content).decode(), "path": None}


def _unread_file(picture: "PIL.Image.Image") -> bytes | None:
    is_unread = getattr(picture, "tile", None) and not picture.tell()
    if is_unread and picture.format in FORMATS and (name := getattr(picture, "filename", "")):
        with suppress(OSError):
            return Path(os.fsdecode(name)).read_bytes()
    return None
