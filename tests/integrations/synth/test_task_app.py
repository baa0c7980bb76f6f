import asyncio
from contextlib import closing

import pytest

from orchestrator.config.run import Config
from orchestrator.environments.base import ChatEndpointInfo
from orchestrator.errors import InputError
from orchestrator.integrations.synth.config import SynthTaskAppConfig
from tests.integrations import harness
from tests.integrations.synth.fakes import KEY, TaskApp, played
from tests.loopback import Loopback
from tests.project import rlrun

CHAT = ChatEndpointInfo("http://127.0.0.1/r/unused", "policy", 0.7, 0.9, 32, 2)
SIZED = {"default_split": "train", "sizes": {"train": 10, "test": 4}}


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("ENVIRONMENT_API_KEY", KEY)


def started(taskset=None, reply=None, **keys):
    """The environment and the app, and the grade of each side's first task if there is a reply."""

    async def run():
        try:
            await environment.start()
            tasks = [*environment.train_tasks[:1], *environment.eval_tasks[:1]] if reply else []
            return [await environment.open(task, 0, 0).run(CHAT) for task in tasks]
        finally:
            await environment.close()

    with TaskApp() as app:
        app.taskset, app.rollout = taskset, lambda **_: reply
        config = SynthTaskAppConfig(kind="synth_task_app", url=app.url, **keys)
        environment = config.build(None)
        return environment, app, asyncio.run(run())


def seeds(tasks):
    return [task.row["seed"] for task in tasks[:200]]


@pytest.mark.parametrize(
    ("taskset", "train", "held_out", "trained", "evaluated"),
    [
        (SIZED, {}, {"split": "test"}, range(10), range(4)),
        (SIZED, {"first_seed": 3}, {"split": "validation", "count": 9}, range(3, 13), range(4)),
        (SIZED, {}, {}, range(5, 10), range(5)),
        (SIZED, {"split": "train"}, {"seeds": [10, 21]}, range(2, 10), [10, 21]),
        (SIZED, {"count": 3}, {"split": "test", "first_seed": 2, "count": 2}, range(3), [2, 3]),
        (None, {}, {}, range(128, 328), range(128)),
        (None, {"split": "train"}, {"count": 3}, range(3, 203), range(3)),
        (None, {"split": "a"}, {"split": "b", "count": 3}, range(200), range(3)),
        (None, {"seeds": [9, 4]}, {"count": 3}, [9, 4], range(3)),
    ],
)
def test_training_avoids_the_tasks_of_the_evaluation(
    taskset, train, held_out, trained, evaluated, caplog
):
    environment, *_ = started(taskset, train=train, eval=held_out)
    assert seeds(environment.train_tasks) == list(trained)
    assert seeds(environment.eval_tasks) == list(evaluated)
    assert "not held out" not in caplog.text


def test_seeds_that_are_asked_for_on_both_sides_are_warned_of(caplog):
    environment, *_ = started(train={"count": 5}, eval={"count": 2})
    assert seeds(environment.train_tasks) == [0, 1, 2, 3, 4]
    assert "2 training tasks are also evaluated on" in caplog.text


@pytest.mark.parametrize(
    ("held_out", "fault"),
    [({"split": "tset"}, "did you mean `test`"), ({"count": 10}, "takes every task")],
)
def test_tasks_that_the_app_lacks_are_refused(held_out, fault):
    with pytest.raises(InputError, match=fault):
        started(SIZED, train={}, eval=held_out)


def test_the_app_is_told_the_task_and_where_the_model_is():
    keys = {"env_name": "math", "env_config": {"level": 2}, "policy_config": {"style": "brief"}}
    _, app, grades = started(reply=played(-0.5), train={"split": "train", "seeds": [500]}, **keys)
    trained, evaluated = app.bodies("/rollout")
    assert [grade.reward for grade in grades] == [-0.5, -0.5]
    assert (trained["mode"], evaluated["mode"], trained["ops"]) == (
        "rl",
        "eval",
        ["agent", "env"] * 2,
    )
    assert trained["env"] == {
        "env_name": "math",
        "seed": 500,
        "config": {"level": 2, "split": "train"},
    }
    assert evaluated["env"]["config"] == {"level": 2}
    assert trained["run_id"] != evaluated["run_id"]
    assert trained["policy"]["config"] == {
        "style": "brief",
        "inference_url": CHAT.url,
        "model": "policy",
        "temperature": 0.7,
        "top_p": 0.9,
        "max_tokens": 32,
        "trace_correlation_id": trained["run_id"],
    }


@pytest.mark.parametrize(
    "reply",
    [
        played(-1, {"error": KEY[:15]}),
        played(-1, {"error": ""}),
        played(-1, {"error": {}}),
        played(0, trajectories=[{"steps": [{}], "final": {"error": KEY}}]),
        played(0, trajectories=[{"steps": [{}, {"info": {"error": "late"}}]}]),
        played(0, trajectories=[{"steps": []}]),
        played(0, trajectories=[]),
        played(0, aborted=True),
        played(0, metrics={}),
        *map(played, [None, "1", True, float("nan"), float("inf"), 10**400]),
    ],
)
def test_an_outage_is_no_reward_and_is_not_played_again(reply):
    _, app, (grade,) = started(reply=reply)
    assert (grade.reward, len(app.bodies("/rollout"))) == (None, 1)
    assert app.url in grade.detail
    assert KEY[:6] not in grade.detail


def test_an_evaluation_without_a_count_has_as_many_seeds_as_it_asks_for():
    keys = {"environment": {"kind": "synth_task_app"}, "evaluation": {"instances": 300, "skip": 5}}
    assert Config(model={"base": "m"}, **keys).environment[0].held_out_count == 305


def test_the_doctor_names_a_task_app_that_is_gone(project, monkeypatch):
    monkeypatch.setenv("ENVIRONMENT_API_KEY", KEY)
    monkeypatch.setattr("orchestrator.validation.doctor.TORCH_PROBE", "print(1)")
    with closing(Loopback(None)) as gone:
        app = f"environment={{kind='synth_task_app', url='{gone.url}', health_timeout_s=0.1, train={{}}}}"
        project.config.write_text(f"model.base='{project.model}'\n{app}\n")
        assert gone.url in rlrun("doctor", project.config).stdout


def test_a_task_app_is_told_the_policy_with_the_key_that_is_named(monkeypatch):
    async def play(**own):
        async with harness.started(kind="synth_task_app", **own) as environment:
            return await harness.run_harness(
                environment, environment.eval_tasks[0], "http://localhost:1"
            )

    monkeypatch.setenv("APP_KEY", KEY)
    with TaskApp() as app:
        app.rollout = lambda policy, **_: played(len(policy["policy_name"]))
        assert (
            asyncio.run(play(url=app.url, api_key_env="APP_KEY", policy_name="react")).reward == 5
        )


def test_a_task_app_has_only_so_long_for_an_episode():
    async def play(url):
        async with harness.started(
            kind="synth_task_app", url=url, request_timeout_s=0.3
        ) as environment:
            return await harness.run_harness(
                environment, environment.eval_tasks[0], "http://localhost:1"
            )

    with TaskApp() as app:
        app.rollout = lambda **_: app.ended.wait(5) or played(1)
        assert "no answer in 0.3 s" in asyncio.run(play(app.url)).detail


def test_only_a_cancelled_episode_is_aborted():
    async def run():
        environment = SynthTaskAppConfig(kind="synth_task_app", url=app.url).build(None)
        await environment.start()
        episodes = [environment.open(environment.eval_tasks[0], 0, 0) for _ in range(2)]
        await episodes[0].run(CHAT)
        app.rollout = lambda **_: app.hang() and None
        running = asyncio.create_task(episodes[1].run(CHAT))
        while len(app.bodies("/rollout")) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        running.cancel()
        await asyncio.wait([running])
        await environment.close()

    with TaskApp() as app:
        app.rollout = lambda **_: played(1)
        asyncio.run(run())
    assert app.bodies("/run/abort") == [{"run_id": app.bodies("/rollout")[1]["run_id"]}]
