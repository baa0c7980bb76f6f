"""Submitting, carrying out, looking at and stopping jobs, with stand-ins for SLURM's commands."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest

from orchestrator import slurm_client
from orchestrator.store import files
from orchestrator.store.results import ResultFiles
from orchestrator.sweeps.pools import SlurmPool
from tests.configs import flags
from tests.project import Run, rlrun, write_lines
from tests.staged_runs import outcome, staged, whole_pipeline

SLURM = "compute.executor=slurm"
TWO_STAGES = "stages=[{kind='rl'}, {kind='rl'}]"


def submit(project, *overrides, expect=0):
    return project.run(SLURM, *overrides, command=("launch", "--detach"), expect=expect)


def status(run):
    return json.loads(rlrun("status", run.path, "--json").stdout)


def work(slurm, path, job):
    """As the job's script would."""
    slurm.set(job, state="RUNNING", reason="None")
    array, _, task = job.partition("_")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_JOB_ID", job)
        patch.setenv("SLURM_ARRAY_JOB_ID", array if task else "")
        patch.setenv("SLURM_ARRAY_TASK_ID", task)
        result = rlrun("batch-job", path)
    if slurm.jobs[job]["state"] == "RUNNING":
        slurm.set(job, state="FAILED" if result.exit_code else "COMPLETED")
    return result


def at_each_step(monkeypatch, action):
    add_step = ResultFiles.add_step
    monkeypatch.setattr(ResultFiles, "add_step", lambda *given: (add_step(*given), action()))


def test_stages_run_one_a_job_as_they_do_here(project, slurm, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    run = submit(project, TWO_STAGES)
    assert [job.get("dependency") for job in slurm.jobs.values()] == [None, "afterok:1"]
    assert "hf_secret" not in Path(slurm.jobs["1"]["script"]).read_text()
    assert "is queued (Priority)" in rlrun("status", run.path).stdout
    assert "is in use" in run.resume("--force", expect=2).stderr
    assert work(slurm, run.path, "1").exit_code == 0
    assert (status(run)["status"], status(run)["slurm_job"], len(run.metrics)) == ("queued", "2", 2)
    assert work(slurm, run.path, "2").exit_code == 0
    assert outcome(run) == outcome(project.run(TWO_STAGES))


@pytest.mark.soak
def test_a_pipeline_passes_its_outputs_on_and_saved_samples_count_as_progress(project, slurm):
    settings, write_lines = (*whole_pipeline(project), "rollout.concurrency=16"), files.write_lines

    def with_notice_after_a_chunk(path, lines):
        write_lines(path, lines)
        if path.match("generate/generate/step-*"):
            signal.raise_signal(signal.SIGUSR1)

    run = submit(project, *settings, "compute.max_restarts=1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "write_lines", with_notice_after_a_chunk)
        assert [work(slurm, run.path, "1").exit_code for _ in range(3)] == [143] * 3
    assert [work(slurm, run.path, job).exit_code for job in list(slurm.jobs)] == [0] * 5
    assert outcome(run) == outcome(project.run(*settings))


@pytest.mark.slow
def test_a_job_needs_only_its_own_stages_gpus_and_a_resume_submits_what_is_left(project, slurm):
    run = submit(project, "stages=[{kind='rl'}, {kind='rl', compute.gpu_count=8}]")
    assert work(slurm, run.path, "1").exit_code == 0
    assert "asks for 8 GPUs" in work(slurm, run.path, "2").stderr
    run.resume("--detach", "--set", "stages.1.compute.gpu_count=0")
    assert [job["stage"] for job in run.record["slurm"]["jobs"]] == ["rl-2"]
    assert "not waiting for this job" in work(slurm, run.path, "2").stderr


@pytest.mark.slow
def test_a_notice_brings_a_checkpoint_and_a_requeue(project, slurm, monkeypatch):
    unbroken, run = project.run(), submit(project)
    at_each_step(monkeypatch, lambda: signal.raise_signal(signal.SIGUSR1))
    for step in (1, 2):
        assert work(slurm, run.path, "1").exit_code == 143
        assert (status(run)["status"], status(run)["checkpoint"][-1]) == ("queued", str(step))
        assert "  cause " not in rlrun("status", run.path).stdout
    assert work(slurm, run.path, "1").exit_code == 0
    assert outcome(run) == outcome(unbroken)


@pytest.mark.parametrize("by", ["scancel", "stop"])
def test_a_job_that_is_told_to_end_is_not_requeued(project, slurm, monkeypatch, by):
    run = submit(project)

    def end():
        slurm.set("1", state="CANCELLED") if by == "scancel" else (
            run.path / "logs/slurm/stop"
        ).touch()
        signal.raise_signal(signal.SIGUSR1)

    at_each_step(monkeypatch, end)
    work(slurm, run.path, "1")
    assert (status(run)["status"], slurm.jobs["1"]["state"] == "PENDING") == ("interrupted", False)


def test_requeues_without_progress_come_to_an_end(project, slurm, monkeypatch):
    run = submit(project, "compute.max_restarts=1")
    monkeypatch.setattr(
        "orchestrator.launch.local.run_jobs_locally", lambda *_: signal.raise_signal(signal.SIGUSR1)
    )
    assert [work(slurm, run.path, "1").exit_code for _ in range(3)] == [143, 143, 1]
    assert "2 times without saving any progress" in run.summary["error"]


def test_inputs_that_changed_in_the_queue_fail_the_run(project, slurm):
    run = submit(project)
    project.reward("return 1")
    work(slurm, run.path, "1")
    assert "rewards.py: line 3" in status(run)["error"]


@pytest.mark.parametrize(
    ("state", "output", "expected", "said"),
    [
        ("OUT_OF_MEMORY", "", "failed", "too much memory"),
        (None, "slurmstepd: error: Detected 1 oom-kill event(s)", "failed", "too much memory"),
        ("TIMEOUT", "", "failed", "time limit"),
        ("CANCELLED", None, "interrupted", "was cancelled"),
        ("FAILED", None, "failed", "node7 cannot write in"),
        ("FAILED", "No module named orchestrator", "failed", "No module named orchestrator"),
        (None, "error: *** JOB 1 ON node7 CANCELLED AT 2026-06-22T17:02:09 ***", "interrupted", "was cancelled"),
        (None, "error: *** JOB 1 ON node7 CANCELLED AT 2026-06-22T17:02:09 DUE to SIGNAL Terminated ***", "interrupted", "was cancelled"),
        (None, "step 3", "killed", "no longer known"),
    ],
)  # fmt: skip
def test_a_job_that_ended_without_a_word_is_explained(
    project, slurm, state, output, expected, said
):
    run = submit(project, TWO_STAGES)
    slurm.set("1", state=state) if state else slurm.save({})
    if output is not None:
        (run.path / run.record["slurm"]["jobs"][0]["log"]).write_text(output)
    assert status(run)["status"] == expected
    assert said in rlrun("logs", run.path, "--follow").stderr
    assert "was not running" in rlrun("stop", run.path).stdout
    assert said in run.summary["error"]
    run.resume("--detach")
    assert status(run)["status"] == "queued"


def test_stop_cancels_the_runs_jobs_but_not_through_a_copy(project, slurm):
    run = submit(project, TWO_STAGES)
    assert (
        "was not running"
        in rlrun("stop", shutil.copytree(run.path, project.folder / "copy")).stdout
    )
    assert status(run)["status"] == "queued"
    assert "has ended; its status is interrupted" in rlrun("stop", run.path).stdout
    assert {job["state"] for job in slurm.jobs.values()} == {"CANCELLED"}


def test_a_silent_controller_is_not_taken_for_an_end(project, slurm, monkeypatch):
    run = submit(project)
    slurm.replace("squeue", "exec sleep 30")
    monkeypatch.setattr(slurm_client, "COMMAND_DEADLINE_S", 0.05)
    assert status(run)["status"] == "running"
    assert "`squeue` did not answer" in run.resume(expect=2).stderr


def test_a_refused_submission_leaves_nothing(project, slurm, monkeypatch):
    shutil.copy(slurm.folder / "sbatch", slurm.folder / "first")
    slurm.replace(
        "sbatch", 'case "$*" in *afterok*) echo "QOSMaxSubmitJob" >&2; exit 1;; esac; first "$@"'
    )
    run = submit(project, TWO_STAGES, expect=2)
    assert "QOSMaxSubmitJob" in run.result.stderr
    assert (slurm.jobs["1"]["state"], run.path.exists()) == ("CANCELLED", False)
    monkeypatch.setenv("PATH", str(project.folder))
    run = submit(project, expect=2)
    assert ("`sbatch` is not on the PATH" in run.result.stderr, run.path.exists()) == (True, False)


def test_a_job_asks_for_the_gpus_of_its_partition_by_their_name(project, slurm):
    slurm.replace(
        "sinfo", 'case "$*" in *%G*=big) echo gpu:nvidia_h100:8;; *%G*) echo gpu:t4:1;; esac'
    )
    run = submit(project, "compute.gpu_type=H100", expect=2)
    assert ("is none of t4" in run.result.stderr, slurm.jobs) == (True, {})
    submit(project, "compute.gpu_type=H100", "compute.slurm.partition=big")
    assert slurm.jobs["1"]["gres"] == "gpu:nvidia_h100:1"


def test_an_estimate_is_cut_to_the_largest_node(project, slurm):
    slurm.replace("sinfo", "echo node7 1 900")
    assert "no node has room" in submit(project).result.stderr
    assert (slurm.jobs["1"]["cpus-per-task"], slurm.jobs["1"]["mem"]) == ("1", "900M")


def test_an_estimate_is_cut_to_what_a_node_does_not_reserve(project, slurm):
    slurm.replace("sinfo", "echo node7 2 900")
    details = "NodeName=node7 CPUAlloc=0 CPUEfctv=1 CPUTot=2 RealMemory=900 MemSpecLimit=200"
    (slurm.folder / "nodes.txt").write_text(f"NodeName=other RealMemory=9000\n{details}")
    submit(project)
    assert (slurm.jobs["1"]["cpus-per-task"], slurm.jobs["1"]["mem"]) == ("1", "700M")


def test_an_estimate_that_some_node_holds_is_not_cut(project, slurm):
    slurm.replace("sinfo", "echo small 128 900; echo large 8 500000")
    assert "no node has room" not in submit(project).result.stderr


def test_a_job_on_one_node_needs_nothing_of_a_wider_stage(project, slurm):
    wide = "kind='rl', compute.nodes=2, topology.type='multi_node'"
    run = submit(project, staged(project, "kind='sft', DEMOS", wide))
    assert [job["nodes"] for job in slurm.jobs.values()] == ["1", "2", "1"]
    assert work(slurm, run.path, "1").exit_code == 0
    assert (status(run)["status"], status(run)["slurm_job"]) == ("queued", "2")


def test_a_hub_model_is_downloaded_before_the_submission(project, slurm, monkeypatch):
    def snapshot_download(name, **_):
        assert not slurm.jobs
        return project.model if name == "org/only-downloaded-here" else 1 / 0

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert "cannot download" in submit(project, "model.base=org/absent", expect=2).result.stderr
    submit(project, "model.base=org/only-downloaded-here")
    script = Path(slurm.jobs["1"]["script"]).read_text()
    assert "HF_HUB_OFFLINE=1" in script
    assert str(project.model) in script


def test_the_sandboxs_requirements_are_built_before_the_submission(project, slurm, sandbox_cache):
    (file := project.folder / "requirements.txt").write_text("absent==3")
    write_lines(
        project.folder / "train.jsonl", [{"prompt": f"{n}", "test": "f()"} for n in range(20)]
    )
    settings = f"sandbox.requirements={file}", "environment.graders=[{kind='unit_tests'}]"
    refusal = submit(project, *settings, expect=2).result.stderr
    assert "No matching distribution found for absent==3" in refusal
    assert not slurm.jobs


def test_a_rows_requirements_are_built_before_the_submission(project, slurm, sandbox_cache):
    rows = [{"prompt": f"{n}", "verify": "true", "requirements": "absent==4"} for n in range(20)]
    write_lines(project.folder / "train.jsonl", rows)
    shell = f"environment={{kind='shell', train='{project.folder}/train.jsonl', graders=[]}}"
    warning = submit(project, shell).result.stderr
    assert re.search(
        r"(?s)1 of 1 sandboxes could not be built.*train.jsonl:\d+: .*absent==4", warning
    )
    assert slurm.jobs


def test_a_graders_model_is_downloaded_too(project, slurm, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: 1 / 0)
    graders = "environment.graders=[{kind='reward_model', model='org/reward'}]"
    assert (
        "cannot download the model org/reward" in submit(project, graders, expect=2).result.stderr
    )


@pytest.mark.slow
def test_a_sweep_is_an_array_for_each_kind_of_trial(project, slurm, monkeypatch):
    sweep, pause = Run(project.folder / "sweep"), SlurmPool.pause

    def work_meanwhile(pool):
        pause(pool)
        for trial in pool.trials.values():
            work(slurm, trial.folder.path, trial.folder.run()["slurm"]["jobs"][0]["id"])

    monkeypatch.setattr(SlurmPool, "pause", work_meanwhile)
    grid = "sweep={grid={'compute.slurm.time'=['10', '20']}, seeds=[0, 1], parallel=3, objective.confirm=false}"
    for _ in range(2):
        result = rlrun("sweep", project.config, "--run-dir", sweep.path, *flags([SLURM, grid]))
        assert result.exit_code == 0, result.output
    asked = {
        number: (job["array"], job["time"], job.get("dependency"))
        for number, job in slurm.jobs.items()
    }
    assert asked == {
        **dict.fromkeys(["1_0", "1_1"], ("0-1%3", "10", None)),
        **dict.fromkeys(["3_0", "3_1"], ("0-1%3", "20", "afterany:1")),
    }
    assert len(sweep.summary["ranking"]) == 2
    assert (sweep.path / "best.toml").exists()
