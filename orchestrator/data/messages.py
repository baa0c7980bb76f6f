"""Reads messages and tools as people store them, and gives them the one shape that rlrun uses.

In that shape `content` is text, an assistant's thinking is `reasoning_content`, a call has an id
and a dict of arguments, a tool's result names its call, and no key is null.
Images are in `images`, with a mark for each in the text."""

import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.images.files import ImageError
from orchestrator.images.messages import Piece, pieces_of, with_pieces
from orchestrator.images.values import image_from, image_of_part, is_image_part, is_pil_image
from orchestrator.plain_data import JSON_DECODER, to_plain_data, to_text
from orchestrator.records import IMAGE_MARK, Image, Message
from orchestrator.thinking import THINK_CLOSE, THINK_OPEN, join_thinking

Tool = dict[str, Any]

THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
THINKING_PARTS = ("thinking", "reasoning")
MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url")
NULL_IN_SCHEMAS = ("default", "const")
"""The keys of a JSON Schema for which null is a value."""
SHAREGPT_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "model", "bing", "bard"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "function_response"), "tool"),
    "function_call": "assistant",
}
TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class MessageError(InputError):
    """`path` says where the fault is, as in `messages.0.content`."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(f"`{path}`: {reason}")
        self.path, self.reason = path, reason


def read_messages(
    value: Any,
    tools: Sequence[Tool] = (),
    path: str = "messages",
    keep_roles: bool = False,
    folders: Sequence[Path] = (),
) -> list[Message]:
    """Raises `MessageError`. The role `developer` becomes `system`, and `function` becomes `tool`,
    unless `keep_roles` is set. Only with `folders` to look in may an image be given by its path."""
    if not isinstance(value, list):
        raise MessageError(path, f"must be a list of messages, not {value!r:.40}")
    if all(map(_is_plain, value)):
        return list(value)
    messages = [_read_message(each, f"{path}.{n}", folders) for n, each in enumerate(value)]
    is_filled = is_null_filled(value)
    for number, message in enumerate(messages):
        if message["role"] == "developer" and not keep_roles:
            message["role"] = "system"
        if message["role"] == "function" and not keep_roles:
            message["role"] = "tool"
        given, where = message.pop("tool_calls", None), f"{path}.{number}.tool_calls"
        if older := message.pop("function_call", None):  # OpenAI's API before it had tools
            given = given or older
        if listed := as_list(given, where):
            message["tool_calls"] = [
                _read_call(call, f"{where}.{n}", tools, is_filled) for n, call in enumerate(listed)
            ]
        if message["content"] is None:
            if not listed and "reasoning_content" not in message:
                raise MessageError(f"{path}.{number}", "has no `content`; give it as text")
            message["content"] = ""
    link_results_to_calls(messages)
    return messages


def is_sharegpt(value: Any) -> bool:
    """Whether the messages have their text under `value`: ShareGPT's turns, or the parts of
    LlamaFactory's newer files."""
    match value:
        case [{"from": str(), "value": _} as first, *_]:
            return first.get("role") is None
        case [{"content": [{"type": _, "value": str() | Image()}, *_]}, *_]:
            return True
    return False


def from_sharegpt(turns: list[Any], path: str) -> list[Message]:
    """Rewrites ShareGPT's turns as OpenAI's messages, which `read_messages` then takes."""
    return [_from_turn(each, f"{path}.{number}") for number, each in enumerate(turns)]


def _from_turn(value: Any, path: str) -> Message:
    turn = {key: each for key, each in as_object(value, path).items() if each is not None}
    speaker = str(turn.pop("from", turn.pop("role", ""))).strip().lower()
    content = turn.pop("value", turn.pop("content", None))
    if speaker not in SHAREGPT_ROLES:
        raise MessageError(
            f"{path}.from",
            f"must be `human`, `gpt`, `system`, `function_call` or `observation`, "
            f"not `{speaker:.40}`",
        )
    if "loss_weight" in turn:
        turn["weight"] = turn.pop("loss_weight")
    if speaker == "function_call":
        content, turn["tool_calls"] = _text_and_calls(content, f"{path}.value")
    elif isinstance(content, list) and all(_is_valued_part(each) for each in content):
        if calls := [each["value"] for each in content if each["type"] == "tool_call"]:
            turn["tool_calls"] = calls
        said = (each for each in content if each["type"] != "tool_call")
        content = [
            {"type": each["type"], "image" if is_image_part(each) else "text": each["value"]}
            for each in said
        ] or ""
    return {"role": SHAREGPT_ROLES[speaker], "content": content, **turn}


def _is_valued_part(part: Any) -> bool:
    return isinstance(part, dict) and part.keys() >= {"type", "value"}


def _text_and_calls(value: Any, path: str) -> tuple[str, list[Any]]:
    """A `function_call` turn is the JSON of one call or of several. Thinking may come before it,
    and so may any text if the JSON is in `<tool_call>` tags."""
    if not isinstance(value, str):
        return "", as_list(value, path)
    thinking = ""
    if value.lstrip().startswith(THINK_OPEN):
        inside, closing, value = value.partition(THINK_CLOSE)
        thinking = inside + closing
    is_json = value.lstrip().startswith(("{", "["))
    if is_json or not (tagged := TAGGED_CALL.findall(value)):
        return thinking, as_list(value, path)
    calls = [call for each in tagged for call in as_list(each, path)]
    return (thinking + TAGGED_CALL.sub("", value)).rstrip(), calls


def read_tools(value: Any, is_filled: bool = False) -> list[Tool]:
    """Returns tools in OpenAI's format. `is_filled` is `is_null_filled` of the row's messages."""
    tools = [_read_tool(each, f"tools.{n}") for n, each in enumerate(as_list(value, "tools"))]
    if is_filled or _without_nulls(tools, NULL_IN_SCHEMAS) != tools:
        return list(map(_without_nulls, tools))
    return tools


def read_content(content: Any, path: str = "content") -> tuple[str, str]:
    """Returns the text and the thinking. Parts are joined by line breaks."""
    if isinstance(content, str):
        return content, ""
    for number, part in enumerate(content if isinstance(content, list) else [content]):
        if _is_image(part):
            raise MessageError(f"{path}.{number}", "an image cannot go here, where only text may")
    pieces, thinking = read_pieces(content, path)
    return "".join(map(str, pieces)), thinking


def read_pieces(
    content: Any, path: str = "content", folders: Sequence[Path] = ()
) -> tuple[list[Piece], str]:
    """Returns the texts and the images in order, and the thinking. Texts that follow each other are
    joined by line breaks. Nothing is put around an image, which is for the chat template to do."""
    if isinstance(content, str):
        return [content], ""
    if not isinstance(content, list | dict):
        raise MessageError(path, f"must be text or a list of text parts, not {content!r:.40}")
    pieces: list[Piece] = []
    thoughts = []
    for number, part in enumerate(content if isinstance(content, list) else [content]):
        match _without_nulls(part):
            case str(text):
                _add_text(pieces, text)
            case given if _is_image(given):
                pieces.append(_read_image(given, f"{path}.{number}", folders))
            case {"type": str(kind)} as given if kind in THINKING_PARTS:
                thought = given.get(kind, given.get("text", ""))
                thoughts.append(read_content(thought, f"{path}.{number}.{kind}")[0])
            case {"type": kind} if kind not in TEXT_PARTS:
                reason = f"a part of type `{kind!s:.40}` is not supported; only text and images are"
                raise MessageError(f"{path}.{number}", reason)
            case {"text": str(text)} | {"refusal": str(text)}:
                _add_text(pieces, text)
            case _:
                raise MessageError(f"{path}.{number}", 'must be {"type": "text", "text": "..."}')
    return pieces, "\n".join(filter(None, thoughts))


def _add_text(pieces: list[Piece], text: str) -> None:
    follows_text = bool(pieces) and isinstance(pieces[-1], str)
    pieces.append(f"{pieces.pop()}\n{text}" if follows_text else text)


def _is_image(part: Any) -> bool:
    return is_image_part(part) or isinstance(part, Image) or is_pil_image(part)


def _read_image(value: Any, path: str, folders: Sequence[Path]) -> Image:
    try:
        return (image_of_part if is_image_part(value) else image_from)(value, folders)
    except ImageError as error:
        raise MessageError(path, str(error)) from None


def _with_listed_images(
    pieces: list[Piece], listed: Any, path: str, folders: Sequence[Path]
) -> list[Piece]:
    """A message's `images` are rlrun's own if its text marks them. Ollama's go before the text."""
    values = listed if isinstance(listed, list) else [listed]
    images = [_read_image(each, f"{path}.{n}", folders) for n, each in enumerate(values)]
    match pieces:
        case [str(text)] if text.count(IMAGE_MARK) == len(images):
            return pieces_of({"content": text, "images": images})
    return [*images, *pieces]


def has_parts(content: Any) -> bool:
    """Tells a list of content parts from other data, which a tool may return."""
    kinds = TEXT_PARTS + THINKING_PARTS + MEDIA_PARTS
    is_list = isinstance(content, list) and bool(content)
    return is_list and all(isinstance(each, dict) and each.get("type") in kinds for each in content)


def is_null_filled(messages: Any) -> bool:
    """Whether the messages have been through Parquet or Arrow, which give every object in a column
    the keys of all the others. A null argument is then no choice of the row's author."""
    return isinstance(messages, list) and any(
        isinstance(each, dict) and each.get("role") == "user" and each.get("tool_calls", 0) is None
        for each in messages
    )


def whole_text(message: Message) -> str:
    """The message's content, after any thinking. Thinking that nothing follows is left open."""
    content, thinking = message.get("content") or "", message.get("reasoning_content") or ""
    is_unfinished = bool(thinking) and not content and not message.get("tool_calls")
    return join_thinking(thinking, content, is_unfinished)


def _is_plain(value: Any) -> bool:
    """Most messages need no work, and a file may have millions."""
    is_pair = isinstance(value, dict) and len(value) == 2 and isinstance(value.get("content"), str)
    return is_pair and value.get("role") in ("system", "user", "assistant")


def _read_message(value: Any, path: str, folders: Sequence[Path]) -> Message:
    """Reads all but the calls. `content` is None if there is none."""
    message = {key: each for key, each in as_object(value, path).items() if each is not None}
    if not isinstance(role := message.get("role"), str):
        raise MessageError(f"{path}.role", "must be text, such as `user` or `assistant`")
    content, listed = message.get("content"), message.pop("images", None)
    if role in ("tool", "function") and content is not None and not has_parts(content):
        content = to_text(content)
    pieces, thinking = read_pieces([] if content is None else content, f"{path}.content", folders)
    if listed:
        pieces = _with_listed_images(pieces, listed, f"{path}.images", folders)
    message = (
        with_pieces(message, pieces)
        if pieces or content is not None
        else message | {"content": None}
    )
    if role == "assistant" and "images" in message:
        raise MessageError(
            f"{path}.content",
            "has an image, which the assistant cannot write; move it to the user's message",
        )
    if role != "assistant":
        if thinking:
            raise MessageError(f"{path}.content", "has thinking, which only an assistant's may")
        return message
    for key in THINKING_KEYS:
        other = "".join(read_content(message.pop(key, None) or "", f"{path}.{key}"))
        if thinking and other and thinking.strip() != other.strip():
            raise MessageError(
                f"{path}.{key}", "differs from the message's other thinking; keep one"
            )
        thinking = thinking or other
    return message | {"reasoning_content": thinking} if thinking.strip() else message


def _read_call(value: Any, path: str, tools: Sequence[Tool], is_filled: bool) -> dict[str, Any]:
    call = as_object(value, path)
    function, where = _function_of(call, path)
    key = "arguments" if function.get("arguments") is not None else "parameters"
    given = function.get(key)
    is_blank = given is None or (isinstance(given, str) and not given.strip())
    arguments = {} if is_blank else as_object(given, f"{where}.{key}")
    if isinstance(given, dict):
        arguments = _without_added_nulls(arguments, _schema_of(function["name"], tools), is_filled)
    return {
        "id": "" if call.get("id") is None else str(call["id"]),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _read_tool(value: Any, path: str) -> Tool:
    tool = _from_input_schema(as_object(value, path))
    function, where = _function_of(tool, path)
    if isinstance(parameters := function.get("parameters"), str):
        function = function | {"parameters": as_object(parameters, f"{where}.parameters")}
    if where == path:
        tool, function = {}, {k: v for k, v in function.items() if k not in ("type", "function")}
    # The order of the keys stays, since templates write a tool as JSON.
    typed = tool if tool.get("type") else {"type": None} | tool
    return typed | {"type": "function", "function": function}


def _from_input_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """Reads the forms of Anthropic and MCP. Their other keys are meant for the API or the host."""
    for key in ("input_schema", "inputSchema"):
        if tool.get(key) is not None and tool.get("parameters") is None:
            own = {name: tool[name] for name in ("name", "description") if name in tool}
            return own | {"parameters": tool[key]}
    return tool


def _function_of(holder: dict[str, Any], path: str) -> tuple[dict[str, Any], str]:
    """The part of a call or a tool that has the name, and its path. It need not be nested."""
    if holder.get("type") not in (None, "function"):
        raise MessageError(f"{path}.type", "only `function` is supported")
    if holder.get("function") is not None:
        path = f"{path}.function"
        holder = as_object(holder["function"], path)
    if not isinstance(holder.get("name"), str) or not holder["name"]:
        raise MessageError(f"{path}.name", "is required, as text")
    return holder, path


def link_results_to_calls(messages: list[Message]) -> None:
    """A result answers the call with its id, or else the first with its name, or else the next."""
    taken = {call["id"] for message in messages for call in message.get("tool_calls", ())}
    # Mistral's templates insist on nine letters or digits.
    free = (name for number in count(1) if (name := f"call{number:05}") not in taken)
    waiting: list[dict[str, Any]] = []
    unnamed: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
            unnamed = [call for call in waiting if not call["id"]]
            for call in unnamed:
                call["id"] = next(free)
        elif message["role"] == "tool" and (found := _answered(message, waiting, unnamed)):
            waiting = [call for call in waiting if call is not found]
            message["tool_call_id"] = found["id"] = str(message.get("tool_call_id") or found["id"])
            message["name"] = message.get("name") or found["function"]["name"]


def _answered(
    result: Message, waiting: list[dict[str, Any]], unnamed: list[dict[str, Any]]
) -> dict[str, Any] | None:
    if given := result.get("tool_call_id"):
        same = [call for call in waiting if call["id"] == str(given)]
        waiting = same or [call for call in waiting if call in unnamed]
    named = (call for call in waiting if call["function"]["name"] == result.get("name"))
    return next(named, next(iter(waiting), None))


def _schema_of(name: str, tools: Sequence[Tool]) -> dict[str, Any]:
    found = (t["function"].get("parameters") for t in tools if t["function"]["name"] == name)
    return schema if isinstance(schema := next(found, None), dict) else {}


def _without_added_nulls(
    arguments: dict[str, Any], schema: dict[str, Any], is_filled: bool
) -> dict[str, Any]:
    """A null stays if the tool requires the argument, or if the row's author may have meant it."""
    required, declared = schema.get("required"), schema.get("properties")

    def is_meant(key: str) -> bool:
        if isinstance(required, list) and key in required:
            return True
        return not is_filled and (not isinstance(declared, dict) or key in declared)

    return {
        key: _without_nulls(value) if is_filled else value
        for key, value in arguments.items()
        if value is not None or is_meant(key)
    }


def _without_nulls(value: Any, kept: Sequence[str] = ()) -> Any:
    if isinstance(value, list):
        return [_without_nulls(each, kept) for each in value]
    if not isinstance(value, dict):
        return value
    return {k: _without_nulls(v, kept) for k, v in value.items() if v is not None or k in kept}


def as_list(value: Any, path: str) -> list[Any]:
    if isinstance(value, str):
        value = _decode(value, path) if value.strip() else None
    if not isinstance(value, list | dict | None):
        raise MessageError(path, "must be a list, or one as JSON text")
    return [value] if value and isinstance(value, dict) else list(value or ())


def as_object(value: Any, path: str) -> dict[str, Any]:
    while isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
        value = _decode(value, path)  # some files have been encoded twice
    if not isinstance(value, dict):
        raise MessageError(path, "must be an object, or one as JSON text")
    return value


def _decode(text: str, path: str) -> Any:
    try:
        return to_plain_data(JSON_DECODER.decode(text))
    except (ValueError, RecursionError) as error:
        reason = "nested too deeply" if isinstance(error, RecursionError) else str(error)
        raise MessageError(path, f"is not valid JSON ({reason:.100})") from None
