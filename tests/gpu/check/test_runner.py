"""The runner of `make gpu-check`, on checks that need no torch."""

import json
import subprocess
from zipfile import ZipFile

import psutil
import pytest

from tests.gpu.check import __main__ as command
from tests.gpu.check import runner
from tests.gpu.check.runner import Check, run_checks, time_limit
from tests.killing import wait_until

CHECKS = """
import json, os, subprocess, sys, time
from pathlib import Path

def passes(context):
    context.record("figures", {"error": 0.123456, "broken": float("nan")})

def disagrees(context):
    context.require(False, "too far")
    with context.part("a part"):
        raise ValueError("no such kernel")
    context.record("reached", True)

def crashes(context):
    context.record("reached", True)
    os._exit(7)

def hangs(context):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    context.record("child", child.pid)
    time.sleep(600)

def looks_back(context):
    context.record("so far", json.loads(Path(context.workspace, "out.json").read_text()))
    context.record("earlier", context.figures_of("crashes"))

def uses_the_kit(context):
    import from_the_kit
    context.record("offline", os.environ["HF_HUB_OFFLINE"])
"""


@pytest.fixture(autouse=True)
def _made_up_checks(tmp_path, monkeypatch):
    (tmp_path / "made_up.py").write_text(CHECKS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def check(name, **options):
    return Check(name, f"made_up:{name}", 1, **options)


def run(folder, *checks):
    output = folder / "out.json"
    report = run_checks(checks, {"workspace": str(folder)}, output, {"rehearsal": True}, 600)
    assert json.loads(output.read_text()) == report
    return report


def test_each_failure_is_told_and_hides_no_other_check(tmp_path):
    unimportable = Check("absent", "no_such_module:check", 1)
    names = ("disagrees", "crashes", "looks_back", "passes")
    report = run(tmp_path, unimportable, *map(check, names))
    absent, disagrees, crashes, looks_back, passes = report["checks"].values()
    assert (report["passed"], report["rehearsal"]) == (False, True)
    assert "No module named 'no_such_module'" in absent["failures"][0]
    assert disagrees["failures"] == ["too far", "a part: ValueError: no such kernel"]
    assert "Traceback" in disagrees["log"]
    assert crashes["failures"] == ["its process ended with 7"]
    assert disagrees["figures"] == crashes["figures"] == looks_back["figures"]["earlier"]
    assert passes["figures"] == {"figures": {"error": 0.1235, "broken": "nan"}}
    assert passes["status"] == "passed"
    so_far = [each["status"] for each in looks_back["figures"]["so far"]["checks"].values()]
    assert so_far == ["failed", "failed", "failed", "running", "not run"]


def test_a_hang_is_ended_with_its_children_and_shows_where_it_was(tmp_path, monkeypatch):
    def expires_once_it_hangs(process, text, timeout):
        if "made_up:hangs" not in process.args:
            return communicate(process, text, timeout)
        process.stdin.write(text)
        process.stdin.flush()
        wait_until((tmp_path / "hangs/result.json").exists)
        return communicate(process, timeout=0.01)

    communicate = subprocess.Popen.communicate
    monkeypatch.setattr(subprocess.Popen, "communicate", expires_once_it_hangs)
    monkeypatch.setattr(runner, "STACK_DUMP_S", 120)
    hangs, passes = run(tmp_path, check("hangs"), check("passes"))["checks"].values()
    assert (hangs["status"], passes["status"]) == ("timed out", "passed")
    assert hangs["failures"] == ["it was stopped at its limit of 300 s"]
    assert " in hangs\n" in hangs["log"]
    wait_until(lambda: has_ended(hangs["figures"]["child"]))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_nothing_runs_after_a_prerequisite_has_failed(tmp_path):
    report = run(tmp_path, check("crashes", is_prerequisite=True), check("passes"))
    assert [each["status"] for each in report["checks"].values()] == ["failed", "not run"]
    assert not report["passed"]


@pytest.mark.parametrize("hanging", command.CHECKS, ids=lambda check: check.name)
def test_the_checks_end_within_eight_minutes_and_a_hang_leaves_the_others_time(hanging):
    checks, remaining = [command.MACHINE, *command.CHECKS], 60 * command.MINUTES
    assert remaining < 8 * 60
    for index, each in enumerate(checks):
        limit = time_limit(remaining, checks[index:])
        assert 0.75 * each.seconds - 1e-6 <= limit <= remaining + 1e-6
        remaining -= limit if each is hanging else min(limit, each.seconds)


def kit(folder, name="from_the_kit-1-py3-none-any.whl"):
    with ZipFile(folder / name, "w") as wheel:
        wheel.writestr("from_the_kit.py", "")
    return f"--kit={folder}"


def test_the_chosen_checks_run_offline_with_the_kit(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "MACHINE", check("passes"))
    monkeypatch.setattr(command, "CHECKS", (check("crashes"), check("uses_the_kit")))
    output = tmp_path / "new/out.json"
    assert command.main(["uses_the_kit", "--rehearse", f"--output={output}", kit(tmp_path)]) == 0
    assert "2 of 2 checks passed in a rehearsal" in capsys.readouterr().out
    report = json.loads(output.read_text())
    assert (report["rehearsal"], report["kit"]) == (True, ["from_the_kit-1-py3-none-any.whl"])
    assert report["checks"]["uses_the_kit"]["figures"] == {"offline": "1"}
    assert command.main([f"--output={output}", kit(tmp_path)]) == 1


def test_without_a_gpu_it_fails_and_names_the_rehearsal(tmp_path, monkeypatch, capsys):
    (tmp_path / "torch.py").write_text("class cuda: is_available = bool\n__version__ = '2.11'")
    monkeypatch.setattr(command, "CHECKS", (check("passes"),))
    assert command.main([f"--output={tmp_path / 'out.json'}", kit(tmp_path)]) == 1
    assert "torch 2.11 sees no GPU here; to try the checks on the CPU, add --rehearse" in capsys.readouterr().out  # fmt: skip
    machine, passes = json.loads((tmp_path / "out.json").read_text())["checks"].values()
    assert machine["figures"]["versions"]["python"].startswith("3.")
    assert passes == {"status": "not run"}


@pytest.mark.parametrize(
    ("argument", "error"),
    [
        ("sampling", "no check is named sampling"),
        ("--minutes=0", "above 0"),
        ("--output=.", "is a folder"),
        ("--kit=nowhere", "has no wheels"),
        ("--rehearse", "is for Python 3.9, and this is"),
    ],
)
def test_a_bad_option_is_refused(argument, error, tmp_path, capsys):
    with pytest.raises(SystemExit):
        command.main([kit(tmp_path, "old-1-cp39-cp39-linux_x86_64.whl"), argument])
    assert error in capsys.readouterr().err


def test_a_kit_that_was_gathered_for_another_python_is_left_unused(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "ROOT", tmp_path)
    (tmp_path / ".gpu-kit").mkdir()
    kit(tmp_path / ".gpu-kit")
    assert len(command.parse([]).wheels) == 1
    kit(tmp_path / ".gpu-kit", "old-1-cp39-cp39-linux_x86_64.whl")
    assert command.parse([]).wheels == []
    assert "The kit is not used" in capsys.readouterr().out
