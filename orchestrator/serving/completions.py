"""OpenAI's completions API, which continues text or token ids without a chat template. It also has
the fields of vLLM's that a run samples through."""

import codecs
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from orchestrator.inference.engine import LogprobRecord, Sample, SamplingParams, ScoredToken
from orchestrator.openai_api.types import Usage, WireModel
from orchestrator.rollout.chat_model import cut_at_stop
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.tape import STREAM_STEP, surely_exceeds
from orchestrator.serving.dialects.base import asked_for
from orchestrator.serving.dialects.chat_completions import MAX_CHOICES, OpenAISamplingFields
from orchestrator.serving.http_server import (
    ApiError,
    Json,
    invalid_value,
    parse_json_body,
    unsupported_parameter,
    validate_body,
)
from orchestrator.serving.jobs import DONE, Writer, event
from orchestrator.serving.logprobs import MAX_ALTERNATIVES, Speller, SpeltToken, completion_logprobs
from orchestrator.serving.uploaded_images import NamedSpan

MAX_STOP_IDS = 1024
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "best_of": (1,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "min_p": (0,),
    "min_tokens": (0,),
    "presence_penalty": (0,),
    "prompt_logprobs": (),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "suffix": ("",),
    "top_k": (0, -1),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}
"""OpenAI's and vLLM's parameters that are not supported, each with the values that are harmless."""

_ShortName = Annotated[str, Field(max_length=64)]


class _BatchTag(WireModel):
    """Marks a request as a member of a lockstep batch. It is rlrun's addition to vLLM's API."""

    id: _ShortName
    size: PositiveInt
    position: NonNegativeInt


class CompletionBody(OpenAISamplingFields):
    model: str = ""
    prompt: Any
    max_tokens: NonNegativeInt = 16
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)
    add_special_tokens: bool = True
    stop_token_ids: list[NonNegativeInt] = Field(default_factory=list, max_length=MAX_STOP_IDS)
    ignore_eos: bool = False
    return_token_ids: bool = False
    wave: _BatchTag | None = None
    episode: _ShortName | None = None
    images: list[NamedSpan] = Field(default_factory=list)

    @property
    def is_for_training(self) -> bool:
        """A run needs the logprobs that tokens were drawn with, and so after the temperature."""
        return self.return_token_ids and self.logprobs == 0 and not (self.echo or self.stream)


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: list[int]
    text: str | None = None
    """None if the client sent ids."""


@dataclass(frozen=True)
class CompletionReader:
    renderer: Renderer
    vocabulary_size: int
    context_length: int

    def read(self, content: bytes) -> tuple[CompletionBody, list[Prompt]]:
        """Parses the body of a request, or raises `ApiError`."""
        fields = parse_json_body(content, self._require_room)
        body = validate_body(CompletionBody, fields)
        if unsupported := asked_for(fields, UNSUPPORTED):
            raise unsupported_parameter(unsupported[0])
        given = _listed(body.prompt)
        if (choices := len(given) * body.n) > MAX_CHOICES:
            raise invalid_value("n", f"over all prompts, there may be {MAX_CHOICES} choices")
        if not (body.max_tokens or body.echo):
            raise invalid_value("max_tokens", "may be 0 only with `echo`")
        if body.wave and body.wave.position >= body.wave.size:
            raise invalid_value("wave.position", "must be below the size")
        if choices > 1 and (body.wave or body.episode is not None):
            raise invalid_value("wave" if body.wave else "episode", "takes one prompt and no `n`")
        if body.images and (body.echo or len(given) > 1 or isinstance(given[0], str)):
            raise invalid_value("images", "take one prompt of token ids, and no `echo`")
        return body, list(map(partial(self._prompt, body), given))

    def _require_room(self, fields: Any) -> None:
        match fields:
            case {"prompt": list(parts)}:
                lists = [parts, *(each for each in parts if isinstance(each, list))]
                if max(map(len, lists)) > max(self.context_length, MAX_CHOICES):
                    raise self._no_room()

    def _prompt(self, body: CompletionBody, given: Any) -> Prompt:
        if isinstance(given, str):
            prompt = Prompt(self._encode(given, body.add_special_tokens), given)
        elif isinstance(given, list) and {*map(type, given)} <= {int}:
            prompt = Prompt(given)
        else:
            raise invalid_value("prompt", "must be text, token ids, or a list of either")
        if not prompt.ids:
            raise invalid_value("prompt", "has no tokens")
        for token in (min(prompt.ids), max(prompt.ids)):
            if not 0 <= token < self.vocabulary_size:
                raise invalid_value("prompt", f"id {token} is not among the model's")
        if len(prompt.ids) + body.max_tokens > self.context_length:
            raise self._no_room()
        return prompt

    def _encode(self, text: str, adds_special_tokens: bool) -> list[int]:
        """Adds the BOS token if the tokenizer would and the text lacks it, but never an EOS."""
        renderer, tokenizer = self.renderer, self.renderer.tokenizer
        if surely_exceeds(renderer, text, self.context_length):
            raise self._no_room()
        ids, bos = renderer.encode(text), [tokenizer.bos_token_id]
        lacks_bos = adds_special_tokens and ids[:1] != bos and tokenizer.encode("a")[:1] == bos
        return bos * lacks_bos + ids

    def _no_room(self) -> ApiError:
        message = f"with the prompt, it is over the context of {self.context_length} tokens"
        return ApiError(400, message, "context_length_exceeded", "max_tokens")


def _listed(prompt: Any) -> list[Any]:
    match prompt:
        case [str() | list(), *_]:
            return list(prompt)
    return [prompt]


class CompletionChoice:
    """Writes one choice in parts, each with what is new. Unless it is streamed, there is one."""

    def __init__(
        self,
        index: int,
        body: CompletionBody,
        prompt: Prompt,
        prompt_scores: Sequence[ScoredToken],
        renderer: Renderer,
        speller: Speller,
    ) -> None:
        self._index, self._body, self._prompt = index, body, prompt
        self._prompt_scores, self._renderer, self._speller = prompt_scores, renderer, speller
        self.record: LogprobRecord | None = None
        """For the engine to fill."""
        if body.logprobs is not None and not body.is_for_training:
            self.record = LogprobRecord(body.logprobs)
        self._ids: list[int] = []
        self._sent_text, self._sent_tokens, self._has_begun = "", 0, False
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int, params: SamplingParams) -> Json | None:
        """Takes a streamed token, and returns a part if there is more text that cannot change."""
        self._ids.append(token)
        if len(self._ids) - self._sent_tokens < int(self._sent_tokens * STREAM_STEP):
            return None
        text = _settled(self._text(params), params.stop)
        is_longer = len(text) > len(self._sent_text) and text.startswith(self._sent_text)
        return self._part(text) if is_longer else None

    def end(self, sample: Sample, params: SamplingParams) -> Json:
        self._ids = sample.token_ids
        part = self._part(self._text(params)) | {"finish_reason": sample.finish_reason}
        if self._body.is_for_training:
            part["logprobs"] = {"token_logprobs": sample.logprobs}
        return part

    def _text(self, params: SamplingParams) -> str:
        ids = self._ids
        shown = ids[:-1] if ids and ids[-1] in params.stop_token_ids else ids
        return cut_at_stop(self._renderer.decode_within_text(shown), params.stop)

    def _part(self, text: str) -> Json:
        start, prompt, echo = self._sent_tokens, self._prompt, ""
        has_echo = self._body.echo and not self._has_begun
        if has_echo:
            echo = self._renderer.decode(prompt.ids) if prompt.text is None else prompt.text
        part = {
            "index": self._index,
            "text": echo + text[len(self._sent_text) :],
            "prompt_token_ids": None if self._has_begun else prompt.ids,
            "token_ids": self._ids[start:],
            "logprobs": None,
            "finish_reason": None,
        }
        if self.record:
            before, offsets = self._echoed_tokens(echo) if has_echo else ([], [])
            tokens = self._speller.spell(self.record.tokens[start : len(self._ids)])
            offsets += self._offsets(tokens)
            part["logprobs"] = completion_logprobs(before + tokens, offsets)
        self._sent_text, self._sent_tokens, self._has_begun = text, len(self._ids), True
        return part

    def _echoed_tokens(self, text: str) -> tuple[list[SpeltToken], list[int]]:
        first = SpeltToken(self._speller.content(self._prompt.ids[0]), None)
        tokens = [first, *self._speller.spell(self._prompt_scores)]
        offsets = self._offsets(tokens)
        # The text lacks what the tokenizer put before it: a BOS token, or a space.
        added, self._offset = max(0, self._offset - len(text)), len(text)
        return tokens, [max(0, offset - added) for offset in offsets]

    def _offsets(self, tokens: list[SpeltToken]) -> list[int]:
        lengths = (len(self._decoder.decode(each.content)) for each in tokens)
        *offsets, self._offset = accumulate(lengths, initial=self._offset)
        return offsets


class CompletionWriter(Writer[Json, Usage]):
    """Its parts are those of `CompletionChoice`."""

    def __init__(self, body: CompletionBody, model: str) -> None:
        self.streams, self._streams_usage = body.stream, body.stream_options.include_usage
        self._head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._choices: list[Json] = []

    def events(self, part: Json) -> list[str]:
        if self.streams:
            return [event(self._head | {"choices": [part]})]
        self._choices.append(part)
        return []

    def whole(self, result: Usage) -> Json:
        choices = sorted(self._choices, key=lambda each: each["index"])
        return self._head | {"choices": choices, "usage": result.with_total()}

    def last_events(self, result: Usage) -> Iterator[str]:
        if self._streams_usage:
            yield event(self.whole(result))
        yield DONE


def _settled(text: str, stop: Sequence[str]) -> str:
    """Leaves out an end that may yet become a character or a stop string."""
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    begun = (n for string in stop for n in range(1, len(string)) if text.endswith(string[:n]))
    return text[: len(text) - max(begun, default=0)]
