"""The manual's examples that run in a sandbox."""

import json
import subprocess
import sys

import pytest
import tomli_w

from tests.configs import write
from tests.docs import programs
from tests.docs.pages import example
from tests.environments.committing import commit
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
    page, project = "reference/shell.md", Project(tmp_path, talker)
    row = json.loads(example(page, "task_files"))
    write_lines(tmp_path / "train.jsonl", [row | {"prompt": row["prompt"] + end} for end in "!?"])
    fragment = example(page, 'kind = "shell"')
    project.config = write(tmp_path / "shell.toml", 'extends = "config.toml"\n', fragment)
    run = project.run("evaluation.instances=1", command=("eval",))
    assert run.summary["evaluations"][0]["mean_reward"] == 0


@pytest.mark.slow
def test_a_past_fix_becomes_a_task(tmp_path, sandbox_cache):
    project = tmp_path / "project"
    commit(project, {"calc.py": "N = 1\n", "requirements.txt": "# none\n"})
    test = "import calc\ndef test_n(): assert calc.N == 2\n"
    fixes = [commit(project, {"calc.py": "N = 2\n", "tests/test_n.py": test})]
    fixes.append(commit(project, {"calc.py": "N = 3\n", "tests/test_n.py": test.replace("2", "3")}))
    command = [sys.executable, "-c", programs.REPOSITORY_ROWS, "./project", *fixes]
    (tmp_path / "train.jsonl").write_bytes(subprocess.check_output(command, cwd=tmp_path))
    config = write(tmp_path / "config.toml", example("how-to/repository-tasks.md", "[model]"))
    fix = "/shell sed -i 's/2/3/; s/1/2/' calc.py"
    script = write(tmp_path / "script.json", json.dumps([fix, "Done."]))
    played = rlrun("play", config, "--script", script, "--json")
    assert json.loads(played.stdout)["grade"]["reward"] == 1
