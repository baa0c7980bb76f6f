"""Errors in the form that OpenAI's API gives them."""

from typing import Any

from orchestrator.errors import describe_error
from orchestrator.redaction import redact
from orchestrator.rollout.chat_model import ContextLimitError, ReplyError


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {
            "message": redact(str(self)),
            "type": kind,
            "param": self.param,
            "code": self.code,
        }
        return {"error": fields}


def invalid_value(param: str, message: str) -> ApiError:
    return ApiError(400, message, "invalid_value", param)


def unsupported_parameter(param: str, message: str = "is not supported; leave it out") -> ApiError:
    return ApiError(400, message, "unsupported_parameter", param)


def unknown_url() -> ApiError:
    return ApiError(404, "nothing is served at this URL", "unknown_url")


def as_api_error(error: BaseException) -> ApiError:
    match error:
        case ApiError():
            return error
        case ContextLimitError():
            return ApiError(400, str(error), "context_length_exceeded", "messages")
        case ReplyError(is_transient=True):
            return ApiError(502, str(error), "no_reply")
        case ReplyError():
            return ApiError(400, str(error), "no_reply")
    return ApiError(500, describe_error(error))
