"""Runs in real processes that end in the middle."""

import errno
import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.configs import flags
from tests.killing import finish, start, survive_kills, wait_until
from tests.project import Run, rlrun
from tests.staged_runs import LORA, outcome, two_stages

ENDLESS = ("training.steps=100000", "training.schedule=constant")


def status(path):
    return json.loads(rlrun("status", path, "--json").stdout)


def start_endless(project):
    run = Run(project.folder / "runs" / "endless")
    process = start(project, "launch", project.config, "--run-dir", run.path, *flags(ENDLESS))
    wait_until(lambda: (run.path / "metrics.jsonl").exists())
    return run, process


@pytest.mark.parametrize(
    "variant", [(), pytest.param(LORA, marks=pytest.mark.soak)], ids=["full", "lora"]
)
def test_a_run_that_is_killed_and_resumed_equals_an_unbroken_one(project, variant):
    hits = survive_kills(project, (*two_stages(project), *variant), kills=6)
    assert hits.total() == 6


def test_a_live_run_is_locked_and_a_killed_one_is_not(project, monkeypatch):
    """The reward function leaves a fork behind, which has a copy of every descriptor."""
    project.reward("""
        import os
        if not hasattr(score, "forked") and os.fork() == 0:
            time.sleep(60)
            os._exit(0)
        score.forked = True
        return len(completion)
    """)
    run, process = start_endless(project)
    try:
        assert (status(run.path)["status"], status(run.path)["pid"]) == ("running", process.pid)
        refused = rlrun("resume", run.path)
        assert refused.exit_code == 2
        assert f"in use by process {process.pid}" in refused.stderr
        children = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
    wait_until(lambda: not process.is_alive())
    assert status(run.path)["status"] == "killed"
    monkeypatch.chdir(project.folder)
    assert rlrun("status").stdout.splitlines()[1].split()[:3] == ["runs/endless", "killed", "rl"]
    assert "rlrun resume" in rlrun("status", "endless").stdout
    assert "was not running" in rlrun("stop", "endless").stdout
    assert children
    wait_until(lambda: all(_is_gone(child) for child in children))


def _is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_stopped_run_saves_its_last_step_and_goes_on_as_if_unbroken(project):
    run, process = start_endless(project)
    stopped = rlrun("stop", run.path)
    assert (finish(process), stopped.exit_code) == (128 + signal.SIGTERM, 0)
    assert "its status is interrupted" in stopped.stdout
    done = len(run.metrics)
    assert status(run.path)["checkpoint"].endswith(f"step-{done:06}")

    steps = f"training.steps={done + 2}"
    assert "step-" in run.resume("--force", "--set", steps).stderr
    assert outcome(run) == outcome(project.run(*ENDLESS, steps))


def test_a_detached_run_goes_on_alone_and_its_log_can_be_followed(project):
    run = Run(project.folder / "run")
    command = [sys.executable, "-m", "orchestrator", "launch", project.config, "--detach"]
    result = subprocess.run([*command, "--run-dir", run.path], capture_output=True, timeout=60)
    assert (result.returncode, result.stdout.decode()) == (0, f"{run.path}\n")
    assert status(run.path)["status"] == "running"
    followed = rlrun("logs", run.path, "--follow").stdout
    assert followed == (run.path / "logs/run.log").read_text()
    assert "step 2/2" in followed
    assert (run.summary["status"], run.record["resumes"]) == ("succeeded", [])


def _fill_the_disk_at(marker):
    """From the moment that a file of that name is there, no file can grow past a few bytes."""
    import resource

    from orchestrator.store import files

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    append_line = files.append_line

    def append_and_fill(path, value):
        append_line(path, value)
        if Path(marker).exists():
            resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    files.append_line = append_and_fill


def test_a_disk_without_room_for_a_checkpoint_loses_nothing(project):
    overrides, run = two_stages(project), Run(project.folder / "run")
    saved = run.path / "checkpoints/rl/step-000002"
    launch = ("launch", project.config, "--run-dir", run.path, *flags(overrides))
    assert finish(start(project, *launch, prepare=partial(_fill_the_disk_at, saved))) == 1
    assert "the disk is full in rl while" in run.summary["error"]
    assert os.strerror(errno.EFBIG) in run.summary["error"]
    assert f"resuming from {saved}" in run.resume().stderr
    assert outcome(run) == outcome(project.run(*overrides))
