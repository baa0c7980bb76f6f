"""A chat model behind an OpenAI-compatible endpoint, which gives no tokens to train on."""

import math
import re
import sys
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.config.settings import Settings
from orchestrator.data.messages import whole_text
from orchestrator.errors import RunError
from orchestrator.images.files import has_pillow
from orchestrator.images.messages import pieces_of, with_pieces, with_text_cut
from orchestrator.inference.engine import ContextLimitError, ReplyError, SamplingParams
from orchestrator.inference.openai_kind import OpenAIEngineKind
from orchestrator.openai_api.client import GREETING, GREETING_TOKENS, EndpointError, OpenAIClient
from orchestrator.openai_api.types import (
    ChatCompletion,
    ReplyMessage,
    WireFunction,
    to_wire_message,
)
from orchestrator.plain_data import to_plain_data, to_text
from orchestrator.records import Message, Segment, ToolCall, Turn
from orchestrator.rollout.chat_model import (
    CHARACTERS_PER_TOKEN,
    ChatRequest,
    OnText,
    Reply,
    closing_stops,
    cut_at_stop,
    estimate_tokens,
)
from orchestrator.rollout.tool_calls.parser import HERMES
from orchestrator.rollout.tool_calls.values import read_call
from orchestrator.seeding import derive_seed
from orchestrator.thinking import THINK_CLOSE, THINK_OPEN, reply_parts, whole_reply

SEEDS = 2**31
"""Some servers accept no larger seed."""

GREETING_SAMPLING = SamplingParams(GREETING_TOKENS)


@dataclass(frozen=True)
class OpenAIChatModel:
    client: OpenAIClient
    name: str
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    thinks = False
    """Its replies are not streamed, and each says so for itself."""

    @property
    def sees_images(self) -> bool:
        """An endpoint does not say so until it is sent one."""
        return self.client.sees_images is not False and has_pillow()

    async def check(self, sampling: SamplingParams = GREETING_SAMPLING) -> None:
        """Raises `InputError` unless the model answers a greeting under these settings."""
        body = self.request_body(ChatRequest(GREETING, sampling), GREETING)
        await self.client.check(body, ChatCompletion.model_validate)

    def count_tokens(self, request: ChatRequest) -> int:
        return estimate_tokens(request)

    def dropped_settings(self, sampling: SamplingParams) -> dict[str, float]:
        """Those of these settings that the endpoint has refused, and that would have mattered."""
        return self.client.dropped_settings(self.request_body(ChatRequest([], sampling), []))

    def request_body(self, request: ChatRequest, messages: list[Message]) -> dict[str, Any]:
        sampling = request.sampling
        body: dict[str, Any] = {
            "messages": messages,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": sampling.seed % SEEDS,
        }
        if sampling.max_new_tokens < sys.maxsize:
            body["max_tokens"] = sampling.max_new_tokens
        # A server removes a stop string, and need not say that it met one. A reply that closed its
        # tag would then look like one that did not, so those stop strings are applied here.
        withheld = closing_stops(sampling.kept_stop)
        if stop := [string for string in sampling.stop if string not in withheld]:
            body["stop"] = stop
        if request.tools:
            body["tools"] = request.tools
        if name := request.required_tool:
            body["tool_choice"] = {"type": "function", "function": {"name": name}}
        elif request.tools and request.tool_choice != "auto":
            body["tool_choice"] = request.tool_choice
        if request.continue_final_message:
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        if self.template_kwargs:
            body["chat_template_kwargs"] = self.template_kwargs
        return body

    def start_conversation(
        self, max_tokens: int, affinity: str = "", has_turns: bool = False
    ) -> "OpenAIConversation":
        return OpenAIConversation(self, max_tokens)

    async def close(self) -> None:
        await self.client.close()


def remote_chat_model(settings: Settings) -> OpenAIChatModel:
    kind, model = settings.topology.engine_kind, settings.model
    assert isinstance(kind, OpenAIEngineKind)
    return OpenAIChatModel(kind.client(settings), model.base, model.chat_template_kwargs)


class OpenAIConversation:
    def __init__(self, model: OpenAIChatModel, max_tokens: int) -> None:
        self._model, self._max_tokens = model, max_tokens
        self._reasoning = ReasoningHistory()

    @property
    def segments(self) -> list[Segment]:
        return []

    def prepare_observation(self, message: Message, max_tokens: int | None) -> Message:
        limit = None if max_tokens is None else CHARACTERS_PER_TOKEN * max_tokens
        return with_text_cut(message, limit)

    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        def read(body: Any) -> Reply:
            completion = ChatCompletion.model_validate(to_plain_data(body))
            said = _apply_stop_strings(
                read_reply(completion, request.sampling.seed), request.sampling
            )
            start = whole_text(request.messages[-1]) if request.continue_final_message else ""
            said.turn.tool_calls = request.allowed_calls(said.turn.tool_calls)
            reply = _with_thinking(said, completion, start)
            self._reasoning.record(completion.choices[0].message, reply, bool(request.tools))
            return reply

        messages = list(map(self._reasoning.restored, outgoing_messages(request.messages)))
        body = self._model.request_body(request, messages)
        try:
            reply = await self._model.client.complete(body, read)
        except EndpointError as error:
            raise _engine_error(error) from None
        if reply.prompt_tokens >= self._max_tokens:  # only the endpoint can count them
            raise ContextLimitError.within(self._max_tokens, reply.prompt_tokens)
        return reply


def _engine_error(error: EndpointError) -> Exception:
    if error.kind == "unusable":
        return RunError(str(error))
    if error.kind == "too_long":
        return ContextLimitError(str(error))
    if error.kind == "no_images":
        return ReplyError(f"{error}, or set `images = false` for rows", is_transient=False)
    return ReplyError(str(error), is_transient=error.kind != "refused")


def _apply_stop_strings(reply: Reply, sampling: SamplingParams) -> Reply:
    """Returns the reply as it would be if the server had stopped at the stop strings."""
    turn = reply.turn
    if not any(string in reply.content for string in sampling.stop):
        return reply
    text = cut_at_stop(reply.content, sampling.stop, sampling.kept_stop)
    tokens = math.ceil(turn.token_count * len(text) / len(turn.text))  # there is no tokenizer
    turn = replace(turn, text=text, token_count=tokens, finish_reason="stop", tool_calls=[])
    return replace(reply, turn=turn, content=text)


def _with_thinking(reply: Reply, completion: ChatCompletion, start: str) -> Reply:
    """Gives a reply its start and its thinking. Thinking that came apart stays apart."""
    turn, given = reply.turn, completion.choices[0].message.text_and_thinking()[1]
    content, thinking = whole_reply(reply.content, given, start)
    has_thought = completion.usage.thinking_tokens
    is_hidden = has_thought and turn.finish_reason == "length" and not (content or turn.tool_calls)
    calls = [] if reply_parts(content).is_unfinished else turn.tool_calls
    markup = "\n".join(HERMES.write(call.name, call.arguments) for call in calls if not call.fault)
    turn = replace(turn, text="\n".join(filter(None, [content, markup])), tool_calls=calls)
    thinks = not (thinking or THINK_OPEN in reply.content or THINK_CLOSE in reply.content)
    apart = thinking if thinking or is_hidden else None
    return replace(reply, turn=turn, content=content, thinks=thinks, reasoning_content=apart)


def outgoing_messages(messages: list[Message]) -> list[Message]:
    """Rewrites messages so that each tool call, and only a call, is followed at once by its result.

    Endpoints insist on that. The response to a malformed call, which the assistant's message lacks,
    is therefore sent as a user message."""
    sent: list[Message] = []
    results: dict[str, Message] = {}
    for message in messages:
        if message["role"] != "tool":
            calls = message.get("tool_calls") or ()
            results = {call["id"]: _empty_result(call["id"]) for call in calls}
            sent += [to_wire_message(message), *results.values()]
        elif result := results.pop(message.get("tool_call_id", ""), None):
            result |= with_pieces({}, pieces_of(message))
        else:
            sent.append(with_pieces({"role": "user"}, pieces_of(message)))
    return sent


def _empty_result(call: str) -> Message:
    return {"role": "tool", "tool_call_id": call, "content": ""}


def read_reply(completion: ChatCompletion, seed: int) -> Reply:
    """Reads a completion's text and calls, or raises `ValueError`. The seed gives ids to calls that
    lack one."""
    choice, usage = completion.choices[0], completion.usage
    message, is_cut_off = choice.message, choice.finish_reason == "length"
    has_sampled = is_cut_off or message.reasoning or message.reasoning_content
    is_blank = message.content is None and not (
        message.refusal or message.tool_calls or has_sampled
    )
    if choice.finish_reason == "content_filter":
        raise ReplyError("the endpoint's content filter stopped the reply")
    if is_blank or choice.finish_reason in ("error", "abort"):
        raise ValueError("the model's reply is missing")
    content = text = message.text_and_thinking()[0]
    calls: list[ToolCall] = []
    for number, given in enumerate(message.tool_calls):
        is_named = given.id and all(given.id != call.id for call in calls)
        name = given.id if is_named else f"call_{derive_seed(seed, number):014x}"
        calls.append(call := replace(_read_function(given.function), id=name))
        arguments = to_text(given.function.arguments) if call.fault else call.arguments
        markup = "\n" * bool(text) + HERMES.write(call.name, arguments)
        text += markup
        content += markup * bool(call.fault)
    tokens = usage.completion_tokens
    if tokens is None:
        tokens = -(-len(message.text_and_thinking()[1] + text) // CHARACTERS_PER_TOKEN)
    turn = Turn(text, tokens, "length" if is_cut_off else "stop", 0, tool_calls=calls)
    return Reply(turn, content, usage.prompt_tokens)


class ReasoningHistory:
    """The reasoning that an endpoint sent during one conversation.

    Some endpoints reject a request with tools unless it comes back on the same messages. It is kept
    apart from the episode's messages, which a harness may rebuild from the fields that it knows."""

    def __init__(self) -> None:
        self._received: dict[str, ReplyMessage] = {}

    def record(self, received: ReplyMessage, reply: Reply, has_tools: bool) -> None:
        """Without tools, some endpoints reject reasoning in a request, so none is kept."""
        kept = ReplyMessage.model_validate({})
        if has_tools:
            calls = zip(received.tool_calls, reply.turn.tool_calls, strict=False)
            valid = [given for given, call in calls if not call.fault]
            kept = received.model_copy(update={"tool_calls": valid})
        kept.content = to_wire_message(reply.message_for_client)["content"]
        self._received[_message_key(to_wire_message(reply.message))] = kept

    def restored(self, message: Message) -> Message:
        """Returns one of the `outgoing_messages` with its reasoning where the endpoint put it."""
        if (received := self._received.get(_message_key(message))) is None:
            return message
        message = message | {"content": received.content}
        message.pop("reasoning_content", None)
        fields = {"reasoning", "reasoning_content", "reasoning_details", "extra_content"}
        message = message | received.model_dump(include=fields, exclude_none=True)
        if received.tool_calls:
            message["tool_calls"] = [
                call | given.model_dump(include=fields, exclude_none=True)
                for call, given in zip(message["tool_calls"], received.tool_calls, strict=True)
            ]
        return message


def _message_key(message: Message) -> str:
    calls = [(c["id"], c["function"]["arguments"]) for c in message.get("tool_calls") or ()]
    return repr((message["role"], (message.get("content") or "").strip(), calls))


def _read_function(function: WireFunction) -> ToolCall:
    if not re.fullmatch(r"[\w.-]{1,128}", function.name, re.ASCII):
        return ToolCall(function.name, fault="the call can't be read: it has no valid name")
    return read_call(function.name, function.arguments)
