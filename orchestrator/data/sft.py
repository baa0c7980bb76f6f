"""Reads the rows of supervised fine-tuning: their conversations, and which replies are learned."""

import json
from contextlib import suppress
from typing import Any

from orchestrator.data.conversations import (
    LAYOUT_COLUMNS,
    passed_over,
    stored_conversation,
    stored_tools,
)
from orchestrator.data.fingerprints import Fingerprint, conversation_fingerprint
from orchestrator.data.messages import MessageError, is_null_filled, read_messages, read_tools
from orchestrator.data.prompts import NothingToLearnError, RowError, prompt_messages
from orchestrator.data.row_dataset import RowKind
from orchestrator.data.row_images import row_images, with_row_images
from orchestrator.data.rows import list_names
from orchestrator.records import Message, Task

MAX_DEMONSTRATIONS = 100_000
SAMPLED_TOKEN_IDS = "sampled_token_ids"
MAX_TOKEN_ID = 2**31


def sft_fingerprint(task: Task) -> Fingerprint:
    return conversation_fingerprint(task, sft_messages(task, keep_roles=True))


def sft_messages(task: Task, keep_roles: bool = False) -> list[Message]:
    """The row's conversation. Raises `RowError` if it cannot be trained on."""
    try:
        stored, layout = stored_conversation(task)
        path = "conversations" if "conversations" in layout.required else "messages"
        given = stored_tools(task.row)
        tools = [] if given is None else read_tools(given, is_null_filled(stored))
        messages = read_messages(
            with_row_images(stored, row_images(task.row), path), tools, path, keep_roles
        )
    except MessageError as error:
        raise RowError(task, str(error)) from None
    for message in messages:
        if message["role"] != "assistant" == message["role"].strip().lower():
            raise RowError(
                task, f"the role `{message['role']}` would not be learned; write `assistant`"
            )
        if message.get("weight") not in (None, 0, 1):
            raise RowError(task, f"a message's `weight` is 0 or 1, not {message['weight']!r:.40}")
    if not any(map(is_trained_on, messages)):
        roles = list_names(list(dict.fromkeys(message["role"] for message in messages)))
        found = f" (its roles are {roles})" * (bool(messages) and len(layout.required) == 1)
        raise NothingToLearnError(
            task,
            f"`{layout.required[-1]}` has no reply of the assistant to learn from{found}; add one",
        )
    if not prompt_messages(messages):
        raise NothingToLearnError(
            task, f"`{layout.required[0]}` starts with the assistant's; put a prompt before it"
        )
    return messages


def sft_tools(task: Task) -> list[dict[str, Any]]:
    """The tools that the row's conversation may call."""
    if (tools := stored_tools(task.row)) is None:
        return []
    try:
        return read_tools(tools, is_null_filled(stored_conversation(task)[0]))
    except MessageError as error:
        raise RowError(task, str(error)) from None


def sampled_token_ids(task: Task) -> list[list[int]]:
    """The tokens that each learned reply was sampled as, if the row has them."""
    given: Any = task.row.get(SAMPLED_TOKEN_IDS) or []
    if isinstance(given, str):  # as a CSV file holds a list
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    if isinstance(given, list) and all(map(_is_token_list, given)):
        return given
    raise RowError(task, f"`{SAMPLED_TOKEN_IDS}` must have a list of token ids for each reply")


def _is_token_list(value: object) -> bool:
    return isinstance(value, list) and all(type(n) is int and 0 <= n < MAX_TOKEN_ID for n in value)


def is_trained_on(message: Message) -> bool:
    """Whether the message is in the loss. An empty reply would teach the model to say nothing."""
    says_something = message.get("tool_calls") or message["content"].strip()
    return message["role"] == "assistant" and bool(says_something) and message.get("weight") != 0


SFT_ROWS = RowKind(
    "sft",
    LAYOUT_COLUMNS,
    sft_messages,
    sft_fingerprint,
    validate_one_in=20,
    max_validation_prompts=200,
    passed_over=passed_over,
)
