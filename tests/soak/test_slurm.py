"""`executor = "slurm"` on a real SLURM, which these tests start and stop."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.launch.slurm.script import SlurmRequest, render_script
from tests.configs import flags
from tests.project import ROOT, Project, Run
from tests.soak.slurm_cluster import eventually, running_slurm
from tests.staged_runs import outcome, two_stages

pytestmark = [pytest.mark.soak, pytest.mark.skipif(os.geteuid() != 0, reason="slurmd needs root")]

SLURM = "compute.executor=slurm"
HOSTILE = "a b'c\"d $(touch x) `touch y` %j #;\n#SBATCH --hold"
LONG = ("training.steps=30", "training.checkpoint_every=100")
# While a file named `slow` is there, so that a run can be caught at work.
SLOW_REWARD = """
    import os
    time.sleep(0.25 * os.path.exists(os.path.dirname(__file__) + "/slow"))
    return sum(map(ord, completion)) % 7 / 6
"""
HELD_ADVANTAGE = """
import pathlib, time
def advantage(rewards):
    pathlib.Path(__file__).with_name("held").touch()
    while not pathlib.Path(__file__).with_name("go").exists():
        time.sleep(0.1)
    time.sleep(1)
    return rewards
"""
GRID = (
    "sweep.grid={'training.learning_rate'=[1e-3, 3e-3]}",
    "sweep.parallel=2",
    "environment.held_out=16",
)


@pytest.fixture(scope="module")
def cluster():
    with running_slurm() as slurm:
        yield slurm


@pytest.fixture(autouse=True)
def slurm(cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(cluster.config))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield cluster
    try:
        eventually(lambda: not cluster.jobs() and not cluster.job_processes(), 40)
    finally:
        cluster.drain()


def start(*arguments):
    command = [sys.executable, "-m", "orchestrator", *map(str, arguments)]
    command = ["env", "--default-signal=HUP", *command]  # the tests may run under nohup
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process, expect=0):
    try:
        said = process.communicate(timeout=600)[0]
    finally:
        process.kill()
    print(said)
    assert process.returncode == expect
    return said


def rlrun(*arguments, expect=0):
    return finish(start(*arguments), expect)


def launch(project, *overrides, name="run", command="launch", options=()):
    path = project.folder / name
    return Run(path), start(command, project.config, "--run-dir", path, *flags(overrides), *options)


def finished(project, *overrides, expect=0, **keywords):
    run, process = launch(project, *overrides, **keywords)
    run.result = finish(process, expect)
    return run


def status(run):
    return json.loads(rlrun("status", run.path, "--json"))


def slow_down(project):
    project.reward(SLOW_REWARD)
    (project.folder / "slow").touch()
    return project.folder / "slow"


def wait_for_step(run, step):
    eventually(lambda: (run.path / "metrics.jsonl").exists() and len(run.metrics) >= step)


def first_job(run):
    return run.record["slurm"]["jobs"][0]


def test_stages_are_a_chain_of_jobs_in_a_hostile_folder(tmp_path, tiny_model, slurm):
    (tmp_path / HOSTILE).mkdir()
    project = Project(tmp_path / HOSTILE, tiny_model)
    _, *settings = two_stages(Project(tmp_path, tiny_model))
    own = "compute.slurm={time='30', directives=['--comment=\"it is # $5\"']}"
    stages = f"stages=[{{kind='sft', data='{tmp_path}/demos.jsonl'}}, {{kind='rl', {own}}}]"
    run = finished(project, SLURM, stages, *settings, f"name={json.dumps(HOSTILE)}")
    sft, rl = (job["id"] for job in run.record["slurm"]["jobs"])
    assert [slurm.fact(job, "TimeLimit") == "30:00" for job in (sft, rl)] == [False, True]
    assert slurm.fact(rl, "Comment") == "it is # $5"
    assert "rl  step 5/5" in run.result
    assert "Report: " in run.result
    assert len(list(run.path.glob("logs/slurm/*.log"))) == 2
    local = stages.replace(f", {own}", "")
    here = finished(project, local, *settings, f"name={json.dumps(HOSTILE)}", name="here")
    assert outcome(run) == outcome(here)


def test_an_evaluation_in_a_folder_with_a_backslash(project):
    run = finished(project, SLURM, name="back\\slash %j", command="eval")
    assert run.summary["evaluations"]
    assert (run.path / first_job(run)["log"]).read_text()


def test_a_split_run(project):
    run = finished(project, SLURM, "topology={type='single_node_split', cpu_trainers=2}")
    assert len(run.metrics) == 2
    assert not (run.path / "published").exists()


def test_a_split_that_is_cancelled_during_an_update_saves_that_step(project, slurm):
    """The signal ends its sampler, which there would be no time to start again."""
    (project.folder / "held.py").write_text(HELD_ADVANTAGE)
    split = "topology={type='single_node_split', cpu_trainers=2}"
    held = f"algorithm.advantage={project.folder}/held.py:advantage"
    run, process = launch(project, SLURM, split, held, *LONG)
    eventually(lambda: (project.folder / "held").exists() or process.poll() is not None)
    slurm("scancel", first_job(run)["id"])
    eventually(lambda: slurm.fact(first_job(run)["id"], "State") != "RUNNING")
    (project.folder / "go").touch()
    finish(process, 143)
    assert status(run)["checkpoint"].endswith("000001")
    assert "replica 0" not in (run.path / "logs/run.log").read_text()


def test_the_script_starts_ray_and_leaves_nothing_of_it(tmp_path, slurm):
    """On one node, since `ray start` refuses to join a head that keeps to loopback."""
    (tmp_path / "run.json").touch()
    script = render_script(
        SlurmRequest((), None, True, cpus=2, memory_mib=4000), [], [tmp_path], ()
    )
    survey = "from orchestrator.cluster.ray.cluster import list_ray_nodes; import os; print('nodes:', len(list_ray_nodes(os.environ['RAY_ADDRESS'])))"
    (tmp_path / "job.sh").write_text(
        f'{script.rpartition("exec ")[0]}exec "$rlrun_python" -c "{survey}"'
    )
    job = slurm("sbatch", "--parsable", f"--output={tmp_path}/log", tmp_path / "job.sh")
    eventually(lambda: not slurm.jobs())
    assert "nodes: 1" in (tmp_path / "log").read_text()
    assert not list(Path("/tmp").glob(f"rlrun-{job}-*"))


def test_a_node_that_cannot_join_ray_fails_the_run(project):
    nodes = ("compute.nodes=2", "compute.slurm.partition=both", "topology.type=multi_node")
    run = finished(project, SLURM, *nodes, expect=1)
    assert "Ray did not start on" in run.summary["error"]


def test_preemption_a_notice_and_a_lost_node_change_nothing(project, slurm):
    slow = slow_down(project)
    run, process = launch(project, SLURM, *LONG)
    wait_for_step(run, 1)
    job = first_job(run)["id"]

    def come_back(starts):
        eventually(lambda: slurm.fact(job, "State") == "PENDING")
        assert status(run)["status"] == "queued"
        assert "is in use" in rlrun("resume", run.path, expect=2)
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now")  # SLURM would wait 2 minutes
        eventually(lambda: len(first_job(run)["starts"]) == starts)
        wait_for_step(run, len(run.metrics) + 1)

    slurm("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")
    come_back(2)
    slurm("scancel", "--batch", "--signal=USR1", job)
    come_back(3)
    slurm("scontrol", "update", "NodeName=one", "State=DOWN", "Reason=test")
    slurm("scontrol", "update", "NodeName=one", "State=RESUME")
    come_back(4)
    slow.unlink()
    assert finish(process).count("resuming from") == 3
    assert outcome(run) == outcome(finished(project, *LONG, name="unbroken"))


def test_the_time_limit_brings_a_checkpoint_and_a_requeue(project, slurm):
    slow, steps = slow_down(project), "training.steps=100"
    run, process = launch(project, SLURM, steps, "compute.slurm={time='2', notice_s=50}")
    wait_for_step(run, 1)
    job = first_job(run)["id"]
    eventually(lambda: slurm.fact(job, "State") == "PENDING")
    assert status(run)["checkpoint"].endswith(f"{len(run.metrics):06d}")
    slow.unlink()
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
    assert "resuming from" in finish(process)
    assert outcome(run) == outcome(finished(project, steps, name="unbroken"))


def test_every_way_to_stop_ends_the_run_for_good(project, slurm):
    slow, later = slow_down(project), "compute.slurm.directives=['--begin=now+1hour']"
    run = finished(project, SLURM, later, *LONG, options=["--detach"])
    assert status(run)["status"] == "queued"
    assert "its status is interrupted" in rlrun("stop", run.path)

    def ctrl_c(process):
        process.send_signal(signal.SIGINT)
        finish(process, 130)

    def hang_up_and_stop(process):
        process.send_signal(signal.SIGHUP)
        finish(process, 129)
        assert status(run)["status"] == "running"
        assert "has ended" in rlrun("stop", run.path)

    def scancel(process):
        slurm("scancel", first_job(run)["id"])
        finish(process, 143)

    steps = 0
    for stop in (ctrl_c, hang_up_and_stop, scancel):
        process = start("resume", run.path, "--set", "compute.slurm.directives=[]")
        wait_for_step(run, steps + 1)
        stop(process)
        steps, found = len(run.metrics), status(run)
        assert (found["status"], found["checkpoint"][-6:]) == ("interrupted", f"{steps:06d}")
        assert not slurm.jobs()
    rlrun("resume", run.path, "--detach")
    wait_for_step(run, steps + 1)
    assert "its status is interrupted" in rlrun("stop", run.path, "--now")
    slow.unlink()
    rlrun("resume", run.path, "--set", "compute={executor='local'}", "--set", "compute.slurm=")
    assert len(run.metrics) == 30


def test_a_failed_stage_cancels_what_follows(project, slurm):
    stages = "stages=[{kind='rl', compute.slurm.setup='echo no such module; false'}, {kind='rl'}]"
    run = finished(project, SLURM, stages, "compute.slurm.setup='false'", expect=1)
    assert "compute.slurm.setup ended with code 1" in run.summary["error"]

    project.reward("import os\nos.kill(os.getpid(), 9)")
    run = finished(project, SLURM, "stages=[{kind='rl'}, {kind='rl'}]", name="killed", expect=1)
    assert "(rl) ended as FAILED" in run.summary["error"]
    later = run.record["slurm"]["jobs"][1]["id"]
    eventually(lambda: slurm.fact(later, "State") == "CANCELLED")


def test_refusals_leave_no_folder(project):
    run = finished(project, SLURM, "compute.slurm.partition=nowhere", expect=2)
    assert "invalid partition" in run.result
    assert not run.path.exists()
    finished(project, SLURM, "rollout.max_prompt_tokens=2", expect=2)
    assert not run.path.exists()


def test_a_node_that_cannot_write_in_the_folder_is_named(project, slurm):
    later = "compute.slurm.directives=['--begin=now+1hour']"
    run = finished(project, SLURM, later, options=["--detach"])
    job = first_job(run)["id"]
    slurm(
        "scontrol", "update", f"JobId={job}", f"StdOut={project.folder}/absent/log", "StartTime=now"
    )
    eventually(lambda: not slurm.jobs())
    assert "one cannot write in" in status(run)["error"]


def test_a_sweep_is_an_array_that_can_be_stopped_and_finished(project, slurm):
    slow = slow_down(project)
    sweep, process = launch(project, SLURM, *GRID, *LONG, command="sweep")
    eventually(lambda: len(list(sweep.path.glob("trials/*/metrics.jsonl"))) == 2)
    assert len({job.partition("_")[0] for job in slurm.jobs()}) == 1
    process.send_signal(signal.SIGHUP)
    finish(process, 129)
    assert "its status is interrupted" in rlrun("stop", sweep.path)
    assert len(list(sweep.path.glob("trials/*/checkpoints/rl/step-*"))) == 2
    slow.unlink()
    finished(project, SLURM, *GRID, *LONG, command="sweep")
    assert [trial["status"] for trial in sweep.summary["trials"]] == ["succeeded"] * 2
    assert sweep.summary["best"]["confirmation"]
    assert (sweep.path / "best.toml").exists()
    assert "submitted" not in finished(project, SLURM, *GRID, *LONG, command="sweep").result


def test_a_sweep_whose_stages_differ_is_a_chain_of_arrays(project):
    project.reward("return 0")
    stages = "stages=[{kind='rl'}, {kind='rl', compute.slurm.time='30'}]"
    grid = "sweep={grid={'rollout.max_prompt_tokens'=[2, 50]}, parallel=2, objective.confirm=false}"
    sweep = finished(
        project, SLURM, stages, grid, "evaluation.instances=2", command="sweep", expect=1
    )
    assert [trial["status"] for trial in sweep.summary["trials"]] == ["failed", "succeeded"]


def test_a_trial_that_is_behind_is_stopped(project):
    slow = slow_down(project)
    rule = (
        "sweep.early_stopping.min_trials=1",
        "sweep.objective.confirm=false",
        "evaluation.every=2",
    )
    sweep, process = launch(project, SLURM, *GRID, *LONG, *rule, command="sweep")
    eventually(lambda: list(sweep.path.glob("trials/*/logs/slurm/stop")))
    slow.unlink()
    finish(process)
    assert {trial["status"] for trial in sweep.summary["trials"]} == {"stopped early", "succeeded"}


def test_a_search_learns_from_earlier_arrays(project):
    pytest.importorskip("optuna")
    ranges = "ranges={'training.learning_rate'={low=1e-4, high=1e-2}}"
    search = f"sweep={{search={{trials=3, random_trials=2, {ranges}}}, objective.confirm=false}}"
    sweep = finished(project, SLURM, search, command="sweep")
    assert sweep.result.index("succeeded") < sweep.result.rindex("as SLURM array")
    assert len(sweep.summary["ranking"]) == 3
