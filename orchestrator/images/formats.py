"""Tells image formats apart by their bytes, and takes the metadata out of a file."""

import re

FORMATS = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
}
"""How the files start, by Pillow's name for the format."""
OTHER_FORMATS = {
    "AVIF": rb"....ftypavi[fs]",
    "HEIC": rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\0\0\0\x0cjP  ",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<\?xml.{0,500}?)?<(!DOCTYPE )?svg",
    "PDF": rb"%PDF-",
}
SUFFIX = re.compile(r"\.(a?png|jpe?g|jfif|mpo|webp|gif|bmp|tiff?|avif|hei[cf]|jxl|jp2|svg)", re.I)

PNG_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
JPEG_END = 0xD9
JPEG_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}
"""Comments, and the application segments but for the two that say how colours are coded."""


def media_type_of(data: bytes) -> str | None:
    """None unless the data starts as a file in one of the `FORMATS` does."""
    return (name := _format_of(data, FORMATS)) and f"image/{name.lower()}"


def starts_as_image(data: bytes) -> bool:
    """Whether it is in any known format, even one that cannot be read."""
    return bool(_format_of(data, FORMATS | OTHER_FORMATS))


def why_unreadable(data: bytes) -> str:
    if not data:
        return "is an empty file"
    if data.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer; run `git lfs pull`"
    if name := _format_of(data, OTHER_FORMATS):
        return f"is in the format {name}, which is not read; convert it to PNG or JPEG"
    return "cannot be decoded: it is damaged, or is not a PNG, JPEG, WebP, GIF, BMP or TIFF file"


def without_metadata(data: bytes) -> bytes | None:
    """The same compressed pixels and nothing else, for a PNG or a JPEG file."""
    if (name := _format_of(data, FORMATS)) == "PNG":
        return _bare_png(data)
    return _bare_jpeg(data) if name == "JPEG" else None


def _format_of(data: bytes, formats: dict[str, bytes]) -> str | None:
    return next((name for name, start in formats.items() if re.match(start, data, re.S)), None)


def _bare_png(data: bytes) -> bytes | None:
    kept, start = [data[:8]], 8
    while kind := data[start + 4 : start + 8]:
        end = start + 12 + int.from_bytes(data[start : start + 4])
        if kind in PNG_PICTURE_CHUNKS:
            kept.append(data[start:end])
        if kind == b"IEND":
            return b"".join(kept)
        start = end
    return None


def _bare_jpeg(data: bytes) -> bytes | None:
    """It ends with the first picture. Cameras append others, and even videos."""
    kept, position = list[bytes](), 0
    while marker := JPEG_MARKER.search(data, position):
        if (kind := marker[0][1]) == JPEG_END:
            return b"".join([*kept, data[position : marker.end()]])
        end = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        kept.append(data[position : marker.start() if kind in JPEG_METADATA else end])
        position = end
    return None
