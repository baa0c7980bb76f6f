"""How much sampling ahead gains, where the environment's wait equals the training time:

python -m tests.benchmarks.overlap [--steps 24] [--staleness 1 2]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from tests import tiny
from tests.project import Project, Run

WARM_UP = 4
SHAPE = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "head_dim": 32}
SETTINGS = (
    "topology.type=single_node_split",
    "rollout={prompts_per_step=8, group_size=8, max_new_tokens=48, concurrency=192}",
    "training.learning_rate=1e-5",
    "evaluation.instances=1",
)
REWARD = """
import asyncio

async def score(completion):
    await asyncio.sleep({wait_s})
    return sum(map(ord, completion)) % 7 / 6
"""


def mean_seconds(project, wait_s, staleness, steps):
    """By phase. The last steps are left out, since they have nothing to sample."""
    (project.folder / "rewards.py").write_text(REWARD.format(wait_s=wait_s))
    folder = Path(tempfile.mkdtemp(dir=project.folder))
    settings = (*SETTINGS, f"rollout.max_staleness={staleness}", f"training.steps={steps}")
    command = [sys.executable, "-m", "orchestrator", "launch", project.config, "--run-dir", folder]
    result = subprocess.run([*command, *(f"--set={s}" for s in settings)], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    lines = Run(folder).metrics[WARM_UP : steps - staleness]
    phases = ("step", "generating", "training", "publishing")
    return {phase: fmean(line[f"{phase}_seconds"] for line in lines) for phase in phases}


def main(steps, staleness):
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), tiny.save(Path(folder, "model"), **SHAPE))
        wait_s = mean_seconds(project, 0, 0, 3 * WARM_UP)["training"]
        print(f"the environment waits {wait_s:.3f} s, as long as training took without it")
        seconds = {each: mean_seconds(project, wait_s, each, steps) for each in (0, *staleness)}
    for each, own in seconds.items():
        parts = ", ".join(f"{phase} {value:.3f} s" for phase, value in own.items())
        print(f"max_staleness = {each}: {seconds[0]['step'] / own['step']:.2f}x ({parts})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--staleness", type=int, nargs="+", default=[1, 2])
    main(**vars(parser.parse_args()))
