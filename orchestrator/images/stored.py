"""Images in the form that `datasets` stores them in, `{"bytes": ..., "path": ...}`, as users' code
is given them and returns them."""

import base64
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.images.files import MAX_BYTES, encode_png, pixels
from orchestrator.images.formats import FORMATS
from orchestrator.images.values import image_from

if TYPE_CHECKING:
    import PIL.Image


class StoredPicture(dict[str, Any]):
    """Code written for `datasets` expects a PIL image, and code written for the Parquet file
    expects this dict. It serves as both, and is decoded only if it is used as a picture."""

    def __init__(self, stored: dict[str, Any], folders: Sequence[Path]) -> None:
        super().__init__(stored)
        self._folders = folders
        self._picture: PIL.Image.Image | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("__array_interface__", "_new", "_im"):
            raise AttributeError(name)
        return getattr(self.picture(), name)

    def copy(self) -> Any:
        return self.picture().copy()

    def picture(self) -> "PIL.Image.Image":
        if self._picture is None:
            self._picture = self._original()
        return self._picture

    def as_stored(self) -> dict[str, Any]:
        """The file as it was, unless the picture has been changed in place, as by `thumbnail`."""
        if self._picture is None or self._picture == self._original():
            return dict(self)
        return stored_form(self._picture)

    def _original(self) -> "PIL.Image.Image":
        return pixels(image_from(dict(self), self._folders))


def with_stored_pictures(value: Any, folders: Sequence[Path]) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [with_stored_pictures(each, folders) for each in value]
    is_stored = isinstance(value, dict) and value.keys() == {"bytes", "path"}
    return StoredPicture(value, folders) if is_stored else value


def stored_form(picture: "PIL.Image.Image") -> dict[str, Any]:
    """A picture that was opened and never touched keeps its file, which is the smaller."""
    name = getattr(picture, "filename", "")
    is_untouched = (
        getattr(picture, "tile", None) and picture.format in FORMATS and not picture.tell()
    )
    if name and is_untouched and os.path.isfile(name) and os.stat(name).st_size <= MAX_BYTES:  # noqa: PTH113, PTH116
        content = Path(os.fsdecode(name)).read_bytes()
    else:
        content = encode_png(picture)
    return {"bytes": base64.b64encode(content).decode(), "path": None}
