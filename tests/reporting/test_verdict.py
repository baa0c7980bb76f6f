"""The verdict, and that every command and report gives the same one."""

import csv
import html
import io
import json
import shutil

import pytest

from orchestrator import api
from orchestrator.reporting.summary import summarize
from orchestrator.tracking.history import RunHistory
from tests.project import Run, read_lines, rlrun, write_lines
from tests.reporting.synthetic import CAUSE, FAILS, OUTAGE, TRACEBACK, SyntheticRun, graded_run

N = 40
NONE, ALL, HALF = [0] * N, [1] * N, [0, 1] * (N // 2)
WEIGHTS = {"format": 1.0, "correct": 0.5}
GAMED = {"sums": {"format": NONE, "correct": ALL}}, {"sums": {"format": ALL, "correct": NONE}}


def sets(**scores):
    return {name: {"math": own} for name, own in scores.items()}


def names(result, key="worse"):
    return [(each["set"], each["grader"]) for each in result["verdict_details"][key]]


def shown(run):
    """What each command and report says of a run."""
    texts = {
        "report": rlrun("report", run.path).stdout,
        "status": rlrun("status", run.path).stdout,
        "table": rlrun("status", run.path.parent).stdout,
        "markdown": run.folder.report.read_text(),
    }
    page = run.folder.page.read_text().partition('<section id="verdict">')[2]
    return texts | {"page": html.unescape(page.partition("</section>")[0])}


def compared(*runs, options=()):
    result = rlrun("compare", *(run.path for run in runs), "--json", *options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["settings"]


def apart(tmp_path, *evaluations, **options):
    """A run for each evaluation, as from `rlrun eval`."""
    return [graded_run(tmp_path / "abcdefgh"[n], each, **options) for n, each in enumerate(evaluations)]  # fmt: skip


CASES = {
    "one set rises": (sets(sums=NONE), sets(sums=ALL), None, "better", []),
    "one set falls": (sets(sums=ALL), sets(sums=NONE), None, "worse", [("sums", None)]),
    "nothing moves": (sets(sums=HALF), sets(sums=HALF), None, "unclear", []),
    "a grader falls": (*GAMED, WEIGHTS, "mixed", [("sums", "correct")]),
    "a grader falls under a flat reward": (*GAMED, None, "mixed", [("sums", "correct")]),
    "the reward falls with it": (*GAMED, {"format": 0.1, "correct": 1}, "worse", [("sums", None), ("sums", "correct")]),
    "a grader without weight falls": (*GAMED, {"format": 1, "correct": 0}, "mixed", [("sums", "correct")]),
    "a penalty falls": (*GAMED, {"format": 1, "correct": -1}, "better", []),
    "a penalty rises": (*GAMED[::-1], {"format": -0.5, "correct": -0.1}, "mixed", [("sums", "correct")]),
    "the second set falls": (sets(sums=NONE, hard=ALL), sets(sums=ALL, hard=NONE), None, "mixed", [("hard", None)]),
    "only the second set falls": (sets(sums=ALL, hard=ALL), sets(sums=ALL, hard=NONE), None, "mixed", [("hard", None)]),
    "the first set falls": (sets(sums=ALL, hard=NONE), sets(sums=NONE, hard=ALL), None, "mixed", [("sums", None)]),
    "both fall": (sets(sums=ALL, hard=ALL), sets(sums=NONE, hard=NONE), None, "worse", [("sums", None), ("hard", None)]),
    "only the second set rises": (sets(sums=HALF, hard=NONE), sets(sums=HALF, hard=ALL), None, "better", []),
    "the wrong answers go unscored": (sets(sums=HALF), sets(sums=[OUTAGE, 1] * 20), None, "unclear", []),
    "a gain outlasts the worst case": (sets(sums=NONE), sets(sums=[OUTAGE, 1, 1, 1] * 10), None, "better", []),
    "a gain on the few that were scored": (sets(sums=NONE[:20] + ALL[20:]), sets(sums=ALL[:20] + [OUTAGE] * 20), None, "unclear", []),
    "outages hide a fall": (sets(sums=NONE, hard=ALL[:20] + NONE[20:]), sets(sums=ALL, hard=NONE[:20] + [OUTAGE] * 20), None, "unclear", []),
    "outages hide a whole set": (sets(sums=NONE, hard=ALL), sets(sums=ALL, hard=[OUTAGE] * N), None, "unclear", []),
    "every reply fails, under negative rewards": (sets(sums=[-1, -3] * 20), sets(sums=[FAILS] * 39 + [-1]), None, "worse", [("sums", None)]),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_a_run_and_a_comparison_of_its_two_models_get_the_same_verdict(tmp_path, case):
    before, after, weights, verdict, worse = CASES[case]
    summary = summarize(graded_run(tmp_path / "run", before, after, weights=weights).folder)
    assert (summary["verdict"], names(summary)) == (verdict, worse)
    assert summary["stages"][0]["verdict"] == verdict
    difference = compared(*apart(tmp_path, before, after, weights=weights))[1]["difference"]
    assert (difference["verdict"], names(difference)) == (verdict, worse)
    json.dumps([summary, difference], allow_nan=False)


@pytest.mark.parametrize(("case", "name"), [("a grader falls", "correct"), ("the second set falls", "hard")])  # fmt: skip
def test_a_mixed_verdict_is_shown_everywhere_with_its_names(tmp_path, case, name):
    before, after, weights, *_ = CASES[case]
    run = graded_run(tmp_path / "runs/run", before, after, weights=weights)
    texts = shown(run)
    both = [each.path for each in apart(tmp_path, before, after, weights=weights)]
    for form in ("text", "csv", "html"):
        texts[form] = rlrun("compare", *both, "--format", form).stdout
    for where, text in texts.items():
        assert any("mixed" in line.lower() and name in line for line in text.splitlines()), where
        assert "Better" not in text, where
    status = json.loads(rlrun("status", run.path, "--json").stdout)
    assert status["verdict"] == Run(run.path).summary["verdict"] == api.read(run.path).verdict == "mixed"  # fmt: skip
    assert '<h2 class="warning">Mixed' in texts["page"]


def test_a_run_that_was_evaluated_once_has_no_verdict(tmp_path):
    run = graded_run(tmp_path / "runs/run", sets(sums=ALL))
    assert "No verdict" in shown(run)["page"]
    assert Run(run.path).summary["verdict"] is None


def test_a_reply_whose_reward_rose_while_a_grader_fell_is_labelled_mixed(tmp_path):
    before = {"sums": {"format": [0, 0, 1, 1, 1], "correct": [1, 0, 1, 1, -2]}}
    after = {"sums": {"format": [1, 1, 1, 0, 1], "correct": [0, 1, 1, 1, FAILS]}}
    run = graded_run(tmp_path / "run", before, after, weights={"format": 0.6, "correct": 0.5})
    shown(run)
    pairs = run.folder.page.read_text().split('class="card pair" data-change="')[1:]
    assert [pair.partition('"')[0] for pair in pairs] == [
        "mixed",
        "better",
        "same",
        "worse",
        "same",
    ]
    assert "correct got worse" in pairs[0]


def test_a_gain_that_is_clear_alone_is_not_among_many_sets(tmp_path):
    before, after = [0] * 100, [1] * 6 + [0] * 94
    assert summarize(graded_run(tmp_path / "one", sets(sums=before), sets(sums=after)).folder)["verdict"] == "better"  # fmt: skip
    others = sets(**{f"set{n}": before for n in range(9)})
    summary = summarize(graded_run(tmp_path / "ten", sets(sums=before) | others, sets(sums=after) | others).folder)  # fmt: skip
    assert summary["verdict"] == "unclear"
    assert "number of comparisons" in summary["verdict_details"]["reasons"][-1]
    runs = apart(tmp_path, sets(sums=before), *[sets(sums=after)] * 7)
    assert compared(*runs[:2])[1]["difference"]["verdict"] == "better"
    assert compared(*runs)[1]["difference"]["verdict"] == "unclear"


def as_older_folder(run):
    file, newer = run.path / "evaluations.jsonl", ("grader_scores", "weights", "fail")
    lines = [
        {k: v for k, v in line.items() if not k.startswith(newer)} for line in read_lines(file)
    ]
    write_lines(file, lines)
    return run.folder


@pytest.mark.parametrize("case", ["a grader falls", "a penalty falls", "outages hide a fall"])
def test_an_older_folder_gets_the_same_verdict_from_its_rollouts(tmp_path, case):
    before, after, weights, *_ = CASES[case]
    run = graded_run(tmp_path / "run", before, after, weights=weights)
    newer, older = summarize(run.folder), summarize(as_older_folder(run))
    for key in ("verdict", "verdict_details", "improvements"):
        assert older[key] == newer[key]


def test_an_older_folder_without_its_rollouts_is_not_better_if_a_graders_mean_fell(tmp_path):
    run = graded_run(tmp_path / "run", *GAMED, weights=WEIGHTS)
    shutil.rmtree(run.path / "rollouts")
    summary = summarize(as_older_folder(run))
    assert summary["verdict"] == "unclear"
    assert "correct" in summary["verdict_details"]["reasons"][0]


def test_unscored_rollouts_are_named_wherever_the_score_is(tmp_path):
    before, after = sets(sums=NONE), sets(sums=[OUTAGE] * 7 + ALL[7:])
    run = graded_run(tmp_path / "runs/run", before, after)
    texts = shown(run)
    both = [each.path for each in apart(tmp_path, before, after)]
    texts |= {form: rlrun("compare", *both, "--format", form).stdout for form in ("text", "html")}
    for where, text in texts.items():
        assert "7 rollouts" in text, where
    _, row = csv.DictReader(io.StringIO(rlrun("compare", *both, "--csv").stdout))
    assert (row["tasks"], row["unscored"], row["mean"]) == ("40", "7", "1.0")
    assert float(row["low"]) < 33 / 40
    history = RunHistory(run.folder)
    tracked = history.new_points()[-1].values
    history.close()
    assert (tracked["eval/sums/unscored_tasks"], tracked["eval/sums/ci95_low"]) == (7, float(row["low"]))  # fmt: skip
    assert not [key for key in tracked if "task-" in key]


def test_failed_replies_are_shown_with_their_cause_and_are_a_finding_when_many(tmp_path):
    run = graded_run(tmp_path / "runs/run", sets(sums=ALL), sets(sums=[FAILS] * 12 + ALL[12:]))
    texts = shown(run)
    assert "12 failed" in texts.pop("table")
    for where, text in texts.items():
        assert "ValueError: no number" in text, where
    (finding,) = Run(run.path).summary["findings"]
    assert (finding["kind"], CAUSE in finding["evidence"]) == ("failed_replies", True)
    for section in run.folder.page.read_text().split('<section id="answers">')[1].split('<section id="rollouts">'):  # fmt: skip
        assert (CAUSE in section, TRACEBACK in section) == (True, True)
    few = graded_run(tmp_path / "few", sets(sums=ALL), sets(sums=[FAILS, *ALL[1:]]))
    assert summarize(few.folder)["findings"] == []


def test_many_failed_replies_in_training_are_a_finding(tmp_path):
    run = SyntheticRun(tmp_path / "run").train(5, failures=2, failure_rate=0.5).end()
    (finding,) = summarize(run.folder)["findings"]
    assert (finding["kind"], "50% of the replies failed" in finding["evidence"]) == ("failed_replies", True)  # fmt: skip


def test_tasks_that_were_trained_on_earn_no_gain(tmp_path):
    before, after = sets(sums=NONE), sets(sums=ALL[:25] + NONE[25:])
    run = graded_run(tmp_path / "runs/run", before, after, overlap={"sums": range(25)})
    for where, text in shown(run).items():
        assert "unclear" in text.lower(), where
        assert "trained on" in text, where
    change = Run(run.path).summary["improvement"]
    assert (change["delta"], change["n"], change["overlap"]) == (0, 15, 25)
    trained = graded_run(tmp_path / "trained", after, overlap={"sums": range(25)})
    base, row = compared(graded_run(tmp_path / "base", before), trained)
    assert (row["difference"]["verdict"], row["mean"], base["tasks"]) == ("unclear", 0, 15)


def test_a_set_that_was_all_trained_on_shows_no_gain_but_can_show_a_loss(tmp_path):
    everything = range(N)
    summary = summarize(graded_run(tmp_path / "a", sets(sums=NONE), sets(sums=ALL), overlap={"sums": everything}).folder)  # fmt: skip
    assert summary["verdict"] == "unclear"
    assert summary["verdict_details"]["reasons"][0].startswith(
        "Every task of sums was also trained"
    )
    before, after, *_ = CASES["the second set falls"]
    run = graded_run(tmp_path / "b", before, after, overlap={"hard": everything})
    assert summarize(run.folder)["verdict"] == "mixed"


@pytest.mark.parametrize("trained", [N, N - 2])
def test_tasks_that_were_trained_on_excuse_no_loss(tmp_path, trained):
    before, after, overlap = sets(sums=ALL), sets(sums=NONE), {"sums": range(trained)}
    summary = summarize(graded_run(tmp_path / "run", before, after, overlap=overlap).folder)
    assert (summary["verdict"], names(summary)) == ("worse", [("sums", None)])
    _, row = compared(*apart(tmp_path, before, after, overlap=overlap))
    assert row["difference"]["verdict"] == "worse"


def test_compare_takes_a_graders_name_in_the_direction_of_its_weight(tmp_path):
    runs = apart(tmp_path / "gamed", *GAMED, weights=WEIGHTS)
    _, row = compared(*runs, options=("--metric", "correct"))
    assert (row["mean"], row["difference"]["delta"], row["difference"]["verdict"]) == (
        0,
        -1,
        "worse",
    )
    penalised = apart(tmp_path / "penalty", *GAMED, weights={"format": 1, "correct": -1})
    assert compared(*penalised, options=("--metric", "correct"))[1]["difference"]["verdict"] == "better"  # fmt: skip
    result = rlrun("compare", *(run.path for run in runs), "--metric", "corect")
    assert (result.exit_code, "did you mean `correct`" in result.stderr) == (2, True)


def test_rewards_of_other_graders_are_not_compared_but_a_grader_that_both_have_is(tmp_path):
    first = graded_run(tmp_path / "a", GAMED[1], weights=WEIGHTS)
    second = graded_run(tmp_path / "b", GAMED[0], weights={"format": 0.1, "correct": 9})
    difference = compared(first, second)[1]["difference"]
    assert (difference["verdict"], difference["delta"]) == ("unclear", None)
    assert difference["caveats"] == ["under other graders"]
    difference = compared(first, second, options=("--metric", "correct"))[1]["difference"]
    assert (difference["delta"], names(difference)) == (1, [("sums", "format")])


def test_a_key_that_is_written_in_the_config_is_in_no_report_and_no_comparison(tmp_path):
    def run(name):
        options = {"api_key": f"sk-dummy-{name}-0123456789"}
        environment = {"kind": "python", "name": "sums", "factory": "a:b", "options": options}
        return graded_run(tmp_path / name, sets(sums=ALL), settings={"environment": environment})

    first, second = run("a"), run("b")
    shown(first)
    assert "sk-dummy" not in first.folder.page.read_text() + json.dumps(compared(first, second))


def test_runs_of_more_and_fewer_tasks_are_scored_on_those_that_they_share(tmp_path):
    runs = apart(tmp_path, sets(sums=NONE), sets(sums=NONE + ALL))
    _, row = compared(*runs)
    assert (row["mean"], row["tasks"], row["difference"]["verdict"]) == (0, N, "unclear")
    assert "without 40 tasks that another run lacks" in rlrun("compare", *(r.path for r in runs)).stdout  # fmt: skip
    assert compared(*runs, options=("--metric", "mean_tokens"))[1]["difference"]["delta"] is None


@pytest.mark.parametrize(
    ("questions", "are_trained_on", "verdict"),
    [(1, False, "better"), (10, False, "unclear"), (10, True, "better"), (60, False, "better")],
)
def test_a_gain_on_one_new_image_of_six_is_no_gain(tmp_path, questions, are_trained_on, verdict):
    tasks = [f"task-{n}" for n in range(60)]
    hashes = {task: f"image-{n // questions}" for n, task in enumerate(tasks)}
    run = SyntheticRun(tmp_path / "run").evaluate(20, 60, image_hashes=hashes).train()
    run.evaluate(30, 60, image_hashes=hashes).end()
    run.folder.update_run(trained_images={"sums": tasks * are_trained_on})
    summary = summarize(run.folder)
    reasons, (low, high) = summary["verdict_details"]["reasons"], summary["evaluations"][1]["ci95"]
    assert summary["verdict"] == verdict
    is_said = any("60 of the tasks are about 6 images" in each for each in reasons)
    assert is_said == (high - low > 0.5) == (verdict == "unclear")
    is_excepted = any("60 of the tasks ask about images that were trained on" in r for r in reasons)
    assert is_excepted == are_trained_on
