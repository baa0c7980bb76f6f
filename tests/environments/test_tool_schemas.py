"""Tools that are given as JSON schemas: in a config, a file, a row or a Python environment."""

import json

import pytest

from orchestrator.data.tools import read_schemas, row_schemas
from orchestrator.errors import InputError
from orchestrator.records import Task
from tests.configs import only_fault
from tests.environments.agents import EXACT, inline
from tests.integrations.harness import play_session, said
from tests.scripted import ScriptedProject

NUMBER = {"type": "object", "properties": {"n": {"type": "integer", "description": "As in a:b"}}, "required": ["n"]}  # fmt: skip
FUNCTION = {"name": "pick", "description": "Picks.", "parameters": NUMBER}
PICK = {"type": "function", "function": FUNCTION}
ANTHROPIC = {"name": "pick", "description": "Picks.", "input_schema": NUMBER}
MCP = {"name": "pick", "title": "Pick", "description": "Picks.", "inputSchema": NUMBER, "annotations": {}}  # fmt: skip
SCORES_THE_CALL = """
    calls = [call["function"] for call in messages[-1].get("tool_calls", [])]
    return calls == [{"name": "pick", "arguments": {"n": task["answer"]}}]
"""
OFFERED = "environment.row_tools=true"
RUNNER = "def run(name, arguments, task):\n    return f\"{name} {arguments['n']} {task['answer']}\""


@pytest.fixture
def project(tmp_path):
    project = ScriptedProject(tmp_path)
    project.write("rewards.py", f"def score(messages, task):{SCORES_THE_CALL}")
    return project


def with_column(project, value):
    project.write("prepare.py", f"def row(row):\n    return {{'tools': {value!r}}}")
    return f"environment.map='{project.folder}/prepare.py:row'"


def given_in(place, project):
    if place == "row":
        return with_column(project, json.dumps([ANTHROPIC]))
    file = project.write("tools.json", json.dumps({"tools": [MCP]}))
    return f"environment.tools={inline([str(file) if place == 'file' else PICK])}"


@pytest.mark.parametrize(
    "given",
    [PICK, FUNCTION, FUNCTION | {"type": "function"}, ANTHROPIC | {"type": "custom", "cache_control": {}}, MCP],
)  # fmt: skip
def test_each_form_is_read_as_the_same_tool(given):
    assert read_schemas([given]) == [PICK]


@pytest.mark.parametrize("place", ["config", "file", "row"])
def test_without_a_function_the_call_ends_the_episode_and_is_graded(project, place):
    replies = [("pick", {"n": 0}), ("pick", {"n": 5}), ("other", {}), "3"]
    overrides = given_in(place, project), *[OFFERED] * (place == "row")
    run = project.evaluate(lambda n, _: replies[n], *overrides, tasks=4)
    rollouts = sorted(run.rollouts("eval"), key=lambda each: each["messages"][0]["content"])
    assert [each["grade"]["reward"] for each in rollouts] == [1, 0, 0, 0]
    assert {(each["stop_reason"], len(each["messages"])) for each in rollouts} == {("done", 2)}
    assert all(each["tools"] == [PICK] for each in rollouts)


@pytest.mark.parametrize("place", ["file", "row"])
def test_call_tool_runs_the_calls_that_agree_with_the_schema(project, place):
    script = [("pick", {"n": "x"}), ("pick", {}), ("pick", {"n": 4}), "0"]
    runner = f"environment.call_tool='{project.write('run.py', RUNNER)}:run'"
    run = project.evaluate(lambda _, rest: script[len(rest) // 2], given_in(place, project), runner, tasks=1)  # fmt: skip
    (rollout,) = run.rollouts("eval")
    assert [each["content"] for each in rollout["messages"] if each["role"] == "tool"] == [
        "Error: n: 'x' is not of type 'integer'",
        "Error: 'n' is a required property",
        "pick 4 0",
    ]


def test_functions_run_until_a_schema_is_called_and_a_row_may_describe_them(project):
    functions = project.write("tools.py", "def look(n: int):\n    return n + 1")
    look = FUNCTION | {"name": "look"}
    overrides = f"environment.tools=['{functions}:look']", with_column(project, [look, FUNCTION])
    run = project.evaluate(lambda n, rest: ("pick" if rest else "look", {"n": n}), *overrides, OFFERED, tasks=1)  # fmt: skip
    (rollout,) = run.rollouts("eval")
    assert [each["function"] for each in rollout["tools"]] == [look, FUNCTION]
    assert rollout["messages"][2]["content"] == "1"
    assert (rollout["stop_reason"], rollout["grade"]["reward"]) == ("done", 1)


@pytest.mark.parametrize("override", ["environment.row_tools=false", "environment.prompt='{{ prompt }}{{ tools[:0] }}'"])  # fmt: skip
def test_a_rows_tools_are_not_offered_if_turned_off_or_in_the_prompt(project, override):
    run = project.evaluate(lambda n, _: "0", given_in("row", project), override, tasks=1)
    assert [each["tools"] for each in run.rollouts("eval")] == [[]]
    assert "row_tools" not in run.result.stderr


@pytest.mark.parametrize("column", [[PICK], [{"item": "hammer"}], '{"saw": 2'])
def test_a_column_that_only_a_reward_reads_is_left_alone_also_on_resume(project, column):
    project.write("rewards.py", f"def score(task): return task['tools'] == {column!r}")
    run = project.evaluate(lambda n, _: "0", with_column(project, column), tasks=1)
    assert [(r["tools"], r["grade"]["reward"]) for r in run.rollouts("eval")] == [([], 1)]
    assert run.result.stderr.count("`row_tools = true`") == (column == [PICK])
    # A resume reads this file, which is thus the same as one from before the key existed.
    assert "row_tools" not in (run.path / "config.toml").read_text()


def test_row_tools_without_a_schema_is_refused(project):
    with pytest.raises(InputError, match="no row has a JSON schema"):
        play_session([], kind="dataset", train=str(project.folder / "train.jsonl"), graders=EXACT, row_tools=True)  # fmt: skip


@pytest.mark.parametrize("value", [None, "", [], "[]", ["hammer"], "a saw", 3])
def test_a_column_of_that_name_may_hold_other_things(value):
    assert row_schemas(Task("t", {"tools": value})) == []


def test_a_row_with_a_broken_schema_is_named():
    with pytest.raises(InputError, match=r"a.jsonl:3: `tools.0.name`: is required.*row_tools"):
        row_schemas(Task("t", {"tools": [{"description": "Picks."}]}, "a.jsonl:3"))


@pytest.mark.parametrize(
    ("source", "column", "words"),
    [
        ("def run(arguments): ...", [PICK], "`call_tool` takes (arguments)"),
        (RUNNER, [{"name": "f", "parameters": {"type": "dict"}}], "`f`: `parameters` is not a JSON Schema"),
    ],
)  # fmt: skip
def test_preflight_refuses_what_call_tool_cannot_run(project, source, column, words):
    runner = f"environment.call_tool='{project.write('run.py', source)}:run'"
    run = project.evaluate(
        lambda n, _: "0", runner, with_column(project, column), tasks=1, expect=2
    )
    assert words in " ".join(run.result.output.split())


def test_call_tool_without_a_schema_is_refused(project):
    runner = f"{project.write('run.py', RUNNER)}:run"
    with pytest.raises(InputError, match="no JSON schema for it to run"):
        play_session([], kind="dataset", train=str(project.folder / "train.jsonl"), graders=EXACT, call_tool=runner)  # fmt: skip


@pytest.mark.parametrize(
    "method",
    [
        "def call_tool(self, name, arguments): return arguments['n'] + 1\n    def grade(self, messages): return 0",
        "def advance(self, turn): return [c.result(str(c.arguments['n'] + 1)) for c in turn.tool_calls], 0, False",
    ],
)
def test_a_python_environment_runs_its_schemas_itself(project, method):
    source = (
        f"class Game:\n    tools = [{ANTHROPIC}]\n    def prepare(self): return 'Go.'\n    {method}"
    )
    factory = f"{project.write('game.py', source)}:Game"
    opening, outcomes = play_session([[("pick", {"n": 1})]], kind="python", factory=factory)
    assert (opening.tools, said(outcomes), outcomes[0].done) == ([PICK], ["2"], False)
    assert outcomes[0].observations[0]["role"] == "tool"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "there is no file"),
        ("[{", "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "has no tools"),
        ('[{"description": "a"}]', "`tools.0.name`: is required"),
        ('{"name": "f", "paramters": {}}', "did you mean `parameters`?"),
        ('{"name": "f", "parameters": []}', "must be the JSON Schema of an object"),
        ('[{"name": "f"}, {"name": "f"}]', "two tools are named `f`"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_validate_finds_a_mistake_in_a_file_of_schemas(project, content, words):
    if content:
        project.write("tools.json", content)
    config = project.write(
        "own.toml", 'extends = "config.toml"\n[environment]\ntools = ["tools.json"]'
    )
    fault = only_fault(config, "model.base='org/model'")
    assert fault.startswith("error: environment.tools.0: ")
    assert words in fault
