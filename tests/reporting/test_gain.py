"""Where a change in reward came from."""

import json
import math
import random
import shutil
from dataclasses import replace

import pytest

from orchestrator.records import ToolCall
from orchestrator.reporting.evaluations import evaluation_record, rewards_record
from orchestrator.reporting.summary import summarize
from orchestrator.reporting.writer import rebuild_reports
from tests.project import read_lines, rlrun, write_lines
from tests.reporting.synthetic import FAILS, OUTAGE, SyntheticRun, graded_config, groups_of
from tests.scripted import ScriptedProject


def cut_off(rollout):
    rollout.turns[0].finish_reason = "length"


def empty(rollout):
    rollout.turns[0].text = " "


def malformed(rollout):
    rollout.turns[0].tool_calls = [ToolCall("add", fault="not JSON")]


def unreadable(rollout, grader="math"):
    rollout.grade = replace(rollout.grade, unreadable_components=[grader])


def run_of(path, before, after, faults, weights=None):
    """`faults` has a function that marks an earlier reply, by its task and its sample."""
    if not isinstance(before, dict):
        before, after = {"math": before}, {"math": after}
    weights = weights or dict.fromkeys(before, 1.0)
    run = SyntheticRun(path, settings=graded_config(weights, max_new_tokens=32))
    for step, scores in enumerate((before, after)):
        groups = groups_of(scores, weights)
        for (task, sample), mark in () if step else faults.items():
            mark(groups[task].rollouts[sample])
        record = evaluation_record("sums", run.train(step).steps, groups, 1.0, weights)
        run.folder.results.add_evaluation(record | {"stage": "rl" if step else None}, groups)
    return run.end()


def test_each_task_counts_under_what_was_wrong_with_its_earlier_reply(tmp_path):
    marks = cut_off, cut_off, cut_off, unreadable, empty, malformed
    faults = {(task, 0): mark for task, mark in enumerate(marks)}
    before, after = [0, 0, 1, 0, 0, 0, FAILS, 0.5, 1, 0], [1, 0, 0, 1, 1, 1, 1, 1, 0.5, 0]
    summary = summarize(run_of(tmp_path / "run", before, after, faults).folder)
    expected = {"cut_off": 0.1, "unreadable": 0.4, "wrong": 0.05, "lost": -0.15}
    assert summary["gain_sources"] == pytest.approx(expected)
    assert summary["gain_details"]["tasks"] == {"cut_off": 1, "unreadable": 4, "wrong": 1, "lost": 2}  # fmt: skip
    assert [each["task_id"] for each in summary["gain_details"]["lost_tasks"]] == ["task-2", "task-8"]  # fmt: skip


def test_a_tasks_gain_is_shared_among_the_samples_that_fell_short(tmp_path):
    faults = {(0, 1): cut_off, (0, 2): cut_off}
    run = run_of(tmp_path / "run", [[OUTAGE, 1, 0, 0.5]] * 2, [[1, 1, 1, 1], [0.5] * 4], faults)
    expected = {"cut_off": 1 / 6, "unreadable": 0, "wrong": 1 / 12, "lost": 0}
    assert summarize(run.folder)["gain_sources"] == pytest.approx(expected)


def test_only_the_rise_of_the_grader_that_could_not_read_a_reply_is_unreadable(tmp_path):
    faults = {(task, 0): lambda each: unreadable(each, "form") for task in (0, 1)}
    before, after = {"math": [0, 1], "form": [0, 0]}, {"math": [1, 1], "form": [1, 1]}
    run = run_of(tmp_path / "run", before, after, faults, {"math": 1.0, "form": 0.25})
    expected = {"cut_off": 0, "unreadable": 0.25, "wrong": 0.5, "lost": 0}
    assert summarize(run.folder)["gain_sources"] == pytest.approx(expected)


def test_the_result_shows_a_gain_that_is_only_of_format(tmp_path, shortened):
    before, after = {"math": [0, 1], "form": [0, 0]}, {"math": [0, 1], "form": [1, 1]}
    run = run_of(tmp_path / "formatted", before, after, {}, {"math": 1.0, "form": 0.25})
    line = "The mean scores on sums: math from 0.500 to 0.500, form from 0.000 to 1.000"
    assert all(line in text for text in shown(run))
    assert "The mean scores" not in rlrun("report", shortened.path).stdout


@pytest.mark.parametrize("seed", range(5))
def test_the_sources_sum_to_the_change(tmp_path, seed):
    rng, scores = random.Random(seed), [-2, -0.3, 0, 0, 0.7, 1, 5, FAILS, OUTAGE]
    before, after = (
        {name: [rng.choices(scores, k=3) for _ in range(30)] for name in ("math", "rude")}
        for _ in range(2)
    )
    faults = {(t, rng.randrange(3)): rng.choice([cut_off, empty, unreadable]) for t in range(30)}
    run = run_of(tmp_path / "run", before, after, faults, {"math": 1.0, "rude": -0.5})
    run.folder.update_run(overlap={"sums": ["task-0", "task-1"]})
    summary = summarize(run.folder)
    *gains, lost = summary["gain_sources"].values()
    assert math.fsum([*gains, lost]) == pytest.approx(summary["improvement"]["delta"], abs=1e-12)
    assert min(gains) >= 0 > lost


@pytest.fixture
def shortened(tmp_path):
    """Of 40 tasks, 20 are gained where the reply had been cut off, 2 otherwise, and 1 is lost."""
    faults = {(task, 0): cut_off for task in range(20)}
    return run_of(tmp_path / "run", [0] * 39 + [1], [1] * 22 + [0] * 18, faults)


def shown(run):
    return rlrun("report", run.path).stdout, run.folder.report.read_text().replace("\\", ""), run.folder.page.read_text()  # fmt: skip


def test_the_verdict_says_that_a_gain_came_from_cut_off_replies_and_what_is_lacking(shortened):
    for text in shown(shortened):
        assert "Better on sums (mostly from replies that had been cut off)" in text
        assert "91% of what was gained" in text
        assert "task-39" in text
        assert "+0.500" in text
        assert "rlrun eval RUN/config.toml --set evaluation.max_new_tokens=128" in text
    assert "had been cut off" in rlrun("status", shortened.path).stdout


def test_the_verdict_gives_the_score_with_more_room_until_the_set_is_evaluated_again(shortened):
    results, groups = shortened.folder.results, groups_of({"math": [1] * 18 + [0] * 21 + [1]})
    line = {"set": "sums", "stage": None, "step": 0, "max_new_tokens": 128, "sampled": 20, "cut_off": 2}  # fmt: skip
    results.add_more_room(line | rewards_record(groups), groups)
    for text in shown(shortened):
        assert "(128 tokens a reply), the model at step 0 scores 0.475, with 2 of" in text
        assert "0.550 is a change of +0.075" in text
        assert "rlrun eval" not in text
    results.add_evaluation(results.evaluations()[0], groups)
    assert summarize(shortened.folder)["gain_details"]["more_room"] is None


def test_a_mixed_verdict_says_so_too(tmp_path):
    before, after = {"math": [0] * 40, "polite": [1] * 40}, {"math": [1] * 40, "polite": [0] * 40}
    faults = {(task, 0): cut_off for task in range(40)}
    run = run_of(tmp_path / "run", before, after, faults, {"math": 1, "polite": 0})
    assert "Mixed: sums improved (mostly from replies that had been cut off), but" in shown(run)[0]


def test_a_run_that_will_measure_the_score_with_more_room_gives_no_command(shortened):
    shortened.folder.update_run(status="interrupted")
    for text in shown(shortened):
        assert "has not been measured" in text
        assert "rlrun eval" not in text


def test_a_gain_on_finished_replies_is_not_qualified(tmp_path):
    faults = {(task, 0): cut_off for task in (*range(10), *range(25, 40))}
    summary = summarize(run_of(tmp_path / "run", [0] * 40, [1] * 25 + [0] * 15, faults).folder)
    assert summary["verdict"] == "better"
    assert not summary["verdict_details"]["qualifiers"]
    assert not summary["gain_details"]["needs_more_room"]


def test_an_older_run_is_explained_from_its_rollouts_while_it_has_them(shortened):
    expected, file = summarize(shortened.folder)["gain_sources"], shortened.path / "evaluations.jsonl"  # fmt: skip
    write_lines(file, [{k: v for k, v in e.items() if k != "faults"} for e in read_lines(file)])
    assert summarize(shortened.folder)["gain_sources"] == expected
    assert "some wrong ones may be unreadable" in shown(shortened)[0]
    shutil.rmtree(shortened.path / "rollouts")
    assert rebuild_reports(shortened.folder)["gain_sources"] is None


@pytest.mark.parametrize(
    ("grader", "wrong"),
    [
        pytest.param("{kind='math'}", "It is 99.", marks=pytest.mark.extras),
        ("{kind='regex', pattern='= (\\d+)', answer='answer'}", "= 99"),
        ("{kind='json', answer='answer'}", "99"),
    ],
)
def test_a_grader_tells_an_unreadable_reply_from_a_wrong_one(tmp_path, grader, wrong):
    say = lambda task, _: "No idea." if task else wrong  # noqa: E731
    run = ScriptedProject(tmp_path).evaluate(say, f"environment.graders=[{grader}]", tasks=4)
    saved = run.rollouts("eval")
    assert [bool(each["grade"]["unreadable_components"]) for each in saved] == [False, True, True, True]  # fmt: skip
    assert [each["gold"] for each in saved] == [{"answer": str(n)} for n in range(4)]
    assert json.loads((run.path / "evaluations.jsonl").read_text())["tells_unreadable"]
    (finding,) = run.summary["findings"]
    assert finding["kind"] == "mostly_unreadable"
    assert "75%" in finding["evidence"]


def test_a_penalty_or_a_monitor_that_finds_nothing_calls_no_reply_unreadable(tmp_path):
    others = (f"{{kind='regex', name='r{n}', pattern='sorry', weight={-n}}}" for n in (0, 1))
    graders = f"environment.graders=[{{kind='exact'}}, {', '.join(others)}]"
    run = ScriptedProject(tmp_path).evaluate(lambda *_: "99", graders, tasks=2)
    assert [each["grade"]["unreadable_components"] for each in run.rollouts("eval")] == [[], []]
    assert not run.summary["findings"]
