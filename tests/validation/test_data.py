import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.config.run import Config
from orchestrator.data.readers import RowReader
from orchestrator.errors import InputError
from orchestrator.validation.data import read_run_data
from tests.graders.building import build_environment
from tests.project import write_lines

EXACT = {"kind": "exact"}

GOLD_KEYS = ("environment.0.graders.0.answer", "environment.0.graders.0.kind")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    return lambda name, rows: write_lines(tmp_path / name, rows).name


def numbered(*span):
    return [{"question": f"q{n}", "answer": n} for n in range(*span)]


def configure(environment=None, **sections):
    dataset = {"kind": "dataset", "prompt": "{{ question }}", "graders": [EXACT]}
    environments = [] if environment is None else [dataset | environment]
    return Config(**{"model": {"base": "m"}, "environment": environments} | sections)


def issues(environment=None, **sections):
    config = configure(environment, **sections)
    return (*stage_data(config).issues, *read_run_data(config, Path("c.toml"), trains=True).issues)


def stage_data(config):
    return read_run_data(config, Path("c.toml"), trains=True).stages[config.resolved_stages[0].name]


@pytest.mark.parametrize("kind", ["dataset", "arithmetic"])
def test_the_counts_are_those_of_a_launch(write, kind):
    config = configure({"train": write("train.jsonl", numbered(50) * 2), "system": "Be brief."})
    if kind == "arithmetic":
        config = configure({"kind": kind})
    found, built = stage_data(config), build_environment(config.environment[0])
    assert found.issues == []
    assert found.rows == {
        "environment.0.train": len(built.train_tasks),
        "environment.0.eval": len(built.eval_tasks),
    }
    openings = [built.check_task(task).messages for task in (*built.train_tasks, *built.eval_tasks)]
    lengths = [sum(len(message["content"]) for message in each) for each in openings]
    # Generated tasks are known from a sample.
    assert 0 <= max(lengths) - found.longest_prompt_characters <= 2 * (kind == "arithmetic")


def test_a_missing_file_and_bad_jinja_are_both_reported(write):
    write("train.jsonl", numbered(2))
    jinja, file = issues({"train": "trian.jsonl", "system": "{{ oops"})
    assert (jinja.key, file.key) == ("environment.0.system", "environment.0.train")
    assert "not valid Jinja" in jinja.message
    assert file.message.endswith("trian.jsonl; did you mean `train.jsonl`?")


def test_a_column_that_no_row_has_is_reported_once_where_it_is_named(write):
    rows = [{"question": "q", "meta": {"gold": 1}}] * 9
    found = issues(
        {
            "train": write("train.jsonl", rows),
            "eval": write("test.jsonl", rows),
            "prompt": "{{ qestion.strip() }} {{ meta.topic }} {{ hint | default('') }}",
            "graders": [{"kind": "length", "max": 3}, EXACT | {"answer": "gold"}],
        }
    )
    assert [(each.key, each.file) for each in found] == [
        ("environment.0.prompt", None),
        ("environment.0.prompt", None),
        ("environment.0.graders.1.answer", None),
    ]
    assert found[0].message.endswith("did you mean `question`?")
    assert "`meta.topic`" in found[1].message
    assert found[2].message == (
        "no row of train.jsonl has a column `gold`, only `question`, `meta`, `meta.gold`; "
        "did you mean `meta.gold`?"
    )
    assert found[2].related == ("environment.0.train", "environment.0.graders.1.kind")


def test_rows_without_a_prompt_point_at_the_key_to_add(write):
    (issue,) = issues({"train": write("train.jsonl", numbered(4)), "prompt": None})
    assert issue.key == "environment.0.prompt"
    assert 'prompt = "{{ column }}"' in issue.message


def test_a_column_that_a_prompt_allows_for_may_be_absent(write):
    prompt = (
        "{{ question }}{% if hint is defined %}{{ hint }}{% endif %}{% if 0 %}{{ x }}{% endif %}"
    )
    assert issues({"train": write("train.jsonl", numbered(4)), "prompt": prompt}) == ()


PROMPT_KEYS = ("environment.0.prompt", "environment.0.system")


@pytest.mark.parametrize(
    ("line", "message", "related"),
    [
        ('{"question": "a",}', "not valid JSON", ()),
        ('{"question": null, "answer": 1}', "`question` is null", PROMPT_KEYS),
        ('{"question": " ", "answer": 1}', "the prompt is empty", PROMPT_KEYS),
        ('{"answer": 1}', "the row has `answer`", PROMPT_KEYS),
        ('{"question": "a", "answer": ""}', "`answer` is empty", GOLD_KEYS),
        ('{"question": "a", "answer": [1]}', "text or a number", GOLD_KEYS),
        ('{"question": "a"}', "no column `answer`", GOLD_KEYS),
    ],
)
def test_validate_and_launch_refuse_the_same_row(tmp_path, line, message, related):
    (file := tmp_path / "test.jsonl").write_text('{"question": "q", "answer": 1}\n\n' + line)
    config = configure({"eval": file.name})
    (issue,) = stage_data(config).issues
    assert (issue.key, issue.file, issue.line) == ("environment.0.eval", str(file), 3)
    assert (issue.severity, issue.related) == ("error", related)
    assert message in issue.message

    def launch():
        environment = build_environment(config.environment[0])
        for task in environment.eval_tasks:
            environment.check_task(task)
            environment.graders.check_task(task)

    with pytest.raises(InputError, match=f"test.jsonl:3: .*{message}"):
        launch()


def test_the_first_errors_are_shown_and_the_rest_counted(write):
    rows = numbered(2) + [{"question": None, "answer": 1}, {"question": "q"}] * 10
    *shown, rest = issues({"train": write("train.jsonl", rows)})
    assert [issue.line for issue in shown] == [3, 4, 5, 6, 7]
    assert rest.message.startswith("15 more errors in train.jsonl")


def test_evaluation_prompts_that_are_trained_on_are_a_warning(write):
    files = {
        "train": write("train.jsonl", numbered(10)),
        "eval": write("test.jsonl", numbered(7, 20)),
    }
    (issue,) = issues(files)
    assert (issue.key, issue.severity) == ("environment.0.eval", "warning")
    assert issue.message.startswith("3 of 13 evaluation prompts are also trained on")
    assert "test.jsonl:1 is train.jsonl:8" in issue.message
    (issue,) = issues(files | {"eval": "train.jsonl"})
    assert "10 of 10" in issue.message


def test_a_prompt_overlaps_however_it_was_saved(write):
    train = write("train.jsonl", [{"question": "un caf\u00e9", "answer": 1}])
    test = write("test.jsonl", [{"question": " un\u00a0cafe\u0301 ", "answer": 1}])
    (issue,) = issues({"train": train, "eval": test})
    assert issue.message.startswith("1 of 1 evaluation prompts is also")


def test_only_the_evaluated_tasks_can_overlap(write):
    files = {
        "train": write("train.jsonl", numbered(5, 9)),
        "eval": write("test.jsonl", numbered(9)),
    }
    assert issues(files, evaluation={"instances": 5}) == ()


@pytest.mark.parametrize(
    ("environment", "evaluation", "key"),
    [
        ({}, {"instances": 8}, "evaluation.instances"),
        ({"held_out": 8}, {}, "environment.0.held_out"),
    ],
)
def test_asking_for_more_tasks_than_there_are_is_a_warning(write, environment, evaluation, key):
    train = {"train": write("train.jsonl", numbered(10))}
    (issue,) = issues(train | environment, evaluation=evaluation)
    assert (issue.key, issue.severity) == (key, "warning")
    assert "set it to 5 or less" in issue.message


def test_one_prompt_can_not_be_split(write):
    found = issues({"train": write("train.jsonl", numbered(1) * 3)})
    (issue,) = (each for each in found if each.severity == "error")
    assert "none can be held out" in issue.message


def test_a_named_set_inherits_from_the_first_environment(write):
    other = write("other.jsonl", [{"problem": "p", "answer": 1}])
    sets = [
        {"name": "a", "data": other},
        {"name": "b", "data": other, "prompt": "{{ problem }}", "instances": 2},
    ]
    config = configure({"train": write("train.jsonl", numbered(4))}, evaluation={"sets": sets})
    found = stage_data(config)
    inherited, too_few = found.issues
    assert inherited.key == "environment.0.prompt"
    assert {"evaluation.sets.0.data", "evaluation.sets.0.prompt"} <= set(inherited.related)
    assert too_few.key == "evaluation.sets.1.instances"
    assert found.rows["evaluation.sets.1.data"] == 1


def test_a_task_app_has_no_data_and_lends_no_graders(write):
    config = Config(
        model={"base": "m"},
        environment={"kind": "synth_task_app"},
        evaluation={"sets": [{"name": "a", "data": write("a.jsonl", [{"prompt": "p"}])}]},
    )
    (issue,) = stage_data(config).issues
    assert (issue.key, issue.message[:22]) == ("evaluation.sets.0", "the set has no graders")


def test_rows_for_fine_tuning_need_messages_with_a_reply(write):
    ask, reply = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    rows = [{"messages": each} for each in ([ask, reply], [ask], "text", [ask, call])] + [{"a": 1}]
    stage = {
        "kind": "sft",
        "data": write("a.jsonl", rows),
        "validation_data": write("b.jsonl", numbered(2)),
    }
    found = stage_data(configure(stages=[stage]))
    assert [(each.key, each.line) for each in found.issues] == [
        ("stages.0.data", 2),
        ("stages.0.data", 3),
        ("stages.0.data", 5),
        ("stages.0.validation_data", None),
    ]
    assert (found.rows["stages.0.data"], found.longest_prompt_characters) == (5, None)


def test_what_can_not_be_checked_is_a_note(tmp_path, monkeypatch):
    (tmp_path / "test.parquet").write_bytes(b"PAR1")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    found = stage_data(
        configure({"train": {"hub": "a/b", "split": "train"}, "eval": "test.parquet"})
    )
    assert [(each.severity, each.message[:7]) for each in found.issues] == [("note", "skipped")] * 2
    assert found.rows == {}


def test_copies_of_a_file_are_read_once_and_a_changed_one_again(write, monkeypatch):
    reads, scan = [], RowReader.scan
    monkeypatch.setattr(RowReader, "scan", lambda reader: reads.append(1) or scan(reader))
    rows = [*numbered(3), {"question": "only in this test"}]
    for name in ("a.jsonl", "b.jsonl"):
        (issue,) = issues({"train": write(name, rows)})
        assert issue.file.endswith(name)
    assert len(reads) == 1
    assert issues({"train": write("a.jsonl", numbered(4))}) == ()


def test_reading_the_data_runs_no_user_code_and_imports_nothing_heavy(
    tmp_path, write, pytestconfig
):
    (tmp_path / "r.py").write_text("raise SystemExit(7)")
    graders = [{"kind": "math"}, {"kind": "python", "function": "r.py:f"}]
    config = configure({"train": write("train.jsonl", numbered(4)), "graders": graders})
    program = f"""
import sys
from pathlib import Path
from orchestrator.config.run import Config
before = set(sys.modules)
from orchestrator.validation.data import read_run_data
config = Config.model_validate_json({config.model_dump_json(exclude_unset=True)!r})
assert read_run_data(config, Path("c.toml"), trains=True).stages["rl"].rows
heavy = {{"asyncio", "regex", "jsonschema", "rich", "torch", "pyarrow", "orchestrator.graders.math.extraction"}}
assert not heavy & (set(sys.modules) - before)
"""
    subprocess.run([sys.executable, "-c", program], cwd=pytestconfig.rootpath, check=True)
