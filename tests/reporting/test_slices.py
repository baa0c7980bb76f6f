"""Scores by the values of a column, and what they do to the verdict."""

import json

import pytest

from orchestrator.data.fingerprints import prompt_fingerprint
from orchestrator.data.prompts import PromptBuilder
from orchestrator.data.slices import MAX_VALUES, slice_tasks
from orchestrator.environments.arithmetic import ArithmeticConfig
from orchestrator.records import Slice, Task
from orchestrator.reporting.writer import rebuild_reports
from tests.project import rlrun, write_lines
from tests.reporting.synthetic import HOSTILE, OUTAGE, graded_run
from tests.scripted import ScriptedProject


def divided(cells, column="a"):
    tasks = [Task(str(n), {} if cell is ... else {"a": cell}) for n, cell in enumerate(cells)]
    return {each.value: list(map(int, each.tasks)) for each in slice_tasks(tasks, [column])}


@pytest.mark.parametrize(
    ("cells", "slices"),
    [
        (["y", " x ", "y"], {"x": [1], "y": [0, 2]}),
        (["x", None, ..., "", []], {"x": [0], "(missing)": [1, 2, 3, 4]}),
        ([10, 2.0, "2", 0.5], {"0.5": [3], "2": [1, 2], "10": [0]}),
        ([True, False, 0], {"0": [2], "false": [1], "true": [0]}),
        ([["x", "y", "x"], "y"], {"x": [0], "y": [0, 1]}),
        ([..., ...], {}),
    ],
)
def test_tasks_are_divided_by_their_values(cells, slices):
    assert list(divided(cells).items()) == list(slices.items())


def test_a_nested_column_is_found_under_another_spelling():
    assert divided([{"Level": 1}, {"Level": 2}, {}], "a.level") == {"1": [0], "2": [1], "(missing)": [2]}  # fmt: skip


def test_many_numbers_become_ranges():
    found = divided(range(100))
    assert list(found) == ["0 to 19", "20 to 39", "40 to 59", "60 to 79", "80 to 99"]
    assert found["20 to 39"] == list(range(20, 40))


def test_the_rarest_of_many_values_share_a_slice():
    found = divided([f"v{n}" for n in range(100)] * 2 + ["v99"])
    assert len(found) == MAX_VALUES + 1
    assert len(found["v99"]) == 3
    assert sorted(task for own in found.values() for task in own) == list(range(201))


def test_long_values_that_look_alike_stay_apart():
    assert list(divided(["a" * 99 + middle + "a" * 99 for middle in "xy"]).values()) == [[0], [1]]


def test_the_operation_of_a_word_problem_is_no_part_of_its_fingerprint():
    task = next(ArithmeticConfig(kind="arithmetic").generate_tasks())
    assert task.id.startswith(task.row["operation"])
    earlier = Task(task.id, {key: task.row[key] for key in ("question", "answer")})
    builder = PromptBuilder("{{ question }}", None, False)
    assert prompt_fingerprint(task, builder) == prompt_fingerprint(earlier, builder)


def sliced_run(path, *scores, names=("add", "subtract"), **keys):
    """The first 66 tasks are one slice, and the other 62 another."""
    run = graded_run(path, *({"sums": {"math": each}} for each in scores), **keys)
    halves = range(66), range(66, 128)
    slices = [Slice("operation", name, [f"task-{n}" for n in own]) for name, own in zip(names, halves, strict=True)]  # fmt: skip
    run.folder.results.save_slices({"sums": slices if names[0] else []})
    return run


def solved(added, subtracted):
    return [int(n < added) for n in range(66)] + [int(n < subtracted) for n in range(62)]


def test_seven_of_62_falling_to_none_makes_a_gain_mixed(tmp_path):
    run = sliced_run(tmp_path / "run", solved(5, 7), solved(60, 0))
    summary = rebuild_reports(run.folder)
    assert summary["verdict"] == "mixed"
    add, subtract = summary["slices"]
    assert (add["value"], add["n"], add["is_worse"]) == ("add", 66, False)
    assert (subtract["before"], subtract["after"], subtract["is_worse"]) == (7 / 62, 0, True)
    shown = rlrun("report", run.path).stdout, run.folder.report.read_text(), run.folder.page.read_text()  # fmt: skip
    for text in shown:
        assert "Mixed: sums improved, but the slice operation = subtract on sums got worse" in text
        assert "from 0.113 to 0.000" in text
        assert "0.909" in text


@pytest.mark.parametrize(
    ("after", "verdict"), [(solved(60, 4), "better"), (solved(12, 0), "mixed")]
)
def test_only_a_clear_loss_counts_and_it_needs_no_gain(tmp_path, after, verdict):
    assert rebuild_reports(sliced_run(tmp_path / "run", solved(5, 7), after).folder)["verdict"] == verdict  # fmt: skip


def test_of_two_slices_one_is_worse_if_its_interval_is_below_zero(tmp_path):
    after = [*solved(60, 0)[:-1], 1]
    summary = rebuild_reports(sliced_run(tmp_path / "run", solved(5, 7), after).folder)
    assert -0.01 < summary["slices"][1]["ci95"][1] < 0
    assert summary["verdict"] == "mixed"


def test_a_single_judged_slice_is_not_worse_while_its_interval_includes_zero(tmp_path):
    run = sliced_run(tmp_path / "run", solved(5, 6), [*solved(60, 0)[:-1], 1])
    run.folder.results.save_slices({"sums": run.folder.results.slices()["sums"][1:]})
    summary = rebuild_reports(run.folder)
    assert 0 < summary["slices"][0]["ci95"][1] < 0.01
    assert summary["verdict"] == "better"


def test_a_loss_that_does_not_survive_the_correction_is_still_named(tmp_path):
    run = sliced_run(tmp_path / "run", solved(5, 7), [*solved(60, 0)[:-1], 1])
    slices = run.folder.results.slices()["sums"]
    run.folder.results.save_slices({"sums": [*slices, Slice("size", "small", slices[0].tasks[:20])]})  # fmt: skip
    summary = rebuild_reports(run.folder)
    assert summary["verdict"] == "better"
    (reason,) = summary["verdict_details"]["reasons"]
    assert "operation = subtract on sums: from 0.113 to 0.016" in reason


def test_a_slice_that_went_unscored_may_hide_a_loss(tmp_path):
    run = sliced_run(tmp_path / "run", solved(0, 7), [1] * 66 + [OUTAGE] * 62)
    summary = rebuild_reports(run.folder)
    assert summary["verdict"] == "unclear"
    assert "rule out that the slice operation = subtract" in str(summary["verdict_details"])
    assert (summary["slices"][1]["n"], summary["slices"][1]["delta"]) == (62, None)


def test_a_value_stays_text_in_the_reports(tmp_path):
    run = sliced_run(tmp_path / "run", solved(5, 30), solved(60, 0), names=("add", HOSTILE))
    rebuild_reports(run.folder)
    assert "<b id=injected>" not in run.folder.page.read_text() + run.folder.report.read_text()


def test_runs_are_compared_by_the_slices_that_either_has(tmp_path):
    first = sliced_run(tmp_path / "first", solved(5, 20), names=("", ""))
    second = sliced_run(tmp_path / "second", solved(60, 0))
    shown = rlrun("compare", first.path, second.path).stdout
    assert "the slice operation = subtract on sums got worse" in shown
    assert "For the slice operation = add on sums: from 0.076 to 0.909" in shown
    assert "operation = <b>add</b>" in rlrun("compare", first.path, second.path, "--format", "html").stdout  # fmt: skip
    result = json.loads(rlrun("compare", first.path, second.path, "--json").stdout)
    assert [each["is_worse"] for each in result["settings"][1]["difference"]["slices"]] == [False, True]  # fmt: skip


def test_an_evaluation_is_reported_by_slice(tmp_path):
    graders = "environment.graders=[{kind='exact'}]"
    run = ScriptedProject(tmp_path).evaluate(lambda *_: "1", graders, "evaluation.slices=['answer']", tasks=2)  # fmt: skip
    assert [(each["value"], each["after"], each["delta"]) for each in run.summary["slices"]] == [("0", 0, None), ("1", 1, None)]  # fmt: skip
    assert "For the slice answer = 1 on dataset: mean reward 1.000" in run.result.stdout


@pytest.mark.extras
def test_a_resume_adds_slices_to_a_finished_run_without_sampling(project):
    run = project.run("training.steps=1")
    saved = {file: file.stat().st_mtime_ns for file in (run.path / "rollouts").rglob("*.jsonl")}
    refusal = run.resume("--set", "evaluation.slices=['answr']", expect=2).stderr
    assert "no held-out task has a column `answr`; did you mean `answer`?" in refusal
    run.resume("--set", "evaluation.slices=['answer']")
    assert [each["value"] for each in run.summary["slices"]] == ["x", "y"]
    assert sum(each["n"] for each in run.summary["slices"]) == 8
    assert saved == {file: file.stat().st_mtime_ns for file in (run.path / "rollouts").rglob("*.jsonl")}  # fmt: skip


def test_validate_refuses_a_column_that_no_set_has(tmp_path):
    config = ScriptedProject(tmp_path).config
    write_lines(tmp_path / "train.jsonl", [{"prompt": f"{n}", "info": {"level": 1}} for n in range(40)])  # fmt: skip
    base = "model.base='org/model'"
    assert rlrun("validate", config, "--set", base, "--set", "evaluation.slices=['info.level']").exit_code == 0  # fmt: skip
    result = rlrun("validate", config, "--set", base, "--set", "evaluation.slices=['info.levl']")
    assert result.exit_code
    assert "did you mean `info.level`?" in result.output
