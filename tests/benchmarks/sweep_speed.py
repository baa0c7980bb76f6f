"""Expanding and checking 1,000 trials: python -m tests.benchmarks.sweep_speed"""

import shutil
import statistics
import tempfile
from pathlib import Path

from orchestrator.bundled import CONFIGS
from tests.benchmarks.validation_speed import PEER, VALIDATE, seconds
from tests.configs import model_folder, write

ROUNDS = 3
SWEEP = f"""
[sweep]
seeds = {list(range(10))}
[sweep.grid]
"training.learning_rate" = {[n * 1e-6 for n in range(1, 11)]}
"rollout.max_new_tokens" = {list(range(8, 18))}
"""


def main(folder):
    shutil.copytree(CONFIGS / "own-data", folder, dirs_exist_ok=True)
    model_folder(folder / "model", hidden_size=56, vocab_size=100, intermediate_size=8)
    text = (
        (folder / "config.toml")
        .read_text()
        .replace("HuggingFaceTB/SmolLM2-135M-Instruct", "./model")
    )
    plain = write(folder / "sweep.toml", text, SWEEP)
    varied = (
        SWEEP.replace("training.learning_rate", "var.rate")
        + "[tags]\nrate = {{ rate | default(0) }}"
    )
    template = write(folder / "sweep.toml.j2", "{% raw %}", text, "{% endraw %}", varied)
    commands = {
        "importing the libraries": PEER,
        "validate": (*VALIDATE, plain),
        "sweep --dry-run, which also plans each": (VALIDATE[0], "sweep", plain, "--dry-run"),
        "validate, rendering a template for each": (*VALIDATE, template),
    }
    rounds = [[seconds(*command) for command in commands.values()] for _ in range(ROUNDS)]
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for name, median in zip(commands, medians, strict=True):
        print(f"{name}: {median:.2f} s, {median / medians[0]:.1f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
