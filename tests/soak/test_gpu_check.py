"""Every check of `make gpu-check`, in its rehearsal on the CPU."""

import json
import subprocess
import sys

import pytest

from tests.gpu.check.__main__ import CHECKS, TUNING
from tests.project import ROOT

pytestmark = pytest.mark.soak


def test_the_rehearsal_passes_and_says_that_it_is_one(tmp_path):
    output, profiles = tmp_path / "out.json", tmp_path / "profiles"
    options = ("--rehearse", "--minutes=30", f"--output={output}", f"--profile={profiles}")
    names = [check.name for check in (*CHECKS, *TUNING)]
    done = subprocess.run([sys.executable, "-m", "tests.gpu.check", *names, *options], cwd=ROOT)
    report = json.loads(output.read_text())
    assert done.returncode == 0, [each.get("log") for each in report["checks"].values()]
    assert (report["rehearsal"], report["passed"]) == (True, True)
    assert list(report["checks"]) == ["machine", *names]
    assert all(each["figures"] for each in report["checks"].values())
    assert report["checks"]["trl"]["figures"]["rlrun_speedup"]["is_met"] is None
    assert len(list(profiles.glob("*.json.gz"))) == 4
    assert "aten::" in (profiles / "operators.txt").read_text()
