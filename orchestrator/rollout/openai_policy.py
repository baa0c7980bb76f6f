"""A policy behind an OpenAI-compatible endpoint. It gives no tokens, so it can't be trained."""

import math
import sys
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.inference.protocol import SamplingParams
from orchestrator.records import Message, Segment
from orchestrator.rollout.openai_client import OpenAIClient
from orchestrator.rollout.openai_messages import (
    CHARACTERS_PER_TOKEN,
    Thinking,
    outgoing,
    read_reply,
)
from orchestrator.rollout.policy import ChatRequest, NoRoomError, OnText, Reply
from orchestrator.rollout.stops import closing_stops, cut_at_stop

SEEDS = 2**31
"""Some servers take no larger one."""


@dataclass(frozen=True)
class OpenAIPolicy:
    client: OpenAIClient
    name: str
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    def converse(
        self, max_tokens: int, affinity: str = "", has_turns: bool = False
    ) -> "OpenAIConversation":
        return OpenAIConversation(self, max_tokens)

    async def close(self) -> None:
        await self.client.close()


class OpenAIConversation:
    def __init__(self, policy: OpenAIPolicy, max_tokens: int) -> None:
        self._policy, self._max_tokens = policy, max_tokens
        self._thinking = Thinking()

    @property
    def segments(self) -> list[Segment]:
        return []

    def observed(self, message: Message, max_tokens: int | None) -> Message:
        limit = None if max_tokens is None else CHARACTERS_PER_TOKEN * max_tokens
        return message | {"content": message["content"][:limit]}

    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        def read(body: Any) -> Reply:
            reply = read_reply(body, request.sampling.seed)
            if request.tools:  # without them, some endpoints refuse to take thinking back
                self._thinking.note(body, reply)
            return reply

        reply = await self._policy.client.complete(self._body(request), read)
        if reply.prompt_tokens >= self._max_tokens:  # only the endpoint can count them
            raise NoRoomError.within(self._max_tokens, reply.prompt_tokens)
        return _cut(reply, request.sampling)

    def _body(self, request: ChatRequest) -> dict[str, Any]:
        sampling = request.sampling
        body: dict[str, Any] = {
            "model": self._policy.name,
            "messages": list(map(self._thinking.restored, outgoing(request.messages))),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": sampling.seed % SEEDS,
        }
        if sampling.max_new_tokens < sys.maxsize:
            body["max_tokens"] = sampling.max_new_tokens
        # A server removes the stop string, and need not say that it met one. A reply that closed
        # its tag would look like one that ended without, so these are applied here.
        withheld = closing_stops(sampling.kept_stop)
        if stop := [string for string in sampling.stop if string not in withheld]:
            body["stop"] = stop
        if request.tools:
            body["tools"] = request.tools
        if name := request.required_tool:
            body["tool_choice"] = {"type": "function", "function": {"name": name}}
        elif request.tools and request.tool_choice != "auto":
            body["tool_choice"] = request.tool_choice
        if self._policy.template_kwargs:
            body["chat_template_kwargs"] = self._policy.template_kwargs
        return body


def _cut(reply: Reply, sampling: SamplingParams) -> Reply:
    """The reply as it would be had the server stopped at the stop strings."""
    turn = reply.turn
    if not any(string in reply.content for string in sampling.stop):
        return reply
    text = cut_at_stop(reply.content, sampling.stop, sampling.kept_stop)
    tokens = math.ceil(turn.token_count * len(text) / len(turn.text))  # there is no tokenizer
    turn = replace(turn, text=text, token_count=tokens, finish_reason="stop", tool_calls=[])
    return replace(reply, turn=turn, content=text)
