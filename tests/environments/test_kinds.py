"""The keys that several kinds of environment share."""

import asyncio
import re

import pytest
from pydantic import TypeAdapter

from orchestrator.config.environment import Environments
from orchestrator.config.evaluation import EvaluationSet
from orchestrator.environments.evaluation_sets import environment_of_set
from orchestrator.records import Attempt
from tests.configs import write
from tests.graders.building import build_environment
from tests.integrations.synth.fakes import KEY
from tests.project import rlrun, write_lines

EXACT = [{"kind": "exact"}]
UNUSED_URL = "http://localhost:1"


@pytest.fixture
def kinds(tmp_path, monkeypatch):
    """The least that each kind needs."""
    monkeypatch.setenv("ENVIRONMENT_API_KEY", KEY)
    rows = [{"prompt": f"q{n}", "answer": "a", "verify": "true"} for n in range(20)]
    train = str(write_lines(tmp_path / "rows.jsonl", rows))
    code = write(tmp_path / "own.py", "class Game: ...\ndef look(word: str): ...")
    return {
        "dataset": {"train": train, "graders": EXACT},
        "shell": {"train": train},
        "python": {"factory": f"{code}:Game"},
        "synth_env": {"url": UNUSED_URL},
        "synth_task_app": {"url": UNUSED_URL},
        "openenv": {"url": UNUSED_URL},
        "verifiers": {"package": "letters"},
    }


@pytest.fixture
def settings(kinds):
    adapter = TypeAdapter(Environments)
    return lambda kind, **own: adapter.validate_python(
        {"kind": kind, **kinds.get(kind, {}), **own}
    )[0]


@pytest.fixture
def build(settings):
    return lambda kind, **own: build_environment(settings(kind, **own))


def initial_observation(environment):
    return environment.check_task(environment.eval_tasks[0])


@pytest.mark.parametrize(
    "kind",
    [
        "dataset",
        "arithmetic",
        "coding",
        "locations",
        "shapes",
        "wordle",
        "sokoban",
        "shell",
        "python",
        "synth_env",
        "synth_task_app",
        "verifiers",
        "openenv",
    ],
)
def test_every_kind_takes_a_name(build, kind):
    assert (build(kind).name, build(kind, name="mine").name) == (kind, "mine")


@pytest.mark.parametrize("kind", ["dataset", "arithmetic", "coding", "locations", "shell"])
def test_prompt_and_system_write_the_first_messages(build, kinds, kind):
    rows = {"eval": kinds[kind]["train"]} if kind in kinds else {}
    messages = initial_observation(
        build(kind, system="Be {{ 2 }}", prompt="Do {{ 3 }}", **rows)
    ).messages
    assert messages == [{"role": "system", "content": "Be 2"}, {"role": "user", "content": "Do 3"}]


@pytest.mark.parametrize("kind", ["dataset", "arithmetic", "coding", "locations"])
def test_tools_and_graders_are_the_configs(build, tmp_path, kind):
    environment = build(
        kind, tools=[f"{tmp_path}/own.py:look"], graders=[{"kind": "regex", "pattern": "otter"}]
    )
    assert [tool["function"]["name"] for tool in initial_observation(environment).tools] == ["look"]
    grade = asyncio.run(environment.graders.grade(environment.eval_tasks[0], Attempt("otter")))
    assert grade.components == {"regex": 1}


def test_a_set_has_its_own_system_and_tools_or_the_first_environments(settings, kinds, tmp_path):
    first = settings("dataset", system="lent", tools=[f"{tmp_path}/own.py:look"])

    def shown(**own):
        named = EvaluationSet(name="s", data=kinds["dataset"]["train"], **own)
        found = initial_observation(build_environment(environment_of_set(named, first)))
        return found.messages[0]["content"], len(found.tools)

    assert (shown(), shown(system="own", tools=[])) == (("lent", 1), ("own", 0))


@pytest.mark.parametrize("kind", ["dataset", "shell", "python", "wordle", "sokoban", "openenv"])
def test_so_many_tasks_are_held_out(build, kind):
    assert len(build(kind, held_out=3).eval_tasks) == 3


@pytest.mark.parametrize("kind", ["dataset", "shell", "python"])
def test_the_rows_of_eval_are_the_ones_evaluated(build, kinds, tmp_path, kind):
    other = write_lines(tmp_path / "other.jsonl", [{"prompt": "other"}])
    environment = build(kind, train=kinds["dataset"]["train"], eval=str(other))
    assert [task.row["prompt"] for task in environment.eval_tasks] == ["other"]
    assert len(environment.train_tasks) == 20


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        *((kind, "max_episodes") for kind in ("synth_env", "synth_task_app", "verifiers")),
        ("synth_task_app", "connections"),
    ],
)
def test_only_so_many_episodes_are_open(build, kind, key):
    assert build(kind, **{key: 3}).capacity == 3


@pytest.mark.parametrize(
    ("table", "key"),
    [
        (
            f'kind = "openenv"\nurl = "{UNUSED_URL}"\nactions = "tools"\ntext_field = "word"',
            "text_field",
        ),
        ('kind = "verifiers"\npackage = "letters"\nenv.taskset.id = "other"', "env.taskset"),
        (f'kind = "synth_env"\nurl = "{UNUSED_URL}"\ntrain.count = 1_000_001', "train.count"),
        ('kind = "arithmetic"\ntools = ["own.py:look", "own.py:look"]', "tools.1"),
    ],
)
@pytest.mark.usefixtures("kinds")
def test_validate_reports_a_setting_that_a_launch_would_refuse(tmp_path, table, key):
    config = write(tmp_path / "run.toml", f'[model]\nbase = "org/model"\n[environment]\n{table}')
    result = rlrun("validate", config, "--strict")
    assert result.exit_code == 2
    assert re.search(rf"environment(\.0)?\.{key}", result.output)
