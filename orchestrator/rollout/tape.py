"""Samples a conversation from an engine, and records exactly the tokens that the model saw."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from orchestrator.errors import InputError, describe_error
from orchestrator.images.files import has_pillow
from orchestrator.images.messages import images_in
from orchestrator.inference.engine import (
    ContextLimitError,
    Engine,
    EpisodeCache,
    ReplyError,
    Sample,
)
from orchestrator.records import Image, Message, ModelInput, Segment, ToolCall, Turn
from orchestrator.rollout.chat_model import ChatRequest, OnText, Reply, first_stop
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.history import History
from orchestrator.rollout.reply_writing import reply_start
from orchestrator.seeding import derive_seed

# A tokenizer takes hundreds of bytes of memory for each character, so a long text is first
# counted in pieces. A cut between two pieces adds far fewer tokens than are allowed for here.
PIECE_CHARACTERS, TOKENS_PER_CUT = 2**15, 64
COUNTED_CHARACTERS = 2**18
"""A longer prompt that is only counted is encoded in pieces, so its count may be slightly high."""

STREAM_STEP = 0.01
"""A streamed reply is read from its start whenever it has grown by this share, which keeps the
total time linear in its length."""


class Tape:
    """The tokens of one conversation, exactly as the model saw and sampled them."""

    def __init__(self, renderer: Renderer) -> None:
        self.segments: list[Segment] = []
        self._renderer = renderer
        self._texts: tuple[str, ...] = ()
        """The last segment as text, with and without a first space that its last reply may have."""

    def context_for(
        self, prompt: str, images: Sequence[Image], max_tokens: int = sys.maxsize
    ) -> ModelInput:
        """Returns the tokens of a rendered conversation, given the images of its messages.

        Text that is already on the tape is never encoded again, since that could change its ids.
        Raises `ContextLimitError` for a prompt that is far over `max_tokens`."""
        recorded = self._recorded_start(prompt)
        renderer = self._renderer
        new_text, shown = renderer.expand_images(prompt[len(recorded) :], images)
        if surely_exceeds(renderer, new_text, max_tokens):
            raise ContextLimitError(
                f"the prompt has more than {max_tokens:,} tokens, which leaves no room for a reply"
            )
        last = self.segments[-1] if recorded else Segment([])
        old = last.token_ids
        new = renderer.encode_after(recorded, new_text) if old else renderer.encode_prompt(new_text)
        spans = renderer.image_spans(new, shown, len(old))
        return ModelInput.from_tokens(old + new, last.images + spans)

    def record(self, prompt: str, context: ModelInput, sample: Sample) -> None:
        if not self._recorded_start(prompt):  # the first turn, or the template rewrote history
            self.segments.append(Segment(list(context.token_ids)))
        segment = self.segments[-1]
        segment.images = list(context.images)
        observed = list(context.token_ids[len(segment.token_ids) :])
        segment.response_token_ids += observed + sample.token_ids
        segment.loss_mask += [0] * len(observed) + [1] * len(sample.token_ids)
        segment.logprobs += [0.0] * len(observed) + sample.logprobs
        decoders = self._renderer.decode_within_text, self._renderer.decode
        replies = (self._renderer.escape(decode(sample.token_ids)) for decode in decoders)
        self._texts = tuple(prompt + reply for reply in replies)

    def _recorded_start(self, prompt: str) -> str:
        """The start of the prompt that is the last segment, or "" if it does not continue that."""
        return next(filter(prompt.startswith, self._texts), "")


def surely_exceeds(renderer: Renderer, text: str, max_tokens: int) -> bool:
    """Whether a text is far over the limit, found without encoding all of it."""
    if len(text) <= PIECE_CHARACTERS or max_tokens == sys.maxsize:
        return False
    starts = range(0, len(text), PIECE_CHARACTERS)
    pieces = (text[start : start + PIECE_CHARACTERS] for start in starts)
    counts = (len(renderer.encode(piece)) - TOKENS_PER_CUT for piece in pieces)
    return any(total > max_tokens for total in accumulate(counts))


@dataclass(frozen=True, slots=True)
class _Prompt:
    messages: list[Message]
    """The messages before the reply."""
    text: str
    """Their rendering, up to the end of the generation prompt."""
    start: str
    """The part of the reply that is written for the model."""
    call_opening: str
    """The end of `start`, if that begins a required call."""
    tokens: ModelInput
    """Those of `text` and `start`."""


@dataclass(frozen=True)
class TokenChatModel:
    """A chat model whose engine takes and returns token ids, which is what training needs."""

    engine: Engine
    renderer: Renderer
    name: str = "policy"
    vocabulary_size: int = sys.maxsize

    @property
    def thinks(self) -> bool:
        return self.renderer.thinks

    @property
    def sees_images(self) -> bool:
        return self.renderer.processor is not None and has_pillow()

    def count_tokens(self, request: ChatRequest) -> int:
        return self.start_conversation(sys.maxsize).count_tokens(request)

    def start_conversation(
        self, max_tokens: int, affinity: str = "", has_turns: bool = False
    ) -> "TokenConversation":
        return TokenConversation(self, max_tokens, affinity, EpisodeCache() if has_turns else None)


class TokenConversation:
    def __init__(
        self, model: TokenChatModel, max_tokens: int, affinity: str, cache: EpisodeCache | None
    ) -> None:
        self._engine, self._renderer = model.engine, model.renderer
        self._vocabulary_size = model.vocabulary_size
        self._max_tokens, self._affinity, self._cache = max_tokens, affinity, cache
        self._tape = Tape(model.renderer)
        self._history = History(model.renderer)

    @property
    def segments(self) -> list[Segment]:
        return self._tape.segments

    def prepare_observation(self, message: Message, max_tokens: int | None) -> Message:
        return self._renderer.prepare_observation(message, max_tokens)

    def count_tokens(self, request: ChatRequest) -> int:
        def encode(text: str, images: Sequence[Image]) -> ModelInput:
            text, _ = self._renderer.expand_images(text, images)
            ids = self._renderer.encode_prompt(text[:COUNTED_CHARACTERS])
            for start in range(COUNTED_CHARACTERS, len(text), COUNTED_CHARACTERS):
                ids += self._renderer.encode(text[start : start + COUNTED_CHARACTERS])
            return ModelInput.from_tokens(ids)

        return len(self._prompt(request, encode).tokens)

    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        encode = partial(self._tape.context_for, max_tokens=self._max_tokens)
        renderer, prompt = self._renderer, self._prompt(request, encode)
        if (room := self._max_tokens - len(prompt.tokens)) <= 0:
            raise ContextLimitError.within(self._max_tokens, len(prompt.tokens))
        highest = max(prompt.tokens.token_ids)
        if highest >= self._vocabulary_size:  # it would fail the whole batch
            raise ReplyError(f"the tokenizer gives id {highest}, which the model lacks")
        params = replace(
            request.sampling,
            max_new_tokens=min(room, request.sampling.max_new_tokens),
            stop=(*request.sampling.stop, *renderer.stop_strings),
            stop_token_ids=renderer.eos_ids,
        )
        tools = request.tools if request.tools and request.tool_choice != "none" else None
        on_token = None
        if on_text and not prompt.call_opening:
            on_token = self._streamer(prompt, params.stop, tools is not None, on_text)
        sample = await self._engine.sample(
            prompt.tokens, params, self._affinity, self._cache, on_token
        )
        self._tape.record(prompt.text + prompt.start, prompt.tokens, sample)

        text = renderer.reply_text(
            sample.token_ids, prompt.text, params.stop, params.kept_stop, prompt.start
        )
        read = renderer.read(text, tools, prompt.call_opening)
        turn = Turn(read.text, len(sample.token_ids), sample.finish_reason, sample.weights_version)
        turn.special_tokens = renderer.special_tokens_in(sample.token_ids)
        if request.wants_token_texts:
            turn.token_texts = renderer.token_texts(sample.token_ids)
        turn.tool_calls = _with_ids(request.allowed_calls(read.calls), params.seed)
        reply = Reply(turn, read.content, len(prompt.tokens), thinks=renderer.thinks)
        if (stop := request.sampling.stop) and sample.token_ids[-1] not in renderer.eos_ids:
            sampled = renderer.decode_within_text(sample.token_ids)
            reply = replace(reply, stop_string=first_stop(sampled, stop))
        own_text = text.removeprefix(renderer.format.thinking.opened_by(prompt.text))
        self._history.add([*prompt.messages, reply.message], request.tools, prompt.text, own_text)
        return reply

    def _prompt(
        self, request: ChatRequest, encode: Callable[[str, Sequence[Image]], ModelInput]
    ) -> _Prompt:
        renderer, messages, start, opening = self._renderer, request.messages, "", ""
        try:
            if request.continue_final_message:
                messages, start = messages[:-1], reply_start(renderer, messages, request.tools)
            text = self._history.prompt(messages, request.tools)
            if request.tools and request.tool_choice == "required":
                opening = renderer.tool_support.parser.opening(request.required_tool)
                start += renderer.format.before_call(text, start) + opening
            if not (tokens := encode(text + start, images_in(messages))):
                raise ValueError("the prompt comes out empty")
        except ContextLimitError:
            raise
        except InputError as error:
            raise ReplyError(str(error)) from error
        except Exception as error:
            reason = f"the chat template or the tokenizer fails: {describe_error(error)}"
            raise ReplyError(reason) from error
        return _Prompt(messages, text, start, opening, tokens)

    def _streamer(
        self, prompt: _Prompt, stop: tuple[str, ...], may_call: bool, on_text: OnText
    ) -> Callable[[int], None]:
        ids: list[int] = []
        sent, read_count = "", 0

        def on_token(token: int) -> None:
            nonlocal sent, read_count
            ids.append(token)
            if len(ids) - read_count < int(read_count * STREAM_STEP):
                return
            read_count = len(ids)
            text = self._renderer.reply_text(ids, prompt.text, stop, start=prompt.start)
            content = self._renderer.read_so_far(text, stop, may_call)
            if len(content) > len(sent) and content.startswith(sent):
                on_text(content[len(sent) :])
                sent = content

        return on_token


def _with_ids(calls: list[ToolCall], seed: int) -> list[ToolCall]:
    """An id that the model wrote is kept, so that it sees the result under the same one."""
    named: dict[str, ToolCall] = {}
    for number, call in enumerate(calls):
        is_usable = call.id and call.id not in named
        name = call.id if is_usable else f"call_{derive_seed(seed, number):014x}"
        named[name] = replace(call, id=name)
    return list(named.values())
