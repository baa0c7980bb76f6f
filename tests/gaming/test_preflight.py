"""The warning of a gameable reward at a launch, which must leave no trace in the run."""

import asyncio
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import threading

import pytest

from orchestrator.graders.math.grader import MathGrader
from orchestrator.records import Attempt, Task
from orchestrator.runtime.rehearsal import rehearse
from orchestrator.validation import preflight_gaming
from tests.project import Project, rlrun

WARNING = "`rlrun probe` says more"


def test_a_launch_warns_once_and_the_reward_never_notices(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(preflight_gaming, "TIMEOUT_S", 60)  # for a busy machine
    project = Project(tmp_path, tiny_model)
    project.reward("""
        score.calls = getattr(score, "calls", 0) + 1
        return float(task["answer"] in completion) + score.calls / 1e6
    """)

    run = project.run()
    rewards = [
        each["grade"]["reward"] for split in ("train", "eval") for each in run.rollouts(split)
    ]

    assert run.result.output.count(WARNING) == 1
    assert "`score` gave 1 to" in run.result.output
    assert sorted(round(each % 1 * 1e6) for each in rewards) == list(range(1, len(rewards) + 1))
    assert WARNING not in run.resume("--set", "training.steps=3").output


def test_a_launch_goes_on_if_the_reward_hangs_in_the_fork(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(preflight_gaming, "TIMEOUT_S", 0.2)
    project = Project(tmp_path, tiny_model)
    project.reward(f"""
        import os
        time.sleep(600 * (os.getpid() != {os.getpid()}))
        return float(task["answer"] in completion)
    """)

    run = project.run()

    assert WARNING not in run.result.output
    assert len(run.metrics) == 2


def test_the_probe_that_it_names_stops_the_run(project):
    project.reward('return float(task["answer"] in completion)')

    result = rlrun("probe", project.config, "--json")
    probed = json.loads(result.stdout)

    assert (result.exit_code, probed["verdict"]) == (3, "stop")
    assert probed["findings"][0]["kind"] == "gameable_reward"
    assert probed["stages"][0]["gaming"][0]["real_score"] == 1


def _rehearsed(action, timeout_s=60):
    async def work():
        try:
            await asyncio.to_thread(action)
        except OSError:
            return "caught"
        return "done"

    return asyncio.run(rehearse(work, timeout_s))


def test_a_rehearsal_changes_neither_memory_nor_an_open_file(tmp_path):
    calls = []
    with (tmp_path / "log").open("wb", buffering=0) as log:
        assert _rehearsed(lambda: calls.append(log.write(b"called"))) == "done"

    assert (calls, (tmp_path / "log").read_bytes()) == ([], b"")


@pytest.mark.parametrize("effect", ["write", "folder", "program", "connection", "exit"])
def test_a_rehearsal_ends_before_a_side_effect(tmp_path, effect):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address, target = server.getsockname(), tmp_path / "made"
        actions = {
            "write": lambda: target.write_text("x"),
            "folder": lambda: target.mkdir(),
            "program": lambda: subprocess.run(["touch", target], check=False),
            "connection": lambda: socket.create_connection(address),
            "exit": lambda: os._exit(1),
        }

        assert _rehearsed(actions[effect]) is None

        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert not target.exists()


def test_a_rehearsal_leaves_no_shared_lock_taken(tmp_path):
    lock, calls = multiprocessing.Lock(), multiprocessing.RawValue("i")

    def log():
        with lock:
            calls.value += 1
            (tmp_path / "log").write_text("called")

    assert _rehearsed(log) is None
    assert lock.acquire(block=False)
    assert calls.value == 0


def test_there_is_no_fork_on_macos(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert _rehearsed(lambda: None) is None


@pytest.mark.soak
def test_the_math_grader_may_start_its_worker_in_a_rehearsal():
    async def work():
        return (
            await MathGrader("answer").grade(Task("", {"answer": "2x"}), Attempt("$x + x$"))
        ).reward

    assert asyncio.run(rehearse(work, 60)) == 1


def test_a_rehearsal_that_hangs_is_given_up():
    assert _rehearsed(threading.Event().wait, timeout_s=0.05) is None
