"""A real file system that fills up."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.configs import flags
from tests.project import Run, rlrun
from tests.staged_runs import outcome, two_stages

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("calls", "kept"),
    [pytest.param(10, "sft: already done", marks=pytest.mark.soak), (75, "resuming from")],
)
def test_a_disk_that_another_program_fills_loses_nothing(project, calls, kept):
    """Not even the summary or the log can be written. The run is then moved off that disk."""
    overrides, disk, run = (
        two_stages(project),
        project.folder / "disk",
        Run(project.folder / "moved"),
    )
    rewards = project.folder / "rewards.py"
    rewards.write_text(f"""{rewards.read_text()}
import os
plain, calls = score, iter(range(10**6))
def score(completion, task):
    if "FILL" in os.environ and next(calls) == {calls}:
        os.system("cat /dev/zero > {disk}/filler 2> /dev/null")
    return plain(completion, task)
""")
    disk.mkdir()
    launch = [sys.executable, "-m", "orchestrator", "launch", project.config, *flags(overrides)]
    script = f"FILL=1 {shlex.join(map(str, launch))} --run-dir {disk}/run; code=$?; cp -r {disk}/run {run.path}; exit $code"
    mounts = ["--dev-bind", "/", "/", "--size", str(20 * 2**20), "--tmpfs", disk]
    result = subprocess.run(
        ["bwrap", *mounts, "sh", "-c", script], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 1, result.stderr
    assert "the disk is full in" in result.stderr
    assert "Traceback" not in result.stderr
    assert json.loads(rlrun("status", run.path, "--json").stdout)["status"] == "failed"
    assert kept in run.resume().stderr
    assert outcome(run) == outcome(project.run(*overrides))
