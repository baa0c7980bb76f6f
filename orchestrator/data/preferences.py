"""Finds the prompt and the two replies of a preference row, in whichever layout it has."""

import math
import re
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, NamedTuple

from orchestrator.data.conversations import (
    LAYOUT_COLUMNS,
    MEDIA_COLUMNS,
    alpaca_prompt,
    column_messages,
    column_text,
    stored_tools,
    with_system,
)
from orchestrator.data.fingerprints import Fingerprint, conversation_fingerprint
from orchestrator.data.messages import (
    MessageError,
    Tool,
    as_object,
    is_null_filled,
    read_messages,
    read_tools,
)
from orchestrator.data.prompts import (
    MissingColumnError,
    NothingToLearnError,
    RowError,
    decode_task_messages,
    prompt_messages,
)
from orchestrator.data.row_dataset import RowKind
from orchestrator.data.row_images import row_images, with_row_images
from orchestrator.data.rows import Row, list_columns
from orchestrator.records import Message, Task

REPLY_COLUMNS = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),  # OpenAI
    ("response_j", "response_k"),  # Stack Exchange
    ("messages", "rejected_response"),  # ms-swift
)
PROMPT_COLUMNS = ("prompt", "conversations", "instruction", "question", "input", "messages")
"""The first of these that a row fills is its prompt."""
TRANSCRIPT = re.compile(r"\s*Human:.*?\n\nAssistant:", re.DOTALL)
SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


class PairText(NamedTuple):
    """A row's own strings, such that the prompt and a reply can be joined as they are."""

    prompt: str
    chosen: str
    rejected: str
    is_chat: bool
    """False if the prompt is merely what two texts start with, and may end within a sentence."""


@dataclass(frozen=True)
class Pair:
    prompt: list[Message]
    chosen: list[Message]
    """The messages after the prompt. The first and the last are the assistant's."""
    rejected: list[Message]
    tools: list[Tool]
    template_kwargs: dict[str, Any]
    margin: float | None
    text: PairText | None
    """Set if the row has strings, and neither messages nor images."""


class _Stored(NamedTuple):
    """Two whole conversations, as the row has their messages."""

    chosen: list[Message]
    rejected: list[Message]
    prompt_length: int | None = None
    """None if the prompt is whatever messages the two start with."""
    text: PairText | None = None


def read_pair(task: Task) -> Pair:
    """Raises `RowError` if the row cannot be trained on."""
    row = task.row if isinstance(task.row, Row) else Row(task.row)
    columns = _reply_columns(task, row)
    if media := next((each for each in MEDIA_COLUMNS if row.get(each)), None):
        raise RowError(
            task,
            f"the row has `{media}`, and models are given only text and images; give the stage "
            "a `map` that drops the row or the column",
        )
    try:
        if isinstance(request := row.get("input"), dict) and "messages" in request:  # OpenAI
            row = Row(row | {"prompt": request["messages"], "tools": request.get("tools")})
        stored, images = _stored(task, row, columns), row_images(row)
        given, is_filled = stored_tools(row), is_null_filled(stored.chosen)
        tools = [] if given is None else read_tools(given, is_filled)
        chosen = read_messages(
            with_row_images(stored.chosen, images, columns[0]), tools, columns[0]
        )
        rejected = read_messages(
            with_row_images(stored.rejected, images, columns[1]), tools, columns[1]
        )
        options, margin = _template_kwargs(row), _margin(row)
    except MessageError as error:
        raise RowError(task, str(error)) from None
    for role in (message["role"] for message in (*chosen, *rejected)):
        if role != "assistant" == role.strip().lower():
            raise RowError(task, f"the role `{role}` would not be learned; write `assistant`")
    chosen, rejected = _up_to_last_reply(chosen), _up_to_last_reply(rejected)
    start = stored.prompt_length
    if start is None:
        pairs = enumerate(zip(chosen, rejected, strict=False))
        start = next((n for n, (a, b) in pairs if a != b), min(len(chosen), len(rejected)))
    pair = Pair(
        chosen[:start],
        chosen[start:],
        rejected[start:],
        tools,
        options,
        margin,
        None if images else stored.text,
    )
    if problem := _nothing_to_learn(pair, chosen, rejected, *columns):
        raise NothingToLearnError(task, problem)
    return pair


def pair_messages(task: Task) -> list[Message]:
    pair = read_pair(task)
    return pair.prompt + pair.chosen + pair.rejected


def pair_fingerprint(task: Task) -> Fingerprint:
    """That of an SFT row with the same prompt, so that the two are split and matched alike."""
    pair = read_pair(task)
    return conversation_fingerprint(task, pair.prompt + pair.chosen)


PAIR_ROWS = RowKind(
    "pair",
    (*REPLY_COLUMNS[0], *REPLY_COLUMNS[2], "prompt", "question"),
    pair_messages,
    pair_fingerprint,
    # More than for SFT, since an accuracy needs more rows than a loss does.
    validate_one_in=10,
    max_validation_prompts=500,
    validates_every_row=True,
)


def _reply_columns(task: Task, row: Row) -> tuple[str, str]:
    """A file that mixes layouts has nulls for the others' columns."""
    present = [each for each in REPLY_COLUMNS if all(column in row for column in each)]
    if filled := next((each for each in present if None not in map(row.get, each)), None):
        return filled
    if present:
        empty = next(column for column in present[0] if row[column] is None)
        raise NothingToLearnError(task, f"`{empty}` is null, so there is no pair; fill it in")
    problem = f"no pair; the row has {list_columns(row)}"
    fix = "a `map` can make `prompt`, `chosen` and `rejected` from other columns"
    if label := next((each for each in ("label", "kto_tag") if _is_boolean(row.get(each))), None):
        problem = f"this is an unpaired row, as for KTO, with one reply and a `{label}`"
        fix = "put a good and a bad reply to one prompt in `chosen` and `rejected`"
    elif any(row.get(each) for each in LAYOUT_COLUMNS if each not in ("prompt", "instruction")):
        fix += ", and an `sft` stage learns from single replies"
    raise MissingColumnError(task, f"{problem}; {fix}")


def _is_boolean(value: object) -> bool:
    return str(value).lower() in ("true", "false", "0", "1")  # a CSV cell is text


def _stored(task: Task, row: Row, columns: tuple[str, str]) -> _Stored:
    if flag := next((each for each in columns if isinstance(row[each], bool)), None):
        raise MessageError(flag, "must be a reply, not true or false")
    chosen, rejected = (column_messages(task, row, each, "assistant") for each in columns)
    if columns[0] == "messages":
        return _Stored(with_system(row, chosen), with_system(row, chosen[:-1] + rejected))
    source = next((each for each in PROMPT_COLUMNS if row.get(each) not in (None, "", [])), None)
    if all(_is_text(task, row, each) for each in columns):
        replies = column_text(row, columns[0]), column_text(row, columns[1])
        if found := _from_text(task, row, source, *replies):
            return found
    prompt = _prompt(task, row, source) if source else []
    if _has_prompt(chosen) != _has_prompt(rejected) and chosen and rejected:
        whole, reply = columns if _has_prompt(chosen) else columns[::-1]
        raise MessageError(whole, f"is a whole conversation, and `{reply}` only a reply")
    if _has_prompt(chosen) or _has_prompt(rejected):
        # Beside whole conversations, a text or `messages` only repeats a part of them.
        is_own = source and source != "messages" and not _is_text(task, row, source)
        lead = prompt if is_own and chosen[: len(prompt)] != prompt else []
        if source and _has_prompt([each for each in lead if each.get("role") != "system"]):
            reason = f"is not how the conversation in `{columns[0]}` starts; keep one of them"
            raise MessageError(source, reason)
        return _Stored(with_system(row, lead + chosen), with_system(row, lead + rejected))
    if not source:
        raise NothingToLearnError(task, f"the replies have no `prompt`, only {list_columns(row)}")
    if prompt and prompt[-1].get("role") == "assistant":
        raise MessageError(source, "ends with the assistant's message; move that into the replies")
    prompt = with_system(row, prompt)
    return _Stored(prompt + chosen, prompt + rejected, len(prompt))


def _is_text(task: Task, row: Row, column: str) -> bool:
    return not isinstance(decode_task_messages(row[column], task), list | dict)


def _has_prompt(messages: list[Message]) -> bool:
    return bool(messages) and str(messages[0].get("role")).strip().lower() != "assistant"


def _prompt(task: Task, row: Row, column: str) -> list[Message]:
    if column == "instruction":
        return alpaca_prompt(row)
    return column_messages(task, row, column, "user")


def _from_text(task: Task, row: Row, source: str | None, *replies: str) -> _Stored | None:
    """Reads a row whose replies are strings. None if its prompt is a list of messages."""
    if source and not _is_text(task, row, source):
        return None
    prompt = column_text(row, source) if source else ""
    if all(map(TRANSCRIPT.match, replies)):
        prompt = ""  # it only repeats a part of them
    elif not prompt and (blank := next((each for each in PROMPT_COLUMNS if each in row), None)):
        raise NothingToLearnError(task, f"the prompt is empty; fill in `{blank}`")
    chosen, rejected = (prompt + reply for reply in replies)
    text = PairText(prompt, replies[0], replies[1], True) if prompt else _divide(chosen, rejected)
    if TRANSCRIPT.match(chosen) and TRANSCRIPT.match(rejected):
        first, second = (with_system(row, _from_transcript(each)) for each in (chosen, rejected))
        return _Stored(first, second, None, text._replace(is_chat=True))
    if not text.prompt and chosen != rejected:
        raise NothingToLearnError(
            task,
            f"the row has no `prompt`, and its two texts do not start alike; it has "
            f"{list_columns(row)}",
        )
    messages = [{"role": "user", "content": text.prompt}]
    if source and prompt:
        messages = with_system(row, _prompt(task, row, source))
    first, second = ([*messages, {"role": "assistant", "content": each}] for each in text[1:3])
    is_whole = messages == [{"role": "user", "content": text.prompt}]
    return _Stored(first, second, len(messages), text if is_whole else None)


def _divide(chosen: str, rejected: str) -> PairText:
    """Takes for the prompt what both texts start with, and ends it where TRL does."""
    end = len(commonprefix([chosen, rejected]))  # noqa: RUF071 (they are no paths)
    if end and (end == min(len(chosen), len(rejected)) or chosen[end - 1] == " "):
        end -= 1
    return PairText(chosen[:end], chosen[end:], rejected[end:], is_chat=False)


def _from_transcript(text: str) -> list[Message]:
    """Reads the turns of hh-rlhf. A speaker who seems to speak twice has written that label."""
    _, *parts = SPEAKER.split(text)
    turns: list[list[str]] = []
    for speaker, said in zip(parts[::2], parts[1::2], strict=True):
        if turns and turns[-1][0] == speaker:
            turns[-1].append(said)
        else:
            turns.append([speaker, said])
    return [
        {
            "role": "user" if speaker == "Human" else "assistant",
            "content": f"\n\n{speaker}:".join(said).strip(),
        }
        for speaker, *said in turns
    ]


def _up_to_last_reply(messages: list[Message]) -> list[Message]:
    replies = (n for n, message in enumerate(messages, 1) if message["role"] == "assistant")
    return messages[: max(replies, default=0)]


def _nothing_to_learn(
    pair: Pair, chosen: list[Message], rejected: list[Message], better: str, worse: str
) -> str | None:
    if chosen and chosen == rejected:
        return f"`{better}` and `{worse}` are the same, so neither is preferred; remove the row"
    if not pair.chosen or not pair.rejected:
        name = worse if pair.chosen else better
        return f"`{name}` has no reply of the assistant after the prompt; add one"
    if {pair.chosen[0]["role"], pair.rejected[0]["role"]} != {"assistant"}:
        return f"`{better}` and `{worse}` do not answer the same prompt; give them one"
    if not any(message["content"].strip() for message in prompt_messages(pair.prompt)):
        return "the prompt is empty, or starts with the assistant's message; put one before it"
    replies = (message for message in pair.chosen if message["role"] == "assistant")
    if not any(message.get("tool_calls") or message["content"].strip() for message in replies):
        return f"`{better}` is empty, which would teach the model to say nothing; fill it in"
    return None


def _template_kwargs(row: Row) -> dict[str, Any]:
    """Parquet gives every row the keys of all the others, as nulls."""
    given = as_object(row.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if given.get("tools"):
        raise MessageError(
            "chat_template_kwargs", "has `tools`; put those in a column of their own"
        )
    return {key: value for key, value in given.items() if value is not None}


def _margin(row: Row) -> float | None:
    if (given := row.get("margin")) in (None, ""):
        return None
    try:
        margin = math.nan if isinstance(given, bool) else float(given)
    except (TypeError, ValueError, OverflowError):
        margin = math.nan
    if not math.isfinite(margin):
        raise MessageError("margin", f"must be a number, not {given!r:.40}")
    return margin
