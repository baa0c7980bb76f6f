"""Whole sweeps of a tiny model, with a real process for each trial."""

import json
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest

from orchestrator.store.run_folder import RunFolder
from tests.browser import PHONE, chromium, opened
from tests.configs import flags
from tests.killing import wait_until
from tests.project import Run, rlrun
from tests.staged_runs import outcome, staged

LEARNING = (
    "environment.graders=[{kind='exact'}]",
    "rollout={prompts_per_step=8, group_size=16, max_new_tokens=1, concurrency=128}",
    "training.steps=40",
    "evaluation.instances=32",
    "environment.held_out=64",
)


class Sweep:
    def __init__(self, project, table, *overrides):
        self.path = project.folder / "sweep"
        config = project.folder / "sweep.toml"
        config.write_text(f'extends = "config.toml"\n[sweep]\n{table}')
        self.command = ["sweep", config, "--run-dir", self.path, *flags(overrides)]

    def run(self, *overrides, expect=0):
        result = rlrun(*self.command, *flags(overrides))
        assert result.exit_code == expect, result.output
        return result

    def start(self):
        return subprocess.Popen([sys.executable, "-m", "orchestrator", *self.command])

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    @property
    def statuses(self):
        return [trial["status"] for trial in self.summary["trials"]]

    def trial(self, name):
        return Run(self.path / "trials" / name)


def test_shared_work_is_done_once_a_failure_stops_nothing_and_a_rerun_repeats_nothing(project):
    (broken := project.folder / "broken").touch()
    (project.folder / "mine.py").write_text(
        f"import os\ndef own(rewards):\n    assert not os.path.exists('{broken}')\n    return rewards"
    )
    stages = staged(project, "kind='sft', DEMOS", "kind='rl'")
    sweep = Sweep(project, 'grid."algorithm.advantage" = ["centered", "./mine.py:own"]', stages)
    sweep.run(expect=1)
    assert sweep.statuses == ["succeeded", "failed"]
    assert "AssertionError" in sweep.summary["trials"][1]["error"]
    first, second = (sweep.trial(trial["name"]) for trial in sweep.summary["trials"])
    for job in ("evaluate-before", "sft", "evaluate-after-sft"):
        assert (
            sum("copied_from" in run.record["finished_jobs"][job] for run in (first, second)) == 1
        )

    broken.unlink()
    record = first.record
    sweep.run()
    assert (sweep.statuses, first.record) == (["succeeded"] * 2, record)
    assert sweep.summary["best"]["optimistic"]
    assert "training.steps: 2 -> 3" in sweep.run("training.steps=3", expect=2).stderr
    assert sweep.summary["status"] == json.loads((sweep.path / "sweep.json").read_text())["status"]

    for run in (first, second):
        project.config = run.path / "config.toml"
        alone = project.run()
        assert [line["loss"] for line in run.metrics] == pytest.approx(
            [line["loss"] for line in alone.metrics], abs=1e-4
        )
        assert run.summary["evaluations"] == alone.summary["evaluations"]
    project.config = sweep.path / "best.toml"
    assert project.run().summary["evaluations"][-1]["mean_reward"] == sweep.summary["best"]["mean"]


def test_a_private_sweep_stays_private_and_a_copy_notices_an_edited_helper(
    project, tmp_path_factory
):
    (project.folder / "helper.py").write_text("VALUE = 0.5")
    (project.folder / "rewards.py").write_text(
        "import helper\ndef score(completion): return helper.VALUE"
    )
    project.config.chmod(0o600)
    sweep = Sweep(project, "seeds = [0]", "training.steps=1")
    sweep.run()
    assert sweep.path.stat().st_mode & 0o077 == 0

    project.folder = shutil.copytree(project.folder, tmp_path_factory.mktemp("copy") / "project")
    (project.folder / "helper.py").write_text("VALUE = 1.0")
    copy = Sweep(project, "seeds = [0, 1]", "training.steps=1")
    assert "rewards.py, or a helper of it" in copy.run(expect=2).stderr


@pytest.mark.soak
def test_a_killed_sweep_finishes_ranks_over_seeds_and_confirms_its_winner(project):
    table = 'seeds = [0, 1]\ngrid."training.learning_rate" = [1e-9, 3e-3]'
    sweep = Sweep(project, table, *LEARNING, "training.checkpoint_every=10")
    third = sweep.trial("learning_rate=0.003,seed=0")
    with sweep.start() as process:
        wait_until(lambda: (third.path / "checkpoints/rl/step-000010").exists())
        process.kill()
    wait_until(
        lambda: not any(RunFolder(path).lock.owner() for path in sweep.path.glob("trials/*"))
    )
    assert third.record["status"] == "interrupted"

    result = sweep.run()
    assert "learning_rate=1e-09,seed=0: already done" in result.stderr
    assert [line["step"] for line in third.metrics] == list(range(1, 41))
    best, (_, loser) = sweep.summary["best"], sweep.summary["ranking"]
    assert (best["overrides"], len(best["trials"])) == ({"training.learning_rate": 3e-3}, 2)
    assert loser["difference"]["delta"] < -0.3
    assert (best["optimistic"], best["confirmation"]["tasks"]) == (False, 32)
    fresh = Run(sweep.path / "confirmation" / third.path.name).rollouts("eval")
    seen = third.rollouts("eval") + third.rollouts("train")
    assert not {r["task_id"] for r in fresh} & {r["task_id"] for r in seen}
    assert (
        tomllib.loads((sweep.path / "best.toml").read_text())["training"]["learning_rate"] == 3e-3
    )

    with chromium() as browser, opened(browser, sweep.path / "report.html", PHONE, "dark") as page:
        assert "Best: learning_rate=0.003" in page.inner_text(".verdict")
        links = page.eval_on_selector_all("#trials a", "all => all.map(a => a.href)")
    assert [Path(unquote(urlparse(link).path)).is_file() for link in links] == [True] * 4
    assert rlrun("report", sweep.path).stdout == result.stdout

    again = sweep.run()
    assert again.stdout == result.stdout
    assert "started" not in again.stderr


@pytest.mark.slow
def test_a_stopped_sweep_stops_its_trials_and_can_gain_a_seed(project):
    sweep = Sweep(project, "seeds = [0]", "training.steps=3")
    trial = sweep.trial("seed=0")
    (closed := project.folder / "closed").touch()
    project.reward(f"""
        from os.path import exists
        while exists({str(closed)!r}) and exists({str(trial.path / "metrics.jsonl")!r}):
            time.sleep(0.05)
        return sum(map(ord, completion)) % 7 / 6
    """)
    with sweep.start() as process:
        wait_until(lambda: (trial.path / "metrics.jsonl").exists())
        assert "in use" in sweep.run(expect=2).stderr
        assert "its status is interrupted" in rlrun("stop", sweep.path).stdout
    assert process.returncode == 128 + signal.SIGTERM
    assert (sweep.summary["status"], sweep.statuses) == ("interrupted", ["interrupted"])
    closed.unlink()
    sweep.run("sweep.seeds=[0, 1]")
    assert sweep.summary["ranking"][0]["seeds"] == [0, 1]
    assert outcome(trial) != outcome(sweep.trial("seed=1"))


@pytest.mark.soak
def test_a_losing_trial_is_stopped_early_and_stays_stopped(project):
    table = 'parallel = 1\ngrid."training.learning_rate" = [3e-3, 1e-9]\nearly_stopping = { min_trials = 1, after_steps = 15 }'
    sweep = Sweep(project, table, *LEARNING, "evaluation.every=5", "training.steps=80")
    sweep.run("sweep.objective.confirm=false")
    steps = len(sweep.trial("learning_rate=1e-09").metrics)
    assert 15 <= steps < 80
    sweep.run("sweep.objective.confirm=false")
    assert sweep.statuses == ["succeeded", "stopped early"]
    assert len(sweep.trial("learning_rate=1e-09").metrics) == steps


@pytest.mark.soak
def test_a_control_learns_nothing_and_takes_no_part_in_early_stopping(project):
    rule = "early_stopping = { min_trials = 1, after_steps = 15 }"
    table = f'control = true\nparallel = 1\ngrid."training.learning_rate" = [3e-3, 1e-9]\n{rule}'
    sweep = Sweep(project, table, *LEARNING, "evaluation.every=5", "training.steps=80")
    said = sweep.run("sweep.objective.confirm=false").stdout
    print(said)
    assert sweep.statuses == ["succeeded", "succeeded", "stopped early", "stopped early"]
    assert not sweep.trial("learning_rate=1e-09,control").path.exists()
    control = sweep.trial("learning_rate=0.003,control")
    assert control.record["finished_jobs"]["evaluate-before"]["copied_from"]
    (row,) = sweep.summary["ranking"]
    assert row["control"]["difference"]["ci95"][0] > 0.5
    assert "its gain comes from following the reward" in said


@pytest.mark.soak
def test_a_search_checks_each_proposal_and_goes_on_where_it_was(project):
    """The ends of the range divide the 8 rollouts of a step, and most values between don't."""
    table = 'search = { trials = 5, random_trials = 3, ranges = { "training.updates_per_step" = { low = 1, high = 8 } } }\nobjective.metric = "mean_tokens"'
    sweep = Sweep(project, table)
    sweep.run()
    before = sweep.summary["trials"]
    assert set(sweep.statuses) == {"succeeded", "refused"}
    for trial in before:
        assert (trial["status"] == "refused") == bool(
            8 % trial["overrides"]["training.updates_per_step"]
        )
    assert sweep.summary["objective"]["direction"] == "minimize"
    assert "started" not in sweep.run().stderr
    sweep.run("sweep.search.trials=6")
    assert sweep.summary["trials"][: len(before)] == before
    assert len(json.loads((sweep.path / "sweep.json").read_text())["proposals"]) == 6


@pytest.mark.slow
def test_scores_that_cannot_be_trusted_neither_win_nor_confirm(project):
    """The winner is measured again, unless its metric or a resume rules that out."""
    project.reward("return 0.5")
    table = 'grid."training.learning_rate" = [1e-9, 1e-8]'
    sweep = Sweep(project, table, "evaluation.instances=30", "environment.held_out=60")
    assert "its verdict is unclear" in sweep.run().stdout
    assert sweep.summary["best"]["confirmation"]["mean"] == 0.5

    assert "optimistic" in sweep.run("sweep.objective.metric=improvement").stdout
    sweep.trial(sweep.summary["best"]["trials"][0]).resume("--set", "training.steps=3")
    assert "changed by a resume" in rlrun("report", sweep.path).stdout
    project.reward("return 9")
    assert "has changed since the sweep began" in sweep.run("sweep.seeds=[5]", expect=2).stderr
