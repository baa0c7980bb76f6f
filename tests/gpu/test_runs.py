"""Whole runs on the simulated GPU."""

import gc
import os
from importlib import import_module
from unittest.mock import patch

import pytest
from transformers import AutoModelForCausalLM

from orchestrator.launch.local import NEED_TORCH
from orchestrator.probe.run import probe
from orchestrator.progress import Progress
from orchestrator.rollout.runner import RolloutRunner
from orchestrator.training.optimizer import Optimizer
from orchestrator.training.worker import Worker
from tests import tiny
from tests.configs import write
from tests.gpu.simulated import GPU
from tests.staged_runs import LORA, outcome, staged, stopped
from tests.teachers import save_teacher

SHORT = ("rollout={prompts_per_step=1, max_new_tokens=2}", "evaluation.instances=2")


@pytest.fixture
def on_gpu(gpu, project, monkeypatch):
    """The overrides for a run that finds the simulated GPU on this machine."""
    listing = f"0, GPU-aa, {gpu.capacity // 2**20}, NVIDIA H100"
    write(project.folder / "bin" / "nvidia-smi", f"#!/bin/sh\necho '{listing}'").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for module in NEED_TORCH:  # one that is imported later would keep the patched function
        import_module(module)
    monkeypatch.setattr("orchestrator.models.device.choose_device", lambda _: GPU)
    base = tiny.save(project.folder / "base", "qwen3", tie_word_embeddings=True)
    return f"model.base={base}", "model.dtype=bfloat16"


def test_each_job_of_a_run_finds_the_gpu_empty(gpu, project, on_gpu, monkeypatch):
    load, held = AutoModelForCausalLM.from_pretrained, []

    def note_and_load(*arguments, **options):
        held.append(gpu.peak_bytes)
        return load(*arguments, **options)

    def empty_cache():
        """Until this is called, torch's allocator keeps its peak from other processes."""
        gpu.peak_bytes = gpu.live_bytes

    monkeypatch.setattr("torch.cuda.empty_cache", empty_cache)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", note_and_load)
    stages = staged(project, "kind='sft', DEMOS, batch_size=30", "kind='rl'", "kind='export'")
    gc.disable()  # or the result would depend on when a collection happens to come
    try:
        run = project.run(*on_gpu, stages, "algorithm.kl_coef=0.1")
    finally:
        gc.enable()
    first, second = (each for each in run.metrics if each["stage"] == "rl")
    assert max(first["logprob_gap_max"], second["logprob_gap_max"]) < 0.2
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


def test_a_teacher_of_another_shape_and_dtype_shares_the_gpu(gpu, project, on_gpu):
    teacher = f"{{model='{save_teacher(project.folder / 'teacher')}', dtype='float32'}}"
    stages = f"stages=[{{kind='distill', teacher={teacher}, use_rewards=false}}]"
    (line,) = project.run(*on_gpu, *SHORT, stages, "training.steps=1").metrics
    assert line["teacher_kl"] > 0
    assert line["grad_norm"] > 0


def test_a_run_that_finds_a_gpu_samples_freely_without_being_told(project, on_gpu):
    with patch("orchestrator.stages.resources.RolloutRunner", wraps=RolloutRunner) as runner:
        project.run(*on_gpu, "compute.gpu_count=", command=("eval",))
    assert runner.call_args.args[1:] == (256, False)


def test_a_qlora_run_gives_the_gpu_back(gpu, project, on_gpu):
    # On a CPU with AVX-512, the fused product is right only if each row is whole blocks of 64.
    tiny.save(project.folder / "base", "qwen3", hidden_size=64, head_dim=16)
    gc.disable()
    try:
        run = project.run(*on_gpu, *LORA, *SHORT, "model.quantization=nf4", "model.dtype=float32")
    finally:
        gc.enable()
    assert max(line["logprob_gap_max"] for line in run.metrics) < 1e-4
    assert run.metrics[-1]["grad_norm"] > 0
    assert gpu.operators["bitsandbytes.gemm_4bit"] > 100
    assert not gpu.live_bytes


def test_a_run_that_is_short_of_memory_offloads_and_still_saves_and_evaluates(
    project, on_gpu, monkeypatch
):
    write(project.folder / "bin" / "nvidia-smi", "#!/bin/sh\necho '0, GPU-aa, 1, NVIDIA H100'")
    save, on_host = Optimizer.save, set()

    def note_and_save(self, file):
        on_host.update(each.is_cpu for each in self.tensors().values() if each.ndim)
        save(self, file)

    monkeypatch.setattr(Optimizer, "save", note_and_save)
    run = project.run(*on_gpu, *SHORT, "training.checkpoint_every=1", "evaluation.every=1")
    assert on_host == {True}
    assert [each["step"] for each in run.summary["evaluations"]] == [0, 1, 2]
    assert run.metrics[-1]["grad_norm"] > 0


@pytest.mark.soak
def test_a_probe_measures_the_gpu_and_helps_when_it_is_too_small(gpu, project, on_gpu, monkeypatch):
    def probed(*overrides):
        result = probe(
            project.config, [*on_gpu, "rollout.max_new_tokens=2", *overrides], Progress()
        )
        return result["stages"][0].get("trial"), {f["kind"]: f for f in result["findings"]}

    trial, findings = probed("training.offload_optimizer=true")
    assert trial["memory_bytes"] == gpu.capacity
    assert 0 < trial["peak_memory_bytes"] < trial["planned_memory_bytes"]
    assert 0.01 < trial["kl"] < 10
    assert not findings.keys() & {"low_memory", "rate_too_high", "rate_too_low"}

    def update_in_a_full_gpu(*arguments, update=Worker.update):
        gpu.capacity = gpu.live_bytes
        return update(*arguments)

    monkeypatch.setattr(Worker, "update", update_in_a_full_gpu)
    trial, findings = probed()
    assert trial is None
    assert findings["out_of_memory"]["stops"]
