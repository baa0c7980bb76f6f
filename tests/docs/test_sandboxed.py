"""The manual's examples that run in a sandbox."""

import json

import pytest
import tomli_w

from tests.configs import write
from tests.docs import programs
from tests.docs.pages import example
from tests.project import Project, rlrun, write_lines

PRODUCT = {"entry_point": "f", "canonical_solution": "def f(a, b):\n    return a * b"}
SUM = json.loads(example("reference/graders.md", '"tests"'))


@pytest.mark.parametrize(
    ("grader", "row", "right", "wrong"),
    [
        ({"kind": "io_tests"}, SUM, SUM["solution"], "print(4)"),
        ({"kind": "property"}, PRODUCT | {"generator": programs.GENERATOR}, "def f(a, b):\n    return b * a", "def f(a, b):\n    return a"),
        ({"kind": "script", "script": "check.py"}, {"answer": "3"}, "print(1 + 2)", "print(4)"),
    ],
    ids=["io_tests", "property", "script"],
)  # fmt: skip
def test_a_code_grader_tells_right_from_wrong(grader, row, right, wrong, tmp_path):
    write(tmp_path / "check.py", programs.SCRIPT)
    settings = {"environment": {"kind": "dataset", "graders": [grader]}}
    config = write(tmp_path / "config.toml", tomli_w.dumps(settings))
    rows = write_lines(tmp_path / "rows.jsonl", [row | {"completion": c} for c in (right, wrong)])
    result = rlrun("grade", config, rows)
    assert [json.loads(line)["reward"] for line in result.stdout.splitlines()] == [1, 0]


def test_the_shell_tasks_solution_passes_preflight(tmp_path, talker):
    page, project = "reference/games-and-shell.md", Project(tmp_path, talker)
    row = json.loads(example(page, "task_files"))
    write_lines(tmp_path / "train.jsonl", [row | {"prompt": row["prompt"] + end} for end in "!?"])
    fragment = example(page, 'kind = "shell"')
    project.config = write(tmp_path / "shell.toml", 'extends = "config.toml"\n', fragment)
    run = project.run("evaluation.instances=1", command=("eval",))
    assert run.summary["evaluations"][0]["mean_reward"] == 0
