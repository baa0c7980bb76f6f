"""Turns a row into the messages that open its episode, or that demonstrate one."""

from itertools import takewhile
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

from orchestrator.errors import InputError, describe
from orchestrator.records import Message, Task
from orchestrator.tables.columns import ABSENT, list_columns, look_up
from orchestrator.tables.values import MalformedError, decode_messages

if TYPE_CHECKING:
    from orchestrator.tables.templates import RowTemplate

ID_COLUMNS = ("task_id", "id")
OWN_PROMPT_COLUMNS = ("messages", "prompt")
NAME_YOURS = 'name yours in the config, as in prompt = "{{ column }}"'


class RowError(InputError):
    def __init__(self, task: Task, reason: str) -> None:
        super().__init__(f"{task.origin}: {reason}")
        self.reason = reason


class MissingColumnError(RowError):
    pass


def row_template(source: str, key: str) -> "RowTemplate":
    """Jinja is imported late, so that a config with no template starts without it."""
    from orchestrator.tables.templates import compile_template

    return compile_template(source, key)


class Prompter:
    def __init__(self, prompt: str | None, system: str | None) -> None:
        self.prompt = None if prompt is None else row_template(prompt, "prompt")
        self.system = None if system is None else row_template(system, "system")

    @property
    def columns(self) -> tuple[str, ...]:
        own = self.prompt.columns if self.prompt else OWN_PROMPT_COLUMNS
        return own + (self.system.columns if self.system else ())

    def messages(self, task: Task) -> list[Message]:
        prompt = _render(self.prompt, "prompt", task) if self.prompt else _own_prompt(task)
        messages = _as_messages(prompt, task)
        if self.system is None:
            return messages
        if messages[0]["role"] == "system":
            raise RowError(task, "the row has a system message, and so has the config; remove one")
        return [{"role": "system", "content": _render(self.system, "system", task)}, *messages]


def fingerprint(messages: list[Message]) -> int:
    """Equal, within one process, for prompts that read the same however they were saved."""
    return hash(tuple([(m["role"], _as_read(m["content"])) for m in messages]))


def row_fingerprint(row: dict[str, Any]) -> int:
    """For tasks that hold more than their prompt shows. An id alone doesn't make two differ."""
    return hash(repr(sorted((key, repr(row[key])) for key in row if key not in ID_COLUMNS)))


def _as_read(text: str) -> str:
    return normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()


def demonstration(task: Task) -> list[Message]:
    """The messages of a row for supervised fine-tuning."""
    messages = _decoded(look_up(task.row, "messages"), task)
    if messages is ABSENT:
        raise MissingColumnError(
            task, f"no column `messages`; the row has {list_columns(task.row)}"
        )
    if not isinstance(messages, list) or not all(_is_message(m) or _is_call(m) for m in messages):
        raise RowError(
            task, "`messages` is not a list of messages; give each `role` and `content` as text"
        )
    for message in messages:
        if message["role"] != "assistant" == message["role"].strip().lower():
            raise RowError(
                task, f"the role `{message['role']}` would not be learned; write `assistant`"
            )
        if message.get("weight") not in (None, 0, 1):
            raise RowError(task, f"a message's `weight` is 0 or 1, not {message['weight']!r:.40}")
    if not any(map(is_learned, messages)):
        raise RowError(task, "`messages` has no reply of the assistant to learn from; add one")
    if not opening_of(messages):
        raise RowError(task, "`messages` starts with the assistant's; put a prompt before it")
    return messages


def is_learned(message: Message) -> bool:
    """An empty reply would teach the model to say nothing."""
    is_reply = message["role"] == "assistant" and (_is_call(message) or message["content"].strip())
    return bool(is_reply) and message.get("weight") != 0


def opening_of(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda message: message["role"] != "assistant", messages))


def _render(template: "RowTemplate", key: str, task: Task) -> str:
    try:
        return template.render(task.row)
    except Exception as error:
        raise _explained(error, f"can't fill in `{key}`", task) from None


def _explained(error: Exception, failure: str, task: Task) -> RowError:
    from jinja2 import UndefinedError

    from orchestrator.tables.templates import NullError

    if isinstance(error, NullError):
        return RowError(task, f"{failure}: {error.message}")
    if isinstance(error, UndefinedError):
        reason = f"{error.message}; the row has {list_columns(task.row)}"
        return MissingColumnError(task, f"{failure}: {reason}")
    is_text = isinstance(error, TypeError) and "str" in str(error)
    fix = "; to calculate with a column of text, write `column | int`" * is_text
    return RowError(task, f"{failure}: {describe(error)}{fix}")


def _own_prompt(task: Task) -> Any:
    given = [v for name in OWN_PROMPT_COLUMNS if (v := look_up(task.row, name)) is not ABSENT]
    if not given:
        raise MissingColumnError(
            task,
            f"no column `messages` or `prompt`, and the row has {list_columns(task.row)}; "
            + NAME_YOURS,
        )
    return _decoded(given[0] or given[-1], task)


def _decoded(value: Any, task: Task) -> Any:
    try:
        return decode_messages(value)
    except MalformedError as error:
        raise RowError(task, str(error)) from None


def _as_messages(prompt: Any, task: Task) -> list[Message]:
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        raise RowError(task, "the prompt is empty; fill it in, or remove the row")
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not all(map(_is_message, prompt)):
        raise RowError(
            task,
            "a prompt must be text or a list of messages; give each message `role` and "
            "`content` as text",
        )
    if prompt[-1]["role"] == "assistant":
        raise RowError(
            task,
            "the messages end with the assistant's, which gives the answer away; "
            "move it to a column of its own",
        )
    return list(prompt)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(key), str) for key in ("role", "content")
    )


def _is_call(value: Any) -> bool:
    """A reply that calls tools needs no text."""
    is_reply = isinstance(value, dict) and value.get("role") == "assistant"
    return (
        is_reply and bool(value.get("tool_calls")) and isinstance(value.get("content") or "", str)
    )
