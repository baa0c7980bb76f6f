"""Pictures of one shade of red, by which a test can tell where each one went."""

import base64
import io

import PIL.Image

from orchestrator.images.files import pixels
from orchestrator.images.messages import pieces_of
from tests.loopback import Reply

CANNOT_SEE = Reply(400, {"error": {"message": "scripted is not a multimodal model"}})


def picture(red):
    return PIL.Image.new("RGB", (6, 4), (red, 0, 0))


def png(red):
    picture(red).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def encoded(red):
    return base64.b64encode(png(red)).decode()


def url(red):
    return f"data:image/png;base64,{encoded(red)}"


def red_of(data_url):
    data = base64.b64decode(data_url.partition(",")[2])
    return PIL.Image.open(io.BytesIO(data)).convert("RGB").getpixel((0, 0))[0]


def shown(message):
    """A message's texts, with each image's shade in its place."""
    return [p if isinstance(p, str) else pixels(p).getpixel((0, 0))[0] for p in pieces_of(message)]


def sent_reds(messages):
    """The shades of the images in a request to an endpoint."""
    parts = (p for each in messages if isinstance(each["content"], list) for p in each["content"])
    return [red_of(part["image_url"]["url"]) for part in parts if part["type"] == "image_url"]
