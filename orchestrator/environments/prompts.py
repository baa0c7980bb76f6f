"""Turns a row into the messages that open its episode."""

from typing import Any

from jinja2 import StrictUndefined, Template, TemplateSyntaxError, UndefinedError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from orchestrator.errors import InputError, describe
from orchestrator.grading.gold import list_columns
from orchestrator.records import Message, Task


def _refuse_null(value: Any) -> Any:
    if value is None:
        raise InputError("a column that it uses is null")
    return value


class _RowJinja(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """`order.items` means the column, not the method that every dict has."""
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


JINJA = _RowJinja(undefined=StrictUndefined, finalize=_refuse_null, keep_trailing_newline=True)


class Prompter:
    def __init__(self, prompt: str | None, system: str | None) -> None:
        self._prompt = _compile(prompt, "prompt")
        self._system = _compile(system, "system")

    def messages(self, task: Task) -> list[Message]:
        prompt = _render(self._prompt, task) if self._prompt else _own_prompt(task)
        messages = _as_messages(prompt, task)
        if self._system is None:
            return messages
        if messages[0]["role"] == "system":
            raise InputError(f"{task.origin}: the row has a system message, and so has the config")
        return [{"role": "system", "content": _render(self._system, task)}, *messages]


def _compile(source: str | None, key: str) -> Template | None:
    if source is None:
        return None
    try:
        template = JINJA.from_string(source)
    except TemplateSyntaxError as error:
        raise InputError(f"`{key}` is not valid Jinja: {error.message}") from None
    template.name = key
    return template


def _render(template: Template, task: Task) -> str:
    try:
        return template.render(task.row)
    except UndefinedError as error:
        reason = f"{error.message}; the row has {list_columns(task.row)}"
    except Exception as error:
        reason = describe(error)
    raise InputError(f"{task.origin}: can't fill in `{template.name}`: {reason}")


def _own_prompt(task: Task) -> Any:
    if "messages" not in task.row and "prompt" not in task.row:
        raise InputError(
            f"{task.origin}: no column `messages` or `prompt`; the row has "
            f'{list_columns(task.row)}. Name yours in the config: prompt = "{{{{ column }}}}"'
        )
    return task.row.get("messages") or task.row.get("prompt")


def _as_messages(prompt: Any, task: Task) -> list[Message]:
    if not prompt or (isinstance(prompt, str) and not prompt.strip()):
        raise InputError(f"{task.origin}: the prompt is empty")
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not all(map(_is_message, prompt)):
        raise InputError(
            f"{task.origin}: a prompt must be text, or a list of messages that each have "
            "`role` and `content` as text"
        )
    if prompt[-1]["role"] == "assistant":
        raise InputError(
            f"{task.origin}: the messages end with the assistant's, which gives the answer away; "
            "move it to a column of its own"
        )
    return list(prompt)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(key), str) for key in ("role", "content")
    )
