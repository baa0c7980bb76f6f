"""Turns a picture in any of Pillow's modes into the upright RGB one that a person would see."""

import math
from contextlib import suppress
from io import BytesIO
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    import PIL.Image

EXIF_ORIENTATION = 0x0112
TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
"""`ImageOps.exif_transpose` also rewrites the other tags, and fails if one of them is damaged."""


def as_seen(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """A new picture, without metadata. The profile of an RGB picture is not applied, since neither
    transformers nor vLLM will apply it when the model is used."""
    import PIL.Image

    picture.load()
    seen = _in_eight_bits(picture)
    if seen.has_transparency_data:
        white = PIL.Image.new("RGBA", seen.size, "white")
        seen = PIL.Image.alpha_composite(white, seen.convert("RGBA"))
    seen = seen.convert("RGB")
    if turn := TURNS.get(orientation(picture)):
        seen = seen.transpose(PIL.Image.Transpose[turn])
    seen.info = {}
    return seen


def orientation(picture: "PIL.Image.Image") -> int:
    """As EXIF numbers it: 1 is upright, and from 5 on the picture lies on its side."""
    with suppress(Exception):  # viewers, too, show a picture whose EXIF is damaged
        if (found := picture.getexif().get(EXIF_ORIENTATION)) in TURNS:
            return int(found)
    return 1


def _in_eight_bits(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """Pillow's own conversion clips at 255, which turns most such pictures white."""
    if picture.mode == "CMYK":
        return _through_profile(picture)
    if picture.mode not in ("I", "F") and not picture.mode.startswith("I;16"):
        return picture
    levels = picture if picture.mode == "F" else picture.convert("I")
    black, white = _range_of(levels) if levels.mode == picture.mode else (0, 2**16 - 1)
    grey = levels.convert("F").point(lambda v: (v - black) * (255 / (white - black)) + 0.5)
    grey = grey.convert("L")
    grey.info = {}
    if isinstance(clear := picture.info.get("transparency"), int) and levels.mode == "I":
        grey.putalpha(levels.point([255 * (level != clear) for level in range(2**16)], "L"))
    return grey


def _range_of(levels: "PIL.Image.Image") -> tuple[float, float]:
    """These modes do not say what is white, so it is the first usual value that fits."""
    low, high = cast(tuple[float, float], levels.getextrema())
    usual = (1, 255, 2**16 - 1)[levels.mode == "I" :]
    if low >= 0 and (white := next((each for each in usual if high <= each), None)):
        return 0, white
    return (low, high) if math.isfinite(high - low) and high > low else (0, 1)


def _through_profile(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """Amounts of ink mean a colour only with their profile."""
    if profile := picture.info.get("icc_profile"):
        with suppress(Exception):  # the profile is damaged, or Pillow was built without LittleCMS
            from PIL import ImageCms

            own, srgb = ImageCms.ImageCmsProfile(BytesIO(profile)), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(picture, own, srgb, outputMode="RGB") or picture
    return picture
