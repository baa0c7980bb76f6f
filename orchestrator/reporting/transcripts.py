"""Reads the conversation of a saved rollout."""

import json
from itertools import dropwhile, pairwise

from orchestrator.records import Message
from orchestrator.store.results import Line


def is_cut(rollout: Line) -> bool:
    reasons = [rollout["stop_reason"], *(turn["finish_reason"] for turn in rollout["turns"])]
    return "length" in reasons


def conversations(rollout: Line) -> list[list[Message]]:
    """One for each time that the conversation began anew, up to its last reply."""
    starts = sorted({turn.get("context_start", 0) for turn in rollout["turns"]})
    parts = (rollout["messages"][start:end] for start, end in pairwise([*starts, None]))
    return [list(dropwhile(_is_no_reply, reversed(part)))[::-1] for part in parts]


def replies(rollout: Line) -> str:
    """The reply, or else all that was said from the first one on."""
    if len(turns := rollout["turns"]) == 1:
        return str(turns[0]["text"])
    said = dropwhile(_is_no_reply, rollout["messages"])
    return "\n".join(f"{message['role']}: {text_of(message)}" for message in said)


def text_of(message: Message) -> str:
    """What is not plain text, such as a tool call, is shown as JSON."""
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    return "\n".join(
        part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)
        for part in (message.get("content"), *calls)
        if part
    )


def _is_no_reply(message: Message) -> bool:
    return bool(message["role"] != "assistant")
