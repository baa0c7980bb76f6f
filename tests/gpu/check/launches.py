"""The checks that start a real `rlrun launch`: its speed, and a kill followed by a resume."""

import json
import signal
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace

import torch
from safetensors import safe_open
from transformers import AutoTokenizer

from orchestrator.models.loading import load_model
from orchestrator.models.source import ModelSource
from orchestrator.store.files import read_lines
from tests.benchmarks.speed.training import write_project
from tests.benchmarks.speed.workload import Workload, conversations
from tests.gpu.check.agreement import plain_logprobs
from tests.gpu.check.setup import Setup

POLL_S = 0.02
MAX_MEAN_LOGPROB_GAP = 0.05
# The reward holds the run in the step after its first checkpoint, so the kill always falls there.
STALLING_REWARD = """
import random, time
from pathlib import Path

def score(completion):
    here = Path(__file__).parent
    if (here / "run/checkpoints/rl/step-000002").exists() and not (here / "killed").exists():
        (here / "stalled").touch()
        time.sleep(3600)
    return random.random()
"""


def step_workload(setup, steps):
    """The work that both rlrun and TRL are timed on. The first step only warms up."""
    model, device = setup.saved_model("qwen3"), setup.device.type
    return Workload(model, device, *setup.sizes.step, steps=steps, dtype="bfloat16")


def project(workload, folder):
    folder.mkdir(exist_ok=True)
    prompts = conversations(workload, AutoTokenizer.from_pretrained(workload.model))
    return write_project(workload, prompts, folder)


def step(context):
    """The run is killed once its steps are logged, since saving all weights would take longer."""
    with Setup(context) as setup:
        workload, run = step_workload(setup, steps=3), context.folder / "run"
        config, before, used = project(workload, context.folder), used_bytes(setup), [0]

        def has_finished():
            used.append(used_bytes(setup) - before)
            file = run / "metrics.jsonl"
            return file.exists() and file.read_bytes().count(b"\n") >= workload.steps

        with _rlrun(setup, "launch", config, "--run-dir", run) as process:
            _wait_until(has_finished, process)
        first, *later = _sound_metrics(context, run)
        times = [key for key, value in first.items() if key.endswith("_seconds") and value]
        for key in (*times, "completion_tokens", "logprob_gap_mean", "logprob_gap_max"):
            context.record(key, statistics.median(line[key] for line in later))
        context.record("first_step_seconds", first["step_seconds"])
        planned = json.loads((run / "plan.json").read_text())["peak_memory_bytes"]
        context.record("planned_gb", planned / 1e9)
        context.record("peak_gb", max(used) / 1e9 if setup.is_gpu else None)


def kill_and_resume(context):
    with Setup(context) as setup:
        folder, run, base = context.folder, context.folder / "run", setup.saved_model("qwen3-shallow")  # fmt: skip
        workload = replace(step_workload(setup, steps=4), model=base, prompts=2, new_tokens=16)
        (folder / "stalling.py").write_text(STALLING_REWARD)
        overrides = (
            f"--set=environment.graders.0.function={folder / 'stalling.py'}:score",
            "--set=training.checkpoint_every=2",
            # The checkpoint must be unlike the base, which takes more in a narrow model.
            f"--set=training.learning_rate={1e-3 if setup.is_gpu else 1e-2}",
        )
        with _rlrun(setup, "launch", project(workload, folder), "--run-dir", run, *overrides) as process:  # fmt: skip
            _wait_until((folder / "stalled").exists, process)
        assert process.returncode == -signal.SIGKILL
        (folder / "killed").touch()
        with _rlrun(setup, "resume", run) as process:
            assert process.wait() == 0, f"rlrun resume ended with {process.returncode}"

        steps = [line["step"] for line in _sound_metrics(context, run)]
        context.require(steps == [1, 2, 3, 4], f"the steps logged are {steps}")
        checkpoints = run / "checkpoints/rl"
        with safe_open(checkpoints / "step-000004/optimizer/state.safetensors", "pt") as state:
            names = state.keys()
            counts = {int(state.get_tensor(name)) for name in names if name.endswith(".step")}
        context.require(counts == {4}, f"the optimizer counts {counts} updates, not 4")
        resumed = [*read_lines(run / "rollouts/train/rl/step-000003.jsonl")]
        gap, base_gap = (_gap(setup, m, resumed) for m in (checkpoints / "step-000002", base))
        context.record("logprob_gap", {"to the checkpoint": gap, "to the base model": base_gap})
        is_restored = gap <= min(MAX_MEAN_LOGPROB_GAP, base_gap / 5)
        context.require(is_restored, "the resumed run did not sample from the checkpoint's weights")


@contextmanager
def _rlrun(setup, *arguments):
    """Runs a command, and kills it at the end of the block. Its output goes to the check's log."""
    process = subprocess.Popen([sys.executable, "-m", "orchestrator", *arguments])
    try:
        yield process
    finally:
        process.kill()
        process.wait()
    setup.require_fast_paths((setup.context.folder / "run/logs/run.log").read_text().splitlines())


def _wait_until(condition, process):
    while True:
        has_ended = process.poll() is not None
        if condition():
            return
        assert not has_ended, f"rlrun ended early, with {process.returncode}"
        time.sleep(POLL_S)


def used_bytes(setup):
    """Of the whole GPU, so with the CUDA context and all else that torch does not count."""
    free, total = torch.cuda.mem_get_info() if setup.is_gpu else (0, 0)
    return total - free


def _sound_metrics(context, run):
    metrics = list(read_lines(run / "metrics.jsonl"))
    for line in metrics:
        step, gap = line["step"], line["logprob_gap_mean"]
        context.require(line["grad_norm"] and not line["skipped_updates"], f"step {step} did not train")  # fmt: skip
        is_close = gap is not None and gap <= MAX_MEAN_LOGPROB_GAP
        context.require(is_close, f"in step {step}, sampler and trainer differ by {gap} on average")
    return metrics


@torch.no_grad()
def _gap(setup, folder, rollouts):
    """The mean difference between the rollouts' logprobs and those that this model gives them."""
    model, gaps = load_model(ModelSource(str(folder)), setup.device, torch.float32), []
    for rollout in rollouts:
        (segment,) = rollout["segments"]
        ids = segment["prompt_token_ids"], segment["response_token_ids"]
        logprobs, _ = plain_logprobs(model, *ids, temperature=1.0)
        gaps.append((logprobs.cpu() - torch.tensor(segment["logprobs"])).abs())
    return float(torch.cat(gaps).mean())
