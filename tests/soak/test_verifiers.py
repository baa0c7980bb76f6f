"""Against the real `verifiers`, in both of its conventions."""

import asyncio
from pathlib import Path

import pytest

from orchestrator.errors import InputError
from tests.integrations.harness import chat_server, run_harness, start, started
from tests.rollout.groups import play_groups
from tests.soak.hub_training import train_on
from tests.soak.peers import peer_python

pytestmark = pytest.mark.soak

PUBLISHED = "stardata.envs.constraint_gym"


@pytest.fixture(autouse=True)
def _packages(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "packages"))


def of(package, version=None, **settings):
    version = version or ("0.1.14" if package in ("old_style", PUBLISHED) else "0.4.0")
    published = [["install", "staros-stardata==0.1.1"]] * (version == "0.1.14")
    python = peer_python(f"verifiers-{version}", ["install", f"verifiers=={version}"], *published)
    return {"kind": "verifiers", "package": package, "python": str(python), **settings}


def play(settings, *replies, episodes=1):
    async def playing(url):
        async with started(**settings) as environment:
            task = environment.train_tasks[0]
            return task, [await run_harness(environment, task, url) for _ in range(episodes)]

    with chat_server(*replies) as chat:
        return *asyncio.run(playing(chat.url)), [request.body for request in chat.requests]


@pytest.mark.parametrize("package", ["higher-lower", "old_style"])
def test_training(package, tmp_path):
    for rollout in train_on(of(package), tmp_path):
        assert "brevity" in rollout["grade"]["components"]
        assert len(rollout["segments"]) == 1


@pytest.mark.parametrize(
    ("package", "arguments", "tool"),
    [("look_up", {}, "atlas_height"), ("old_style", {"has_tool": True}, "height")],
)
def test_tools_run_and_rewards_are_weighted(package, arguments, tool):
    task, (grade,), requests = play(of(package, arguments=arguments), (tool, {"hill": 1}), "7")
    assert task.id == "train-0"
    assert requests[0]["tools"][0]["function"]["name"] == tool
    assert requests[1]["messages"][-1]["content"] == "7"
    assert grade.components["correct"] == 1
    assert grade.reward == 2 + 0.5 * grade.components.get("brevity", 0)


@pytest.mark.parametrize(
    ("package", "arguments"), [("higher_lower", {"first": -50}), ("old_style", {"is_broken": True})]
)
def test_a_reward_function_that_raises_gives_no_reward(package, arguments):
    _, (grade,), _ = play(of(package, arguments=arguments), "1")
    assert grade.reward is None
    assert "the scorer is broken" in grade.detail
    assert f"{package}.py" in grade.traceback


@pytest.mark.parametrize("package", ["higher_lower", "old_style"])
def test_a_model_that_is_gone_gives_no_reward(package):
    async def playing(url):
        async with started(**of(package)) as environment:
            return await run_harness(environment, environment.train_tasks[0], url)

    chat = chat_server()  # which never listens
    try:
        assert asyncio.run(playing(chat.url)).reward is None
    finally:
        chat.close()


def test_episodes_with_urls_of_their_own_leave_no_connection_open():
    async def playing(url):
        async with started(**of("higher_lower")) as environment:
            task = environment.train_tasks[0]
            return [await run_harness(environment, task, f"{url}/r/{n}") for n in range(30)]

    with chat_server("0") as chat:
        files = [grade.components["open_files"] for grade in asyncio.run(playing(chat.url))]
    assert files[-1] < files[0] + 5


@pytest.mark.parametrize("version", ["0.1.10", "0.1.14"])
def test_an_episode_at_its_limit_is_graded(version):
    _, (grade,), requests = play(of("old_style", version), "6", "7")
    assert len(requests) == 3
    assert (grade.reward, grade.components) == (2.25, {"correct": 1, "brevity": 0.5})


def test_a_published_environment_whose_unweighted_metric_fails():
    _, (grade,), requests = play(of(PUBLISHED, arguments={"forms": ["haiku"]}), "An old pond")
    assert requests[0]["messages"][0]["content"].startswith("Write a haiku")
    assert grade.components == {"prosody_reward": grade.reward}
    assert grade.reward > 0


def test_tasks():
    endless = start(**of("higher_lower"))
    assert (len(endless.train_tasks), len(endless.eval_tasks)) == (9000, 1000)
    apart = start(**of("higher_lower", max_tasks=5, eval_arguments={"first": 100}))
    assert [task.id for task in apart.eval_tasks] == [f"eval-{n}" for n in range(5)]
    assert not {t.row.identity["digest"] for t in apart.eval_tasks} & {
        t.row.identity["digest"] for t in apart.train_tasks
    }


@pytest.mark.parametrize(
    ("package", "settings", "message"),
    [
        ("no-such-package", {}, "-m pip install no-such-package"),
        ("old_style", {"version": "0.4.0"}, "pip install verifiers==0.1.14"),
        ("old_style", {"arguments": {"has_tol": True}}, "has_tol"),
        ("look_up", {"version": "0.1.14"}, "pip install -U verifiers"),
        ("higher_lower", {"arguments": {"frist": 1}}, "taskset.frist"),
        ("look_up", {"env": {"agent": {"runtime": {"type": "prime"}}}}, "`agent.runtime` is the hosted"),
        ("look_up", {"env": {"agent": {"harness": {"id": "bash"}}}}, "runs the model's commands"),
        ("look_up", {"env": {"id": "user_sim"}}, "2 of its agents"),
        ("look_up", {"arguments": {"task": {"judges": [{"id": "reference"}]}}}, "hosted inference"),
    ],
)  # fmt: skip
def test_refusals(package, settings, message):
    with pytest.raises(InputError, match=message):
        start(**of(package, **settings))


@pytest.mark.parametrize("version", ["0.1.10", "0.1.14", "0.4.0"])
def test_a_group_reward_compares_the_rollouts_of_a_group(version):
    settings = of("old_style", version, arguments={"compares": True})
    settings = of("terse") if version == "0.4.0" else settings
    graders = [{"kind": "exact", "weight": 0.125}]
    replies = ["It is 7", "7", "no"]
    trained, evaluated = play_groups(settings | {"graders": graders}, replies, [False, True])
    assert [len(each.turns) for each in trained] == [1, 1, 1]
    scores = [
        [each.grade.components[k] for each in trained] for k in ("correct", "shortest", "exact")
    ]
    assert scores == [[1, 1, 0], [0, 1, 0], [0, 1, 0]]
    assert [each.grade.relative for each in trained] == [0, 0.25, 0]
    assert [each.grade.reward for each in evaluated] == [each.grade.absolute for each in trained]
    assert not any("shortest" in each.grade.components for each in evaluated)
