"""A whole pipeline on a tiny model: killed in each of its stages, and swept."""

import json
import os
import signal
from functools import partial
from pathlib import Path

import pytest

from orchestrator.store import files
from tests.configs import flags
from tests.killing import finish, start
from tests.project import Run, rlrun
from tests.staged_runs import LORA, REWARD_MODEL_GRADER, outcome, whole_pipeline

pytestmark = pytest.mark.soak

TRAINED = ("sft", "reward_model", "rl")
# In the order in which a run writes them: a chunk of samples, checkpoints, and each stage's output.
WRITES = (
    "rollouts/*/generate/step-000002.jsonl",
    "stages/generate",
    *("checkpoints/sft/step-000002", "stages/sft"),
    *("checkpoints/reward_model/step-000002", "stages/reward_model"),
    *("checkpoints/rl/step-000002", "model"),
    "exports/export",
)


def die_while_writing(pattern):
    """In the run's process: sends it SIGKILL just before that file or folder would be in place."""
    replace = os.replace

    def replace_or_die(source, target, **options):
        if Path(target).match(pattern):
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target, **options)

    os.replace = os.rename = replace_or_die


@pytest.mark.parametrize("variant", [(), LORA], ids=["full", "lora"])
def test_a_kill_in_each_stage_changes_no_bit(project, variant):
    settings = flags((*whole_pipeline(project), "rollout.concurrency=16", *variant))
    unbroken, broken = Run(project.folder / "unbroken"), Run(project.folder / "broken")
    launch, output = (
        ("launch", project.config, *settings, "--run-dir"),
        project.folder / "output.txt",
    )
    assert finish(start(project, *launch, unbroken.path)) == 0, output.read_text()

    command, hit = (*launch, broken.path), []
    for pattern in WRITES:
        process = start(project, *command, prepare=partial(die_while_writing, pattern))
        assert finish(process) == -signal.SIGKILL, (pattern, output.read_text())
        hit.append(broken.record["job"])
        command = ("resume", broken.path)
    assert finish(start(project, *command)) == 0, output.read_text()

    assert hit == [name for name in ("generate", *TRAINED) for _ in range(2)] + ["export"]
    assert outcome(broken) == outcome(unbroken)
    for name in ("generate", "sft", "reward_model"):
        assert files.checksums(broken.path / "stages" / name) == files.checksums(unbroken.path / "stages" / name)  # fmt: skip


def test_a_sweep_over_rl_makes_the_rows_and_the_reward_model_once_for_each_seed(project):
    sweep, config = project.folder / "sweep", project.folder / "sweep.toml"
    config.write_text(
        'extends = "config.toml"\n[sweep]\nseeds = [0, 1]\n'
        'grid = { "stages.3.training.learning_rate" = [1e-3, 1e-2] }\n'
    )
    settings = (
        *whole_pipeline(project),
        f"environment.graders={REWARD_MODEL_GRADER}",
        f"stages.0.environment.graders=[{{kind='python', function='{project.folder}/rewards.py:score'}}]",
        "environment.held_out=8",
    )
    result = rlrun("sweep", config, "--run-dir", sweep, *flags(settings))
    assert result.exit_code == 0, result.output
    trials = [Run(each) for each in sorted((sweep / "trials").iterdir())]
    jobs = [trial.record["finished_jobs"] for trial in trials]
    copies = {
        name: sum("copied_from" in own[name] for own in jobs) for name in ("generate", *TRAINED)
    }
    assert copies == {"generate": 2, "sft": 2, "reward_model": 2, "rl": 0}
    summary = json.loads((sweep / "summary.json").read_text())
    print(result.stdout)
    assert [row["rank"] for row in summary["ranking"]] == [1, 2]

    copier = next(each for each in trials if "copied_from" in each.record["finished_jobs"]["sft"])
    alone = Run(project.folder / "alone")
    assert rlrun("launch", copier.path / "config.toml", "--run-dir", alone.path).exit_code == 0
    own, expected = ([line["loss"] for line in each.metrics] for each in (copier, alone))
    assert own == pytest.approx(expected, abs=1e-4)
    steps = [[line["step"] for line in each.summary["evaluations"]] for each in (copier, alone)]
    assert steps == [[0, 3, 9]] * 2
