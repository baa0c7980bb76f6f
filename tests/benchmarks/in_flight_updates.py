"""How much faster a run is for updating its replicas in flight than for draining them first:

python -m tests.benchmarks.in_flight_updates [--steps 30] [--staleness 4] [--lora]

Both runs have one `rlrun serve` replica and one trainer rank, and sample equally far ahead. The
model is random, so each token is about as likely to end its reply as the one before. That gives the
long tail of lengths that reasoning has. It exits with 1 if the ratio is below the target.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from tests import tiny
from tests.project import Project, Run

TARGET = 1.3
SHAPE = {
    "vocab_size": 128,  # the mean length of a reply
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "head_dim": 48,
    "max_position_embeddings": 2048,
    "initializer_range": 0.02,
}
SETTINGS = (
    "topology.type=single_node_split",
    "compute.gpu_count=0",
    "rollout={prompts_per_step=4, group_size=4, max_new_tokens=1024}",
    "training.learning_rate=1e-6",
    "evaluation={instances=1, max_new_tokens=1}",
)
# The same run, but the replica sleeps for each update. That holds new requests and waits for those
# under way, and on a CPU it moves no weights.
DRAINING = """
import runpy
from orchestrator.inference.vllm.client import VllmClient

update = VllmClient.update_weights

async def drained(self, weights, version):
    await self.sleep()
    await update(self, weights, version)
    await self.wake()

VllmClient.update_weights = drained
runpy.run_module("orchestrator", run_name="__main__")
"""
PROGRAMS = {"draining": ("-c", DRAINING), "in flight": ("-m", "orchestrator")}


def tokens_a_second(project, name, settings, staleness):
    """The first steps fill the pipeline and the last ones sample nothing, so both are left out."""
    folder = project.folder / name
    command = [sys.executable, *PROGRAMS[name], "launch", project.config, "--run-dir", folder]
    result = subprocess.run([*command, *(f"--set={s}" for s in settings)], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    run = Run(folder)
    assert not any(line["stale_dropped"] for line in run.metrics)
    lines = run.metrics[staleness + 1 : -staleness]
    tokens, seconds, publishing = (
        sum(line[key] for line in lines)
        for key in ("completion_tokens", "step_seconds", "publishing_seconds")
    )
    lengths = [each["turns"][0]["token_count"] for each in run.rollouts("train")]
    print(
        f"{name}: {tokens / seconds:,.0f} tokens/s; a step takes {seconds / len(lines):.2f} s, "
        f"and its update {publishing / len(lines):.2f} s; the median reply has "
        f"{median(lengths):.0f} tokens, and the longest {max(lengths)}"
    )
    return tokens / seconds


def main(steps, staleness, lora):
    settings = [*SETTINGS, f"training.steps={steps}", *["model.lora.rank=8"] * lora]
    settings += [
        f"rollout.max_staleness={staleness}",
        f"rollout.concurrency={16 * (staleness + 1)}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), tiny.save(Path(folder, "model"), **SHAPE))
        draining, in_flight = (
            tokens_a_second(project, name, settings, staleness) for name in PROGRAMS
        )
    print(f"in flight is {in_flight / draining:.2f}x as fast; the target is {TARGET}x")
    return int(in_flight / draining < TARGET)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--staleness", type=int, default=4)
    parser.add_argument("--lora", action="store_true")
    sys.exit(main(**vars(parser.parse_args())))
