import logging
import re

import pytest

from orchestrator.config.run import Config
from orchestrator.reporting import findings
from orchestrator.reporting.findings import REMINDER_STEPS, FindingMonitor
from orchestrator.reporting.summary import summarize
from orchestrator.reporting.text import finding_line
from tests.project import Run, read_lines, rlrun, write_lines
from tests.reporting.synthetic import SyntheticRun

SYMPTOMS = {
    "no_signal": ({"no_signal_rate": 1.0}, "rollout.group_size"),
    "entropy_collapse": ({"entropy": 0.01}, "training.learning_rate"),
    "mostly_truncated": ({"truncated_rate": 0.75}, "rollout.max_new_tokens"),
    "logprob_drift": ({"logprob_gap_max": 2.5}, "model.dtype"),
    "grader_errors": ({"errors": 1, "error_rate": 0.25}, "rollout.timeout_s"),
}
# SmolLM2-135M-Instruct on arithmetic after SFT, going from 45 to 72 of 128 held-out tasks.
REAL_RUN = {
    "reward_mean": [.06, .13, .25, .16, .23, .31, .20, .41, .31, .34, .44, .38, .45, .59, .48],
    "entropy": [1.57, 1.0, .82, .73, .73, .63, .31, .42, .28, .34, .28, .19, .17, .14, .09],
    "no_signal_rate": [.5, .5, .5, .5, .38, .25, .63, .38, .88, .38, .5, .63, .38, .25, .38],
    "truncated_rate": [.14, .36, .19, .16, .14, .09, 0, .05, .02, .02, .02, .02, 0, 0, 0],
}  # fmt: skip


@pytest.fixture
def run(tmp_path):
    run = SyntheticRun(tmp_path / "run")
    yield run
    run.folder.lock.release()


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.WARNING, findings.__name__)
    return lambda: [record.getMessage() for record in caplog.records]


def kinds(run):
    return [finding["kind"] for finding in summarize(run.folder)["findings"]]


def watch(run, steps):
    watcher = FindingMonitor(run.folder, "rl")
    for changes in steps:
        watcher.after_step(run.train(**changes).folder.results.metrics()[-1])
    return watcher


def real_steps():
    return [dict(zip(REAL_RUN, step, strict=True)) for step in zip(*REAL_RUN.values(), strict=True)]


def assert_names_real_settings(advice):
    keys = re.findall(r"\b([a-z]+)\.([a-z_]+)", advice)
    assert keys
    for section, key in keys:
        assert key in Config.model_fields[section].annotation.model_fields


@pytest.mark.parametrize("kind", SYMPTOMS)
def test_a_symptom_is_told_live_in_the_summary_and_in_both_reports(run, warnings, kind):
    symptom, setting = SYMPTOMS[kind]
    watch(run, [{}] * 10 + [symptom] * 5)
    printed = rlrun("report", run.end().path).stdout
    (finding,), (warning,) = Run(run.path).summary["findings"], warnings()
    assert (finding["kind"], finding["stage"]) == (kind, "rl")
    assert setting in finding["advice"]
    assert_names_real_settings(finding["advice"])
    assert warning.startswith(finding["title"])
    assert finding_line(finding) in printed
    assert finding["title"] in run.folder.report.read_text()
    assert setting in run.folder.page.read_text()


def test_a_healthy_run_has_no_finding_at_any_step(run, warnings):
    watcher = watch(run.evaluate(45, tasks=128), real_steps())
    run.evaluate(72, tasks=128)
    watcher.after_evaluation()
    assert (kinds(run), warnings()) == ([], [])


def test_training_reward_that_rises_alone_is_a_finding(run, warnings):
    watcher = watch(run.evaluate(45, tasks=128), real_steps())
    run.evaluate(46, tasks=128)
    watcher.after_evaluation()
    (finding,) = summarize(run.folder)["findings"]
    assert finding["kind"] == "held_out_flat"
    assert "rose from 0.166 to 0.468" in finding["evidence"]
    assert_names_real_settings(finding["advice"])
    assert warnings() == [finding_line(finding)]


def test_a_set_too_small_to_show_the_gain_is_no_evidence(run):
    watch(run.evaluate(1, tasks=4), real_steps())
    assert kinds(run.evaluate(1, tasks=4)) == []


def test_noise_in_the_training_reward_is_no_rise(run):
    watch(run.evaluate(45, tasks=128), [{"reward_mean": r} for r in (0, 0.8, 0.1, 0.5, 0.5, 0.5, 0.9, 0.1, 0.8)])  # fmt: skip
    assert kinds(run.evaluate(45, tasks=128)) == []


def test_a_bad_start_that_was_overcome_is_told_only_while_it_lasts(run, warnings):
    watch(run, [{"truncated_rate": 0.9}] * 5 + [{}] * 10)
    assert [line.split(".")[0] for line in warnings()] == ["Mostly truncated"]
    assert kinds(run) == []


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        (0.25, 1.0, ["solved"]),
        (0.25, 0.5, ["no_signal", "entropy_collapse"]),
        (1.0, 1.0, ["no_signal", "entropy_collapse"]),
    ],
)
def test_a_task_that_has_been_learned_is_no_collapse(run, first, last, expected):
    run.train(10, reward_mean=first).train(5, reward_mean=last, entropy=0.01, no_signal_rate=0.94)
    assert kinds(run) == expected


def test_a_solved_stage_reads_its_rollouts_once(run, monkeypatch):
    reads, read = [], run.folder.results.training_rollouts
    monkeypatch.setattr(run.folder.results, "training_rollouts", lambda *step: reads.append(step) or read(*step))  # fmt: skip
    watch(run, [{"reward_mean": 0.25}] * 5 + [{"reward_mean": 1.0}] * 5 + [{"reward_mean": 1.0, "entropy": 0.01}] * 20)  # fmt: skip
    assert len(reads) == 6
    assert kinds(run) == []


def test_entropy_that_was_always_low_has_not_collapsed(run):
    assert kinds(run.train(12, entropy=0.01)) == []


def test_errors_name_their_cause_and_are_not_taken_for_missing_signal(run):
    run.train(5, errors=4, error_rate=1.0, no_signal_rate=1.0, reward_mean=None, entropy=None)
    (finding,) = summarize(run.folder)["findings"]
    assert "20 of 20 rollouts" in finding["evidence"]
    assert "the judge is down" in finding["evidence"]


def test_the_ordinary_gap_of_stale_rollouts_is_no_finding(run):
    run.train(logprob_gap_max=3, logprob_gap_mean=0.1, staleness_max=2)
    assert not summarize(run.folder)["findings"]


def test_drift_of_stale_rollouts_points_at_staleness(run):
    (finding,) = summarize(run.train(logprob_gap_mean=0.8, staleness_max=2).folder)["findings"]
    assert "rollout.max_staleness" in finding["advice"]


@pytest.mark.parametrize("kind", ["no_signal", "grader_errors"])
def test_a_lasting_symptom_is_repeated_only_now_and_then(run, warnings, kind):
    watch(run, [SYMPTOMS[kind][0]] * (2 * REMINDER_STEPS))
    assert len(warnings()) == 2


def no_signal_advice(run, reward, **changes):
    """Gives the advice for steps whose replies all earn this, and are changed in this way."""
    run.train(5, no_signal_rate=1.0, reward_mean=reward)
    file = run.path / "rollouts/train/rl/step-000005.jsonl"
    grade = {"reward": reward} | changes.pop("grade", {})
    write_lines(file, [r | changes | {"grade": r["grade"] | grade} for r in read_lines(file)])
    return summarize(run.folder)["findings"][0]["advice"]


RAISED = {"status": "failed", "traceback": "line 3", "failed_components": ["math"]}


@pytest.mark.parametrize(
    ("reward", "changes", "said", "unsaid"),
    [
        (0.0, {}, "easier tasks", "harder"),
        (1.0, {}, "harder", "easier"),
        (1.0, {"stop_reason": "length"}, "harder", "max_new_tokens"),
        (0.2, {}, "the same part of the reward", "harder"),
        (0.0, {"stop_reason": "length"}, "rollout.max_new_tokens", "harder"),
        (0.0, {"grade": {"unreadable_components": ["math"]}}, "form of the answer", "easier"),
        (0.0, {"grade": RAISED}, "make the grader math return a score", "limit"),
        (0.0, {"grade": RAISED, "stop_reason": "timeout"}, "rollout.timeout_s", "grader"),
    ],
)
def test_the_advice_on_missing_signal_follows_the_replies(run, reward, changes, said, unsaid):
    advice = no_signal_advice(run, reward, **changes)
    assert said in advice
    assert unsaid not in advice


def test_a_reward_of_one_is_not_high_where_the_graders_can_give_more(run):
    assert "harder" not in no_signal_advice(run.evaluate(0, weights={"form": 1, "math": 2}), 1.0)


def test_replies_that_earn_full_reward_when_cut_off_need_no_more_tokens(run):
    run.train(5, truncated_rate=1.0)
    file = run.path / "rollouts/train/rl/step-000005.jsonl"
    write_lines(file, [r | {"stop_reason": "length", "grade": r["grade"] | {"reward": 1}} for r in read_lines(file)])  # fmt: skip
    assert "nothing teaches the model to stop" in summarize(run.folder)["findings"][-1]["advice"]
