import csv
import io
import json

import pytest

from tests.browser import DESKTOP, PHONE, chromium, opened
from tests.project import Project, rlrun, write_lines

HOSTILE = "=1+1 </script><script>alert(1)</script> \x1b[2J [bold]*x*"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_model):
    """Evaluations whose reward is set by the grader's weight."""
    project = Project(tmp_path_factory.mktemp("runs"), tiny_model)
    project.reward(
        "return float(int(task['prompt'][:3]) % 10 < int(__import__('os').environ['SOLVED']))"
    )
    other = write_lines(
        project.folder / "other.jsonl", [{"prompt": f"{n}"} for n in range(500, 540)]
    )

    def run(solved, *overrides):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SOLVED", str(solved))
            return project.run("evaluation.instances=80", *overrides, command=("eval",)).path

    rate, system = "training.learning_rate=0.5", f"environment.system={json.dumps(HOSTILE)}"
    return {
        "base": run(2),
        "base-1": run(2, "seed=1"),
        "good": run(8, rate),
        "good-1": run(8, rate, "seed=1"),
        "same": run(2, system),
        "elsewhere": run(2, f"environment.eval={other}"),
    }


def compared(runs, *names):
    return json.loads(rlrun("compare", *(runs[name] for name in names), "--json").stdout)[
        "settings"
    ]


def test_seeds_of_one_setting_count_together_against_the_first(runs):
    base, good, same = compared(runs, "base", "good", "base-1", "good-1", "same")
    assert (base["seeds"], good["seeds"], base["difference"]) == ([0, 1], [0, 1], None)
    assert good["difference"]["delta"] == pytest.approx(good["mean"] - base["mean"])
    assert (good["difference"]["verdict"], good["difference"]["caveats"]) == ("better", [])
    assert same["difference"]["verdict"] == "unclear"
    assert good["overrides"] == {"environment.system": None, "training.learning_rate": 0.5}
    assert compared(runs, "good", "base")[1]["difference"]["verdict"] == "worse"


def test_runs_that_differ_only_in_seed_are_compared_one_by_one(runs):
    text = rlrun("compare", runs["base"], runs["base-1"]).stdout
    assert "run-2 is unclear against run-1" in text
    assert "one seed each" in text


def test_means_of_other_tasks_are_not_compared(runs):
    difference = compared(runs, "good", "elsewhere")[1]["difference"]
    assert (difference["verdict"], difference["delta"], difference["ci95"]) == (
        "unclear",
        None,
        None,
    )
    assert (difference["paired"], difference["caveats"]) == (False, ["on other tasks"])
    for form in ("text", "html"):
        said = rlrun("compare", runs["good"], runs["elsewhere"], "--format", form).stdout
        assert "be compared with" in said
        assert "measured on other tasks" in said


@pytest.mark.parametrize("has_ids", [False, True])
def test_the_same_rows_in_another_order_are_compared_and_other_rows_are_not(project, has_ids):
    rows = [{"prompt": f"{n} x", "answer": "x"} | ({"id": n} if has_ids else {}) for n in range(8)]
    paths = []
    for own in (rows, rows[::-1], [row | {"answer": "y"} for row in rows]):
        file = write_lines(project.folder / "eval.jsonl", own)
        overrides = f"environment.eval={file}", "evaluation.instances=8"
        paths.append(project.run(*overrides, command=("eval",)).path)
    _, reordered, edited = json.loads(rlrun("compare", *paths, "--json").stdout)["settings"]
    assert reordered["difference"]["delta"] == 0
    assert edited["difference"]["caveats"] == ["on other tasks"]


def test_one_model_under_a_reward_whose_helper_was_edited_is_not_compared(project):
    (project.folder / "rewards.py").write_text(
        "def score(completion):\n    import bar\n    return bar.VALUE"
    )
    paths = []
    for value in ("0", "1.0"):
        (project.folder / "bar.py").write_text(f"VALUE = {value}")
        paths.append(project.run(command=("eval",)).path)
    assert "run-2 can't be compared with run-1" in rlrun("compare", *paths).stdout


def test_text_stays_text_in_the_terminal_and_in_csv(runs):
    assert "\\x1b[2J [bold]*x*" in rlrun("compare", runs["base"], runs["same"]).stdout
    text = rlrun("compare", runs["good"], runs["same"], "--csv").stdout
    _, row = csv.DictReader(io.StringIO(text))
    assert row["environment.system"].startswith("'=1+1 </script>")
    assert float(row["difference"]) < 0
    assert "\x1b" not in text


def test_what_cannot_be_compared_is_refused(runs):
    assert "only one run" in rlrun("compare", runs["base"], runs["base"]).stderr
    assert (
        "did you mean `dataset`"
        in rlrun("compare", runs["base"], runs["good"], "--on", "datset").stderr
    )


@pytest.mark.slow
def test_the_page_overlays_the_runs_and_keeps_text_as_text(runs, tmp_path):
    names = ("base", "good", "good-1", "same")
    (file := tmp_path / "page.html").write_text(
        rlrun("compare", *map(runs.get, names), "--format", "html").stdout
    )
    with chromium() as browser:
        for size in (DESKTOP, PHONE):
            with opened(browser, file, size) as page:
                assert "=1+1 </script><script>alert(1)</script> \\x1b[2J" in page.inner_text(
                    "table"
                )
                assert "unclear against" in page.inner_text("main")
                assert (page.locator(".trace").count(), page.locator(".key").count()) == (4, 3)
