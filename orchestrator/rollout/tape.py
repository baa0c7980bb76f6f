"""Samples a conversation from an engine, and records exactly the tokens that the model saw."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

from orchestrator.errors import describe_error
from orchestrator.graders.thinking import THINK_CLOSE, THINK_OPEN, after_thinking
from orchestrator.inference.engine import Engine, EpisodeCache, Sample
from orchestrator.records import Message, Segment, Turn
from orchestrator.rollout.chat_model import (
    ChatRequest,
    ContextLimitError,
    OnText,
    Reply,
    ReplyError,
)
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.tool_parsers import parse_tool_calls
from orchestrator.seeding import derive_seed

# A tokenizer takes hundreds of bytes of memory for each character, so a long text is first
# counted in pieces. A cut between two pieces adds far fewer tokens than are allowed for here.
PIECE_CHARACTERS, TOKENS_PER_CUT = 2**15, 64


class Tape:
    def __init__(self, chat: Renderer) -> None:
        self.segments: list[Segment] = []
        self._chat = chat
        self._text = ""

    def context_for(self, prompt: str, max_tokens: int = sys.maxsize) -> list[int]:
        """Ids for a rendered conversation. What is already on tape is never encoded again,
        which could change its ids. Raises `NoRoomError` for one that is far over `max_tokens`."""
        is_continued = self._continues(prompt)
        new_text = prompt[len(self._text) :] if is_continued else prompt
        if self._surely_exceeds(new_text, max_tokens):
            raise ContextLimitError(
                f"the prompt has more than {max_tokens:,} tokens, which leaves no room for a reply"
            )
        if is_continued:
            return self.segments[-1].token_ids + self._chat.encode(new_text)
        return self._chat.encode_prompt(prompt)

    def record(self, prompt: str, context: list[int], sample: Sample) -> None:
        if not self._continues(prompt):  # the first turn, or the template rewrote history
            self.segments.append(Segment(context))
        segment = self.segments[-1]
        observed = context[len(segment.token_ids) :]
        segment.response_token_ids += observed + sample.token_ids
        segment.loss_mask += [0] * len(observed) + [1] * len(sample.token_ids)
        segment.logprobs += [0.0] * len(observed) + sample.logprobs
        self._text = prompt + self._chat.decode(sample.token_ids)

    def _continues(self, prompt: str) -> bool:
        return bool(self.segments) and prompt.startswith(self._text)

    def _surely_exceeds(self, text: str, max_tokens: int) -> bool:
        if len(text) <= PIECE_CHARACTERS or max_tokens == sys.maxsize:
            return False
        starts = range(0, len(text), PIECE_CHARACTERS)
        pieces = (text[start : start + PIECE_CHARACTERS] for start in starts)
        counts = (len(self._chat.encode(piece)) - TOKENS_PER_CUT for piece in pieces)
        return any(total > max_tokens for total in accumulate(counts))


@dataclass(frozen=True)
class TokenChatModel:
    engine: Engine
    chat: Renderer
    name: str = "policy"
    vocabulary_size: int = sys.maxsize

    def converse(
        self, max_tokens: int, affinity: str = "", has_turns: bool = False
    ) -> "TokenConversation":
        return TokenConversation(self, max_tokens, affinity, EpisodeCache() if has_turns else None)


class TokenConversation:
    def __init__(
        self, policy: TokenChatModel, max_tokens: int, affinity: str, cache: EpisodeCache | None
    ) -> None:
        self._engine, self._chat = policy.engine, policy.chat
        self._vocabulary_size = policy.vocabulary_size
        self._max_tokens, self._affinity, self._cache = max_tokens, affinity, cache
        self._tape = Tape(policy.chat)
        self._sampled_as: dict[str, str] = {}

    @property
    def segments(self) -> list[Segment]:
        return self._tape.segments

    def observed(self, message: Message, max_tokens: int | None) -> Message:
        return self._chat.observed(message, max_tokens)

    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        prompt, opening, context = self._prompt(request)
        if (room := self._max_tokens - len(context)) <= 0:
            raise ContextLimitError.within(self._max_tokens, len(context))
        if (highest := max(context)) >= self._vocabulary_size:  # it would fail the whole batch
            raise ReplyError(f"the tokenizer gives id {highest}, which the model lacks")
        params = replace(
            request.sampling,
            max_new_tokens=min(room, request.sampling.max_new_tokens),
            stop_token_ids=self._chat.eos_ids,
        )
        on_token = self._streamer(request, prompt, on_text) if on_text and not opening else None
        sample = await self._engine.sample(context, params, self._affinity, self._cache, on_token)
        self._tape.record(prompt, context, sample)

        text = content = self._chat.reply_text(
            sample.token_ids, prompt, params.stop, params.kept_stop, opening
        )
        turn = Turn(text, len(sample.token_ids), sample.finish_reason, sample.weights_version)
        if _may_call(request):
            content, calls = parse_tool_calls(self._chat.tool_format, text, request.tools, opening)
            ids = (f"call_{derive_seed(params.seed, n):014x}" for n in range(len(calls)))
            turn.tool_calls = [replace(c, id=name) for c, name in zip(calls, ids, strict=True)]
        reply = Reply(turn, content, len(context))
        if "tool_calls" in (message := reply.message):
            self._sampled_as[_message_key(message)] = text
        return reply

    def _prompt(self, request: ChatRequest) -> tuple[str, str, list[int]]:
        """The text, the start of a call that it ends with if one is required, and the ids."""
        opening = ""
        if request.tools and request.tool_choice == "required":
            opening = self._chat.tool_format.opening(request.required_tool)
        try:
            messages = [self._as_sampled(message) for message in request.messages]
            prompt = self._chat.render(messages, request.tools)
            if opening and prompt.rstrip().endswith(THINK_OPEN):
                prompt += f"\n{THINK_CLOSE}\n\n"
            prompt += opening
            if not (context := self._tape.context_for(prompt, self._max_tokens)):
                raise ValueError("the prompt comes out empty")
        except ContextLimitError:
            raise
        except Exception as error:
            reason = f"the chat template or the tokenizer fails: {describe_error(error)}"
            raise ReplyError(reason) from error
        return prompt, opening, context

    def _as_sampled(self, message: Message) -> Message:
        """A template would write the calls in its own spacing, and so rewrite history."""
        if message.get("tool_calls") and (text := self._sampled_as.get(_message_key(message))):
            return {"role": "assistant", "content": text}
        return message

    def _streamer(
        self, request: ChatRequest, prompt: str, on_text: OnText
    ) -> Callable[[int], None]:
        """Holds back what may yet become a stop string, a call or a whole character."""
        ids: list[int] = []
        stop, sent = request.sampling.stop, 0

        def on_token(token: int) -> None:
            nonlocal sent
            ids.append(token)
            text = self._chat.reply_text(ids, prompt, stop).rstrip("\N{REPLACEMENT CHARACTER}")
            begun = (n for each in stop for n in range(1, len(each)) if text.endswith(each[:n]))
            text = text[: len(text) - max(begun, default=0)]
            if _may_call(request):
                answer = after_thinking(text)
                thinking = text[: len(text) - len(answer)]
                text = (thinking + self._chat.tool_format.before_calls(answer)).rstrip()
            if len(text) > sent:
                on_text(text[sent:])
                sent = len(text)

        return on_token


def _may_call(request: ChatRequest) -> bool:
    return bool(request.tools) and request.tool_choice != "none"


def _message_key(message: Message) -> str:
    calls = [(call.get("id"), call.get("function")) for call in message["tool_calls"]]
    return json.dumps([(message.get("content") or "").strip(), calls], sort_keys=True)
