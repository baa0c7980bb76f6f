"""Draws flat shapes, for the environments that make their own pictures.

A task is known by its image's hash, so a picture's file must be the same on every machine. It is
therefore drawn in whole numbers, and written as a run-length BMP: the bytes of a PNG would depend
on the machine's zlib."""

import hashlib
import math
import re
import struct
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

from orchestrator.records import Image

COLORS = {
    "white": (255, 255, 255),
    "gray": (200, 200, 200),
    "black": (0, 0, 0),
    "red": (220, 30, 30),
    "green": (30, 160, 50),
    "blue": (30, 70, 220),
    "yellow": (245, 210, 20),
    "purple": (140, 40, 180),
    "brown": (150, 90, 30),
}
INDICES = {name: bytes([index]) for index, name in enumerate(COLORS)}
PALETTE = b"".join(bytes((blue, green, red, 0)) for red, green, blue in COLORS.values())
RUN = re.compile(rb"(.)\1{0,254}", re.DOTALL)
END_OF_ROW, END_OF_PICTURE = b"\0\0", b"\0\1"

Form = Literal["circle", "square", "triangle"]


class Shape(NamedTuple):
    form: Form
    color: str
    x: int
    """This and `y` are its center, in pixels from the top left corner."""
    y: int
    radius: int

    def half_width(self, below_center: int) -> int:
        if self.form == "circle":
            return math.isqrt(self.radius**2 - below_center**2)
        return self.radius if self.form == "square" else (self.radius + below_center) // 2


def draw(side: int, shapes: Iterable[Shape], background: str = "white") -> Image:
    """A square picture, which the shapes must lie within. Each covers those before it."""
    rows = [bytearray(INDICES[background] * side) for _ in range(side)]
    for shape in shapes:
        color = INDICES[shape.color]
        for offset in range(-shape.radius, shape.radius + 1):
            half = shape.half_width(offset)
            rows[shape.y + offset][shape.x - half : shape.x + half + 1] = color * (2 * half + 1)
    content = _bmp(rows)
    return Image(hashlib.sha256(content).hexdigest(), "image/bmp", side, side, content)


def _bmp(rows: list[bytearray]) -> bytes:
    runs = b"".join(_runs(bytes(row)) for row in reversed(rows)) + END_OF_PICTURE
    # Its own size, the picture's, one plane of 8 bits in runs, no resolution, and the colors.
    header = struct.pack(
        "<3i2h2i8xi4x", 40, len(rows[0]), len(rows), 1, 8, 1, len(runs), len(COLORS)
    )
    start = 14 + len(header) + len(PALETTE)
    return struct.pack("<2si4xi", b"BM", start + len(runs), start) + header + PALETTE + runs


@lru_cache(maxsize=256)
def _runs(row: bytes) -> bytes:
    return b"".join(bytes([len(run[0])]) + run[1] for run in RUN.finditer(row)) + END_OF_ROW
