"""A command that is refused leaves the folder as it was."""

import shutil

import pytest

from orchestrator import api
from orchestrator.launch.slurm import monitor
from tests.configs import flags
from tests.launch.slurm.test_jobs import SLURM, status, work
from tests.project import ROOT, Project, Run, rlrun, write_lines
from tests.test_plugins import write

CAUSE = "No module named 'absent_package'"


def everything(folder):
    return {
        path.relative_to(folder): (path.stat().st_mode, path.is_file() and path.read_bytes())
        for path in (folder, *folder.rglob("*"))
    }


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model):
    return Project(tmp_path_factory.mktemp("finished"), tiny_model).run()


@pytest.fixture
def run(finished, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # for a detached run
    return Run(shutil.copytree(finished.path.parent, tmp_path / "project") / finished.path.name)


def reward(run, first_line="import absent_package", parameters="completion"):
    write(run.path.parent, {"other.py": f"{first_line}\ndef score({parameters}): return 1"})
    return f"environment.graders.0.function={run.path.parent}/other.py:score"


@pytest.mark.parametrize("options", [(), ("--detach",)])
def test_a_resume_that_preflight_refuses(run, options):
    write(run.path, {"logs/console.log": "from an earlier run\n"})
    with (run.path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"torn')
    before = everything(run.path)
    said = run.resume("--force", *options, "--set", reward(run), expect=2).stderr
    assert CAUSE in said
    assert everything(run.path) == before
    assert "already finished" in run.resume().stderr


def test_a_refused_resume_with_private_data_leaves_the_folder_open(run):
    data = write_lines(run.path.parent / "new.jsonl", [{"prompt": f"{n} x"} for n in range(50)])
    data.chmod(0o600)
    run.path.chmod(0o755)
    before = everything(run.path)
    run.resume("--force", "--set", f"environment.train={data}", "--set", reward(run), expect=2)
    assert everything(run.path) == before


@pytest.mark.parametrize("command", ["launch", "eval"])
def test_a_resume_whose_grader_raises_on_every_reply(project, command):
    run = project.run(command=(command,))
    before = everything(run.path)
    project.reward("return completion == task['anwser']")
    assert "anwser" in run.resume("--force", expect=2).stderr.partition("could score none")[2]
    assert everything(run.path) == before
    project.reward("return 1 / (int(task['prompt'][:3]) % 4)")
    run.resume("--force")


def test_a_resume_through_the_api(run):
    before = everything(run.path)
    with pytest.raises(api.InputError, match=CAUSE):
        api.read(run.path).resume(dict([reward(run).split("=")]), force=True, wait=False)
    assert everything(run.path) == before


@pytest.mark.slow
def test_a_detached_resume_whose_process_dies_in_preflight(run):
    before, fatal = everything(run.path), reward(run, "import os; os.write(2, b'bye'); os._exit(9)")
    assert (
        "ended during preflight"
        in run.resume("--force", "--detach", "--set", fatal, expect=2).stderr
    )
    assert everything(run.path) == before


@pytest.mark.slow
def test_a_detached_resume_that_passes_preflight_goes_on(run):
    run.resume("--detach", "--set", "training.steps=3")
    assert api.read(run.path).wait().status == "succeeded"
    assert not list(run.path.glob(".*"))


def test_a_refused_resume_brings_back_no_file(project):
    run = project.run(command=("eval",))
    (project.folder / "rewards.py").unlink()
    before = everything(run.path)
    assert "is gone; using" in run.resume("--set", "seed=1", expect=2).stderr
    assert everything(run.path) == before


@pytest.mark.parametrize("fault", ["import", "prompt", "sbatch"])
def test_a_resume_that_is_refused_before_it_is_submitted(run, slurm, fault):
    change, cause = {
        "import": (reward(run), CAUSE),
        "prompt": ("rollout.max_prompt_tokens=2", "max_prompt_tokens"),
        "sbatch": ("training.steps=3", "QOSMaxSubmitJob"),
    }[fault]
    slurm.replace("sbatch", "echo QOSMaxSubmitJob >&2; exit 1")
    before = everything(run.path)
    said = run.resume("--force", "--detach", "--set", SLURM, "--set", change, expect=2).stderr
    assert cause in said.partition("error: ")[2]
    assert everything(run.path) == before


ON_THE_NODE = ("--force", "--set", SLURM, "--set", "compute.slurm.setup='true'", "--set")


def test_a_resume_that_a_batch_job_refuses(run, slurm, monkeypatch):
    live_standing = monitor.live_job_state

    def after_the_job(folder):
        assert work(slurm, run.path, "1").exit_code == 2
        return live_standing(folder)

    monkeypatch.setattr(monitor, "live_job_state", after_the_job)
    before = everything(run.path)
    assert CAUSE in run.resume(*ON_THE_NODE, reward(run), expect=2).stderr
    assert everything(run.path) == before


def test_a_batch_job_that_nobody_follows_leaves_only_its_reason(run, slurm):
    before = everything(run.path)
    run.resume("--detach", *ON_THE_NODE, reward(run))
    assert work(slurm, run.path, "1").exit_code == 2
    assert status(run)["status"] == "succeeded"
    assert CAUSE in (run.path / "logs/refusal.txt").read_text()
    (run.path / "logs/refusal.txt").unlink()
    assert everything(run.path) == before


def test_a_change_that_the_login_node_accepts_is_carried_out(run, slurm):
    run.resume("--force", "--detach", "--set", SLURM, "--set", reward(run, "import math"))
    assert work(slurm, run.path, "1").exit_code == 0
    assert {each["mean_reward"] for each in run.summary["evaluations"]} == {1}
    assert not list(run.path.glob(".*"))


def test_the_login_node_accepts_a_gold_that_preflight_would_leave_out(run, slurm):
    rows = [{"prompt": f"{n} x", "answer": n or ""} for n in range(60)]
    data = write_lines(run.path.parent / "new.jsonl", rows)
    changes = [SLURM, f"environment.train={data}", "environment.graders=[{kind='math'}]"]
    run.resume("--force", "--detach", *flags(changes))
    assert slurm.jobs


def test_the_login_node_needs_no_ray_for_a_run_on_several_nodes(run, slurm, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    nodes = [SLURM, "compute.nodes=2", "topology.type=multi_node"]
    run.resume("--force", "--detach", *flags([*nodes, reward(run, "import math")]))
    assert slurm.jobs


def test_other_commands_on_a_run(run):
    config, before = run.path.parent / "config.toml", everything(run.path)
    for command in (
        ("regrade", run.path, "--set", reward(run)),
        ("launch", config, "--run-dir", run.path),
        ("eval", config, "--run-dir", run.path, "--detach"),
        ("sweep", config, "--run-dir", run.path, "--set", "sweep.grid.seed=[1, 2]"),
    ):
        assert rlrun(*command).exit_code == 2
        assert everything(run.path) == before


def test_a_launch_into_the_folder_of_an_unfinished_sweep(project):
    write(project.folder, {"sweep/sweep.json": '{"format": 1}'})
    result = rlrun("launch", project.config, "--run-dir", project.folder / "sweep")
    assert (result.exit_code, "holds a sweep" in result.stderr) == (2, True)
    assert [path.name for path in (project.folder / "sweep").iterdir()] == ["sweep.json"]


@pytest.mark.slow
def test_a_sweep_whose_helper_has_changed(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # for its trial
    project.reward("import marks\nreturn marks.TOP")
    write(project.folder, {"marks.py": "TOP = 1"})
    folder = project.folder / "sweep"
    command = ("sweep", project.config, "--run-dir", folder, "--set")
    assert rlrun(*command, "sweep.grid.seed=[1]").exit_code == 0
    before = everything(folder)
    write(project.folder, {"marks.py": "TOP = 2"})
    result = rlrun(*command, "sweep.grid.seed=[1, 2]")
    assert (result.exit_code, "has changed" in result.stderr) == (2, True)
    assert everything(folder) == before
