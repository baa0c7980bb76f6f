"""Settings of environments that no other test changes."""

import asyncio
import random
import re
import runpy
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from pydantic import TypeAdapter

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.evaluation import EvaluationSet
from orchestrator.environments.evaluation_sets import as_dataset
from orchestrator.integrations.verifiers.worker.package import LoadRequest
from tests.configs import write
from tests.graders.building import build_environment
from tests.integrations.harness import play_session, run_harness, start, started
from tests.integrations.openenv_fake import FakeOpenEnv
from tests.integrations.synth.fakes import KEY, TOOL, Hosted, TaskApp, played
from tests.project import ROOT, write_lines

EXACT = [{"kind": "exact"}]
CHAT_LOOP = "orchestrator.integrations.verifiers.worker.chat_loop"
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
    adapter = TypeAdapter(EnvironmentConfig)
    return lambda kind, **own: adapter.validate_python({"kind": kind, **kinds.get(kind, {}), **own})


@pytest.fixture
def build(settings):
    return lambda kind, **own: build_environment(settings(kind, **own))


def opening(environment):
    return environment.check(environment.eval_tasks[0])


@pytest.mark.parametrize(
    "kind", ["dataset", "arithmetic", "coding", "wordle", "sokoban", "shell", "python", "synth_env", "synth_task_app", "verifiers", "openenv"]
)  # fmt: skip
def test_every_kind_takes_a_name(build, kind):
    assert (build(kind).name, build(kind, name="mine").name) == (kind, "mine")


@pytest.mark.parametrize("kind", ["dataset", "arithmetic", "coding", "shell"])
def test_prompt_and_system_write_the_first_messages(build, kinds, kind):
    rows = {"eval": kinds[kind]["train"]} if kind in kinds else {}
    messages = opening(build(kind, system="Be {{ 2 }}", prompt="Do {{ 3 }}", **rows)).messages
    assert messages == [{"role": "system", "content": "Be 2"}, {"role": "user", "content": "Do 3"}]


@pytest.mark.parametrize("kind", ["dataset", "arithmetic", "coding"])
def test_tools_and_graders_are_the_configs(build, tmp_path, kind):
    environment = build(
        kind, tools=[f"{tmp_path}/own.py:look"], graders=[{"kind": "regex", "pattern": "otter"}]
    )
    assert [tool["function"]["name"] for tool in opening(environment).tools] == ["look"]
    session = environment.open(environment.eval_tasks[0], 0, 0)
    grade = asyncio.run(session.grade([{"role": "assistant", "content": "otter"}]))
    assert grade.components == {"regex": 1}


def test_a_set_has_its_own_system_and_tools_or_the_first_environments(settings, kinds, tmp_path):
    first = settings("dataset", system="lent", tools=[f"{tmp_path}/own.py:look"])

    def shown(**own):
        named = EvaluationSet(name="s", data=kinds["dataset"]["train"], **own)
        found = opening(build_environment(as_dataset(named, first)))
        return found.messages[0]["content"], len(found.tools)

    assert (shown(), shown(system="own", tools=[])) == (("lent", 1), ("own", 0))


def test_arithmetic_has_only_the_operations_and_numbers_asked_for(build):
    environment = build("arithmetic", operations=["multiply"], max_operand=6)
    assert {task.id for task in (*environment.train_tasks, *environment.eval_tasks)} == {
        f"multiply-{a}-{b}" for a in range(2, 7) for b in range(2, a + 1)
    }


@pytest.mark.parametrize("kind", ["wordle", "sokoban"])
def test_a_game_has_your_rules_and_pays_what_you_set_for_progress(build, kind):
    environment = build(kind, rules="Play.", progress_reward=0.2, held_out=2)
    game, paid = environment.game(environment.train_tasks[0]), 0
    while game.turns_left:
        paid += game.respond(game.solver_reply(random.Random(0))).reward
    assert (game.introduction().splitlines()[0], paid) == ("Play.", pytest.approx(0.2))


def test_a_sokoban_board_is_as_it_is_ordered(build):
    own = {"size": 6, "boxes": 2, "walls": 5, "min_solution": 4, "max_solution": 6}
    environment = build("sokoban", **own, spare_moves=1)
    game = environment.game(environment.train_tasks[0])
    squares = game.introduction().partition("\n")[2].split()
    assert (len(squares), squares.count("B"), squares.count("#"), game.turns_left) == (36, 2, 5, 7)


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
    [*((kind, "max_episodes") for kind in ("synth_env", "synth_task_app", "verifiers")), ("synth_task_app", "connections")],
)  # fmt: skip
def test_only_so_many_episodes_are_open(build, kind, key):
    assert build(kind, **{key: 3}).capacity == 3


@pytest.mark.parametrize("key", ["max_episodes", "connections"])
def test_an_openenv_server_is_asked_for_only_so_many_sessions_and_seeds(key):
    with FakeOpenEnv(sessions=9) as server:
        environment = start(**server.settings, **{key: 2}, seeds=3)
    assert environment.capacity == 2
    assert [task.row["seed"] for task in environment.train_tasks] == [0, 1, 2]


@pytest.mark.usefixtures("kinds")
def test_a_hosted_environment_gets_its_config_and_seeds_and_shows_its_tools():
    own = {"env_name": "sums", "env_config": {"level": 2}, "train": {"first_seed": 500, "count": 2}}
    tools = [TOOL | {"description": "Adds."}]
    with Hosted() as server:
        environment = start(kind="synth_env", url=server.url, tools=tools, **own)
    (created,) = server.bodies("/env/create")
    assert (created["env_name"], created["config"], created["seed"]) == ("sums", {"level": 2}, 500)
    assert len(environment.train_tasks) == 2
    assert environment.check(environment.train_tasks[0]).tools[0]["function"] == tools[0]


def test_a_task_app_is_told_the_policy_with_the_key_that_is_named(monkeypatch):
    async def play(**own):
        async with started(kind="synth_task_app", **own) as environment:
            return await run_harness(environment, environment.eval_tasks[0], UNUSED_URL)

    monkeypatch.setenv("APP_KEY", KEY)
    with TaskApp() as app:
        app.rollout = lambda policy, **_: played(len(policy["policy_name"]))
        assert (
            asyncio.run(play(url=app.url, api_key_env="APP_KEY", policy_name="react")).reward == 5
        )


def test_a_taskset_gets_env_and_evaluates_on_what_eval_arguments_give(monkeypatch):
    """With a stand-in for verifiers, whose taskset has one task: the settings that it was given."""

    def resolve(table):
        return SimpleNamespace(taskset=Taskset([table]))

    class Taskset(list):
        bounded = True

    library = MagicMock(runtime_is_local=lambda _: True)
    library.loaders.configure_mock(
        resolve_env_config=resolve, load_environment=lambda config: config, load_taskset=lambda each: each
    )  # fmt: skip
    library.agent_config_fields = lambda _: {"agent": MagicMock(client=None)}
    source = ROOT / "orchestrator/integrations/verifiers/worker/taskset.py"
    for name in (
        *re.findall(r"from (verifiers\S+)", source.read_text()),
        CHAT_LOOP,
        "rlrun_chat_loop",
    ):
        monkeypatch.setitem(sys.modules, name, library)
    order = LoadRequest(
        "p", "p", {"a": 1, "split": "train"}, {"split": "test"}, {"own": 2}, None, 9
    )
    tasks = runpy.run_path(source)["TasksetPackage"](order).tasks
    for side, split in (("train", "train"), ("eval", "test")):
        assert tasks[side] == [{"own": 2, "taskset": {"a": 1, "split": split, "id": "p"}}]


@pytest.mark.parametrize(
    ("settings", "reply", "field"),
    [({}, "a", "word"), ({"text_field": "note"}, "a", "note"), ({"actions": "tools"}, [("act", {"note": "a"})], "note")],
)  # fmt: skip
def test_an_openenv_action_is_made_as_the_config_says(settings, reply, field):
    schema = {"properties": {name: {"type": "string"} for name in ("word", "note")}}
    schema["required"] = [] if "text_field" in settings else ["word"]
    with FakeOpenEnv(schema=schema) as server:
        play_session([reply], **server.settings, **settings)
    assert [each["data"] for each in server.received if each["type"] == "step"] == [{field: "a"}]


@pytest.mark.usefixtures("kinds")
def test_a_task_app_has_only_so_long_for_an_episode():
    async def play(url):
        async with started(kind="synth_task_app", url=url, request_timeout_s=0.3) as environment:
            return await run_harness(environment, environment.eval_tasks[0], UNUSED_URL)

    with TaskApp() as app:
        app.rollout = lambda **_: app.ended.wait(5) or played(1)
        assert "no answer in 0.3 s" in asyncio.run(play(app.url)).detail
