"""Whole runs on the simulated GPU."""

import gc
import os
from unittest.mock import patch

import pytest
from transformers import AutoModelForCausalLM

from orchestrator.rollout.runner import RolloutRunner
from tests import tiny
from tests.configs import write
from tests.gpu.simulated import GPU
from tests.staged_runs import LORA, outcome, staged, stopped


@pytest.fixture
def on_gpu(gpu, project, monkeypatch):
    """The overrides for a run that finds the simulated GPU on this machine."""
    listing = f"0, GPU-aa, {gpu.capacity // 2**20}, NVIDIA H100"
    write(project.folder / "bin" / "nvidia-smi", f"#!/bin/sh\necho '{listing}'").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("orchestrator.stages.resources.choose_device", lambda _: GPU)
    base = tiny.save(project.folder / "base", "qwen3", tie_word_embeddings=True)
    return f"model.base={base}", "model.dtype=bfloat16"


def test_each_job_of_a_run_finds_the_gpu_empty(gpu, project, on_gpu, monkeypatch):
    load, held = AutoModelForCausalLM.from_pretrained, []

    def note_and_load(*arguments, **options):
        held.append(gpu.live_bytes)
        return load(*arguments, **options)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", note_and_load)
    stages = staged(project, "kind='sft', DEMOS, batch_size=30", "kind='rl'", "kind='export'")
    gc.disable()  # or the result would depend on when a collection happens to come
    try:
        run = project.run(*on_gpu, stages, "algorithm.kl_coef=0.1")
    finally:
        gc.enable()
    first, second = (each for each in run.metrics if each["stage"] == "rl")
    assert max(first["logprob_gap_max"], second["logprob_gap_max"]) < 0.1
    assert second["kl"] > 0
    assert gpu.attention
    assert len(held) > 3
    assert not any(held)


def test_a_run_with_an_adapter_resumes_to_the_same_result(gpu, project, on_gpu):
    overrides = (*on_gpu, *LORA, "training.checkpoint_every=1")
    run = stopped(project, "rl", 2, *overrides)
    assert "resuming from" in run.resume().stderr
    assert outcome(run) == outcome(project.run(*overrides))
    assert gpu.attention


def test_a_run_that_finds_a_gpu_samples_freely_without_being_told(project, on_gpu):
    with patch("orchestrator.stages.resources.RolloutRunner", wraps=RolloutRunner) as runner:
        project.run(*on_gpu, "compute.gpu_count=", command=("eval",))
    assert runner.call_args.args[1:] == (256, False)
