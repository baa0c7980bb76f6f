"""A policy whose engine takes and gives token ids, which is what training needs."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

from orchestrator.errors import describe
from orchestrator.grading.thinking import CLOSE, OPEN, after_thinking
from orchestrator.inference.protocol import Engine, EpisodeCache
from orchestrator.records import Message, Segment, Turn
from orchestrator.rollout.chat import Chat
from orchestrator.rollout.policy import ChatRequest, NoRoomError, OnText, Reply, ReplyError
from orchestrator.rollout.tape import Tape
from orchestrator.rollout.tool_formats import split_calls
from orchestrator.seeding import derive_seed


@dataclass(frozen=True)
class TokenPolicy:
    engine: Engine
    chat: Chat
    name: str = "policy"
    vocabulary_size: int = sys.maxsize

    def converse(
        self, max_tokens: int, affinity: str = "", has_turns: bool = False
    ) -> "TokenConversation":
        return TokenConversation(self, max_tokens, affinity, EpisodeCache() if has_turns else None)


class TokenConversation:
    def __init__(
        self, policy: TokenPolicy, max_tokens: int, affinity: str, cache: EpisodeCache | None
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
            raise NoRoomError.within(self._max_tokens, len(context))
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
            content, calls = split_calls(self._chat.tool_format, text, request.tools, opening)
            ids = (f"call_{derive_seed(params.seed, n):014x}" for n in range(len(calls)))
            turn.tool_calls = [replace(c, id=name) for c, name in zip(calls, ids, strict=True)]
        reply = Reply(turn, content, len(context))
        if "tool_calls" in (message := reply.message):
            self._sampled_as[_identity(message)] = text
        return reply

    def _prompt(self, request: ChatRequest) -> tuple[str, str, list[int]]:
        """The text, the start of a call that it ends with if one is required, and the ids."""
        opening = ""
        if request.tools and request.tool_choice == "required":
            opening = self._chat.tool_format.opening(request.required_tool)
        try:
            messages = [self._as_sampled(message) for message in request.messages]
            prompt = self._chat.render(messages, request.tools)
            if opening and prompt.rstrip().endswith(OPEN):
                prompt += f"\n{CLOSE}\n\n"
            prompt += opening
            if not (context := self._tape.context_for(prompt, self._max_tokens)):
                raise ValueError("the prompt comes out empty")
        except NoRoomError:
            raise
        except Exception as error:
            reason = f"the chat template or the tokenizer fails: {describe(error)}"
            raise ReplyError(reason) from error
        return prompt, opening, context

    def _as_sampled(self, message: Message) -> Message:
        """A template would write the calls in its own spacing, and so rewrite history."""
        if message.get("tool_calls") and (text := self._sampled_as.get(_identity(message))):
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


def _identity(message: Message) -> str:
    calls = [(call.get("id"), call.get("function")) for call in message["tool_calls"]]
    return json.dumps([(message.get("content") or "").strip(), calls], sort_keys=True)
