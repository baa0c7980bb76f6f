"""When a fall from the best counts as a collapse, and what is then said."""

import json

import pytest

from orchestrator.reporting.collapse import best_first
from orchestrator.reporting.evaluations import by_set, read_evaluations
from orchestrator.reporting.history import stage_histories
from orchestrator.reporting.summary import summarize
from orchestrator.reporting.text import headline
from orchestrator.reporting.verdict import training_verdict
from orchestrator.store import files
from tests.benchmarks.collapse_rates import share_with_alarm
from tests.project import rlrun
from tests.reporting.synthetic import FAILS, OUTAGE, SyntheticRun, graded_run
from tests.ui.folders import Reader


def right(count):
    return [n < count for n in range(100)]


def run_with(path, *scores, kept=(), **options):
    lists = (each if isinstance(each, list) else right(each) for each in scores)
    run = graded_run(path, *({"sums": {"math": each}} for each in lists), **options)
    for step in kept:
        run.folder.checkpoints("rl").path(step).mkdir(parents=True)
    return run.folder


@pytest.mark.parametrize(
    ("scores", "verdict", "best"),
    [
        ((10, 90, 50), "mixed", 1),
        ((10, 90, 90, 10), "unclear", 2),
        ((50, 90, 10), "worse", 1),
        ((90, 50, 10), "worse", 0),
        ((10, 90, [FAILS] * 50 + [1] * 50), "mixed", 1),
        ((10, 90, 87), "better", None),
        ((10, 90, 20, 89), "better", None),
        ((90, 10), "worse", None),
        ((10, 90, [1] * 50 + [OUTAGE] * 50), "better", None),
    ],
)
def test_a_clear_fall_from_the_best_is_never_simply_better(tmp_path, scores, verdict, best):
    summary = summarize(run_with(tmp_path / "run", *scores))
    assert summary["verdict"] == summary["stages"][0]["verdict"] == verdict
    assert (summary["collapse"] or {}).get("best_step") == best
    has_finding = "collapse" in [each["kind"] for each in summary["findings"]]
    assert has_finding == ("collapsed from its best" in headline(summary)) == (best is not None)


def test_a_report_tells_of_a_collapse_once_and_does_not_call_it_no_change(tmp_path):
    folder = run_with(tmp_path / "run", 10, 90, 10, kept=[1])
    rlrun("report", folder.path)
    for page in (folder.report.read_text(), folder.page.read_text()):
        assert page.count("fell from its best") == page.count("rlrun fork") == 1
        assert "No clear change" not in page


def test_more_planned_evaluations_need_more_evidence(tmp_path):
    folder = run_with(tmp_path / "run", 10, 90, 80)
    assert summarize(folder)["collapse"]
    files.write_json(folder.plan, folder.planned() | {"evaluations": 100})
    assert summarize(folder)["collapse"] is None


def test_tasks_that_were_trained_on_neither_pick_the_best_nor_show_a_fall(tmp_path):
    folder = run_with(tmp_path / "run", 10, 90, [0] * 50 + [1] * 41 + [0] * 9, overlap={"sums": range(50)})  # fmt: skip
    assert [each["step"] for each in best_first(read_evaluations(folder))] == [2, 1, 0]
    assert summarize(folder)["collapse"] is None


def test_every_report_names_the_checkpoint_and_has_both_commands_whole(tmp_path):
    settings = {"training": {"learning_rate": 1e-4}, "stages": []}
    folder = run_with(tmp_path / "my_run 1", 10, 90, 50, kept=[1], settings=settings)
    said = rlrun("report", folder.path).stdout
    pages = (said, rlrun("status", folder.path).stdout, Reader(tmp_path)("/run/my_run%201"))
    for page in (*pages, folder.report.read_text(), folder.page.read_text().replace("&#39;", "'")):
        assert "Mixed: sums improved, but sums collapsed from its best at step 1" in page
        assert "checkpoints/rl/step-000001" in page
        assert "optimistic" in page
        assert f"rlrun export '{folder.path}' --step 1" in page
        assert f"rlrun fork '{folder.path}' --step 1 --set training.learning_rate=1e-05" in page
    assert "Held-out reward collapsed" in Reader(tmp_path)("/")
    assert json.loads(folder.summary.read_text())["collapse"]["delta"] == pytest.approx(-0.4)


@pytest.mark.parametrize(
    ("kept", "words", "step"), [([2, 3], "the best that is left is", 2), ([3], "no better one", 0)]
)
def test_a_checkpoint_that_is_gone_is_not_offered(tmp_path, kept, words, step):
    folder = run_with(tmp_path / "run", 10, 90, 80, 50, kept=kept)
    said = rlrun("report", folder.path).stdout
    assert words in said
    assert f"rlrun fork {folder.path} --step {step} " in said
    assert ("rlrun export" in said) == bool(step)


def test_a_setting_is_not_simply_better_if_one_seed_collapsed(tmp_path):
    runs = [run_with(tmp_path / str(n), 10, 90, last) for n, last in enumerate((90, 90, 70))]
    result = training_verdict([by_set(read_evaluations(each)) for each in runs])
    assert result["verdict"] == "mixed"
    assert "It collapsed with 1 of its 3 seeds" in result["verdict_details"]["reasons"]


def test_the_best_by_reward_is_kept_beside_the_best_by_loss_also_after_a_wasted_step(tmp_path):
    run = SyntheticRun(tmp_path / "run").evaluate(4).train(2, validation_loss=2.0)
    run.train(error_rate=1).evaluate(36).train(2, validation_loss=1.0).evaluate(8).end()
    assert stage_histories(run.folder)["rl"].kept_steps == {2, 3, 5}


def test_flat_runs_seldom_raise_an_alarm_and_a_real_fall_does():
    assert share_with_alarm([0.5] * 8, 40, "continuous", runs=150) <= 0.04
    assert share_with_alarm([0.2, 0.8, 0.8, 0.3], 64, "0 or 1", runs=40) >= 0.9
