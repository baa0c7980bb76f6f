"""SFT rows in the layouts that data sets are published in."""

import json
from itertools import compress
from pathlib import Path

import pytest

from orchestrator.config.run import Config
from orchestrator.data.prompts import RowError
from orchestrator.data.row_dataset import RowDataset
from orchestrator.data.sft import sft_fingerprint, sft_messages, sft_tools
from orchestrator.errors import InputError
from orchestrator.records import Task
from orchestrator.validation.data import read_run_data
from tests.project import read_lines, write_lines


def chat(*turns):
    return [dict(zip(("role", "content", "weight"), turn, strict=False)) for turn in turns]


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


def parts(role, *pairs, **keys):
    return {"role": role, "content": [{"type": t, "value": v} for t, v in pairs], **keys}


SYSTEM, ASK, REPLY = ("system", "Be brief."), ("user", "Spell it.\nred"), ("assistant", "r-e-d")
HUMAN, GPT = ("human", ASK[1]), ("gpt", REPLY[1])
EARLIER = ("user", "Hi"), ("assistant", "Hello")
ALPACA = {"instruction": "Spell it.", "input": "red", "output": "r-e-d"}
TOOL = {"name": "stock", "parameters": {"type": "object", "properties": {"item": {"type": "string"}}}}  # fmt: skip
CALL = {"name": "stock", "arguments": {"item": "nail"}}
OLDER_CALL = {"name": "stock", "arguments": '{"item": "nail"}'}

# The first row of each list has the conversation as plain `messages`.
SAME = {
    "one turn": [
        {"messages": chat(SYSTEM, ASK, REPLY)},
        {"conversations": sharegpt(SYSTEM, HUMAN, GPT)},
        {"conversations": json.dumps(sharegpt(HUMAN, GPT)), "system": SYSTEM[1]},
        {"conversations": chat(SYSTEM, ASK, REPLY), "system": "Another."},
        ALPACA | {"system": SYSTEM[1], "history": []},
        {"Instruction": ASK[1], "Input": None, "Output": REPLY[1], "System": SYSTEM[1]},
        {"prompt": ASK[1], "completion": REPLY[1], "system": SYSTEM[1]},
        {"prompt": ASK[1], "response": REPLY[1], "system": SYSTEM[1]},
        {"prompt": chat(SYSTEM, ASK), "completion": chat(REPLY)},
        {"prompt": chat(SYSTEM, ASK), "completion": REPLY[1], "messages": None},
    ],
    "every reply is learned": [
        {"messages": chat(*EARLIER, ASK, REPLY)},
        {"conversations": sharegpt(("human", "Hi"), ("gpt", "Hello"), HUMAN, GPT)},
        ALPACA | {"history": [["Hi", "Hello"]]},
    ],
    "only the last is learned": [
        {"messages": chat(EARLIER[0], (*EARLIER[1], 0), ASK, REPLY)},
        {"prompt": chat(*EARLIER, ASK), "completion": chat(REPLY)},
    ],
}
WITH_CALLS = [
    {"messages": [*chat(ASK), {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]}, *chat(("tool", "41"), REPLY)], "tools": [{"type": "function", "function": TOOL}], "parallel_tool_calls": False},
    {"messages": [*chat(ASK), {"role": "assistant", "function_call": OLDER_CALL}, {"role": "function", "name": "stock", "content": "41"}, *chat(REPLY)], "functions": [TOOL]},
    {"conversations": sharegpt(HUMAN, ("function_call", json.dumps(CALL)), ("observation", "41"), GPT), "tools": json.dumps([TOOL])},
    {"conversations": sharegpt(HUMAN, ("function_call", f"<tool_call>\n{json.dumps([CALL])}\n</tool_call>"), ("observation", "41"), GPT), "tools": [TOOL]},
    {"messages": sharegpt(HUMAN, ("function_call", CALL), ("observation", "41"), GPT), "tools": [TOOL]},
    {"messages": [parts("user", ("text", ASK[1])), parts("assistant", ("tool_call", json.dumps(CALL))), parts("tool", ("text", "41")), parts("assistant", ("text", REPLY[1]))], "tools": [TOOL]},
]  # fmt: skip


def task(row):
    return Task("t", row, "rows:1")


@pytest.mark.parametrize("name", SAME)
def test_a_conversation_is_the_same_in_each_layout(name):
    first, *others = map(task, SAME[name])
    for other in others:
        assert sft_messages(other) == first.row["messages"]
        assert sft_fingerprint(other)._replace(row=0) == sft_fingerprint(first)._replace(row=0)


@pytest.mark.parametrize("row", WITH_CALLS[1:])
def test_calls_are_the_same_in_each_layout(row):
    first = task(WITH_CALLS[0])
    assert sft_messages(task(row)) == sft_messages(first)
    assert sft_messages(first)[1]["tool_calls"][0]["function"] == CALL
    assert sft_tools(task(row)) == first.row["tools"]
    assert sft_fingerprint(task(row))._replace(row=0) == sft_fingerprint(first)._replace(row=0)


def test_thinking_and_weights_are_kept():
    calls = f"<think>Look {{it}} up.</think>\n{json.dumps([CALL, CALL])}"
    reply = sft_messages(task({"conversations": sharegpt(HUMAN, ("function_call", calls))}))[1]
    assert (reply["content"], len(reply["tool_calls"])) == ("<think>Look {it} up.</think>", 2)
    thought = parts("assistant", ("reasoning", "Hm."), ("text", "No."), loss_weight=0.0)
    messages = sft_messages(task({"messages": [parts("user", ("text", "q")), thought, *chat(ASK, REPLY)]}))  # fmt: skip
    assert messages[1] == {"role": "assistant", "content": "No.", "reasoning_content": "Hm.", "weight": 0}  # fmt: skip


@pytest.mark.extras
def test_each_layout_gives_the_same_tokens_and_loss(tiny_model):
    import torch
    from transformers import AutoModelForCausalLM

    from orchestrator.rollout.chat_templates import Renderer
    from orchestrator.rollout.demonstrations import encode_demonstration
    from tests import tiny

    renderer = Renderer(tiny.tokenizer(), {})
    model = AutoModelForCausalLM.from_pretrained(tiny_model)

    def tokens_and_loss(row):
        segments, loss = encode_demonstration(renderer, task(row)).segments, 0
        for each in segments:
            ids = torch.tensor([[*each.prompt_token_ids, *each.response_token_ids]])
            mask = torch.tensor([[0] * len(each.prompt_token_ids) + list(each.loss_mask)])
            loss += model(ids, labels=ids.masked_fill(mask == 0, -100)).loss.item()
        learned = (
            t for each in segments for t in compress(each.response_token_ids, each.loss_mask)
        )
        return segments, tiny.detokenize(learned), loss

    results = {name: [tokens_and_loss(row) for row in rows] for name, rows in SAME.items()}
    assert all(each == own[0] for own in results.values() for each in own)
    assert [own[0][1].count("</s>") for own in results.values()] == [1, 2, 1]

    with_tools = Renderer(tiny.agent_tokenizer(), {})
    first, *others = (encode_demonstration(with_tools, task(row)) for row in WITH_CALLS)
    assert others == [first] * len(others)
    for case in read_lines(Path(__file__).with_name("sft-cases.jsonl")):
        assert encode_demonstration(with_tools, task(case["row"])).token_count, case["case"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ALPACA | {"prompt": "q", "completion": "a"}, r"`instruction` and `output`, and another in `prompt` and `completion`; to choose.*`map`"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "a preference row, with `chosen`"),
        ({"conversations": sharegpt(HUMAN, GPT, HUMAN), "chosen": {}, "rejected": {}}, "a preference row"),
        ({"prompt": "q", "completion": "a", "label": False}, "the reply is bad"),
        ({"prompt": "q", "completion": "a", "label": "False"}, "the reply is bad"),
        ({"conversations": sharegpt(HUMAN, GPT), "video": "1.mp4"}, "has `video`.*only text and images"),
        ({"text": "Once upon a time"}, "plain `text`"),
        ({"input_ids": [1, 2]}, "already tokenized"),
        ({"question": "q", "answer": "a"}, "the row has `question`, `answer`; SFT reads.*`map`"),
        ({"conversations": sharegpt(HUMAN, ("narrator", "a"))}, "`conversations.1.from`.*`narrator`"),
        ({"conversations": sharegpt(HUMAN, ("function_call", "stock()"))}, "`conversations.1.value`: is not valid JSON"),
        (ALPACA | {"history": ["Hi", "Hello"]}, "`history.0`"),
        (ALPACA | {"output": ""}, "`output` has no reply"),
        ({"prompt": chat(ASK, REPLY), "completion": "a"}, "`prompt`: ends with the assistant's"),
        ({"prompt": "q", "completion": ["a", "b"]}, "`completion`: must be text or a list of messages"),
    ],
)  # fmt: skip
def test_a_row_that_cannot_be_learned_is_told_what_it_is(row, message):
    with pytest.raises(RowError, match=f"^rows:1: .*{message}"):
        sft_messages(task(row))


def test_two_layouts_that_agree_are_no_choice():
    assert sft_messages(task(ALPACA | {"conversations": sharegpt(HUMAN, GPT)})) == chat(ASK, REPLY)


def survey(tmp_path, rows, **sections):
    stage = {"kind": "sft", "data": str(write_lines(tmp_path / "sft.jsonl", rows))}
    config = Config(model={"base": "m"}, stages=[stage], **sections)
    found = read_run_data(config, tmp_path / "c.toml", trains=True)
    return config.stages[0], found.stages["sft"], found.issues


def test_messages_win_and_what_they_win_over_is_noted(tmp_path):
    stage, data, _ = survey(tmp_path, [ALPACA | {"messages": chat(*EARLIER)}] * 2)
    assert sft_messages(RowDataset(stage).train[0]) == chat(*EARLIER)
    (note,) = data.issues
    assert note.severity == "note"
    assert "and not `instruction` and `output`" in note.message


@pytest.mark.parametrize("column", [{"label": False}, {"system": "s"}, {"images": ["1.jpg"]}])
def test_a_column_that_bears_on_the_messages_earns_a_warning(tmp_path, column):
    _, data, _ = survey(tmp_path, [{"messages": chat(ASK, REPLY)} | each for each in ({}, column)])
    assert [(each.severity, each.line) for each in data.issues] == [("warning", 2)]


def test_a_file_of_one_conversation_is_not_a_wrapped_array(tmp_path):
    stage, data, _ = survey(tmp_path, [{"conversations": sharegpt(HUMAN, GPT)}])
    assert (data.issues, len(RowDataset(stage).train)) == ([], 1)


def test_a_few_rows_with_nothing_to_learn_are_left_out(tmp_path, caplog):
    rows = [{"instruction": f"q{n}", "output": "a" * (n > 2)} for n in range(60)]
    stage, data, _ = survey(tmp_path, rows)
    assert [(each.severity, each.line) for each in data.issues] == [("warning", n) for n in (1, 2, 3)]  # fmt: skip
    dataset = RowDataset(stage)
    assert len(dataset.train) + len(dataset.validation) == 57
    assert data.rows["stages.0.data"] == len(dataset.train)
    assert "left out 3 rows with nothing to learn" in caplog.text

    stage, data, _ = survey(tmp_path, rows[:55])
    assert {each.severity for each in data.issues} == {"error"}
    with pytest.raises(InputError, match=r"sft\.jsonl:3: `output` has no reply"):
        RowDataset(stage)


@pytest.mark.parametrize("row", SAME["one turn"][1::3])
def test_an_evaluation_prompt_is_found_in_each_layout(tmp_path, row):
    tasks = write_lines(tmp_path / "test.jsonl", [{"prompt": q, "answer": "a"} for q in (ASK[1], "Why?")])  # fmt: skip
    environment = {"kind": "dataset", "eval": str(tasks), "graders": [{"kind": "exact"}]}
    _, _, (overlap,) = survey(tmp_path, [row], environment=environment)
    assert overlap.message.startswith("1 of 2 evaluation prompts is also trained on")


@pytest.mark.parametrize("columns", [("prompt", "completion"), ("instruction", "output")])
def test_a_held_out_row_is_found_in_each_layout_whatever_its_prompt(tmp_path, columns):
    rows = [{"n": n, "answer": "a"} | dict.fromkeys(columns, f"Say {n}") for n in range(10)]
    environment = {"kind": "dataset", "train": str(tmp_path / "sft.jsonl"), "held_out": 1}
    environment |= {"prompt": "{{ n }}?", "graders": [{"kind": "exact"}]}
    _, _, (overlap,) = survey(tmp_path, rows, environment=environment)
    assert overlap.message.startswith("1 of 1 evaluation prompt")
