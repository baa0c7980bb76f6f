"""Converts what a user's environment or tool returns into messages, step results and grades."""

from collections.abc import Mapping, Sequence
from inspect import isroutine
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

from orchestrator.data.messages import has_parts, read_messages
from orchestrator.data.row_images import IMAGE_TAG, with_row_images
from orchestrator.environments.base import StepResult
from orchestrator.environments.image_finder import ImageFinder, MediaError, stands_for_image
from orchestrator.errors import InputError, RunError, did_you_mean
from orchestrator.images.messages import Piece, pieces_of, with_pieces
from orchestrator.images.values import is_placeholder, parts_of
from orchestrator.plain_data import to_plain_data, to_text
from orchestrator.records import Grade, Image, Message

STEP_KEYS = ("observation", "reward", "done", "info", "reset")
ROLES = ("system", "user", "assistant")
TEXT_PART_KEYS = {"type", "text", "annotations", "meta", "cache_control"}


def as_prompt(
    value: Any, row_images: Sequence[Image] = (), sees_images: bool = True
) -> list[Message]:
    """Reads what `prepare` returned. A malformed message is rejected, not shown as JSON.

    The model has had no say yet, so here an image part may name a file. One that has no image
    stands for the next of `row_images`, as in TRL, and so does a tag, as in verl."""
    parts = value if isinstance(value, list | tuple) else [value]
    if any(map(_holds_function, parts)):
        raise InputError("`prepare` returned a function; return the prompt, and set `self.tools`")
    for part in parts:
        if isinstance(part, Mapping) and part.get("role") in ROLES and not _is_message(part):
            raise InputError(f"`prepare` returned a message without `content`: {part!r:.80}")
    if row_images:
        listed = [{"role": "user", "content": value}] if isinstance(value, str) else list(parts)
        if any(map(_has_placeholder, listed)) or _has_only_tags(listed):
            value = with_row_images(listed, row_images)
    if not (messages := as_messages(value, sees_images, [Path()])):
        raise InputError("`prepare` returned no prompt")
    return messages


def _holds_function(value: Any) -> bool:
    return any(map(isroutine, value if isinstance(value, list | tuple) else [value]))


def _has_placeholder(message: Any) -> bool:
    return _is_message(message) and any(map(is_placeholder, parts_of(message)))


def _has_only_tags(messages: list[Any]) -> bool:
    """Whether the user's text asks for images that the messages do not carry."""
    if not all(_is_message(each) and isinstance(each.get("content"), str) for each in messages):
        return False
    asked = (each["content"] for each in messages if each["role"] == "user")
    return any(IMAGE_TAG in text for text in asked) and not any("images" in m for m in messages)


def as_messages(
    value: Any, sees_images: bool = True, folders: Sequence[Path] = ()
) -> list[Message]:
    """Any value other than messages becomes a user message, in JSON but for text and images."""
    if value is None or (isinstance(value, list) and not value):
        return []
    listed = value if isinstance(value, list | tuple) and value else [value]
    if all(map(_is_message, listed)):
        return read_messages([_as_plain_message(each, sees_images, folders) for each in listed])
    finder = ImageFinder(folders, refuses_other_media=True, sees_images=sees_images)
    return [with_pieces({"role": "user"}, finder.pieces(_written(value, finder)))]


def result_pieces(value: Any, sees_images: bool) -> list[Piece]:
    """Reads what a tool returned. Raises `ImageError` or `MediaError`."""
    finder = ImageFinder(refuses_other_media=True, sees_images=sees_images, is_from_tool=True)
    text = _written(value, finder)
    if finder.found and not sees_images:
        raise MediaError.of_image()
    return finder.pieces(text)


def _written(value: Any, finder: ImageFinder) -> str:
    """Joins content parts, and shows other data as JSON. A list with an image is one of parts."""
    value = finder.replaced(value)
    parts = value if isinstance(value, list | tuple) else [value]
    if any(map(stands_for_image, parts)):
        return "\n".join(to_text(_text_of(part)) for part in parts)
    if parts and all(map(_is_text_part, parts)):
        return "\n".join(to_text(part["text"]) for part in parts)
    return to_text(value)


def _is_text_part(part: Any) -> bool:
    is_part = isinstance(part, Mapping) and part.keys() == {"type", "text"}
    return is_part and part["type"] == "text"


def _text_of(part: Any) -> Any:
    """The text of a part in any dialect. Anything else stays as it is."""
    fields = vars(part) if hasattr(part, "model_dump") else part
    if not isinstance(fields, Mapping) or not isinstance(fields.get("text"), str):
        return part
    is_part = {key for key, each in fields.items() if each is not None} <= TEXT_PART_KEYS
    return fields["text"] if is_part else part


def _is_message(value: Any) -> bool:
    has_role = isinstance(value, Mapping) and "role" in value
    return has_role and ("content" in value or "tool_calls" in value)


def _as_plain_message(
    message: Mapping[str, Any], sees_images: bool, folders: Sequence[Path]
) -> Message:
    """An environment may give any data as a message's content, which is then shown as JSON."""
    content, listed = message.get("content"), message.get("images")
    takes_all = sees_images or has_parts(content)  # parts are never mere data
    finder = ImageFinder(folders, refuses_other_media=True, sees_images=takes_all)
    text = "" if content is None else _written(content, finder)
    if finder.found or not has_parts(to_plain_data(content)):
        content = text
    given: Message = to_plain_data({**message, "content": content, "images": None})
    del given["images"]
    if finder.found:
        given = with_pieces(given, finder.pieces(text))
    if listed is None:
        return given
    images = list(map(finder.image_of, listed if isinstance(listed, list | tuple) else [listed]))
    if finder.found:  # they go before the content, as in Ollama's API
        return with_pieces(given, [*images, *pieces_of(given)])
    return given | {"images": images}


class StepFields(NamedTuple):
    observation: Any
    reward: Any
    done: bool
    resets: bool
    info: dict[str, Any]


def as_step_result(value: Any, sees_images: bool = True) -> StepResult:
    step = step_fields(value)
    if isinstance(step.reward, Mapping):
        raise RunError(
            f"`advance` returned {step.reward!r:.80} as a reward; return a number, or set "
            "environment.seats to give each seat its own"
        )
    observations, reward = as_messages(step.observation, sees_images), as_reward(step.reward)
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
