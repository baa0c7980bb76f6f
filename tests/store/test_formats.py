"""A run folder of each released format. These folders are never regenerated."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from orchestrator.store.layout import FORMAT
from tests.project import ROOT, Run, rlrun


@pytest.fixture(params=range(1, FORMAT + 1))
def run(request, tmp_path):
    project = shutil.copytree(ROOT / f"tests/fixtures/format-{request.param}", tmp_path / "old")
    return Run(project / "run")


def test_it_opens_whole(run):
    summary, status = run.summary, json.loads(rlrun("status", run.path, "--json").stdout)
    assert (status["status"], status["step"], status["steps"]) == ("succeeded", 3, 3)
    assert status["improvement"]["delta"] == summary["improvement"]["delta"]
    assert "step 2/2" in rlrun("logs", run.path).stdout
    assert "already finished" in run.resume().stderr
    assert run.summary == summary


def test_it_can_be_extended_with_its_optimiser(run):
    metrics, rollouts, evaluations = run.metrics, run.rollouts("train"), run.summary["evaluations"]
    assert "step-000002" in run.resume("--set", "stages.1.training.steps=3").stderr
    assert (run.metrics[:-1], run.rollouts("train")[:-4]) == (metrics, rollouts)
    for now, then in zip(run.summary["evaluations"][:-1], evaluations, strict=True):
        assert now.items() >= (then | {"ci95": now["ci95"]}).items()  # intervals are made anew
    state = load_file(run.path / "checkpoints/rl/step-000003/optimizer/state.safetensors")
    assert state["lm_head.weight.step"] == 3
    assert "rl: sampling and grading" in (run.path / "report.html").read_text()
    assert run.record["finished_jobs"]["rl"]["job_seconds"] > run.metrics[-1]["step_seconds"]


def test_a_checkpoint_is_exported(run, tmp_path):
    assert rlrun("export", run.path, "--step", 3, "-o", tmp_path / "out").exit_code == 0
    exported, final = (load_file(each / "model.safetensors") for each in (tmp_path / "out", run.path / "model"))  # fmt: skip
    torch.testing.assert_close(exported, final, atol=0, rtol=0)


def test_a_fork_keeps_the_earlier_stage_and_trains_the_later_again(run, tmp_path):
    assert rlrun("fork", run.path, "--step", 1, "--run-dir", tmp_path / "fork").exit_code == 0
    fork = Run(tmp_path / "fork")
    assert str(run.path.with_name("rewards.py")) in fork.record["data_hashes"]  # it has moved there
    assert fork.record["finished_jobs"]["sft"] == run.record["finished_jobs"]["sft"]
    assert [r["task_id"] for r in fork.rollouts("train")] == [r["task_id"] for r in run.rollouts("train")]  # fmt: skip
