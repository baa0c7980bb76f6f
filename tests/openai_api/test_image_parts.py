"""Images on their way to an OpenAI-compatible endpoint."""

import asyncio
import base64
import random
from io import BytesIO

import pytest

from orchestrator.images.files import read_image
from orchestrator.images.messages import with_pieces
from orchestrator.inference.engine import ReplyError, SamplingParams
from orchestrator.openai_api.client import ConfigKeys, Endpoint, OpenAIClient
from orchestrator.openai_api.image_parts import with_image_parts
from orchestrator.rollout.chat_model import ChatRequest, estimate_tokens
from orchestrator.rollout.openai_model import OpenAIChatModel
from tests.loopback import Loopback, Reply, in_turn

Picture = pytest.importorskip("PIL.Image")

ANSWER = Reply(body={"choices": [{"message": {"content": "Red"}}]})
ORIENTATION, MAKER = 0x0112, 0x010F


def image_of(picture, kind="png", **options):
    picture.save(content := BytesIO(), kind, **options)
    return read_image(content.getvalue())


RED, BLUE = (image_of(Picture.new("RGB", (8, 4), colour)) for colour in ("red", "blue"))


def said(role, *pieces, **others):
    return with_pieces({"role": role, **others}, pieces)


def content_of(part):
    return base64.b64decode(part["image_url"]["url"].partition(";base64,")[2])


def shown(message):
    """With the colour of its first pixel for each image."""
    if isinstance(message["content"], str | None):
        return message["role"], message["content"]
    return message["role"], *(
        each.get("text") or Picture.open(BytesIO(content_of(each))).getpixel((0, 0))
        for each in message["content"]
    )


def sent(image, max_pixels=None):
    (message,) = with_image_parts([said("user", image)], max_pixels)
    return content_of(*message["content"])


def ask(server, *conversations):
    """Returns the model, and its reply or its error for each conversation."""
    endpoint = Endpoint(server.url, "m", None, 1, 60)
    model = OpenAIChatModel(OpenAIClient(endpoint, ConfigKeys(*"abcde")), "m")

    async def main():
        requests = (ChatRequest(each, SamplingParams(4)) for each in conversations)
        replies = [model.start_conversation(1000).reply(each) for each in requests]
        results = await asyncio.gather(*replies, return_exceptions=True)
        await model.close()
        return results

    return model, *asyncio.run(main())


def test_images_that_are_not_the_users_follow_in_a_message_of_the_users():
    calls = [{"id": name, "function": {"name": "look", "arguments": {}}} for name in "ab"]
    messages = [
        said("system", "Like ", RED),
        said("user", "Is it", BLUE, "?"),
        said("assistant", tool_calls=calls),
        said("tool", "Here: ", BLUE, tool_call_id="a"),
        said("tool", RED, tool_call_id="b"),
    ]
    with Loopback(in_turn(ANSWER)) as server:
        assert ask(server, messages)[1].content == "Red"
    red, blue = (255, 0, 0), (0, 0, 255)
    assert list(map(shown, server.requests[0].body["messages"])) == [
        ("system", "Like [image 1]"),
        ("user", "[image 1]", red, "Is it", blue, "?"),
        ("assistant", None),
        ("tool", "Here: [image 2]"),
        ("tool", "[image 3]"),
        ("user", "[image 2]", blue, "[image 3]", red),
    ]


def test_an_image_goes_upright_on_white_and_without_its_metadata():
    exif = Picture.Exif()
    exif.update({ORIENTATION: 6, MAKER: "a camera"})
    content = sent(image_of(Picture.new("RGB", (8, 4)), "jpeg", exif=exif))
    assert Picture.open(BytesIO(content)).size == (4, 8)
    assert b"a camera" not in content
    clear = image_of(Picture.new("RGBA", (2, 2)))
    assert Picture.open(BytesIO(sent(clear))).getpixel((0, 0)) == (255, 255, 255)


def test_a_large_photo_stays_a_jpeg_and_is_held_to_the_budget():
    photo = image_of(Picture.new("RGB", (1600, 800)), "jpeg")
    whole, small = (Picture.open(BytesIO(sent(photo, budget))) for budget in (None, 5000))
    assert (whole.format, whole.size, small.size) == ("JPEG", (1600, 800), (100, 50))
    assert Picture.open(BytesIO(sent(RED, 5000))).size == (8, 4)


def test_an_estimate_counts_an_images_pixels_and_not_its_file():
    noise = Picture.frombytes("L", (300, 250), random.Random(0).randbytes(75_000))
    request = ChatRequest([said("user", image_of(noise))], SamplingParams(1))
    assert 100 < estimate_tokens(request) < 120


@pytest.mark.parametrize(
    ("status", "reason", "sees_none"),
    [
        (400, "Invalid content type. image_url is only supported by certain models.", True),
        (400, "org/m is not a multimodal model", True),
        (400, "messages[0]: unknown variant `image_url`, expected `text`", True),
        (404, "No endpoints found that support image input", True),
        (500, "image input is not supported - hint: provide the mmproj", True),
        (400, "You uploaded an unsupported image.", False),
        (400, "At most 4 image(s) may be provided in one prompt.", False),
    ],
)
def test_a_model_that_sees_no_images_is_told_from_one_bad_request(status, reason, sees_none):
    with Loopback(in_turn(Reply(status, {"error": {"message": reason}}))) as server:
        model, error = ask(server, [said("user", RED)])
    assert isinstance(error, ReplyError)
    assert not error.is_transient
    assert ("choose a model that sees" in str(error)) == (not model.sees_images) == sees_none
    assert len(server.requests) == 1


def test_an_error_that_quotes_the_request_holds_no_base64():
    def quote(request):
        return Reply(400, {"error": {"message": f"bad input {request.body['messages']} here"}})

    with Loopback(quote) as server:
        _, error = ask(server, [said("user", RED)])
    assert str(error).endswith("data:image/png;base64,...'}}]}] here")
