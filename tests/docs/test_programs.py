"""The manual's rewards, tools, environments and algorithms are put to their use."""

import json

import pytest

from orchestrator.bundled import CONFIGS
from orchestrator.config.registry import GRADERS
from orchestrator.data.computed import open_rows
from tests.configs import write
from tests.docs import programs
from tests.docs.pages import blocks, example
from tests.project import Project, rlrun, write_lines
from tests.scripted import ScriptedProject

AGENTS = "reference/environments.md"


@pytest.mark.parametrize("block", blocks("python"), ids=str)
def test_a_python_block_compiles_and_has_a_test(block):
    compile(block.text, str(block), "exec")
    # tests/api runs that page's.
    assert block.page == "reference/python-api.md" or block.text in vars(programs).values()


def test_the_reward_function_grades(tmp_path):
    write(tmp_path / "rewards.py", programs.REWARD)
    config = write(tmp_path / "config.toml", example("../README.md", "[environment]"))
    write_lines(tmp_path / "train.jsonl", [{"message": "To Lima.", "City": "Lima"}])
    rows = [{"City": "Lima", "completion": reply} for reply in ("to lima", "to Cairo")]
    result = rlrun("grade", config, write_lines(tmp_path / "rows.jsonl", rows))
    assert [json.loads(line)["reward"] for line in result.stdout.splitlines()] == [1, 0]


def test_the_map_cuts_the_gold_out_or_drops_the_row(tmp_path):
    write(tmp_path / "prepare.py", programs.MAP)
    fragment = example("reference/data.md", "./prepare.py:row")
    config = write(tmp_path / "config.toml", fragment, 'graders = [{ kind = "exact" }]')
    rows = [{"question": "q", "answer": gold, "completion": "4"} for gold in ("So. #### 4", "4")]
    result = rlrun("grade", config, write_lines(tmp_path / "rows.jsonl", rows))
    assert [json.loads(line)["reward"] for line in result.stdout.splitlines()] == [1, None]


def test_the_function_skips_a_row_that_would_refuse_the_file(tmp_path):
    data = write_lines(tmp_path / "test.jsonl", [{"tests": "x" * 16_000_000}, {"tests": "x"}])
    code = write(tmp_path / "rows.py", programs.SHORT_ROWS.replace("/data/test.jsonl", str(data)))
    assert [each.row for each in open_rows(f"{code}:short_rows")] == [{"tests": "x"}]


def test_the_stage_is_the_example_that_is_trained_and_resumed():
    assert (CONFIGS / "own-stage/reward_weighted.py").read_text() == programs.STAGE


def test_the_grader_kind_needs_only_a_line_in_the_registry(tmp_path, monkeypatch):
    write(tmp_path / "ends_with.py", programs.GRADER_KIND)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(GRADERS, "ends_with", "ends_with:EndsWithConfig")
    graders = 'graders = [{ kind = "ends_with", suffix = "." }]'
    config = write(tmp_path / "config.toml", f'[environment]\nkind = "dataset"\n{graders}')
    rows = write_lines(tmp_path / "rows.jsonl", [{"completion": text} for text in ("Yes. ", "No")])
    result = rlrun("grade", config, rows)
    assert [json.loads(line)["reward"] for line in result.stdout.splitlines()] == [1, 0]
    refused = rlrun("grade", config, rows, "--set", 'environment.graders.0.suffix=". "')
    assert "environment.graders.0.suffix: ends with white space" in refused.stderr


@pytest.fixture
def project(tmp_path, talker):
    return Project(tmp_path, talker)


def trained(project, fragment="", *overrides):
    """The rollouts of one step that changed the weights, with that over the project's config."""
    project.config = write(project.folder / "example.toml", 'extends = "config.toml"\n', fragment)
    run = project.run("training.steps=1", "rollout.group_size=8", *overrides)
    (step,) = run.metrics
    assert step["errors"] == 0
    assert step["grad_norm"] > 0
    return run.rollouts("train")


def said_by(role, rollouts):
    return {m["content"] for rollout in rollouts for m in rollout["messages"] if m["role"] == role}


def test_the_tool_answers_a_models_call(project):
    write(project.folder / "tools.py", programs.TOOL)
    rollouts = trained(project, example(AGENTS, "./tools.py:search"))
    assert '["The key is under the mat."]' in said_by("tool", rollouts)


def test_the_mcp_server_answers_a_models_call(project):
    write(project.folder / "server.py", programs.MCP_SERVER)
    rollouts = trained(project, example("reference/mcp.md", '"server.py"'))
    assert "The key is under the mat." in said_by("tool", rollouts)


def test_the_call_to_a_schema_is_scored(tmp_path):
    project = ScriptedProject(tmp_path)
    write(tmp_path / "calls.py", programs.CALL_REWARD)
    write(tmp_path / "prepare.py", "def row(row): return {'city': 'Lima'}")
    fragment = example(AGENTS, "./calls.py:right_call"), 'map = "./prepare.py:row"'
    project.config = write(tmp_path / "example.toml", 'extends = "config.toml"\n', *fragment)
    run = project.evaluate(lambda n, _: ("weather", {"city": ("Lima", "Cairo")[n]}), tasks=2)
    assert [each["grade"]["reward"] for each in run.rollouts("eval")] == [1, 0]


def test_the_game_is_played(project):
    write(project.folder / "guessing.py", programs.GAME)
    rollouts = trained(project, example(AGENTS, "./guessing.py:Guessing"))
    assert said_by("user", rollouts) & {"Higher.", "Lower."}


def test_the_harness_is_trained(project):
    write(project.folder / "agent.py", programs.HARNESS)
    rollouts = trained(project, '[environment]\nkind = "python"\nfactory = "./agent.py:Agent"')
    assert [r["grade"]["reward"] for r in rollouts] == [
        "Nile" in r["turns"][0]["text"] for r in rollouts
    ]


def test_the_agent_is_graded_on_what_it_prints(project):
    write(project.folder / "agent.py", programs.AGENT)
    fragment = example("how-to/train-your-agent.md", 'kind = "agent"')
    project.config = write(project.folder / "example.toml", 'extends = "config.toml"\n', fragment)
    (rollout,) = project.run("evaluation.instances=1", command=("eval",)).rollouts("eval")
    assert rollout["grade"]["status"] == "ok"
    assert rollout["completion"] == rollout["turns"][0]["text"]


def test_the_algorithm_trains(project):
    write(project.folder / "mine.py", programs.ALGORITHM)
    fragment = '[algorithm]\nadvantage = "./mine.py:best_only"\nloss = "./mine.py:reinforce"'
    assert {rollout["advantage"] for rollout in trained(project, fragment)} == {0, 1}


@pytest.mark.slow
def test_the_client_gets_a_reply(talker):
    from tests.model_server import rlrun_serve

    with rlrun_serve(talker) as (_, url):
        program = programs.CLIENT.replace("http://127.0.0.1:8000/v1", url)
        assert url in program
        names = {}
        exec(program, names)
    assert names["reply"].choices[0].finish_reason == "stop"
