"""The control arm: its trials, what it may not influence, and what the report says of it."""

import json

import pytest

from orchestrator.config.issues import ConfigError
from orchestrator.planning.job_keys import job_keys
from orchestrator.store import files
from orchestrator.store.sweep_folder import SweepFolder
from orchestrator.sweeps import search
from orchestrator.sweeps.preparation import prepare_sweep
from tests.project import rlrun
from tests.reporting.synthetic import graded_run
from tests.ui.folders import Reader

RATES = 'grid."training.learning_rate" = [1e-5, 2e-5]'


def prepared(sweep_config, table, *overrides):
    return prepare_sweep(sweep_config(f"[sweep]\n{table}"), overrides, "plan")


def test_each_trial_gets_a_control_that_shares_only_the_baseline(sweep_config):
    sweep = prepared(sweep_config, f"control = true\nseeds = [3]\n{RATES}")
    real, control, *others = sweep.known_trials()
    assert (real.name, real.control_of) == ("learning_rate=1e-05,seed=3", None)
    assert (control.name, control.control_of) == ("learning_rate=1e-05,control,seed=3", real.name)
    assert len(others) == 2
    assert sweep.plan(control)[0].algorithm.shuffle_rewards
    own, its = (job_keys(*sweep.plan(each)) for each in (real, control))
    assert [job for job in own if own[job] == its[job]] == ["evaluate-before"]


def test_the_key_alone_makes_a_sweep_and_a_control_is_never_pushed(sweep_config):
    stages = "stages=[{kind='rl'}, {kind='export', push_to_hub='me/model'}]"
    planned = prepared(sweep_config, "control = true", stages).planned
    assert list(planned) == ["base", "control"]
    assert [bool(c.stages[1].push_to_hub) for c, _ in planned.values()] == [True, False]


@pytest.mark.parametrize(
    ("table", "override", "message"),
    [
        ('grid."algorithm.shuffle_rewards" = [false, true]', "seed=0", "set sweep.control = true"),
        ("control = true", "algorithm.shuffle_rewards=true", "set sweep.control = true"),
        ("control = true", "stages=[{kind='evaluate'}]", "needs a stage of RL"),
        (
            "control = true",
            "stages=[{kind='rl', algorithm.shuffle_rewards=false}]",
            "needs a stage",
        ),
    ],
)
def test_a_control_that_would_be_ranked_or_would_shuffle_nothing_is_refused(
    sweep_config, table, override, message
):
    with pytest.raises(ConfigError, match=message):
        prepared(sweep_config, table, override)


@pytest.mark.extras
def test_a_control_does_not_steer_a_search(sweep_config, monkeypatch):
    ranges = '{ "training.learning_rate" = [1e-5, 2e-5] }'
    table = f"control = true\nsearch = {{ trials = 3, random_trials = 1, ranges = {ranges} }}"
    sweep, seen = prepared(sweep_config, table), []
    assert sweep.count == 6
    setting = {"training.learning_rate": 1e-5}
    monkeypatch.setattr(search, "propose", lambda *given: seen.extend(given[-1]) or setting)
    proposals = search.Proposals(sweep.sweep.config.search, sweep.sweep.space, [setting])
    real, control = proposals.trials()
    proposals.next({real.name: 0.25, control.name: 1.0})
    assert seen == [(setting, 0.25)]


def reported(tmp_path, real, control):
    """Each arm starts with 20 of 100 tasks right, and ends with these numbers."""
    folder, listed = SweepFolder.claim("sweep", tmp_path / "sweep"), []
    for name, correct, control_of in (("base", real, None), ("control", control, "base")):
        listed.append({"name": name, "setting": name, "overrides": {}, "stopped_at": None, "refusal": None, "control_of": control_of})  # fmt: skip
        if correct is not None:
            scores = ({"sums": {"math": [n < k for n in range(100)]}} for k in (20, correct))
            run = graded_run(folder.trial(name).path, *scores).folder
            stage = run.planned()["stages"][0] | {"is_control": bool(control_of)}
            files.write_json(run.plan, {"jobs": [], "stages": [stage]})
    folder.update(name="sweep", status="succeeded", objective={}, trials=listed, proposals=[])
    folder.lock.release()
    said = rlrun("report", folder.path).stdout
    return json.loads(folder.summary.read_text()), said, folder


@pytest.mark.parametrize(
    ("real", "control", "verdict", "meaning"),
    [
        (80, 21, "better", "its gain comes from following the reward"),
        (80, 50, "better", "only the difference can be credited to the reward"),
        (80, 79, "unclear", "The control gained as much"),
        (26, 23, "unclear", "cannot yet be credited to the reward"),
        (21, 20, "unclear", "Neither clearly gained"),
        (20, 2, "better", "has no clear gain over its own start"),
        (50, 90, "worse", "The control did better"),
    ],
)
def test_the_report_gives_the_difference_and_its_meaning_and_never_ranks_the_control(
    tmp_path, real, control, verdict, meaning
):
    summary, said, folder = reported(tmp_path, real, control)
    (row,) = summary["ranking"]
    assert (summary["best"]["name"], summary["best"]["optimistic"]) == ("base", False)
    change = row["control"]["difference"]
    assert change["delta"] == pytest.approx((real - control) / 100)
    assert change["ci95"][0] < change["delta"] < change["ci95"][1]
    assert change["verdict"] == verdict
    for page in (said, folder.page.read_text(), Reader(tmp_path)("/sweep/sweep")):
        assert meaning in page
        assert f"differs from it by {change['delta']:+.3f}" in page
    assert f'<span class="label">{row["control"]["name"]}</span>' in folder.page.read_text()


def test_a_control_that_has_no_score_is_said_to_be_missing(tmp_path):
    summary, said, _ = reported(tmp_path, 80, None)
    assert summary["ranking"][0]["control"] is None
    assert "No control of base has finished" in said
