"""Every way to store a conversation is read as the clean one."""

import copy
import json

import pytest

from orchestrator.data.fingerprints import prompt_fingerprint
from orchestrator.data.prompts import PromptBuilder, RowError
from orchestrator.data.readers import RowReader
from orchestrator.data.sft import sft_fingerprint, sft_messages, sft_tools
from orchestrator.environments.observations import as_messages
from orchestrator.records import Task


def tool(name, **properties):
    schema = {key: {"type": kind} for key, kind in properties.items()}
    parameters = {"type": "object", "properties": schema}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(number, name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call{number:05}", "type": "function", "function": function}


CLEAN = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Nails?\nAnd bins?"},
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "Look.",
            "tool_calls": [call(1, "stock", item="nail"), call(2, "bins", floor=3)],
        },
        {"role": "tool", "content": "41", "tool_call_id": "call00001", "name": "stock"},
        {"role": "tool", "content": '{"bins": 2}', "tool_call_id": "call00002", "name": "bins"},
        {"role": "assistant", "content": "41", "reasoning_content": "Count."},
    ],
    "tools": [tool("stock", item="string"), tool("bins", floor="integer")],
}


def stored(*changes):
    """Each change is a dotted path and its new value, or a function of the old. `...` deletes."""
    row = copy.deepcopy(CLEAN)
    for path, value in zip(changes[::2], changes[1::2], strict=True):
        *outer, last = (int(key) if key.isdigit() else key for key in path.split("."))
        holder = row
        for key in outer:
            holder = holder[key]
        if value is ...:
            del holder[last]
        else:
            holder[last] = value(holder[last]) if callable(value) else value
    return row


def each(change):
    return lambda items: list(map(change, items))


def parts(text):
    return [{"type": "text", "text": line, "image": None} for line in text.split("\n")]


CALLS, LAST = "messages.2.tool_calls", "messages.5"
ARGUMENTS, THOUGHT = f"{CALLS}.0.function.arguments", f"{LAST}.reasoning_content"
FORMS = {
    "clean": (),
    "text parts": ("messages.1.content", parts, "messages.3.content", parts),
    "a thinking part": (
        *(THOUGHT, ..., f"{LAST}.content"),
        [{"type": "thinking", "thinking": parts("Count.")}, *parts("41")],
    ),
    "thinking": (THOUGHT, ..., f"{LAST}.thinking", "Count."),
    "reasoning": (THOUGHT, None, f"{LAST}.reasoning", "Count."),
    "thinking given twice": (f"{LAST}.reasoning", "Count."),
    "arguments as text": (ARGUMENTS, json.dumps),
    "arguments encoded twice": (ARGUMENTS, json.dumps, ARGUMENTS, json.dumps),
    "calls as text": (CALLS, json.dumps),
    "each call as text": (CALLS, each(json.dumps)),
    "tools as text": ("tools", json.dumps),
    "each tool as text": ("tools", each(json.dumps)),
    "parameters as text": ("tools.0.function.parameters", json.dumps),
    "flat tools": ("tools", each(lambda given: given["function"])),
    "flat calls without ids": (
        *(CALLS, each(lambda given: given["function"])),
        *("messages.3.tool_call_id", ..., "messages.4.tool_call_id", ...),
    ),
    "only the results have ids": (f"{CALLS}.0.id", ..., f"{CALLS}.1.id", None),
    "results without names": ("messages.3.name", ..., "messages.4.name", None),
    "a result as data": ("messages.4.content", json.loads),
    "null content": ("messages.2.content", None),
    "no content": ("messages.2.content", ...),
    "empty calls": (f"{LAST}.tool_calls", []),
    "developer": ("messages.0.role", "developer"),
}


def read(row):
    task = Task("t", row, "rows:1")
    return {"messages": sft_messages(task), "tools": sft_tools(task)}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.extras
def test_a_stored_form_is_read_as_the_clean_one_wherever_messages_come_in(form):
    from orchestrator.serving.dialects.base import Served
    from orchestrator.serving.dialects.chat_completions import ChatCompletionExchange

    row = stored(*FORMS[form])
    untouched = copy.deepcopy(row)
    assert read(row) == CLEAN
    assert json.dumps(read(row)["tools"]) == json.dumps(CLEAN["tools"])  # templates keep the order
    prompt = Task("t", {"prompt": row["messages"][:-1]})
    assert PromptBuilder(None, None).messages(prompt) == CLEAN["messages"][:-1]
    assert as_messages(row["messages"]) == CLEAN["messages"]
    chat = ChatCompletionExchange(json.loads(json.dumps(row)), Served("m", len)).request.chat
    assert {"messages": chat.messages, "tools": chat.tools} == CLEAN
    assert row == untouched


@pytest.mark.extras
def test_the_nulls_that_parquet_adds_are_dropped(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pylist([CLEAN]), tmp_path / "rows.parquet")
    ((_, _, row),) = RowReader(tmp_path / "rows.parquet")
    assert row["messages"][2]["tool_calls"][0]["function"]["arguments"]["floor"] is None
    assert read(row) == CLEAN


def test_a_null_that_the_author_wrote_stays():
    default = "tools.0.function.parameters.properties.item.default"
    row = stored(ARGUMENTS, {"item": None}, default, None)
    assert read(row) == row


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("messages.1.content", [{"type": "image"}], "messages.1.content.0`: the part has no image"),
        ("messages.1.content", None, "messages.1`: has no `content`"),
        ("messages.1.content", 7, "must be text or a list of text parts, not 7"),
        (ARGUMENTS, "{'item': 'nail'}", "function.arguments`: is not valid JSON"),
        (ARGUMENTS, '{"item": NaN}', "not a finite number"),
        (ARGUMENTS, "[1]", "function.arguments`: must be an object"),
        (f"{CALLS}.0.function.name", ..., "function.name`: is required"),
        (f"{LAST}.thinking", "Guess.", "differs from the message's other thinking"),
        ("tools", "stock", "`tools`: is not valid JSON"),
    ],
)
def test_what_cannot_be_read_is_refused_by_its_place(path, value, message):
    with pytest.raises(RowError, match=f"^rows:1: .*{message}"):
        read(stored(path, value))


def test_a_row_keeps_the_fingerprint_that_run_folders_have_stored():
    messages = [
        {"role": "developer", "content": "Be brief."},
        CLEAN["messages"][1] | {"name": None},
    ]
    prompt = prompt_fingerprint(Task("t", {"messages": messages}), PromptBuilder(None, None))
    conversation = sft_fingerprint(Task("t", {"messages": [*messages, CLEAN["messages"][5]]}))
    assert (prompt[:4], conversation[:4]) == (
        (3691297368392757212, 15015274437234980498, 8754865138051884653, 3691297368392757212),
        (3691297368392757212, 2846040982976547347, 8754865138051884653, 3691297368392757212),
    )


def test_a_started_reply_needs_the_key_and_moves_no_row_across_the_split():
    question = CLEAN["messages"][:2]
    started = Task("t", {"messages": [*question, {"role": "assistant", "content": "It is"}]})
    with pytest.raises(RowError, match="`continue_final_message = true`"):
        PromptBuilder(None, None).messages(started)
    builder = PromptBuilder(None, None, continue_final_message=True)
    assert builder.messages(started) == started.row["messages"]
    plain = Task("t", {"messages": question})
    assert prompt_fingerprint(started, builder).key == prompt_fingerprint(plain, builder).key
    with pytest.raises(RowError, match="a tool call cannot be continued"):
        builder.messages(Task("t", {"messages": CLEAN["messages"][:3]}))
