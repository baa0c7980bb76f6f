"""A person or a script as a chat model."""

import asyncio
import logging
import re
from dataclasses import replace
from typing import Any

from orchestrator.data.messages import whole_text
from orchestrator.errors import closest_match
from orchestrator.images.messages import with_text_cut
from orchestrator.inference.engine import ContextLimitError
from orchestrator.play.replies import Replies
from orchestrator.play.transcript import Transcript
from orchestrator.records import Message, ToolCall, Turn
from orchestrator.rollout.chat_model import (
    CHARACTERS_PER_TOKEN,
    ChatRequest,
    OnText,
    Reply,
    TextChatModel,
    cut_at_stop,
    estimate_tokens,
)
from orchestrator.rollout.tool_calls.parser import HERMES
from orchestrator.rollout.tool_calls.values import Schema, read_call
from orchestrator.seeding import derive_seed
from orchestrator.thinking import split_thinking

log = logging.getLogger(__name__)

SHORT_CALL = re.compile(r"/(?P<tool>[\w.-]+)(?:\s(?P<rest>.*))?", re.DOTALL)
JSON_OBJECT = re.compile(r'\s*\{\s*["}]')
TOKEN = re.compile(r" ?\w{1,8}| ?\S|\s+")
"""There is no tokenizer, so words and marks stand in for tokens."""


class Player(TextChatModel):
    thinks = True

    def __init__(self, name: str, replies: Replies, transcript: Transcript) -> None:
        self.name, self._replies, self._transcript = name, replies, transcript
        self.has_run_out = False
        self.is_stuck = asyncio.Event()
        """Set if it is asked for a reply that it lacks, and the episode cannot be graded."""

    def prepare_observation(self, message: Message, max_tokens: int | None) -> Message:
        limit = None if max_tokens is None else CHARACTERS_PER_TOKEN * max_tokens
        return with_text_cut(message, limit)

    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        self._transcript.show_request(request)
        if (message := await self._replies.next()) is None:
            self.has_run_out = True
            # A session is graded as it stands. A harness would have to be refused, and might crash.
            if self._transcript.has_replies and not self._transcript.has_harness:
                raise ContextLimitError("there are no more replies")
            self.is_stuck.set()
            return await asyncio.Future[Reply]()  # the episode is about to be cancelled
        reply = as_reply(message, request)
        if (count := reply.turn.token_count) > (limit := request.sampling.max_new_tokens):
            log.warning(
                "a model's reply would be cut at %d tokens; this has about %d", limit, count
            )
        self._transcript.show_reply(request, reply)
        return reply


def as_reply(message: Message, request: ChatRequest) -> Reply:
    """Reads a reply as a model's would be read, with its stop strings, thinking and calls."""
    sampling = request.sampling
    start = whole_text(request.messages[-1]) if request.continue_final_message else ""
    content = cut_at_stop(whole_text(message), sampling.stop, sampling.kept_stop, start)
    calls = [read_call(**each["function"]) for each in message.get("tool_calls", ())]
    answer = split_thinking(content).answer
    if request.tools and request.tool_choice != "none":
        short = _short_call(answer, request.tools)
        rest, typed = short or HERMES.parse(answer, request.tools)
        content, calls = content.removesuffix(answer) + rest, typed + calls
    calls = [
        replace(call, id=f"call_{derive_seed(sampling.seed, number):014x}")
        for number, call in enumerate(request.allowed_calls(calls))
    ]
    markup = HERMES.write_all([(call.name, call.arguments) for call in calls if not call.fault])
    text = "\n".join(filter(None, [content, markup]))
    tokens = [*TOKEN.findall(text), ""]  # a model's last token ends its reply
    turn = Turn(text, len(tokens), "stop", 0, tool_calls=calls)
    turn.token_texts = tokens if request.wants_token_texts else None
    return Reply(turn, content, estimate_tokens(request), thinks=True)


def _short_call(answer: str, tools: list[dict[str, Any]]) -> tuple[str, list[ToolCall]] | None:
    """Reads `/TOOL {...}`, or `/TOOL VALUE` for its first parameter. A misspelled name still makes
    a call, since any other reply may end the episode. A malformed call stays in the text."""
    functions = {each["name"]: each for each in (tool.get("function", tool) for tool in tools)}
    found = SHORT_CALL.fullmatch(answer)
    if not found or not closest_match(found["tool"], functions, cutoff=0.75):
        return None
    name, rest = found["tool"], found["rest"] or ""
    schema = functions.get(name, {}).get("parameters") or {}
    first = next(iter(schema.get("required") or schema.get("properties") or ()), None)
    if first and rest.strip() and not JSON_OBJECT.match(rest):
        call = read_call(name, {first: Schema(schema).child(first).typed(rest)})
    else:
        call = read_call(name, rest if name in functions or JSON_OBJECT.match(rest) else "")
    return answer if call.fault else "", [call]
