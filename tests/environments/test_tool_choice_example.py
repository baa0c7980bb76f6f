"""The example's gain counts as RL's own only if its warm-up and its questions give nothing away."""

import runpy
from types import SimpleNamespace

import pytest

from orchestrator.bundled import CONFIGS
from orchestrator.environments.tools import Toolbox

example = SimpleNamespace(**runpy.run_path(str(CONFIGS / "tool-choice/directory.py")))
TOOLS = {tool.__name__: tool for tool in (example.phone, example.room, example.salary)}


def test_a_question_names_no_tool_and_only_its_own_tool_answers_it():
    for row in example.training() + example.held_out():
        assert not any(name in row["prompt"].lower() for name in TOOLS)
        answering = [name for name, tool in TOOLS.items() if tool(row["name"]) == row["answer"]]
        assert answering == [row["tool"]]


def test_the_warm_up_has_the_real_tools_but_none_of_the_questions_or_their_people():
    trained, held_out = ({row["name"] for row in f()} for f in (example.training, example.held_out))
    assert not trained & held_out
    schemas = [each["function"] for each in Toolbox(TOOLS.values()).schemas]
    for row in example.warm_up():
        request, reply, result, answer = row["messages"]
        (call,) = reply["tool_calls"]
        person = call["arguments"]["name"]
        assert row["tools"] == schemas
        assert person not in trained | held_out
        assert request["content"] == f"Use the {call['name']} tool for {person}."
        assert result["content"] == answer["content"] == TOOLS[call["name"]](person)


@pytest.mark.parametrize(
    ("tool", "person", "result", "scores"),
    [
        ("room", "Zoe", "123", (True, True)),
        ("room", "Sam", "123", (True, False)),
        ("phone", "Zoe", "123", (True, False)),
        ("office", "Zoe", "Error: there is no tool `office`", (False, False)),
    ],
)
def test_the_measures_of_a_call(tool, person, result, scores):
    call = {"type": "function", "function": {"name": tool, "arguments": {"name": person}}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]
    task = {"tool": "room", "name": "Zoe"}
    assert (example.valid_call(messages), example.right_call(messages, task)) == scores
