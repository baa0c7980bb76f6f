"""Turns a row into the messages that start its episode."""

from collections.abc import Collection
from itertools import takewhile
from typing import Any

from orchestrator.data.messages import MessageError, read_messages
from orchestrator.data.row_images import row_images, with_row_images
from orchestrator.data.row_templates import RowTemplate, row_template
from orchestrator.data.rows import (
    ABSENT,
    MalformedRowError,
    column_value,
    decode_messages,
    list_columns,
    written_columns,
)
from orchestrator.errors import InputError, describe_error
from orchestrator.records import Message, Task

PROMPT_COLUMNS = ("messages", "prompt")


class RowError(InputError):
    """A row cannot be used. The message starts with its file and line."""

    def __init__(self, task: Task, reason: str) -> None:
        super().__init__(f"{task.origin}: {reason}")
        self.reason = reason


class MissingColumnError(RowError):
    pass


class NothingToLearnError(RowError):
    """A conversation lacks a reply or a prompt. Published data sets have a few of those."""


class PromptBuilder:
    """Renders `prompt` and `system` over a row. Without `prompt`, the row's own is used."""

    def __init__(
        self, prompt: str | None, system: str | None, continue_final_message: bool = False
    ) -> None:
        self._may_continue = continue_final_message
        self.prompt = None if prompt is None else row_template(prompt, "prompt")
        self.system = None if system is None else row_template(system, "system")

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the messages are made from."""
        own = self.prompt.columns if self.prompt else PROMPT_COLUMNS
        return own + (self.system.columns if self.system else ())

    def messages(self, task: Task, keep_roles: bool = False) -> list[Message]:
        """A final message of the assistant is the start of its reply. With `keep_roles`, a
        `developer` stays one, as fingerprints need."""
        prompt = (
            render_template(self.prompt, "prompt", task) if self.prompt else _prompt_from_row(task)
        )
        messages = _as_messages(prompt, task, keep_roles)
        if messages[-1]["role"] == "assistant":
            self._check_started_reply(messages, task)
        if self.system is None:
            return messages
        # A `developer` message may follow the system message.
        if _as_messages(prompt, task, keep_roles=True)[0]["role"] == "system":
            raise RowError(task, "the row has a system message, and so has the config; remove one")
        return [
            {"role": "system", "content": render_template(self.system, "system", task)},
            *messages,
        ]

    def is_conversational(self, task: Task) -> bool:
        """Whether the prompt is given as messages. A template gives text, unless there is also a
        system message."""
        if self.prompt:
            return self.system is not None
        return not isinstance(_prompt_from_row(task), str)

    def _check_started_reply(self, messages: list[Message], task: Task) -> None:
        if not self._may_continue:
            raise RowError(
                task,
                "the messages end with the assistant's, which gives the answer away; move it to a "
                "column of its own, or set `continue_final_message = true` if it starts the reply",
            )
        if "tool_calls" in messages[-1]:
            raise RowError(task, "a tool call cannot be continued; add its result, or remove it")
        if len(messages) == 1:
            raise RowError(task, "the only message is the assistant's; put a prompt before it")


def render_template(template: RowTemplate, key: str, task: Task) -> str:
    try:
        return template.render(task.row)
    except Exception as error:
        raise _render_error(error, f"cannot fill in `{key}`", task) from None


def _render_error(error: Exception, failure: str, task: Task) -> RowError:
    from jinja2 import UndefinedError

    from orchestrator.data.jinja import NullError

    if isinstance(error, NullError):
        return RowError(task, f"{failure}: {error.message}")
    if isinstance(error, UndefinedError):
        reason = f"{error.message}; the row has {list_columns(task.row)}"
        return MissingColumnError(task, f"{failure}: {reason}")
    is_text = isinstance(error, TypeError) and "str" in str(error)
    fix = "; to calculate with a column of text, write `column | int`" * is_text
    return RowError(task, f"{failure}: {describe_error(error)}{fix}")


def missing_prompt_advice(columns: Collection[str]) -> str:
    advice = 'name yours in the config, as in prompt = "{{ column }}"'
    if "image" in columns or "images" in columns:  # the only text may well be the answer
        return f'ask about the image, as in prompt = "What is this?", or {advice}'
    return advice


def _prompt_from_row(task: Task) -> Any:
    given = [v for name in PROMPT_COLUMNS if (v := column_value(task.row, name)) is not ABSENT]
    if not given:
        raise MissingColumnError(
            task,
            f"no column `messages` or `prompt`, and the row has {list_columns(task.row)}; "
            + missing_prompt_advice(task.row),
        )
    if written_columns(task.row).intersection(PROMPT_COLUMNS) == {"prompt"}:
        given.reverse()  # the `map` has made a prompt, perhaps out of the messages
    return decode_task_messages(given[0] or given[-1], task)


def decode_task_messages(value: Any, task: Task) -> Any:
    try:
        return decode_messages(value)
    except MalformedRowError as error:
        raise RowError(task, str(error)) from None


def _as_messages(prompt: Any, task: Task, keep_roles: bool) -> list[Message]:
    images = row_images(task.row)
    if not images and (not prompt or (isinstance(prompt, str) and prompt.isspace())):
        raise RowError(task, "the prompt is empty; fill it in, or remove the row")
    if isinstance(prompt, str) or not prompt:
        asked = [{"role": "user", "content": prompt or ""}]
        if not images:
            return asked
        prompt = asked
    if not isinstance(prompt, list):
        raise RowError(task, "a prompt must be text or a list of messages")
    try:
        return read_messages(with_row_images(prompt, images), keep_roles=keep_roles)
    except MessageError as error:
        raise RowError(task, str(error)) from None


def without_started_reply(messages: list[Message]) -> list[Message]:
    return messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages


def prompt_messages(messages: list[Message]) -> list[Message]:
    """The messages before the assistant's first."""
    return list(takewhile(lambda message: message["role"] != "assistant", messages))
