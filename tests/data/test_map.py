"""Rows that the user's code makes: through `map`, or as a source of their own."""

import json
import logging
import random
import textwrap

import pytest
import tomli_w

from orchestrator.config.run import Config
from orchestrator.data.computed import ComputedRows, open_rows
from orchestrator.data.row_dataset import RowDataset
from orchestrator.data.sft import sft_messages
from orchestrator.environments.history import SplitHistory
from orchestrator.errors import InputError
from orchestrator.validation.data import computed_row_issues
from tests.project import rlrun, write_lines

ROWS = [{"question": f"What is {n} + 1?", "answer": f"So.\n#### {n + 1}"} for n in range(60)]
PREPARE = """
def row(example):
    return {"prompt": example["question"], "answer": example["answer"].split("#### ")[1]}
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def code(tmp_path):
    def write(source, name="row"):
        (tmp_path / "prepare.py").write_text(textwrap.dedent(source))
        return f"{tmp_path / 'prepare.py'}:{name}"

    return write


@pytest.fixture
def file(tmp_path):
    return lambda rows, name="rows.jsonl": str(write_lines(tmp_path / name, rows))


def mapped(source, function=None):
    return [each.row for each in open_rows(source, map_path=function)]


def settings(train, function, **keys):
    environment = {"kind": "dataset", "train": train, "graders": [{"kind": "exact"}]}
    return {"model": {"base": "org/model"}, "environment": environment | {"map": function} | keys}


def build(train, function, **keys):
    return Config(**settings(train, function, **keys)).environment[0].build(None)


FUNCTIONS = """
import numpy as np

def new_columns(x):
    return {"twice": x["n"] * 2, "q": x["q"].upper()}

def in_place(x):
    x["q"] += "!"
    x["meta"]["tags"].append("b")
    del x["n"]
    return x

def both(x):
    x["extra"] = x.pop("n")
    return {"length": len(x["q"])}

def with_index(x, index):
    return {"index": index, "hinted": x["hint"] is not None}

def with_default(x, suffix="?"):
    return {"q": x["q"] + suffix}

def of_numpy(x):
    return {"half": np.float64(x["n"]) / 2, "range": np.arange(2), "pair": (1, 2)}

async def awaited(x):
    return {"n": -x["n"]}

nothing = lambda x: {}
"""


@pytest.mark.extras
def test_a_function_gives_the_rows_that_datasets_gives(code, file):
    datasets = pytest.importorskip("datasets")
    rows = [{"q": "a", "n": 1, "meta": {"tags": ["a"]}, "hint": "h"}, {"q": "b", "n": 2, "meta": {"tags": ["c"]}}]  # fmt: skip
    exec(FUNCTIONS, defined := {})
    for name in [each for each in defined if callable(defined[each])]:
        theirs = datasets.Dataset.from_list(rows).map(
            defined[name], with_indices=name == "with_index", new_fingerprint=name
        )
        assert mapped(file(rows), code(FUNCTIONS, name)) == theirs.to_list(), name


def test_dropped_rows_are_counted_and_the_rest_keep_their_lines_and_spelling(
    code, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "orchestrator")
    (tmp_path / "rows.jsonl").write_text('{"price": 0}\n\n{"price": 1.10}\n')
    reader = open_rows("rows.jsonl", map_path=code("row = lambda x: x if x['price'] else None"))
    assert [(number, str(row["price"])) for number, _, row in reader] == [(3, "1.10")]
    assert "rows.jsonl: the map `row` dropped 1 of 2 rows" in caplog.text


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return {'a': 1 / x['n']}", r'(?s)rows.jsonl:2: .* ZeroDivisionError.*prepare.py", line 2, in row'),
        ("return x['m']", "rows.jsonl:1: .*KeyError: 'm' .the row has `n`"),
        ("raise SystemExit(3)", "rows.jsonl:1: .*SystemExit"),
        ("return x['n'] > 0", "returned True; it must return a dict"),
        ("x['n'] = 5", "None for every row.*`return row`"),
        ("return {'a': [object()]}", "rows.jsonl:1: .*`a` holds a value of type object"),
        ("return {'a': {1: 2}}", "`a` has the key 1"),
        ("x['a'] = x; return x", "nest at most 64"),
        ("return {'a': 'x' * 17_000_000}", "at most 16,000,000 characters"),
    ],
)  # fmt: skip
def test_a_failure_names_the_row(code, file, body, message):
    with pytest.raises(InputError, match=message):
        mapped(file([{"n": 1}, {"n": 0}]), code(f"def row(x):\n    {body}"))


def test_the_split_is_that_of_a_file_of_the_mapped_rows(code, file):
    twice = [*ROWS, *(row | {"answer": "#### 0"} for row in ROWS)]
    environment = build(file(twice), function := code(PREPARE))
    plain = build(file(mapped(file(twice), function), "plain.jsonl"), None)
    assert [t.row for t in environment.eval_tasks] == [t.row for t in plain.eval_tasks]
    assert [t.row for t in environment.train_tasks] == [t.row for t in plain.train_tasks]


def test_copies_of_a_row_stay_on_one_side_whatever_prompts_they_get(code, file):
    function = code("def row(x, index): return {'prompt': f'{index}. ' + x['question']}")
    environment = build(file(ROWS * 3), function, held_out=10)
    held_out = {task.row["question"] for task in environment.eval_tasks}
    assert len(held_out) == 10
    assert held_out.isdisjoint(task.row["question"] for task in environment.train_tasks)


def test_a_shuffle_is_the_same_every_time_and_leaves_the_generator_alone(code, file):
    function = code("import random\ndef row(x): return {'pick': random.random()}")
    state, first = random.getstate(), mapped(file(ROWS), function)
    assert random.getstate() == state
    random.random()
    assert mapped(file(ROWS), function) == first
    assert len({row["pick"] for row in first}) == len(ROWS)


def test_what_the_map_writes_wins_over_the_files_columns(code, file):
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    rows = file([{"messages": messages, "instruction": "i", "output": "o"}])
    function = code("def row(x): return {'prompt': x['messages'][:1], 'completion': 'b'}")
    environment = build(None, function, eval=rows)
    assert environment.initial_observation(environment.eval_tasks[0]).messages == messages[:1]
    stage = {"kind": "sft", "data": rows, "validation_data": rows, "map": function}
    dataset = RowDataset(Config(model={"base": "m"}, stages=[stage]).stages[0])
    assert [sft_messages(own[0])[1]["content"] for own in (dataset.train, dataset.validation)] == ["b", "b"]  # fmt: skip


def test_validate_and_plan_run_nothing_and_say_so(code, file, tmp_path):
    function = code("raise SystemExit('imported')\n" + PREPARE)
    config = settings(file(ROWS), function)
    config["evaluation"] = {"sets": [{"name": "more", "data": function}]}
    (tmp_path / "c.toml").write_text(tomli_w.dumps(config))
    result = rlrun("validate", "c.toml", "--strict")
    assert result.exit_code == 0, result.output
    assert "skipped the columns, the split and the overlap of rows.jsonl" in result.output
    assert "skipped the rows of prepare.py:row" in result.output
    assert rlrun("plan", "c.toml").exit_code == 0

    (tmp_path / "rows.jsonl").write_text("{broken\n")
    output = rlrun("validate", "c.toml", "--set", "environment.map=./prepare.py:rwo").output
    assert "rows.jsonl:1: error" in output
    assert "did you mean `row`?" in output


def skipped_issues(config):
    with ComputedRows({}, "").shared():
        return computed_row_issues(Config(**config), SplitHistory(), trains=True)


def test_the_checks_that_were_skipped_see_the_mapped_rows(code, file):
    config = settings(file(ROWS), code(PREPARE))
    assert skipped_issues(config) == []
    issue, _ = skipped_issues(settings(file(ROWS), code(PREPARE), prompt="{prompt}"))
    assert "`{prompt}` stays as it is" in issue.message

    # One set inherits the map, and the other has the mapped columns already.
    ready = file([{"prompt": row["question"], "answer": "1"} for row in ROWS], "ready.jsonl")
    sets = [{"name": "raw", "data": file(ROWS, "raw.jsonl")}, {"name": "ready", "data": ready, "map": False}]  # fmt: skip
    overlaps = skipped_issues(config | {"evaluation": {"sets": sets}})
    assert [each.key for each in overlaps] == ["evaluation.sets.0.data", "evaluation.sets.1.data"]
    assert all("also trained on" in each.message for each in overlaps)


def test_a_map_that_leaves_the_reply_alone_does_not_hide_that_it_is_bad(code, file):
    function = code("def row(x): return {'prompt': 'Answer: ' + x['prompt']}")

    def issues(**columns):
        rows = file([{"prompt": "q", "label": False, **columns}])
        stage = {"kind": "sft", "data": rows, "map": function}
        found = skipped_issues({"model": {"base": "m"}, "stages": [stage]})
        return [each.severity for each in found if "the reply is bad" in each.message]

    assert issues(completion="a") == ["error"]
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    assert issues(messages=messages) == ["warning"]


def test_a_held_out_question_is_found_in_another_maps_rows(code, file):
    """The stage learns only each question's second row, and the first one is evaluated."""
    twice = file([*ROWS, *(row | {"second": True} for row in ROWS)])
    solved = "def solved(x): return x['second'] and {'prompt': 'Q: ' + x['question'][::-1], 'completion': 'a'}"
    config = settings(twice, code(PREPARE + solved), held_out=6)
    stage = {"kind": "sft", "data": twice, "map": "./prepare.py:solved", "validation_rows": 0}
    (issue,) = skipped_issues(config | {"stages": [stage]})
    assert issue.message.startswith("6 of 6 evaluation prompts are also trained on")


def test_a_held_out_row_with_an_id_is_found_where_it_is_read_without_the_map(code, file):
    rows = file([row | {"id": n, "prompt": f"{n}?", "completion": "a"} for n, row in enumerate(ROWS)])  # fmt: skip
    function = code("def row(x): return {'prompt': x['question'][::-1]}")
    stage = {"kind": "sft", "data": rows, "validation_rows": 0}
    (issue,) = skipped_issues(settings(rows, function, held_out=6) | {"stages": [stage]})
    assert issue.message.startswith("6 of 6 evaluation prompts are also trained on")


def test_a_map_may_make_the_task_from_the_id_alone(code, file):
    rows = file([{"id": n, "answer": "the same"} for n in range(60)])
    environment = build(rows, code("def row(x): return {'prompt': str(x['id'])}"), held_out=6)
    assert (len(environment.train_tasks), len(environment.eval_tasks)) == (54, 6)


def test_grade_maps_its_rows_and_keeps_their_replies_and_places(code, file, tmp_path):
    source = PREPARE + "def both(x): return row(x) | {'completion': '1'} if x['question'] else None"
    config = settings(file(ROWS), code(source, "both"))
    (tmp_path / "c.toml").write_text(tomli_w.dumps(config))
    replies = [ROWS[0] | {"completion": "7"}, {"completion": "1"}, ROWS[1] | {"completion": "2"}]
    lines = rlrun("grade", "c.toml", file(replies, "replies.jsonl")).stdout.splitlines()
    assert [json.loads(line)["reward"] for line in lines] == [0, None, 1]


SOURCES = """
listed = [{"n": 1}, {"n": None}]
def generated(split="train"):
    yield from listed
def dataset():
    import datasets
    return datasets.Dataset.from_list(listed)
def frame():
    import pandas
    return pandas.DataFrame(listed).convert_dtypes()
def table():
    import pyarrow
    return pyarrow.Table.from_pylist(listed)
splits = {"train": listed, "test": listed}
spent = iter(listed)
texts = ["a"]
empty = []
def broken():
    return 1 / 0
"""


@pytest.mark.parametrize("name", ["listed", "generated", *(pytest.param(each, marks=pytest.mark.extras) for each in ("dataset", "frame", "table"))])  # fmt: skip
def test_python_gives_rows(code, name):
    assert mapped(code(SOURCES, name)) == [{"n": 1}, {"n": None}]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("splits", "`train`, `test`; give the rows of one split"),
        ("spent", "read only once"),
        ("texts", "prepare.py:texts, row 1: a row must be a dict"),
        ("empty", "gives no rows"),
        ("broken", "(?s)ZeroDivisionError.*in broken"),
        ("lisetd", "did you mean `listed`"),
    ],
)
def test_python_that_gives_no_rows_is_refused(code, name, message):
    with pytest.raises(InputError, match=message):
        mapped(code(SOURCES, name))


@pytest.mark.extras
def test_a_run_maps_a_row_once_and_notices_when_the_rows_change(project, code, tmp_path):
    source = f"""
        import json, pathlib
        here = pathlib.Path({str(tmp_path)!r})
        rows = [json.loads(line) for line in (here / "train.jsonl").read_text().splitlines()]
        def row(x):
            with (here / "calls").open("a") as calls:
                calls.write(".")
            return {{"prompt": (here / "prefix").read_text() + x["prompt"]}}
    """
    function = code(source)
    (tmp_path / "prefix").write_text("a")
    rows = function.replace(":row", ":rows")
    run = project.run(
        f"environment.map={function}", f"environment.train={rows}", "training.steps=1"
    )
    assert len((tmp_path / "calls").read_text()) == 200
    assert str(tmp_path / "prepare.py") in run.record["data_hashes"]
    held_out = {each["task_id"] for each in run.rollouts("eval")}
    assert rlrun("regrade", run.path).exit_code == 0
    run.resume("--set", "training.steps=2")

    (tmp_path / "prefix").write_text("b")
    refused = run.resume("--set", "training.steps=3", expect=2)
    assert "through prepare.py:row differ from those that the run last used" in refused.output
    assert "differ from those" in rlrun("regrade", run.path).output
    run.resume("--set", "training.steps=3", "--force")
    latest = [each for each in run.rollouts("eval") if each["step"] == 3]
    assert {each["messages"][0]["content"][0] for each in latest} == {"b"}
    assert {each["task_id"] for each in latest} == held_out
    assert held_out.isdisjoint(each["task_id"] for each in run.rollouts("train"))


@pytest.mark.extras
def test_preflight_refuses_mapped_rows_that_lack_a_column(project, code):
    function = code("def row(x): del x['prompt']; return x")
    output = project.run(f"environment.map={function}", expect=2).result.output
    assert "no row of train.jsonl has a column `messages` or `prompt`" in " ".join(output.split())


@pytest.mark.extras
def test_an_sft_run_resumes_from_the_copy_of_its_map(project, code, tmp_path):
    function = code(
        "def row(x): return {'completion': x['answer']} if x['answer'] == 'x' else None"
    )
    stage = f'stages=[{{kind = "sft", data = "{tmp_path}/train.jsonl", map = "{function}"}}]'
    run = project.run(stage, "training.steps=1")
    assert "the map `row` dropped 100 of 200 rows" in (run.path / "logs/run.log").read_text()
    checksums = run.record["computed_hashes"]
    (tmp_path / "prepare.py").unlink()
    run.resume("--set", "training.steps=2")
    assert (len(run.metrics), run.record["computed_hashes"]) == (2, checksums)
