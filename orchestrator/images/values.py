"""Finds the file in the values and content parts by which people give an image."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote

from orchestrator.errors import did_you_mean_file
from orchestrator.images.files import (
    ImageError,
    data_url_content,
    decode_base64,
    encode_png,
    read_image,
)
from orchestrator.images.formats import SUFFIX, media_type_of, starts_as_image
from orchestrator.records import Image

IMAGE_PARTS = ("image", "image_url", "input_image")
CONTENT_KEYS = ("bytes", "base64", "data", "image", "image_url", "source", "url", "path", "src")
"""Where a part or an object has its image. `datasets` has `bytes`, and beside them a mere name."""
URL = re.compile(r"\s*([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
FILE_URL = re.compile(r"\s*file://(localhost(?=/))?", re.IGNORECASE)
BASE64 = re.compile(r"[\w+/\s-]{24,}=*\s*", re.ASCII)
MAX_PATH_CHARACTERS = 4096
MAX_WRAPPERS = 3


def is_pil_image(value: object) -> bool:
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS


def parts_of(message: object) -> list[Any]:
    """The content of a message as somebody wrote it, which may be a text or a single part."""
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list) else [] if content is None else [content]


def image_parts(message: object) -> list[dict[str, Any]]:
    return list(filter(is_image_part, parts_of(message)))


def is_placeholder(part: object) -> bool:
    """Whether it is an image part that leaves its image to a column, as in TRL."""
    return is_image_part(part) and unwrapped(part) is None


def image_of_part(part: Mapping[str, Any], folders: Sequence[Path] = ()) -> Image:
    if is_placeholder(part):
        raise ImageError(
            "the part has no image; give it one as a `data:` URL"
            if part.get("file_id") is None
            else "a `file_id` cannot be looked up; give the image as a `data:` URL"
        )
    return image_from(part, folders)


def image_from(value: Any, folders: Sequence[Path] = ()) -> Image:
    """A path is looked for in the `folders`. Without any, no file may be named."""
    found = image_source(value, folders)
    return found if isinstance(found, Image) else read_image(found)


def image_source(value: Any, folders: Sequence[Path] = ()) -> Image | bytes | Path:
    match found := unwrapped(value):
        case Image():
            return found
        case bytes() | bytearray() | memoryview():
            return bytes(found)
        case str() if (content := _inline_content(found)) is not None:
            return content
        case str() if (url := URL.match(found)) and url[1].lower() != "file":
            fix = "download it, and give its path" if folders else "give it as a `data:` URL"
            raise ImageError(f"the image is a URL ({url[1]}), and rlrun fetches no URL; {fix}")
        case str() | os.PathLike() if folders:
            return _located(os.fsdecode(found), folders)
        case str() | os.PathLike():
            raise ImageError("the image must be a `data:` URL in Base64; no file is read for it")
    if is_pil_image(found):
        return encode_png(found)
    forms = "a path, bytes or a `data:` URL" if folders else "a `data:` URL in Base64"
    raise ImageError(f"an image must be {forms}, not {value!r:.60}")


def unwrapped(value: Any) -> Any:
    """What a part or an object holds as its image, or None."""
    for _ in range(MAX_WRAPPERS):
        if isinstance(value, Mapping):
            held = (value.get(key) for key in CONTENT_KEYS)
            value = next((each for each in held if not _is_blank(each)), None)
    return value


def _is_blank(value: object) -> bool:
    """Arrow gives each object the keys of all the others, as nulls."""
    if isinstance(value, Mapping):
        return all(each is None for each in value.values())
    return value is None or (isinstance(value, str | bytes) and not value)


def is_url(value: Any) -> bool:
    return isinstance(found := unwrapped(value), str) and bool(URL.match(found))


def is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(SUFFIX.fullmatch(value[value.rfind(".") :].strip()))


def looks_like_image(value: Any, folders: Sequence[Path] = ()) -> bool:
    """Tells an image, even a missing one, from a caption or the name of a container's image."""
    found = unwrapped(value)
    if not isinstance(found, str):
        return isinstance(found, Image | bytes) or is_pil_image(found)
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:
        return True
    if (
        found[:11].lower() == "data:image/"
        or media_type_of(found[:32].encode(errors="replace"))
        or _is_encoded_image(found)
    ):
        return True
    if len(found) > MAX_PATH_CHARACTERS or "\n" in found.strip() or "\0" in found:
        return False
    if url := URL.match(found):
        return url[1].lower() in ("http", "https", "file", "s3", "gs", "hf")
    if is_path(found):
        return True
    with suppress(OSError):
        if path := next(filter(os.path.isfile, _places(found, folders)), None):
            with path.open("rb") as file:
                return starts_as_image(file.read(1024))
    return False


def is_at_hand(value: Any, folders: Sequence[Path]) -> bool:
    """Whether an image is more than a URL, or the name of a file that is not there."""
    if not isinstance(found := unwrapped(value), str) or not (is_url(found) or is_path(found)):
        return True
    return any(map(os.path.lexists, _places(found, folders)))


def _inline_content(text: str) -> bytes | None:
    if text[:5].lower() == "data:":
        return data_url_content(text)
    if starts_as_image(text[:600].encode(errors="replace")):
        return text.encode(errors="replace")  # a row keeps bytes that are valid UTF-8 as text
    is_long = len(text) > MAX_PATH_CHARACTERS
    return decode_base64(text) if is_long or _is_encoded_image(text) else None


def _is_encoded_image(text: str) -> bool:
    if not BASE64.fullmatch(text[:200]):
        return False
    start = "".join(text[:48].split()).rstrip("=")[:24]
    return len(start) == 24 and starts_as_image(decode_base64(start))


def _places(name: str, folders: Sequence[Path]) -> list[Path]:
    if scheme := FILE_URL.match(name):
        spellings = [name[scheme.end() :], unquote(name[scheme.end() :])]
    else:
        spellings = [name, name.strip().replace("\\", "/")]
    if not name.isascii():  # macOS writes an accent as a character of its own
        spellings += [normalize(form, spellings[1]) for form in ("NFC", "NFD")]
    return [
        folder / os.path.expanduser(each)  # noqa: PTH111 (never raises)
        for folder in folders
        for each in spellings
    ]


def _located(name: str, folders: Sequence[Path]) -> Path:
    if found := next(filter(os.path.lexists, paths := _places(name, folders)), None):
        return found.absolute()
    missing = paths[1]
    raise ImageError(f"the image {missing!s:.300} does not exist{did_you_mean_file(missing)}")
