"""The images that a run has sent to its server, and that its prompts then name by their hash."""

from collections.abc import Sequence

from pydantic import Field, NonNegativeInt

from orchestrator.errors import InputError
from orchestrator.images.files import decode_base64, read_image
from orchestrator.inference.vllm.api import IMAGE_NOT_FOUND
from orchestrator.openai_api.types import WireModel
from orchestrator.records import Image, ImageSpan
from orchestrator.serving.client_images import file_size
from orchestrator.serving.http_server import (
    ApiError,
    Json,
    invalid_value,
    parse_json_body,
    validate_body,
)
from orchestrator.sized_cache import SizedCache

MAX_UPLOADED_BYTES = 512 * 2**20
MIN_COUNTED_BYTES = 4096


class NamedSpan(WireModel):
    """The place of an image in a prompt of token ids. It is rlrun's addition to vLLM's API."""

    sha256: str = Field(max_length=64)
    start: NonNegativeInt
    stop: NonNegativeInt


class _Upload(WireModel):
    data: str


class UploadedImages:
    """Any thread may use it. Its methods raise `ApiError`."""

    def __init__(self) -> None:
        self._images = SizedCache[str, Image](
            MAX_UPLOADED_BYTES, lambda image: max(file_size(image), MIN_COUNTED_BYTES)
        )

    def add(self, body: bytes) -> Json:
        given = validate_body(_Upload, parse_json_body(body))
        try:
            image = read_image(decode_base64(given.data))
        except InputError as error:
            raise invalid_value("data", str(error)) from None
        self._images.put(image.sha256, image)
        return {"sha256": image.sha256}

    def spans(self, named: Sequence[NamedSpan], length: int) -> list[ImageSpan]:
        spans: list[ImageSpan] = []
        for number, each in enumerate(named):
            if not (spans[-1].stop if spans else 0) <= each.start < each.stop <= length:
                reason = "must lie within the prompt, and after the image before it"
                raise invalid_value(f"images.{number}", reason)
            if not (image := self._images.get(each.sha256)):
                reason = "no image with this hash is kept here; send it to /images"
                raise ApiError(400, reason, IMAGE_NOT_FOUND, f"images.{number}")
            spans.append(ImageSpan(image, each.start, each.stop))
        return spans
