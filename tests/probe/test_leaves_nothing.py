"""A probe leaves no folder, tracker or process behind. An endpoint keeps torch out of these."""

import os
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest

import orchestrator.api as rlrun
from tests.endpoints import endpoint
from tests.killing import wait_until
from tests.loopback import Reply
from tests.probe.probing import probe
from tests.project import ROOT
from tests.scripted import ScriptedProject

ANSWER = Reply(body={"choices": [{"message": {"content": "x"}, "finish_reason": "stop"}]})


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """An empty folder, which is both the working and the temporary one."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.slow
def test_no_file_is_left_and_no_tracker_is_started(project, scratch):
    project.reward("print('noise')\nreturn sum(map(ord, completion)) % 7")
    before = set(project.folder.iterdir())
    assert probe(project.config, "tracking.tensorboard=true").samples
    assert [each for each in scratch.iterdir() if "torchinductor" not in each.name] == []
    assert {each.name for each in set(project.folder.iterdir()) - before} <= {"__pycache__"}


@pytest.mark.parametrize(
    ("number", "code"),
    [
        pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, -9, marks=pytest.mark.soak),
    ],
)
def test_nothing_is_left_after_a_signal(tmp_path, scratch, number, code):
    project, started = ScriptedProject(tmp_path), tmp_path / "child"
    project.reward(f"""
        if not hasattr(score, "child") and completion == "x":
            import pathlib, subprocess
            score.child = None
            score.child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            pathlib.Path("{started}").write_text(str(score.child.pid))
        time.sleep(600 * hasattr(score, "child"))
        return 0
    """)
    with endpoint(lambda _: ANSWER) as server:
        remote = f"--set=topology={{engine='openai', url='{server.url}/v1'}}"
        arguments = ["probe", project.config, remote, "--set=training=", "--set=rollout="]
        with subprocess.Popen([sys.executable, "-m", "orchestrator", *arguments]) as process:
            try:
                wait_until(lambda: started.exists() and started.read_text())
                child = psutil.Process(int(started.read_text()))
                assert list(scratch.iterdir())
                process.send_signal(number)
                assert process.wait(120) == code
            finally:
                process.kill()
    wait_until(lambda: not list(scratch.iterdir()) and _has_ended(child))


def _has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def broken(completion):
    return completion.score


def test_the_python_api_returns_a_stop_and_names_no_temporary_file(scratch):
    with endpoint(lambda _: ANSWER) as server:
        environment = {
            "kind": "dataset",
            "eval": [{"prompt": str(n)} for n in range(4)],
            "graders": [{"kind": "python", "function": broken}],
        }
        topology = {"engine": "openai", "url": f"{server.url}/v1"}
        config = {"model": {"base": "any"}, "environment": environment, "topology": topology}
        result = rlrun.load(config).probe()
    assert result["verdict"] == "stop"
    assert result["findings"][0]["kind"] == "reward_raises"
    assert "rlrun-inputs-" not in str(result)
    assert not (scratch / "runs").exists()
