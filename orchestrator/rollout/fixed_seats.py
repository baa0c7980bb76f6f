"""The chat models that play the seats which are not trained."""

import copy
import inspect
import sys
from dataclasses import dataclass, replace
from typing import Protocol

from orchestrator.config.seats import FixedSeat
from orchestrator.data.prompts import render_template
from orchestrator.data.row_templates import row_template
from orchestrator.errors import InputError, RunError, describe_error, user_traceback
from orchestrator.graders.failures import is_outage
from orchestrator.images.messages import pieces_of, with_pieces
from orchestrator.images.nested import with_pil_images
from orchestrator.inference.engine import ReplyError
from orchestrator.plugins import load_function
from orchestrator.records import Message, Segment, Task, Turn
from orchestrator.redaction import redact
from orchestrator.rollout.chat_model import (
    ChatModel,
    ChatRequest,
    Conversation,
    OnText,
    Reply,
    TextChatModel,
)
from orchestrator.rollout.episode import SEAT_FUNCTION, SessionError
from orchestrator.runtime.user_calls import CallTimeoutError, FunctionCaller

FUNCTION_KEYWORDS = ("task", "seat", "seed")


class Players(Protocol):
    """Opens what plays the fixed seats."""

    def chat_model(self, config: FixedSeat, task: Task) -> ChatModel: ...

    async def release(self) -> None:
        """Is called after each batch of episodes."""


def system_message(config: FixedSeat, task: Task) -> str | None:
    """Raises `InputError` if the row cannot fill in the template."""
    if not config.system:
        return None
    return redact(render_template(row_template(config.system, "system"), "system", task))


@dataclass(frozen=True)
class FixedChatModel:
    """A model under a fixed seat's own settings, for one task."""

    model: ChatModel
    config: FixedSeat
    task: Task
    context_length: int = sys.maxsize

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def thinks(self) -> bool:
        return self.model.thinks

    @property
    def sees_images(self) -> bool:
        return self.model.sees_images

    def count_tokens(self, request: ChatRequest) -> int:
        return self.model.count_tokens(request)

    def start_conversation(
        self, max_tokens: int, affinity: str = "", has_turns: bool = False
    ) -> "FixedConversation":
        limit = min(max_tokens, self.context_length)
        conversation = self.model.start_conversation(limit, affinity, has_turns)
        return FixedConversation(conversation, self.config, system_message(self.config, self.task))


class FixedConversation:
    def __init__(self, conversation: Conversation, config: FixedSeat, system: str | None) -> None:
        self._conversation, self._config, self._system = conversation, config, system

    @property
    def segments(self) -> list[Segment]:
        return []

    def prepare_observation(self, message: Message, max_tokens: int | None) -> Message:
        return self._conversation.prepare_observation(message, max_tokens)

    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        config = self._config
        sampling = replace(
            request.sampling,
            temperature=config.temperature,
            top_p=1.0,
            max_new_tokens=config.max_new_tokens or request.sampling.max_new_tokens,
        )
        own = replace(request, messages=self._with_system(request.messages), sampling=sampling)
        try:
            reply = await self._conversation.reply(own, on_text)
        except (ReplyError, RunError) as error:
            if isinstance(error, RunError) and not config.url:
                raise
            raise ReplyError(f"the fixed seat `{request.seat}`: {error}") from error
        if request.wants_token_texts and reply.turn.token_texts is None:
            # An environment that rewards tokens need not know who plays a seat.
            reply.turn.token_texts, reply.turn.token_count = [reply.turn.text], 1
        return reply

    def _with_system(self, messages: list[Message]) -> list[Message]:
        if self._system is None:
            return messages
        if not messages or messages[0]["role"] != "system":
            return [{"role": "system", "content": self._system}, *messages]
        first, *rest = messages
        return [with_pieces(first, [f"{self._system}\n\n", *pieces_of(first)]), *rest]


class SeatFunction:
    """The user's function, which takes a seat's messages and returns its reply."""

    def __init__(self, import_path: str) -> None:
        self.import_path, self.function = import_path, load_function(import_path)
        signature = inspect.signature(self.function)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        self.keywords = [n for n in FUNCTION_KEYWORDS if takes_any or n in signature.parameters]
        try:
            signature.bind([], **dict.fromkeys(self.keywords))
        except TypeError as error:
            raise InputError(
                f"{import_path}: {error}; it is given a seat's messages, and then `task`, `seat` "
                "and `seed` if it declares them"
            ) from None


@dataclass(frozen=True)
class FunctionChatModel(TextChatModel):
    """A function in a model's place, for one task."""

    function: SeatFunction
    task: Task
    timeout_s: float
    name = "function"
    thinks = False

    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        # NumPy accepts only 32-bit seeds.
        given = {"task": self.task.row, "seat": request.seat, "seed": request.sampling.seed % 2**32}
        keywords = with_pil_images(
            copy.deepcopy({name: given[name] for name in self.function.keywords})
        )
        caller, who = FunctionCaller(), f"the function that plays `{request.seat}`"
        try:
            async with caller.time_limit(self.timeout_s):
                messages = with_pil_images(copy.deepcopy(request.messages))
                said = await caller.call(self.function.function, messages, **keywords)
        except CallTimeoutError:
            cause = f"{who} took over its timeout_s ({self.timeout_s:g})"
            raise SessionError(SEAT_FUNCTION, cause, "timeout") from None
        except Exception as error:
            cause, traceback = f"{who}: {describe_error(error)}", user_traceback(error)
            raise SessionError(
                SEAT_FUNCTION, cause, traceback=traceback, is_outage=is_outage(error)
            ) from error
        finally:
            caller.close()
        if not isinstance(said, str):
            raise RunError(f"{self.function.import_path} returned {said!r:.80} instead of text")
        return Reply(Turn(said, 1, "stop", 0), said, prompt_tokens=0)
