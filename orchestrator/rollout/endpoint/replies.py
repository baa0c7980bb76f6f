"""The body of a chat reply, whole or in chunks."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.rollout.endpoint.messages import written
from orchestrator.rollout.policy import Reply

Json = dict[str, Any]


class Completion:
    def __init__(self, model: str) -> None:
        name = f"chatcmpl-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._sent: dict[int, int] = {}
        """How many characters of each choice."""

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            _choice(index, _finish_reason(reply), message=written(reply.message))
            for index, reply in enumerate(replies)
        ]
        return self._head | {"object": "chat.completion", "choices": choices, **_usage(replies)}

    def text_chunks(self, index: int, text: str) -> Iterator[Json]:
        if index not in self._sent:
            self._sent[index] = 0
            yield self._chunk(_choice(index, delta={"role": "assistant", "content": ""}))
        if text:
            self._sent[index] += len(text)
            yield self._chunk(_choice(index, delta={"content": text}))

    def last_chunks(self, replies: Sequence[Reply], with_usage: bool) -> Iterator[Json]:
        for index, reply in enumerate(replies):
            yield from self.text_chunks(index, reply.content[self._sent.get(index, 0) :])
            for number, call in enumerate(written(reply.message).get("tool_calls", ())):
                yield self._chunk(_choice(index, delta={"tool_calls": [{"index": number, **call}]}))
            yield self._chunk(_choice(index, _finish_reason(reply), delta={}))
        if with_usage:
            yield self._chunk() | _usage(replies)

    def _chunk(self, *choices: Json) -> Json:
        return self._head | {"object": "chat.completion.chunk", "choices": choices}


def model_list(model: str) -> Json:
    entry = {"id": model, "object": "model", "created": 0, "owned_by": "rlrun"}
    return {"object": "list", "data": [entry]}


def _choice(index: int, finish_reason: str | None = None, **body: Json) -> Json:
    return {"index": index, **body, "logprobs": None, "finish_reason": finish_reason}


def _finish_reason(reply: Reply) -> str:
    return "tool_calls" if "tool_calls" in reply.message else reply.turn.finish_reason


def _usage(replies: Sequence[Reply]) -> Json:
    prompt, sampled = replies[0].prompt_tokens, sum(each.turn.token_count for each in replies)
    counts = {"prompt_tokens": prompt, "completion_tokens": sampled}
    return {"usage": counts | {"total_tokens": prompt + sampled}}
