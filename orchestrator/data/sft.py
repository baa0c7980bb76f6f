"""Reads a row as a demonstration for supervised fine-tuning."""

from itertools import takewhile
from typing import Any

from orchestrator.data.prompts import MissingColumnError, RowError, decode_task_messages, is_message
from orchestrator.data.rows import ABSENT, column_value, list_columns
from orchestrator.records import Message, Task


def sft_messages(task: Task) -> list[Message]:
    messages = decode_task_messages(column_value(task.row, "messages"), task)
    if messages is ABSENT:
        raise MissingColumnError(
            task, f"no column `messages`; the row has {list_columns(task.row)}"
        )
    if not isinstance(messages, list) or not all(is_message(m) or _is_call(m) for m in messages):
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
    if not any(map(is_trained_on, messages)):
        raise RowError(task, "`messages` has no reply of the assistant to learn from; add one")
    if not prompt_messages(messages):
        raise RowError(task, "`messages` starts with the assistant's; put a prompt before it")
    return messages


def is_trained_on(message: Message) -> bool:
    """An empty reply would teach the model to say nothing."""
    is_reply = message["role"] == "assistant" and (_is_call(message) or message["content"].strip())
    return bool(is_reply) and message.get("weight") != 0


def prompt_messages(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda message: message["role"] != "assistant", messages))


def _is_call(value: Any) -> bool:
    """A reply that calls tools needs no text."""
    is_reply = isinstance(value, dict) and value.get("role") == "assistant"
    return (
        is_reply and bool(value.get("tool_calls")) and isinstance(value.get("content") or "", str)
    )
