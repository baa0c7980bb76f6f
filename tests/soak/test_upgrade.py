"""The first release's own code writes runs, and today's code takes them over. That release's
starters and manual must still work too. It is read from git, so these need a full clone."""

import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from contextlib import chdir

import pytest
import torch
from safetensors.torch import load_file
from typer.main import get_command

from orchestrator import api
from orchestrator.cli.app import app
from tests.configs import flags
from tests.project import ROOT, Project, Run, read_lines, rlrun
from tests.staged_runs import staged
from tests.ui.folders import Reader

pytestmark = pytest.mark.soak

FIRST_RELEASE = "948392485444f4ce0b9256591a5355b24e245c10"
# It sends the signal in RL's fourth step, which follows three of SFT.
REWARD = """
    import os
    metrics = os.environ.get("METRICS", "")
    if os.path.exists(metrics) and len(open(metrics).readlines()) == 6:
        os.kill(os.getpid(), int(os.environ.pop("SIGNAL", 0)))
    return sum(map(ord, completion)) % 7 / 6
"""
SIGNALS = {"interrupted": 15, "killed": 9}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this clone does not have the first release")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


def python(folder, *arguments, **variables):
    """By default, it imports the package that is in `folder`."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(folder)} | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def old_project(release, tmp_path_factory, tiny_model):
    """Has three runs of one config: one finished, one interrupted and one killed."""
    project = Project(tmp_path_factory.mktemp("old"), tiny_model)
    project.reward(REWARD)
    settings = flags([
        staged(project, "kind='sft', DEMOS, batch_size=8, training.steps=3", "kind='rl'", "kind='export'"),
        "model.lora.rank=4",
        "algorithm.kl_coef=0.1",
        "training={steps=6, learning_rate=3e-3, checkpoint_every=2}",
        "evaluation.every=2",
    ])  # fmt: skip
    for name, code in {"finished": 0, "interrupted": 143, "killed": -9}.items():
        path = project.folder / "runs" / name
        stop = {"METRICS": str(path / "metrics.jsonl"), "SIGNAL": str(SIGNALS.get(name, 0))}
        launch = ("launch", project.config, "--run-dir", path, *settings)
        result = python(release, "-m", "orchestrator", *launch, **stop)
        assert result.returncode == code, result.stderr
        assert not (path / "splits.json").exists()  # today's code would have written it
    return project


@pytest.fixture(params=SIGNALS)
def run(request, old_project, tmp_path):
    with chdir(shutil.copytree(old_project.folder, tmp_path / "copy")):
        yield Run(tmp_path / "copy/runs" / request.param)


def printed(*arguments):
    result = rlrun(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_every_command_that_reads_opens_a_stopped_run(run):
    name, rollouts = run.path.name, run.rollouts("train")
    status = json.loads(printed("status", name, "--json"))
    assert (status["status"], status["step"], status["steps"]) == (name, 6, 9)
    assert name in printed("status")
    assert "step 3/6" in printed("logs", name, "--follow")
    assert rollouts[-1]["task_id"] in printed("show", name)
    assert rollouts[-1]["task_id"] in printed("show", name, "--group", "--all")
    assert len(printed("show", name, "--eval", "dataset", "--json", "-n", 3).splitlines()) == 3
    regraded = list(map(json.loads, printed("regrade", name, "--json").splitlines()))
    assert [each["new"]["components"] for each in regraded] == [r["grade"]["components"] for r in rollouts]  # fmt: skip
    printed("export-rollouts", name, "-o", "best.jsonl", "--min-reward", 0)
    assert read_lines(run.path.parent.parent / "best.jsonl")[0]["messages"]
    printed("report", name)
    assert (run.summary["status"], run.summary["verdict"]) == (name, "unclear")
    for form in ("text", "json", "csv", "html"):
        assert name in printed("compare", "finished", name, "--format", form)
    printed("export", name, "-o", "best")
    assert load_file("best/model.safetensors")
    assert list(api.read(name).rollouts(step=3)) == [{"set": None} | r for r in rollouts[-8:]]  # fmt: skip
    assert any(rollouts[-1]["task_id"] in page for page in Reader(run.path).crawl(200).values())


def test_rlrun_ui_serves_the_runs(old_project):
    command = [
        sys.executable,
        "-m",
        "orchestrator",
        "ui",
        old_project.folder / "runs",
        "--port",
        "0",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            with urllib.request.urlopen(server.stdout.readline().strip()) as response:
                page = response.read().decode()
        finally:
            server.terminate()
    assert all(status in page for status in ("succeeded", *SIGNALS))


def assert_same_end(run, unbroken):
    """Rounding has changed since, so only tokens are equal."""

    def sampled(of, split):
        return [
            (r["step"], r["task_id"], r["segments"][0]["response_token_ids"], r["grade"]["components"])
            for r in of.rollouts(split)
        ]  # fmt: skip

    assert run.record["status"] == "succeeded"
    for split in ("train", "eval"):
        assert sampled(run, split) == sampled(unbroken, split)
    for name in ("model/adapter_model.safetensors", "exports/export/model.safetensors"):
        weights, expected = (load_file(each.path / name) for each in (run, unbroken))
        torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)


def test_a_stopped_run_resumes_to_where_that_release_ended(run):
    assert "checkpoints/rl/step-00000" in run.resume().stderr
    assert_same_end(run, Run(run.path.with_name("finished")))


def test_a_fork_of_it_does_too(run):
    printed("fork", run.path, "--step", 5, "--run-dir", "fork")
    assert_same_end(Run(run.path.parent.parent / "fork"), Run(run.path.with_name("finished")))


def test_its_starters_validate(release, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    configs = [*release.glob("configs/**/*.toml"), *release.glob("templates/**/configs/*.toml")]
    templates = [*release.glob("templates/sweeps/*.toml.j2")]
    assert (len(configs), len(templates)) == (14, 4)
    printed("validate", "--strict", *configs, *templates)


def test_its_config_keys_still_exist(release):
    def keys(root):
        sections = re.split(
            r"^#+ ", (root / "docs/config-reference.md").read_text(), flags=re.MULTILINE
        )
        rows = re.compile(r"^\| `(.+?)` \|", re.MULTILINE)
        return {(each.partition("\n")[0], key) for each in sections for key in rows.findall(each)}

    assert len(keys(release)) == 434
    assert keys(release) - keys(ROOT) == set()


def test_its_commands_and_flags_still_exist(release):
    program = (
        "import json, typer.main; from orchestrator.cli.app import app\n"
        "commands = typer.main.get_command(app).commands.items()\n"
        "print(json.dumps({n: [o for p in c.params for o in p.opts if o[0] == '-'] "
        "for n, c in commands if not c.hidden}))"
    )
    then, now = json.loads(python(release, "-c", program).stdout), get_command(app)
    assert "--detach" in then["launch"]
    for name, own in then.items():
        parameters = now.get_command(None, name).params
        assert {*own} <= {flag for parameter in parameters for flag in parameter.opts}, name


def test_the_tests_of_its_manual_and_its_python_api_pass(release, tmp_path):
    """Their helper for tiny models is replaced, since it imports modules that have moved."""
    old = shutil.copytree(release, tmp_path / "old", ignore=shutil.ignore_patterns("orchestrator"))
    shutil.copy(ROOT / "tests/tiny.py", old / "tests/tiny.py")
    # The changelog says that a Python grader is now named after its function.
    tutorial = old / "docs/tutorial.md"
    tutorial.write_text(tutorial.read_text().replace('{"python":', '{"score":'))
    files = [f"tests/docs/test_{name}.py" for name in ("configs", "programs", "walkthroughs")]
    result = python(old, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", *files, "tests/api", PYTHONPATH=str(ROOT))  # fmt: skip
    assert result.returncode == 0, result.stdout
