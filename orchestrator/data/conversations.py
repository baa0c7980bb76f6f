"""Finds the conversation in an SFT row, in whichever layout its data set was published."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from orchestrator.config.issues import Severity
from orchestrator.data.messages import MessageError, as_list, from_sharegpt, is_sharegpt
from orchestrator.data.prompts import MissingColumnError, RowError, decode_task_messages
from orchestrator.data.rows import (
    ABSENT,
    Row,
    column_value,
    find_column,
    list_columns,
    written_columns,
)
from orchestrator.records import Message, Task

LAYOUTS_READ = (
    "`messages`, `conversations`, `instruction` and `output`, or `prompt` and `completion`"
)
MEDIA_COLUMNS = ("video", "videos", "audio", "audios")


class Layout(NamedTuple):
    required: tuple[str, ...]
    optional: tuple[str, ...]
    read: Callable[[Task, Row], Any]
    """Returns the messages as they would be stored in `messages`."""

    @property
    def name(self) -> str:
        return " and ".join(f"`{column}`" for column in self.required)


def _read_messages(task: Task, row: Row) -> Any:
    messages = decode_task_messages(row["messages"], task)
    if is_sharegpt(messages):
        return with_system(row, from_sharegpt(messages, "messages"))
    return with_system(row, messages) if "system" in written_columns(row) else messages


def _read_sharegpt(task: Task, row: Row) -> Any:
    turns = as_list(row["conversations"], "conversations")
    return with_system(row, from_sharegpt(turns, "conversations"))


def _read_alpaca(task: Task, row: Row) -> Any:
    reply = {"role": "assistant", "content": column_text(row, "output")}
    return with_system(row, [*alpaca_prompt(row), reply])


def alpaca_prompt(row: Row) -> list[Message]:
    """The instruction and the input are joined as LlamaFactory joins them."""
    pairs = as_list(row.get("history"), "history")
    for number, pair in enumerate(pairs):
        if not isinstance(pair, list) or len(pair) != 2:
            raise MessageError(f"history.{number}", 'must be ["instruction", "output"]')
    parts = column_text(row, "instruction"), column_text(row, "input")
    earlier = [
        {"role": role, "content": content}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return [*earlier, {"role": "user", "content": "\n".join(filter(None, parts))}]


def _prompt_and(column: str) -> Layout:
    def read(task: Task, row: Row) -> Any:
        prompt = column_messages(task, row, "prompt", "user")
        if prompt and prompt[-1].get("role") == "assistant":
            reason = f"ends with the assistant's message; move that into `{column}`"
            raise MessageError("prompt", reason)
        unlearned = [m | {"weight": 0} if m.get("role") == "assistant" else m for m in prompt]
        return with_system(row, unlearned + column_messages(task, row, column, "assistant"))

    return Layout(("prompt", column), ("system",), read)


MESSAGES = Layout(("messages",), (), _read_messages)
LAYOUTS = (
    MESSAGES,
    Layout(("conversations",), ("system",), _read_sharegpt),
    Layout(("instruction", "output"), ("input", "history", "system"), _read_alpaca),
    _prompt_and("completion"),
    _prompt_and("response"),
)
LAYOUT_COLUMNS = tuple(dict.fromkeys(column for each in LAYOUTS for column in each.required))


def stored_conversation(task: Task) -> tuple[Any, Layout]:
    """The row's messages, for `read_messages`. Raises `RowError` or `MessageError`."""
    row = task.row if isinstance(task.row, Row) else Row(task.row)
    if not (written := written_columns(row)) and row.get("messages") is not None:
        return MESSAGES.read(task, row), MESSAGES
    found = _layouts_in(row)
    if MESSAGES in (found := _written_layouts(row, found) or found):
        return MESSAGES.read(task, row), MESSAGES
    has_mapped_reply = any(find_column(row, each.required[-1]) in written for each in found)
    if not has_mapped_reply and (problem := _unfit_for_sft(row)):
        raise RowError(task, problem)
    if not found:
        raise MissingColumnError(task, _no_conversation(row))
    first, *others = found
    messages = first.read(task, row)
    if other := next((each for each in others if each.read(task, row) != messages), None):
        raise RowError(
            task,
            f"the row has one conversation in {first.name}, and another in {other.name}; to "
            "choose, give the stage a `map` that drops the column you don't want, as in "
            f'`return {{"{other.required[-1]}": None}}`',
        )
    return messages, first


def passed_over(task: Task) -> tuple[Severity, str] | None:
    """For a row that is read from `messages`: says what else its columns could have meant."""
    row = task.row if isinstance(task.row, Row) else Row(task.row)
    if MESSAGES not in (found := _layouts_in(row)) or _written_layouts(row, found):
        return None
    if problem := _unfit_for_sft(row):
        return "warning", f"`messages` is learned, although {problem}"
    if len(found) > 1:
        return "note", (
            f"`messages` is learned, and not {found[1].name}; for the opposite, give the stage a "
            '`map` that returns {"messages": None}'
        )
    messages = MESSAGES.read(task, row)
    if isinstance(row.get("system"), str) and with_system(row, messages) != messages:
        return "warning", "`system` is not read beside `messages`; a `map` can put it in them"
    return None


def stored_tools(row: Mapping[str, Any]) -> Any:
    """OpenAI's older files have `functions`. In other files that name may mean anything."""
    if (tools := column_value(row, "tools")) is not ABSENT and tools is not None:
        return tools
    match functions := column_value(row, "functions"):
        case [{"name": _}, *_]:
            return functions
        case str() if re.match(r"\s*\[\s*\{", functions):
            return functions
    return None


def _unfit_for_sft(row: Row) -> str | None:
    """Says what the row is, if it is made for another kind of training."""
    if any(
        row.get(f"chosen{end}") is not None and f"rejected{end}" in row for end in ("", "_messages")
    ):
        return (
            "this is a preference row, with `chosen` and `rejected`; train on it in a stage of "
            "kind `dpo` or, to learn the chosen replies, give this stage a `map` that returns "
            "them in `messages` or as `completion`"
        )
    if str(row.get("label")).lower() == "false":  # a CSV cell is text
        return (
            "this is a preference row, whose `label` says that the reply is bad; give the stage "
            "a `map` that drops such rows, or the column if it means something else"
        )
    if column := next((each for each in MEDIA_COLUMNS if row.get(each)), None):
        return (
            f"the row has `{column}`, and models are given only text and images; give the stage "
            "a `map` that drops the row or the column"
        )
    return None


def _no_conversation(row: Row) -> str:
    if "input_ids" in row:
        problem = "the row is already tokenized, and SFT applies the chat template itself"
    elif isinstance(row.get("text"), str):
        problem = "the row is plain `text`, as for pretraining, with no prompt and reply marked"
    else:
        problem = f"no conversation; the row has {list_columns(row)}"
    return f"{problem}; SFT reads {LAYOUTS_READ}, which a `map` can make from other columns"


def _layouts_in(row: Row) -> list[Layout]:
    """A file that mixes layouts has nulls for the others' columns, as a CSV file has for an empty
    cell. So a layout with a null counts only if there is no other."""
    present = [each for each in LAYOUTS if all(column in row for column in each.required)]
    filled = [each for each in present if all(row[column] is not None for column in each.required)]
    return filled or present[-1:]


def _written_layouts(row: Row, layouts: list[Layout]) -> list[Layout]:
    """What a `map` wrote is meant to replace what the file had."""
    written = written_columns(row)
    return [each for each in layouts if any(find_column(row, c) in written for c in each.required)]


def column_text(row: Row, column: str) -> str:
    value = row.get(column)
    if isinstance(value, list | dict):
        raise MessageError(column, f"must be text, not {value!r:.40}")
    return "" if value is None else str(value)


def column_messages(task: Task, row: Row, column: str, role: str) -> list[Message]:
    """Text becomes one message of that role."""
    value = decode_task_messages(row[column], task)
    if not isinstance(value, list | dict):
        return [{"role": role, "content": column_text(row, column)}]
    listed = as_list(value, column)
    if not all(isinstance(each, dict) for each in listed):
        raise MessageError(column, f"must be text or a list of messages, not {value!r:.40}")
    return from_sharegpt(listed, column) if is_sharegpt(listed) else listed


def with_system(row: Row, messages: Any) -> Any:
    """A conversation's own system message wins over the column, as in LlamaFactory."""
    match messages:
        case [{"role": "system" | "developer"}, *_]:
            return messages
        case list() if system := column_text(row, "system"):
            return [{"role": "system", "content": system}, *messages]
    return messages
