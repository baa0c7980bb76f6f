"""Converts what a user's environment or tool returns into messages, step results and grades."""

import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from inspect import isroutine
from typing import Any, NamedTuple, SupportsFloat

from orchestrator.data.messages import MEDIA_PARTS, has_parts, read_messages
from orchestrator.environments.base import StepResult
from orchestrator.errors import InputError, RunError, did_you_mean
from orchestrator.plain_data import MAX_DEPTH, to_plain_data, to_text
from orchestrator.records import Grade, Message

STEP_KEYS = ("observation", "reward", "done", "info", "reset")
ROLES = ("system", "user", "assistant")
MEDIA_KEYS = {*MEDIA_PARTS, "data", "source"}
IMAGE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")
IMAGE_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,[\w+/=\s-]+")


class MediaError(RunError):
    """An environment or a tool returned audio, video, or an image for a model that cannot see."""

    @classmethod
    def of_image(cls, kind: str = "an image") -> "MediaError":
        return cls(
            f"the environment or a tool gave the model {kind}, but this model cannot read images; "
            "use a vision-language model, or describe the image in words"
        )


def as_prompt(value: Any) -> list[Message]:
    """Reads what `prepare` returned. A malformed message is rejected, not shown as JSON."""
    parts = value if isinstance(value, list | tuple) else [value]
    if any(map(_holds_function, parts)):
        raise InputError("`prepare` returned a function; return the prompt, and set `self.tools`")
    for part in parts:
        if isinstance(part, Mapping) and part.get("role") in ROLES and not _is_message(part):
            raise InputError(f"`prepare` returned a message without `content`: {part!r:.80}")
    if not (messages := as_messages(value)):
        raise InputError("`prepare` returned no prompt")
    return messages


def _holds_function(value: Any) -> bool:
    return any(map(isroutine, value if isinstance(value, list | tuple) else [value]))


def as_messages(value: Any) -> list[Message]:
    """Any value other than messages becomes a user message, in JSON unless it is text."""
    if value is None or (isinstance(value, list) and not value):
        return []
    listed = value if isinstance(value, list | tuple) and value else [value]
    if all(map(_is_message, listed)):
        return read_messages([_as_plain_message(each) for each in listed])
    return [{"role": "user", "content": observation_text(value)}]


def observation_text(value: Any) -> str:
    """Joins text content parts, and shows other data as JSON.

    Raises `MediaError` for an image or audio, or the model would be trained on its encoding."""
    _reject_media(value)
    parts = value if isinstance(value, list | tuple) else [value]
    if parts and all(map(_is_text_part, parts)):
        return "\n".join(to_text(part["text"]) for part in parts)
    return to_text(value)


def _is_text_part(part: Any) -> bool:
    is_part = isinstance(part, Mapping) and part.keys() == {"type", "text"}
    return is_part and part["type"] == "text"


def _reject_media(value: Any, depth: int = 0) -> None:
    if kind := _media_kind(value):
        raise MediaError(
            f"the environment or a tool gave the model {kind}, but models are given text only; "
            "describe it in words instead"
        )
    if is_dataclass(value) or hasattr(value, "model_dump"):
        value = getattr(value, "__dict__", None)
    if isinstance(value, Mapping | list | tuple) and depth < MAX_DEPTH:
        for each in value.values() if isinstance(value, Mapping) else value:
            _reject_media(each, depth + 1)


def _media_kind(value: Any) -> str | None:
    if isinstance(value, Mapping):
        kind = value.get("type")
        is_part = isinstance(kind, str) and kind in MEDIA_PARTS
        return f"a part of type `{kind}`" if is_part and MEDIA_KEYS & value.keys() else None
    if isinstance(value, bytes | bytearray):
        return "the bytes of an image" if value.startswith(IMAGE_SIGNATURES) else None
    if isinstance(value, str):
        return "an image in Base64" if IMAGE_DATA_URL.fullmatch(value) else None
    is_image = any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)
    return "a PIL image" if is_image else None


def _is_message(value: Any) -> bool:
    has_role = isinstance(value, Mapping) and "role" in value
    return has_role and ("content" in value or "tool_calls" in value)


def _as_plain_message(message: Mapping[str, Any]) -> Message:
    """An environment may give any data as a message's content, which is then shown as JSON."""
    _reject_media(content := message.get("content"))
    if not has_parts(to_plain_data(content)):
        content = "" if content is None else observation_text(content)
    given: Message = to_plain_data({**message, "content": content})
    return given


class StepFields(NamedTuple):
    observation: Any
    reward: Any
    done: bool
    resets: bool
    info: dict[str, Any]


def as_step_result(value: Any) -> StepResult:
    step = step_fields(value)
    if isinstance(step.reward, Mapping):
        raise RunError(
            f"`advance` returned {step.reward!r:.80} as a reward; return a number, or set "
            "environment.seats to give each seat its own"
        )
    observations, reward = as_messages(step.observation), as_reward(step.reward)
    return StepResult(observations, reward, step.done, step.resets, step.info)


def step_fields(value: Any) -> StepFields:
    """Reads what `advance` returned: a tuple or a dict."""
    if isinstance(value, tuple) and len(value) in (3, 4):
        value = dict(zip(STEP_KEYS, value, strict=False))
    if not isinstance(value, Mapping):
        raise InputError(f"returned {value!r:.80} instead of `observation, reward, done`")
    if unknown := [str(key) for key in value if key not in STEP_KEYS]:
        raise InputError(
            f"returned the key `{unknown[0]:.80}`{did_you_mean(unknown[0], STEP_KEYS)}"
        )
    done, info = to_plain_data(value.get("done", False)), value.get("info", {})
    if not isinstance(done, bool):
        raise InputError(f"returned {done!r:.80} as `done`, instead of True or False")
    if not isinstance(info, Mapping):
        raise InputError(f"returned {info!r:.80} as `info`, instead of a dict")
    observation, reward = value.get("observation"), value.get("reward", 0)
    return StepFields(observation, reward, done, bool(value.get("reset")), dict(info))


def as_grade(value: Any) -> Grade:
    """Reads what `grade` returned: a number, or a dict of named components to add up."""
    if not isinstance(value, Mapping):
        return Grade(_number(value))
    components = {to_text(name): _number(part) for name, part in value.items()}
    return Grade(sum(components.values()), components=components)


def as_reward(value: Any) -> float | list[float]:
    """An array or a tensor that has one element is a number, as it is to `float`."""
    is_vector = getattr(value, "ndim", None) == 1 and len(value) != 1
    if is_vector or isinstance(value, list | tuple):
        return list(map(_number, value))
    return _number(value)


def _number(value: Any) -> float:
    if isinstance(value, str) or not isinstance(value, SupportsFloat):
        raise InputError(f"returned {value!r:.80} as a reward, instead of a number")
    return float(value)
