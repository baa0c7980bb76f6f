"""A tiny model that collapses, and the two commands that its verdict prints."""

import shlex

import pytest

from orchestrator.store import files
from tests.project import Run, rlrun
from tests.staged_runs import outcome, staged, stopped, whole_pipeline
from tests.stages.test_rl import LEARNING

# The warm-up takes the rate through a range that learns, and on to one that wrecks the model.
COLLAPSING = (
    *LEARNING,
    "training={steps=192, learning_rate=0.216, warmup_steps=192, keep_checkpoints=1}",
    "algorithm.entropy_coef=0.05",
    "evaluation={instances=32, every=16}",
)


def pasted(run, command, *more):
    (line,) = (each for each in run.result.stdout.splitlines() if f": rlrun {command} " in each)
    result = rlrun(*shlex.split(line.partition(": rlrun ")[2]), *more)
    assert result.exit_code == 0, result.output
    return result


def scores(run):
    return {each["step"]: each["mean_reward"] for each in run.summary["evaluations"]}


def score_of(project, model, *overrides):
    return scores(project.run(*overrides, command=("eval", "--model", model)))[0]


@pytest.mark.soak
def test_a_run_that_collapses_says_so_at_once_and_its_best_can_be_exported_and_trained_on(project):
    run = project.run(*COLLAPSING)
    print(run.result.stdout, scores(run))
    collapse, record = run.summary["collapse"], files.checksums(run.path)
    best = collapse["best_step"]
    assert scores(run)[best] > 0.9 > 0.7 > scores(run)[192]
    assert run.summary["verdict"] != "better"
    log = (run.path / "logs/run.log").read_text()
    assert log.index("Held-out reward collapsed") < log.index("at step 192: mean reward")

    exported = pasted(run, "export").stdout.strip()
    assert score_of(project, exported, *COLLAPSING) == scores(run)[best]
    assert "optimistic" in (run.path / exported / "README.md").read_text()

    fork = Run(project.folder / "fork")
    print(pasted(run, "fork", "--run-dir", fork.path).stdout, scores(fork))
    assert fork.metrics[:best] == run.metrics[:best]
    assert fork.metrics[best]["learning_rate"] == pytest.approx(run.metrics[best]["learning_rate"] / 10)  # fmt: skip
    assert (fork.summary["verdict"], fork.summary["collapse"]) == ("better", None)
    assert files.find_damage(run.path, record) is None


def forked(run, *arguments, expect=0):
    fork = Run(run.path.parent / "forks" / "new")
    fork.result = rlrun("fork", run.path, "--run-dir", fork.path, *arguments)
    assert fork.result.exit_code == expect, fork.result.output
    return fork


def test_a_collapse_in_a_later_stage_with_lora_survives_a_resume(project):
    stages = staged(
        project,
        "kind='sft', DEMOS, model.lora=false, training={steps=30, learning_rate=0.01}, evaluation.every=30",
        "kind='rl', training={steps=3, learning_rate=3.0}",
    )
    overrides = (stages, *LEARNING[:2], "model.lora.rank=4", "algorithm.entropy_coef=0.1", "evaluation={instances=32, every=1}", "training.keep_checkpoints=1")  # fmt: skip
    run = stopped(project, "rl", 2, *overrides)
    run.result = run.resume()
    log = (run.path / "logs/run.log").read_text()
    assert log.index("Held-out reward collapsed") < log.index("at step 32: mean reward")
    collapse, record = run.summary["collapse"], files.checksums(run.path)
    assert (collapse["stage"], collapse["best_step"]) == ("rl", 30)
    assert collapse["checkpoint"].endswith("checkpoints/sft/step-000030")
    assert collapse["fork_command"].endswith("stages.1.training.learning_rate=0.3")

    fork = Run(project.folder / "fork")
    lower = ("--set", "stages.1.training.learning_rate=1e-4")
    fork.result = pasted(run, "fork", "--run-dir", fork.path, *lower)
    assert files.checksums(run.path) == record
    assert "sft: already done" in fork.result.stderr
    assert fork.summary["verdict"] == "better"
    assert f"forked from {run.path} at step 30" in fork.summary["changes"]
    # This adapter applies to the weights of SFT, and not to the base model.
    exported = rlrun("export", fork.path, "--step", 33).stdout.strip()
    assert not (fork.path / exported / "adapter_config.json").exists()
    assert score_of(project, exported, *LEARNING[:2], "evaluation.instances=32") == scores(fork)[33] > 0.9  # fmt: skip


@pytest.mark.parametrize("step", [pytest.param(0, marks=pytest.mark.soak), 1])
def test_a_fork_that_changes_nothing_repeats_the_run(project, step):
    run = project.run("algorithm.name=ppo", "training.checkpoint_every=1", "model.lora.rank=2")
    assert outcome(forked(run, "--step", step)) == outcome(run)


@pytest.mark.soak
@pytest.mark.parametrize("step", [0, 2, 3, 8, 9])
def test_so_does_a_fork_of_a_whole_pipeline(project, step):
    run = project.run(*whole_pipeline(project))
    assert outcome(forked(run, "--step", step)) == outcome(run)


def test_what_cannot_be_exported_or_forked_is_refused_and_leaves_nothing(project):
    run = project.run()

    def refusal(*arguments):
        result = rlrun("export", run.path, *arguments)
        assert result.exit_code == 2
        return result.output

    assert "--step can be 2" in refusal("--step", 1)
    assert "exists already" in refusal("-o", run.path / "model")
    fork = forked(run, "--set", "model.lora.rank=2", expect=2)
    assert "cannot change" in fork.result.output
    assert not fork.path.exists()
    (run.path / "checkpoints/rl/step-000002/model.safetensors").write_bytes(b"")
    assert "is damaged" in refusal()
    assert not (run.path / "exports").exists()
