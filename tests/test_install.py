"""A user's first minutes, in a fresh virtual environment outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project import ROOT, Run
from tests.project import rlrun as in_process

pytestmark = pytest.mark.slow

SHORT = ("training.steps=1", "rollout.prompts_per_step=2", "evaluation.instances=4")
SYNTH_EVAL = 'model = "org/model"\nseeds = [0]\ntask_app_url = "http://localhost:1"'


@pytest.mark.parametrize(
    ("source", "trains"),
    [
        ("wheel", False),
        *(pytest.param(each, True, marks=pytest.mark.soak) for each in ("wheel", "git")),
    ],
)
def test_init_then_launch_trains_the_real_model(source, trains, tmp_path):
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
    assert "torch" not in run(pip, "list").stdout
    assert "Peak memory" in run(rlrun, "plan", "config.toml").stdout
    assert json.loads(run(rlrun, "schema").stdout)["properties"]["model"]
    assert "absent  train" in run(rlrun, "doctor").stdout
    (tmp_path / "synth.toml").write_text(SYNTH_EVAL)
    run(rlrun, "import", "synth.toml", "-o", "imported.toml")
    run(rlrun, "init", "config-repo", "--dir", "repo")
    assert (tmp_path / "repo/.github/workflows/validate.yml").is_file()
    assert "Checked 5 configs: no problems" in run(rlrun, "validate", ".").stdout
    assert "`torch` is not installed" in run(rlrun, "launch", "config.toml", expect=2).stderr
    if not trains:
        return

    # Most of torch and transformers is never imported, and compiling it takes longer than the rest.
    run(pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", f"rlrun[train] @ {url}")
    run(rlrun, "launch", "config.toml", *(part for each in SHORT for part in ("--set", each)))
    (folder,) = (tmp_path / "runs").iterdir()
    assert Run(folder).summary["status"] == "succeeded"
    assert Run(folder).metrics[0]["logprob_gap_max"] < 1e-3
    assert "95% interval" in (folder / "report.md").read_text()


def test_both_pre_commit_hooks_pass_a_sound_repository_and_catch_a_broken_base(tmp_path):
    tools, repository = Path(sys.executable).parent, tmp_path / "repository"
    environment = os.environ | {
        "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}",
        "PRE_COMMIT_HOME": str(tmp_path / "cache"),
    }

    def run(*command):
        options = {"cwd": repository, "env": environment, "timeout": 900}
        return subprocess.run(command, capture_output=True, text=True, **options)

    in_process("init", "config-repo", "--dir", repository)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    hook = {"repo": str(ROOT), "rev": commit, "hooks": [{"id": "rlrun-validate"}]}
    (tmp_path / "remote.yaml").write_text(json.dumps({"repos": [hook]}))
    run("git", "init")
    run("git", "add", ".")
    settings = (".pre-commit-config.yaml", tmp_path / "remote.yaml")
    for each in settings:
        done = run("pre-commit", "run", "--all-files", "-c", each)
        assert (done.returncode, "Passed" in done.stdout) == (0, True), done.stdout
    with (repository / "configs/base.toml").open("a") as file:
        file.write("instanses = 1")
    for each in settings:
        done = run("pre-commit", "run", "--all-files", "-c", each)
        assert (done.returncode, "did you mean `instances`" in done.stdout) == (1, True)
