"""A user's first minutes, in a fresh virtual environment outside the checkout."""

import subprocess
import sys

import pytest

from tests.project import ROOT, Run

pytestmark = pytest.mark.slow

SHORT = ("training.steps=1", "rollout.prompts_per_step=2", "evaluation.instances=4")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_init_then_launch_trains_the_real_model(source, tmp_path):
    def run(*command, expect=0):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert done.returncode == expect, done.stdout + done.stderr
        return done

    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        url = next(tmp_path.glob("*.whl")).as_uri()
    else:
        url = "git+" + ROOT.as_uri().replace("://", "://localhost")  # an old pip insists on a host
    run(sys.executable, "-m", "venv", "venv")
    pip, rlrun = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/rlrun"

    run(pip, "install", f"rlrun @ {url}")
    run(rlrun, "init")
    run(rlrun, "plan", "config.toml")
    assert "`torch` is not installed" in run(rlrun, "launch", "config.toml", expect=2).stderr

    run(pip, "install", "-c", ROOT / "constraints.txt", f"rlrun[train] @ {url}")
    run(rlrun, "launch", "config.toml", *(part for each in SHORT for part in ("--set", each)))
    (folder,) = (tmp_path / "runs").iterdir()
    assert Run(folder).summary["status"] == "succeeded"
    assert Run(folder).metrics[0]["logprob_gap_max"] < 1e-3
    assert "95% interval" in (folder / "report.md").read_text()
