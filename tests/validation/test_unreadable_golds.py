import pytest

from tests.project import rlrun, write_lines

MATH = "environment.graders=[{kind='math'}]"
BAD = {7: "", 20: r"\frac{1}{", 33: None}


def write(project, name, count, bad):
    rows = [{"prompt": f"{n} x", "answer": bad.get(n, n)} for n in range(1, count + 1)]
    return write_lines(project.folder / name, rows)


def numbers(run, split):
    return {int(r["messages"][0]["content"].split()[0]) for r in run.rollouts(split)}


def test_a_few_are_named_and_left_out_and_move_no_other_row(project):
    every_row = ("rollout={prompts_per_step=60, group_size=2, max_new_tokens=1}", MATH)
    write(project, "train.jsonl", 60, {})
    clean = project.run(*every_row, "training.steps=1")
    held_out, trained = (sorted(numbers(clean, split)) for split in ("eval", "train"))
    bad = dict(zip([held_out[0], *trained[:2]], BAD.values(), strict=True))
    file = write(project, "train.jsonl", 60, bad)
    run = project.run(*every_row, "training.steps=1")
    for _ in ("launched", "resumed"):
        assert (numbers(run, "eval"), numbers(run, "train")) == ({*held_out[1:]}, {*trained[2:]})
        assert {row["origin"] for row in run.record["left_out"]} == {f"{file}:{n}" for n in bad}
        run.resume("--set", "training.steps=2")
    assert [run.result.stderr.count(f"train.jsonl:{n} is left out") for n in bad] == [1, 1, 1]


def test_an_evaluation_set_leaves_them_out(project):
    file = write(project, "exam.jsonl", 60, BAD)
    run = project.run(MATH, f"environment.eval={file}", "evaluation.instances=", command=["eval"])
    assert numbers(run, "eval") == set(range(1, 61)) - set(BAD)


@pytest.mark.parametrize(
    ("rows", "empty", "severity"), [(60, 3, "warning"), (60, 4, "error"), (49, 1, "error")]
)
def test_validate_and_a_launch_keep_the_same_limit(project, rows, empty, severity):
    write(project, "train.jsonl", rows, dict.fromkeys(range(1, empty + 1), ""))
    result = rlrun("validate", project.config, "--set", MATH)
    assert f"train.jsonl:1: {severity}" in result.stdout
    assert result.exit_code == 2 * (severity == "error")
    project.run(MATH, expect=result.exit_code)


def test_validate_names_a_gold_that_is_no_answer(project):
    write(project, "train.jsonl", 60, {9: "N/A"})
    result = rlrun("validate", project.config, "--set", MATH)
    assert (result.exit_code, "train.jsonl:9: warning" in result.stdout) == (0, True)


@pytest.mark.parametrize(("rows", "broken"), [(60, 4), (49, 1)])
def test_preflight_refuses_many_or_any_in_a_small_file(project, rows, broken):
    write(project, "train.jsonl", rows, dict.fromkeys(range(1, broken + 1), r"\frac{1}{"))
    run = project.run(MATH, expect=2)
    assert "train.jsonl:1" in run.result.stderr
    assert not run.path.exists()


def test_a_set_that_would_lose_most_of_its_tasks_is_refused(project):
    file = write(project, "exam.jsonl", 60, {1: "", 2: ""})
    run = project.run(MATH, f"environment.eval={file}", "evaluation.instances=3", expect=2)
    assert "most of the tasks" in run.result.stderr
