"""A request for a reply in JSON. Sampling is not constrained: the model is asked, and its reply can
be checked."""

import json
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.errors import InputError, describe_error
from orchestrator.graders.json import FENCED, parse_json
from orchestrator.graders.json_schema import JsonSchema
from orchestrator.images.messages import pieces_of, with_pieces
from orchestrator.rollout.chat_model import ChatRequest, Reply
from orchestrator.serving.http_server import ApiError, invalid_value
from orchestrator.wording import clipped

MAX_QUOTED_CHARACTERS = 400


@dataclass(frozen=True, slots=True)
class JsonFormat:
    parameter: str
    """The one that asks for it, which errors name."""
    schema: dict[str, Any] | None = None
    """Without one, any JSON object will do."""

    def asked_for_in(self, chat: ChatRequest) -> ChatRequest:
        wanted = "a JSON object."
        if self.schema is not None:
            text = json.dumps(self.schema, ensure_ascii=False)
            wanted = f"JSON that fits this JSON Schema: {text}"
        first, *others = chat.messages
        first = with_pieces(first, [*pieces_of(first), f"\n\nReply with nothing but {wanted}"])
        return replace(chat, messages=[first, *others])


class JsonChecker:
    def __init__(self, wanted: JsonFormat) -> None:
        """Raises `ApiError` if the schema is not valid."""
        self._parameter = wanted.parameter
        schema = {"type": "object"} if wanted.schema is None else wanted.schema
        try:
            self._schema = JsonSchema(schema)
        except InputError as error:
            raise invalid_value(self._parameter, f"{error!s:.300}") from None

    def checked(self, reply: Reply) -> Reply:
        """Returns the reply with nothing but JSON as its content, or raises `ApiError`. A reply
        that calls a tool needs no content, and one that was cut off has that as its finish
        reason."""
        message = reply.message_for_client
        if reply.turn.finish_reason == "length" and "tool_calls" not in message:
            return reply
        answer = message["content"].strip()
        text = fenced[1].strip() if (fenced := FENCED.fullmatch(answer)) else answer
        if (fault := self._fault(text)) and "tool_calls" not in message:
            raise ApiError(
                400,
                f"the model's reply {fault}. This server asks for the format and checks the reply, "
                f"but cannot enforce it. The reply was: {clipped(answer, MAX_QUOTED_CHARACTERS)}",
                "json_validate_failed",
                self._parameter,
            )
        thinking = message.get("reasoning_content")
        return replace(reply, content="" if fault else text, reasoning_content=thinking)

    def _fault(self, text: str) -> str | None:
        try:
            value = parse_json(text)
        except (ValueError, RecursionError) as error:
            return f"is not JSON ({error})"
        try:
            found = self._schema.violation(value)
        except Exception as error:  # such as a `$ref` to nowhere, or a `pattern` that is too slow
            reason = f"the schema cannot be applied: {describe_error(error):.300}"
            raise invalid_value(self._parameter, reason) from None
        return found and f"does not fit the schema ({found})"
