"""What is wrong with a shell task is told without opening a sandbox."""

import csv
import json

import pytest

from orchestrator.environments.shell.config import ShellConfig
from orchestrator.errors import InputError
from tests.configs import faults, write
from tests.graders.building import build_environment
from tests.project import write_lines

GOOD = {"prompt": "do it", "verify": "test -e out", "outputs": ["out"]}
CONFIG = """
    [model]
    base = "org/model"
    [environment]
    kind = "shell"
    eval = "tasks.jsonl"
"""


def errors(folder, rows, *overrides):
    write_lines(folder / "tasks.jsonl", rows)
    found = faults(write(folder / "config.toml", CONFIG), *overrides)
    return [fault for fault in found if fault["severity"] == "error"]


def environment_of(path, **settings):
    return build_environment(ShellConfig(kind="shell", **{"eval": str(path)} | settings))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"task_files": {"/etc/motd": ""}}, "`task_files`, '/etc/motd': must stay in the working"),
        ({"verifier_files": {"a/../../b": ""}}, "`verifier_files`, 'a/../../b': must stay"),
        ({"outputs": ["../out"]}, "`outputs`, '../out': must stay"),
        ({"outputs": ["src/"]}, "write it without a `/` at its end"),
        ({"outputs": ["pkg/{a,b}.py"]}, "has braces, which are not expanded"),
        ({"outputs": ["../*"]}, "must stay"),
        ({"outputs": ["src/**.py"]}, "as in `src/**/*.py`"),
        ({"fail_to_pass": ["/tests/a.py::b"]}, "must start with a path in the working folder"),
        ({"FAIL_TO_PASS": '["a.py", 1]'}, "`fail_to_pass`, 1: Input should be a valid string"),
        ({"pass_to_pass": ["a.py"]}, "`pass_to_pass` earns nothing by itself"),
        ({"fail_to_pass": "a.py", "pass_to_pass": "a.py"}, "'a.py' is in `fail_to_pass` and in"),
        ({"fail_to_pass": "a.py", "verify": ["a", "b"]}, "`verify` is one command"),
        ({"outputs": ["a\0"]}, "holds a NUL"),
        ({"outputs": ["a" * 256]}, "longer than 255 bytes"),
        ({"outputs": "out"}, "`outputs`: Input should be a valid list"),
        ({"task_files": ["a"]}, "`task_files`: Input should be a valid dictionary"),
        ({"task_files": {"a": 1}}, "`task_files`, 'a': Input should be a valid string"),
        ({"task_files": {"a": "x" * (10 * 2**20 + 1)}}, "more than 10 MiB"),
        ({"task_files": {str(n): "" for n in range(257)}}, "at most 256"),
        ({"task_files": {"a": "", "a/b": ""}}, "'a' is both a file and a folder"),
        ({"verifier_files": {"./out": ""}}, "two files have the path 'out'"),
        ({"verify": None}, "nothing verifies the task"),
        ({"verify": ["true", " "]}, "is empty"),
        ({"verify": True}, "`verify`: Input should be"),
        ({"setup": "x" * 70_000}, "`setup`: is longer than 65,536 bytes"),
        ({"timeout_s": 0}, "`timeout_s`: Input should be greater than 0"),
        ({"image": "--privileged"}, "`image`: String should match"),
        ({"verifier_image": "python"}, "`verifier_image` needs sandbox.backend"),
        ({"repository": "--upload-pack=x"}, "`repository`: is neither a path nor a git URL"),
        ({"repository": "ext::sh -c x"}, "`repository`: is neither a path nor a git URL"),
        ({"repository": "ftp://localhost/a"}, "`repository`: is not a URL that rlrun fetches"),
        ({"repository": "ssh://-oProxyCommand=x/a"}, "is not a URL that rlrun fetches"),
        ({"repository": "https://u:a/b@localhost/a"}, "write that as `%2F`"),
        ({"repository": "a", "commit": "--all"}, "`commit`: is not the name of a commit"),
        ({"repository": "a", "commit": 1234567}, "`commit`: Input should be a valid string"),
        ({"requirements": {"a": "1"}}, "`requirements`"),
        ({"editable": ["../a"]}, "`editable`, '../a': must stay"),
        ({"prompt": ""}, "the prompt is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_validate_and_a_launch_name_the_line(tmp_path, row, message):
    (fault,) = errors(tmp_path, [GOOD, GOOD | row])
    assert (fault["file"].endswith("tasks.jsonl"), fault["line"]) == (True, 2)
    assert message in fault["message"]
    environment = environment_of(tmp_path / "tasks.jsonl")
    with pytest.raises(InputError) as raised:
        environment.check_task(environment.eval_tasks[1])
    assert str(raised.value).endswith(f"tasks.jsonl:2: {fault['message']}")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("prompt='{{ task'", "prompt"),
        ("system='{{ promt }}'", "did you mean `prompt`?"),
        ("image=python", "needs sandbox.backend"),
        ("outputs=['/out']", "must stay in the working folder"),
        ("verifier_files=['check.py']", "there is no file"),
    ],
)
def test_validate_finds_the_configs_faults(tmp_path, setting, message):
    (fault,) = errors(tmp_path, [GOOD], f"environment.{setting}")
    assert setting.partition("=")[0] in fault["key"]
    assert message in fault["message"]


def test_a_login_in_the_configs_repository_is_refused_and_not_shown(tmp_path):
    found = errors(tmp_path, [GOOD], "environment.repository='https://u:canary-8127@localhost/a'")
    assert any("holds a login" in fault["message"] for fault in found)
    assert "canary-8127" not in str(found)


def test_images_suit_a_container(tmp_path):
    overrides = "sandbox.backend=container", "sandbox.image=base", "environment.image=other"
    assert errors(tmp_path, [GOOD | {"image": "quay.io/org/name:1.0"}], *overrides) == []


def test_a_row_replaces_the_configs_defaults_unless_its_cell_is_empty(tmp_path):
    own = {"verify": "[ -e a ]", "outputs": ["a"], "timeout_s": 2, "task_files": {"a": "1"}}
    with (path := tmp_path / "tasks.csv").open("w") as file:
        cells = [each if isinstance(each, str) else json.dumps(each) for each in own.values()]
        csv.writer(file).writerows([["prompt", *own], ["one", *cells], ["two", "", "", "", ""]])
    environment = environment_of(path, verify="true", timeout_s=5)
    assert [
        (read.verify, read.outputs, read.timeout_s, read.task_files)
        for read in map(environment.read_task, environment.eval_tasks)
    ] == [(["[ -e a ]"], ["a"], 2, {"a": "1"}), (["true"], None, 5, {})]


def test_named_tests_as_pandas_and_spreadsheets_write_them(tmp_path):
    text = "prompt,FAIL_TO_PASS,partial_credit\none,\"['a.py::x[1, 2]', 'b.py']\",FALSE\n"
    (path := tmp_path / "tasks.csv").write_text(text)
    environment = environment_of(path)
    read = environment.read_task(environment.eval_tasks[0])
    assert (read.fail_to_pass, read.partial_credit) == (["a.py::x[1, 2]", "b.py"], False)


def test_tasks_with_one_prompt_are_told_apart_by_their_files(tmp_path):
    rows = [GOOD | {"task_files": {"n": str(n)}} for n in range(4)]
    path = write_lines(tmp_path / "tasks.jsonl", rows)
    environment = environment_of(None, eval=None, train=str(path), held_out=2)
    assert (len(environment.train_tasks), len(environment.eval_tasks)) == (2, 2)
    config = write(tmp_path / "config.toml", CONFIG.replace("eval", "train"))
    assert not [fault for fault in faults(config) if "same prompt" in fault["message"]]
