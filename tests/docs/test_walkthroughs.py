"""Pages' commands are typed in order, as they stand. A folder with the hub model's name holds a tiny one."""

import os
import shutil
import subprocess
import tomllib
from contextlib import chdir
from pathlib import Path

import pytest

from orchestrator.bundled import CONFIGS
from tests.configs import write
from tests.docs import programs
from tests.docs.pages import blocks, example, rlrun_arguments
from tests.project import ROOT, Run, rlrun

ONLY_PARSED = {
    "../README.md": "the tutorial has the same commands",
    "reference/serving.md": "they serve until they are stopped, on a fixed port",
    "reference/ui.md": "they serve until they are stopped, and tests/ui starts the same server",
    "reference/evaluation.md": "they need a run that collapsed, as in test_best_checkpoint.py",
    "reference/sandbox.md": "they are load tests",
    "reference/scaling.md": "it starts a replica and a rank, as the tests of splits do",
    "reference/clusters.md": "they need SLURM",
    "reference/generating.md": "a random model writes no reply that is worth keeping",
    "reference/play.md": "the first waits for a person, and test_play.py plays the page's script",
    "how-to/sql-agent.md": "test_play.py plays its config and script",
    "how-to/repository-tasks.md": "test_sandboxed.py plays its config and row",
    "how-to/train-your-agent.md": "test_programs.py trains its agent with its config",
    "how-to/reasoning-gym.md": "soak/test_how_tos.py installs the package and runs it",
    "how-to/textarena.md": "soak/test_how_tos.py installs the package and runs it",
}
SKIPPED = {
    "rlrun doctor": "its verdict depends on the machine",
    "rlrun sweep sweep.toml --run-dir": "each of its twelve trials is a process",
    "rlrun compare runs/my-sweep": "it needs that sweep",
}
TRL_YAML = """
model_name_or_path: org/model
dataset_name: org/rows
reward_funcs: [accuracy_reward]
"""
VERL_SCRIPT = """
python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=8 \\
    actor_rollout_ref.model.path=$MODEL_PATH data.train_files=train.parquet
"""
# The files that a page speaks of, beside those of the tutorial.
WALKED = {
    "reference/resuming.md": {},
    "how-to/flat-reward.md": {},
    "how-to/out-of-memory.md": {},
    "how-to/validate-in-ci.md": {},
    "reference/synth-ai.md": {"rl.toml": example("reference/synth-ai.md", "variety")},
    "reference/config.md": {"run.toml.j2": example("reference/config.md", "{% set size")},
    "reference/importing.md": {"grpo.yaml": TRL_YAML, "run_qwen3.sh": VERL_SCRIPT},
    "reference/training.md": {},
    "reference/games.md": {"config.toml": example("reference/games.md", '"sokoban"')},
    "reference/graders.md": {"config.toml": '[environment]\nkind = "arithmetic"'},
    "reference/reports.md": {"stricter.toml": 'extends = "config.toml"'},
    "reference/sweeps.md": {"sweep.toml": example("reference/sweeps.md", "extends")},
}  # fmt: skip
SLOW = {"reference/resuming.md"}  # its detached run imports torch anew
RUN_NAMES = ("mine", "my-run", "baseline", "longer", "gspo")
SMALL = {
    "prompts_per_step = 8": "prompts_per_step = 2",
    "max_new_tokens = 16": "max_new_tokens = 4",
    "steps = 10": "steps = 2",
    "instances = 64": "instances = 8",
}


def walk(page):
    """Gives what each command printed. Of other programs only `echo` runs: the rest install."""
    printed = {}
    for line in (line for block in blocks("sh", pages=[page]) for line in block.shell_lines):
        if line.startswith("echo "):
            subprocess.run(["sh", "-c", line], check=True, timeout=60)
        elif (arguments := rlrun_arguments(line)) and not line.startswith(tuple(SKIPPED)):
            result = rlrun(*arguments)
            assert result.exit_code == 0, f"{line}\n{result.output}"
            printed[arguments[0]] = result.stdout
    return printed


def stand_in_for_the_hub(folder, model):
    (folder / "HuggingFaceTB").mkdir()
    (folder / "HuggingFaceTB/SmolLM2-135M-Instruct").symlink_to(model)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)  # for a detached run
    yield tmp_path
    for lock in tmp_path.glob("runs/*/run.lock"):
        rlrun("stop", lock.parent, "--now")


def test_each_page_with_commands_is_accounted_for():
    lines = [(block.page, line) for block in blocks("sh") for line in block.shell_lines]
    pages = {page for page, line in lines if rlrun_arguments(line)}
    assert pages == {"tutorial.md", *WALKED, *ONLY_PARSED}
    assert all(any(line.startswith(start) for _, line in lines) for start in SKIPPED)


def test_the_tutorial_shows_the_files_that_init_writes():
    starter = CONFIGS / "own-data"
    shown = tomllib.loads(example("tutorial.md", "[model]"))
    assert shown == tomllib.loads((starter / "config.toml").read_text())
    assert (starter / "rewards.py").read_text() == programs.TUTORIAL_REWARD
    assert example("tutorial.md", '{"message"') in (starter / "train.jsonl").read_text()


def test_the_tutorial_ends_with_a_trained_model(here, talker):
    stand_in_for_the_hub(here, talker)
    printed = walk("tutorial.md")
    assert printed["grade"] == example("tutorial.md", '{"reward"')
    assert "\ngo: " in printed["probe"]
    run = Run(here / "runs/first")
    assert run.summary["status"] == "succeeded"
    assert [line["step"] for line in run.metrics] == list(range(1, 16))
    assert any(line["grad_norm"] for line in run.metrics)
    names = {}
    exec(programs.LOADING, names)
    assert names["output"].shape[1] > names["inputs"]["input_ids"].shape[1]


@pytest.fixture(scope="module")
def after_the_tutorial(tmp_path_factory, talker):
    """Its folder, with a smaller config and a finished run."""
    folder = tmp_path_factory.mktemp("reader")
    stand_in_for_the_hub(folder, talker)
    with chdir(folder):
        rlrun("init", "own-data")
        text = Path("config.toml").read_text()
        for setting, smaller in SMALL.items():
            text = text.replace(setting, smaller)
        write(Path("config.toml"), text)
        write(Path("rewards.py"), "def score(completion):\n    return len(completion) % 2")
        write(Path("configs/experiment.toml"), 'extends = "../config.toml"')
        assert rlrun("launch", "config.toml", "--run-dir", "finished").exit_code == 0
    return folder


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.slow] * (page in SLOW)) for page in WALKED]
)
def test_a_pages_commands_succeed(page, here, after_the_tutorial):
    shutil.copytree(after_the_tutorial, here, symlinks=True, dirs_exist_ok=True)
    commands = "".join(block.text for block in blocks("sh", pages=[page]))
    for name in RUN_NAMES:
        if f"--run-dir runs/{name}" not in commands:
            shutil.copytree("finished", f"runs/{name}")
    for name, text in WALKED[page].items():
        write(here / name, text)
    assert walk(page)
