"""A mock of vLLM's route for token ids with images."""

import base64
from io import BytesIO

import PIL.Image

from orchestrator.inference.vllm.api import GENERATE
from tests.inference.vllm.mock import MockVllm
from tests.loopback import Reply


class SeeingVllm(MockVllm):
    """As vLLM does, it puts its own processor's tokens in the place of each image's one token,
    joins line breaks for Gemma, and keeps pictures by their `uuid`."""

    context = 500

    def __init__(self, processor, **mm_processor_kwargs):
        super().__init__()
        self.processor, self.settings, self.pictures = processor, mm_processor_kwargs, {}
        self.faults[GENERATE] = lambda usual: usual.body

    @property
    def generated(self):
        return [each.body for each in self.requests if each.path == GENERATE]

    def _usual(self, path, request):
        if path != GENERATE:
            return super()._usual(path, request)
        body = request.body
        for part in body["content_parts"]:
            if "url" in part:
                content = base64.b64decode(part["url"].partition(",")[2])
                self.pictures[part["uuid"]] = PIL.Image.open(BytesIO(content))
            elif part["uuid"] not in self.pictures:
                message = "Cache miss for image at index 0 but data is not provided."
                return Reply(400, {"error": {"message": message}})
        ids = self._expanded(body["token_ids"], body["content_parts"])
        reply = self._completion(body["sampling_params"] | {"prompt": ids, "model": body["model"]})
        (choice,) = reply["choices"]
        choice["logprobs"] = {"content": [{"logprob": p} for p in choice["logprobs"]["token_logprobs"]]}  # fmt: skip
        return Reply(200, reply | {"prompt_token_ids": choice.pop("prompt_token_ids")})

    def _expanded(self, given, parts):
        processor, ids = self.processor, []
        tokenizer, pictures = processor.tokenizer, (self.pictures[each["uuid"]] for each in parts)
        for token in given:
            if tokenizer.decode([token]) == processor.image_token:
                inputs = {"text": [processor.image_token], "images": [next(pictures)]}
                ids += processor(**inputs, add_special_tokens=False, **self.settings)["input_ids"][0]  # fmt: skip
            else:
                ids.append(token)
        if hasattr(processor, "boi_token"):
            one, two, three = (tokenizer.encode("\n" * n)[-1] for n in (1, 2, 3))
            for place in reversed(range(len(ids))):
                if ids[place : place + 2] in ([one, two], [two, one]):
                    ids[place : place + 2] = [three]
        return ids
