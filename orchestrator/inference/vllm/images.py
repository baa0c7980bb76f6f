"""Gets a prompt's images to a server, which need share no disk with the run.

vLLM's completions take no images. Its route for token ids does, but expands each image's token by
itself, so a prompt is sent unexpanded and what comes back is compared with ours."""

import asyncio
import base64
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from orchestrator.errors import InputError, RunError
from orchestrator.images.files import data_url, file_content
from orchestrator.inference.vllm.api import (
    GENERATE,
    UPLOAD,
    MissingImageError,
    VllmApi,
    as_completion,
    generate_request,
)
from orchestrator.models.vision.processor import Processor
from orchestrator.records import Image, ModelInput
from orchestrator.sized_cache import SizedCache

MAX_TRIES = 4
REMEMBERED_IMAGES = 2**16
_IN_TOWER = re.compile(r"\.(visual|vision_model|vision_tower|connector|multi_modal_projector)\.")


class ImageSender(ABC):
    """Names an image by its hash once the server has it, and sends it again if the server has
    dropped it since."""

    def __init__(self, api: VllmApi) -> None:
        self._api = api
        self._sent = SizedCache[Image, bool](REMEMBERED_IMAGES)
        self._locks = WeakValueDictionary[Image, asyncio.Lock]()

    async def complete(self, request: dict[str, Any], prompt: ModelInput) -> Any:
        """Takes a request for a completion of the prompt's ids, and returns that completion."""
        for _ in range(MAX_TRIES - 1):
            with suppress(MissingImageError):
                return await self._complete(request, prompt)
            for span in prompt.images:
                self._sent.remove(span.image)
        return await self._complete(request, prompt)

    @abstractmethod
    async def _complete(self, request: dict[str, Any], prompt: ModelInput) -> Any: ...

    def _lock(self, image: Image) -> asyncio.Lock:
        """A group's requests come together, and only the first is to do the work on their image."""
        return self._locks.setdefault(image, asyncio.Lock())


class ImagesByUpload(ImageSender):
    """For `rlrun serve`, which takes the files themselves, and our own ids."""

    async def _complete(self, request: dict[str, Any], prompt: ModelInput) -> Any:
        for image in (span.image for span in prompt.images):
            async with self._lock(image):
                if not self._sent.get(image):
                    content = base64.b64encode(file_content(image)).decode()
                    await self._api.complete({"data": content}, UPLOAD)
                    self._sent.put(image, True)
        spans = [
            {"sha256": span.image.sha256, "start": span.start, "stop": span.stop}
            for span in prompt.images
        ]
        return await self._api.complete(request | {"images": spans})


class ImagesInRequest(ImageSender):
    """For vLLM, whose caches of pixels, features and prefixes all go by the `uuid` that we give."""

    def __init__(self, api: VllmApi, processor: Processor | None) -> None:
        super().__init__(api)
        self._processor = processor

    async def _complete(self, request: dict[str, Any], prompt: ModelInput) -> Any:
        if not (processor := self._processor):
            raise InputError("the model cannot read images, and this prompt has one")
        parts = [await self._part(span.image) for span in prompt.images]
        body = generate_request(request, unexpanded(prompt, processor), parts)
        reply = await self._api.complete(body, GENERATE)
        match reply:
            case {"prompt_token_ids": list(ids)} if ids != list(prompt.token_ids):
                if not _differ_only_in_line_breaks(prompt.token_ids, ids, processor):
                    raise _mismatch(prompt, ids, processor)
                # For Gemma 3 it joins them anywhere, also where the model sampled them one by one.
                # Its logprobs are still those of the draw, which is what importance weights need.
                reply["prompt_token_ids"] = list(prompt.token_ids)
        for span in prompt.images:
            self._sent.put(span.image, True)
        return as_completion(reply)

    async def _part(self, image: Image) -> dict[str, str]:
        part = {"type": "image_url", "uuid": image.sha256}
        if self._sent.get(image):
            return part
        async with self._lock(image):
            return part | {"url": await asyncio.to_thread(data_url, image)}


def changes_tower(adapter: Path) -> bool:
    """vLLM loads such an adapter, and leaves those layers out. A run on text may have given it some
    that are still zero."""
    from safetensors import safe_open

    if not (file := adapter / "adapter_model.safetensors").is_file():
        return False
    with safe_open(file, framework="pt") as tensors:
        own = (n for n in tensors.offset_keys() if _IN_TOWER.search(n) and ".lora_A" not in n)
        return any(tensors.get_tensor(name).any() for name in own)


def unexpanded(prompt: ModelInput, processor: Processor) -> list[int]:
    """The prompt with the one token that a chat template writes for each image. Gemma's expansion
    begins and ends with line breaks, which may share a token with those of the text."""
    tokenizer, ids = processor.tokenizer, list(prompt.token_ids)
    is_break = _line_break_test(processor)

    def breaks(tokens: Sequence[int]) -> list[int]:
        return list(takewhile(is_break, tokens))

    def without(own: list[int], found: list[int]) -> list[int]:
        left = len(tokenizer.decode(found)) - len(tokenizer.decode(own))
        return list(tokenizer.encode("\n" * left, add_special_tokens=False))

    for span in reversed(prompt.images):
        own = processor.expansion_ids(span.image)
        first, last = breaks(own), breaks(own[::-1])
        start = span.start - own.index(processor.placeholder_id) + len(first)
        stop = start + len(own) - len(first) - len(last)
        before = breaks(ids[:start][::-1]) if first else []
        after = breaks(ids[stop:]) if last else []
        ids[start - len(before) : stop + len(after)] = [
            *without(first, before),
            processor.tokens[processor.image_token],
            *without(last, after),
        ]
    return ids


def _line_break_test(processor: Processor) -> Callable[[int], bool]:
    return lambda token: set(processor.tokenizer.decode([token])) == {"\n"}


def _differ_only_in_line_breaks(
    ours: Sequence[int], theirs: Sequence[int], processor: Processor
) -> bool:
    """Whether the two are the same, but for how each run of line breaks is cut into tokens."""
    is_break, decode = cache(_line_break_test(processor)), processor.tokenizer.decode

    def runs(ids: Sequence[int]) -> list[object]:
        return [decode([*run]) if breaks else [*run] for breaks, run in groupby(ids, is_break)]

    return runs(ours) == runs(theirs)


def _mismatch(prompt: ModelInput, theirs: list[int], processor: Processor) -> RunError:
    budget = json.dumps(processor.changed_settings)
    return RunError(
        f"the sampling server made other tokens of a prompt's images than the trainer does "
        f"({len(theirs):,} in all, against {len(prompt):,}); start it on the same model with "
        f"--mm-processor-kwargs '{budget}', or use engine = \"builtin\""
    )
