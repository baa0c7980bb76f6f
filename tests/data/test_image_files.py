"""Image files as people have them give the pixels that a person would see."""

import base64
import os
import struct
import zlib
from io import BytesIO
from random import Random

import pytest

from orchestrator.images.files import ImageError, data_url, identify_image, pixels, read_image

PIL = pytest.importorskip("PIL.Image")
ImageOps = pytest.importorskip("PIL.ImageOps")

WHITE, RED = (255, 255, 255), (255, 0, 0)
NOISE = PIL.frombytes("RGB", (24, 16), Random(0).randbytes(24 * 16 * 3))


def saved(picture, kind, **options):
    picture.save(buffer := BytesIO(), kind, **options)
    return buffer.getvalue()


def flat(mode, colour, kind="PNG", **options):
    return saved(PIL.new(mode, (4, 4), colour), kind, **options)


def exif(orientation=1):
    tags = PIL.Exif()
    tags[0x0112], tags[0x010F] = orientation, "private"
    return tags


def sent(image):
    return base64.b64decode(data_url(image).partition(",")[2])


def with_size(png, width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (flat("RGBA", (0, 0, 0, 0)), WHITE),
        (flat("RGBA", (255, 0, 0, 255), "WEBP", lossless=True), RED),
        (flat("LA", (0, 51)), (204, 204, 204)),
        (flat("P", RED, transparency=0), WHITE),
        (flat("P", RED, "GIF", transparency=0), WHITE),
        (flat("RGB", RED, transparency=RED), WHITE),
        (flat("L", 9, transparency=9), WHITE),
        (flat("1", 1), WHITE),
        (flat("I;16", 100 * 257), (100, 100, 100)),
        (flat("I;16", 300, transparency=300), WHITE),
        (flat("I", 100 * 257, "TIFF"), (100, 100, 100)),
        (flat("F", 0.2, "TIFF"), (51, 51, 51)),
        (flat("CMYK", (0, 255, 255, 0), "JPEG"), RED),
        (flat("CMYK", (0, 255, 255, 0), "JPEG", icc_profile=b"damaged"), RED),
        (flat("RGB", RED, "BMP"), RED),
        *((flat("RGB", RED, kind, save_all=True, append_images=[PIL.new("RGB", (4, 4))]), RED) for kind in ("GIF", "PNG", "MPO", "TIFF")),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else None,
)  # fmt: skip
def test_each_mode_gives_its_colour_here_and_to_other_programs(content, colour):
    image = read_image(content)
    assert pixels(image).getpixel((1, 1)) == pytest.approx(colour, abs=1)
    assert PIL.open(BytesIO(sent(image))).convert("RGB").tobytes() == pixels(image).tobytes()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_picture_is_turned_upright_and_sent_without_its_metadata(kind):
    for orientation in range(1, 9):
        image = read_image(content := saved(NOISE, kind, exif=exif(orientation)))
        upright = ImageOps.exif_transpose(PIL.open(BytesIO(content)))
        assert (image.width, image.height) == ((16, 24) if orientation > 4 else (24, 16))
        assert pixels(image).tobytes() == upright.tobytes()
        assert PIL.open(BytesIO(sent(image))).tobytes() == upright.tobytes()
        assert b"private" in content
        assert b"private" not in sent(image)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_a_plain_photo_is_sent_without_being_compressed_again(options):
    marked = saved(NOISE, "JPEG", exif=exif(), comment="private", icc_profile=b"x", **options)
    assert sent(read_image(marked + b"a video")) == saved(NOISE, "JPEG", **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is an empty file"),
        (b"<html>", "is not a PNG, JPEG"),
        (b"version https://git-lfs", "git lfs pull"),
        (b"\0\0\0\x18ftypheic", "format HEIC"),
        (b"\0\0\0\x1cftypavif", "format AVIF"),
        (b'<?xml version="1.0"?>\n<svg>', "format SVG"),
        *((saved(NOISE, kind)[:-60], "is damaged") for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")),
        (with_size(flat("L", 0), 9_000, 9_000), "over 64,000,000 pixels"),
        (with_size(flat("L", 0), 10_000, 10_000), "over 64,000,000 pixels"),
        (with_size(flat("L", 0), 90_000, 90_000), "over 64,000,000 pixels"),
        (saved(PIL.new("L", (201, 1)), "PNG"), "201 by 1 pixels"),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else None,
)  # fmt: skip
@pytest.mark.filterwarnings("ignore:Image size")
def test_a_file_that_cannot_be_used_is_named(tmp_path, content, message):
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(ImageError, match=f"a.png .*{message}"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize("read", [read_image, identify_image])
def test_a_pipe_or_a_huge_file_is_not_read_to_its_end(tmp_path, read):
    os.mkfifo(tmp_path / "pipe.png")
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(2**32)
    for name, message in (("pipe.png", "a pipe"), ("huge.png", "over 32 MiB")):
        with pytest.raises(ImageError, match=message):
            read(tmp_path / name)
