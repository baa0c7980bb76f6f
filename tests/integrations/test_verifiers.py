"""With a stand-in for the library. `tests/soak/test_verifiers.py` has the real one."""

import ast
import asyncio
import re
import runpy
import subprocess
import sys
import time
import venv
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import psutil
import pytest
import tomli_w

from orchestrator.data.fingerprints import row_fingerprint
from orchestrator.data.slices import slice_tasks
from orchestrator.errors import InputError, OutageError, RunError
from orchestrator.integrations.verifiers import environment as verifiers
from orchestrator.integrations.verifiers.config import VerifiersConfig
from orchestrator.integrations.verifiers.worker.package import LoadRequest, Package, image_url
from orchestrator.records import Group, Task
from orchestrator.runtime.child_processes import restarts_limited
from tests import tiny
from tests.configs import write
from tests.integrations.harness import chat_server, run_harness, start, started
from tests.pictures import picture, png, red_of
from tests.project import ROOT
from tests.rollout.groups import play_groups, rewards

LETTERS = {"kind": "verifiers", "package": "letters"}


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "fake_verifiers"))


def grades_of(*replies, timeout_s=60, **settings):
    """An episode for each reply, one after another."""

    async def play(environment, reply):
        with chat_server(reply) as chat:
            async with asyncio.timeout(timeout_s if reply == "!hang" else 60):
                return await run_harness(environment, environment.train_tasks[0], chat.url)

    async def playing():
        async with started(**LETTERS | settings) as environment:
            each = (asyncio.gather(play(environment, r), return_exceptions=True) for r in replies)
            return [(await episode)[0] for episode in each]

    return asyncio.run(playing())


def test_a_run_trains_on_the_packages_own_loop(project):
    settings = {
        "model": {"base": str(project.model)},
        "environment": LETTERS,
        "rollout": {"prompts_per_step": 2, "group_size": 2, "max_new_tokens": 4, "max_turns": 2},
        "training": {"steps": 2},
    }
    project.config.write_text(tomli_w.dumps(settings))
    run = project.run()
    first = [each for each in run.rollouts("train") if each["weights_version"] == 0]
    assert [len(each["turns"]) for each in first] == [2] * 4
    for each in first:
        assert each["grade"]["reward"] == each["grade"]["components"]["letters"] / 2
        assert each["stop_reason"] == "max_turns"
    tiny.assert_logprobs_reproduce(project.model, first)
    assert not {r["task_id"] for r in run.rollouts("eval")} & {r["task_id"] for r in first}


def test_graders_read_the_packages_rows_and_a_group_reward_is_relative(tmp_path):
    echo = write(tmp_path / "echo.py", "def echo(completion, question): return len(question) > 2")
    graders = [{"kind": "python", "function": f"{echo}:echo", "weight": 100}]
    arguments = {"weights": {"letters": 0.5, "shortest": 10}}
    settings = LETTERS | {"arguments": arguments, "graders": graders}
    trained, evaluated = play_groups(settings, ["a", "aa", "bomb"], [False, True])
    assert trained[0].grade.components == {"letters": 6, "echo": 1, "shortest": 1}
    assert (rewards(trained), trained[2].grade.status) == ([113, 102.5, 0], "failed")
    assert (trained[0].own_grade.reward, trained[0].grade.absolute) == (13, 103)
    assert rewards(evaluated) == [103, 102.5, 101.5]


def test_a_package_with_only_a_group_reward_gives_an_evaluation_none():
    settings = LETTERS | {"arguments": {"weights": {"shortest": 1}}}
    trained, evaluated = play_groups(settings, ["aa", "a"], [False, True])
    assert (rewards(trained), Group(trained).has_signal) == ([0, 1], True)
    assert all(each.own_grade.is_skipped for each in evaluated)


def test_weighted_rewards_are_the_components_whatever_the_package_prints():
    (grade,) = grades_of("a")
    assert (grade.reward, grade.components) == (3, {"letters": 6})


def test_failures_give_no_reward_and_later_episodes_do(monkeypatch):
    monkeypatch.setattr(verifiers, "CANCEL_S", 0.2)
    monkeypatch.setenv("JUDGE_KEY", "sk-very-secret")
    with restarts_limited(2):
        raised, nan, died, hung, fine = grades_of(
            "!raise", "!nan", "!exit", "!hang", "a", timeout_s=3, pass_env=["JUDGE_KEY"]
        )
    assert (raised.reward, raised.detail) == (
        None,
        "letters: ValueError: no verdict with [JUDGE_KEY]",
    )
    assert "letters.py" in raised.traceback
    assert raised.traceback.endswith("ValueError: no verdict with [JUDGE_KEY]\n")
    assert nan.reward is None
    assert (type(died), str(died)) == (OutageError, "the package's worker exited with code 3")
    assert isinstance(hung, TimeoutError)
    assert fine.reward == 3


def test_a_worker_that_keeps_dying_stops_the_run():
    with restarts_limited(1):
        *_, third, fourth = grades_of("!exit", "!exit", "a", "a")
    for error in (third, fourth):
        assert isinstance(error, RunError)
        assert "`letters` exited with code 3" in str(error)


def test_the_split_is_the_same_every_time_though_the_package_shuffles():
    first, second = start(**LETTERS), start(**LETTERS)
    assert (len(first.train_tasks), len(first.eval_tasks)) == (36, 4)
    assert first.eval_tasks == second.eval_tasks
    assert not {t.row["question"] for t in first.eval_tasks} & {
        t.row["question"] for t in first.train_tasks
    }


def test_a_task_has_the_packages_columns_and_the_fingerprint_that_older_runs_saved():
    task = start(**LETTERS).eval_tasks[0]
    assert [each.value for each in slice_tasks([task], ["question"])] == [task.row["question"]]
    digest = Package.digest(SimpleNamespace(content=dict), task.row)
    assert row_fingerprint(task) == row_fingerprint(Task(task.id, {"digest": digest}))


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"arguments": {"own_eval": 7}}, (40, 7)),
        ({"arguments": {"own_eval": 7}, "held_out": 5}, (35, 5)),
        ({"arguments": {"count": 0, "own_eval": 20}}, (18, 2)),
        ({"max_tasks": 10}, (9, 1)),
    ],
)
def test_where_held_out_tasks_come_from(settings, sizes):
    environment = start(**LETTERS, **settings)
    assert (len(environment.train_tasks), len(environment.eval_tasks)) == sizes


def test_the_worker_has_no_keys_and_leaves_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("PRIME_API_KEY", "sk-very-secret")
    start(**LETTERS, arguments={"report": str(tmp_path / "report")})
    pid, folder, variables = ast.literal_eval((tmp_path / "report").read_text())
    assert "sk-very-secret" not in str(variables)
    assert Path(variables["HOME"]).resolve() == Path(folder)
    assert not Path(folder).exists()
    assert not psutil.pid_exists(pid)


def test_the_worker_ends_with_a_killed_run(tmp_path):
    script = f"""
import asyncio, os, sys
sys.path.insert(0, {str(ROOT)!r})
from tests.integrations.harness import started
async def main():
    async with started(**{LETTERS}, arguments={{"report": {str(tmp_path / "report")!r}}}):
        os.kill(os.getpid(), 9)
asyncio.run(main())
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == -9
    _, folder, _ = ast.literal_eval((tmp_path / "report").read_text())
    deadline = time.monotonic() + 60
    while Path(folder).exists():  # which it removes last
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_an_interpreter_stays_in_its_virtual_environment(monkeypatch, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    monkeypatch.chdir(tmp_path)
    python = f"{tmp_path.resolve()}/venv/bin/python"
    assert VerifiersConfig(**LETTERS, python="./venv/bin/python").python == python
    assert start(**LETTERS, python=python).train_tasks
    monkeypatch.delenv("PYTHONPATH")
    with pytest.raises(InputError, match=f"`{python} -m pip install verifiers`"):
        start(**LETTERS, python=python)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"python": "/no/such/python"},
            "no interpreter /no/such/python.*pip install verifiers letters",
        ),
        ({"python": "/bin/false"}, "exited with code 1 while it loaded"),
        ({"package": "no-such"}, "-m pip install no-such"),
        ({"package": "owner/no-such@1.0"}, "prime env install owner/no-such@1.0"),
        ({"arguments": {"cuont": 3}}, "cuont"),
        ({"arguments": {"count": 1}}, "fewer than two tasks"),
        ({"env": {"agent": {}}}, "`env` is only for"),
        ({"pass_env": ["NO_SUCH_VARIABLE"]}, "NO_SUCH_VARIABLE is not set"),
        ({"load_timeout_s": 0.001}, "raise `load_timeout_s`"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=message):
        start(**LETTERS | settings)


def test_a_taskset_gets_env_and_evaluates_on_what_eval_arguments_give(monkeypatch):
    """With a stand-in for verifiers, whose taskset has one task: the settings that it was given."""

    def resolve(table):
        return SimpleNamespace(setup=None, finalize=None, taskset=Taskset([table]))

    class Taskset(list):
        bounded = True

    library = MagicMock(runtime_is_local=lambda _: True)
    library.loaders.configure_mock(
        resolve_env_config=resolve,
        load_environment=lambda config: config,
        load_taskset=lambda each: each,
    )
    library.agent_config_fields = lambda _: {"agent": MagicMock(client=None)}
    source = ROOT / "orchestrator/integrations/verifiers/worker/taskset.py"
    for name in (
        *re.findall(r"from (verifiers\S+)", source.read_text()),
        "orchestrator.integrations.verifiers.worker.chat_loop",
        "rlrun_chat_loop",
    ):
        monkeypatch.setitem(sys.modules, name, library)
    order = LoadRequest(
        "p", "p", {"a": 1, "split": "train"}, {"split": "test"}, {"own": 2}, None, 9
    )
    tasks = runpy.run_path(source)["TasksetPackage"](order).tasks
    for side, split in (("train", "train"), ("eval", "test")):
        assert tasks[side] == [{"own": 2, "taskset": {"a": 1, "split": split, "id": "p"}}]


def test_a_tasks_picture_counts_by_its_pixels_and_reaches_graders_as_a_data_url():
    package, tasks = SimpleNamespace(content=dict), [{"image": picture(n)} for n in (1, 1, 2)]
    first, same, other = (Package.digest(package, task) for task in tasks)
    assert first == same != other
    assert [red_of(image_url(each)) for each in (picture(7), png(8))] == [7, 8]
