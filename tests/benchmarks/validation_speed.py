"""`rlrun validate` against importing its libraries: python -m tests.benchmarks.validation_speed"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from orchestrator.bundled import CONFIGS
from tests.configs import model_folder, write

ROUNDS = 15
CONFIG_COUNT = 1000
PEER = (sys.executable, "-c", "import typer, jinja2; from pydantic import BaseModel")
VALIDATE = (Path(sys.executable).with_name("rlrun"), "validate")


def seconds(*command, expect=0):
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == expect, done.stdout + done.stderr
    return time.perf_counter() - started


def main(folder):
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    shutil.copytree(CONFIGS / "own-data", folder, dirs_exist_ok=True)
    model_folder(folder / "model")
    text = (folder / "config.toml").read_text()
    text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "../model")
    text = text.replace('"train.jsonl"', '"../train.jsonl"').replace("./rewards", "../rewards")
    for n in range(CONFIG_COUNT):
        write(folder / "sound" / f"{n}.toml", f"seed = {n}\n", text)
        write(folder / "faulty" / f"{n}.toml", f"sed = {n}\n", text.replace("size = 8", "size = 1"))

    commands = {
        "importing the libraries": PEER,
        "quickstart.toml": (*VALIDATE, CONFIGS / "quickstart.toml"),
        "a config with 200 rows and a reward function": (*VALIDATE, folder / "sound" / "0.toml"),
    }
    rounds = [[seconds(*command) for command in commands.values()] for _ in range(ROUNDS)]
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for name, median in zip(commands, medians, strict=True):
        print(f"{name}: {median:.3f} s, {median / medians[0]:.2f}x")
    for name, expect in (("sound", 0), ("faulty", 2)):
        many = statistics.median(seconds(*VALIDATE, folder / name, expect=expect) for _ in range(3))
        print(f"{CONFIG_COUNT:,} {name} configs: {many - medians[-1]:.2f} s more than one")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
