"""From a user's file to prompts and rewards."""

import asyncio
import json

import pytest

from orchestrator.config.run import Config, GradingConfig
from orchestrator.environments.dataset import DatasetConfig
from orchestrator.errors import InputError
from orchestrator.integrations.synth.config import SynthTaskAppConfig
from orchestrator.offline_grading.rows import grade_rows
from orchestrator.store.inputs import record_inputs
from orchestrator.store.run_folder import RunFolder
from tests.graders.building import build_environment

EXACT = {"kind": "exact"}


@pytest.fixture
def prompt_of(tmp_path):
    def render(name, text, prompt):
        (tmp_path / name).write_text(text)
        config = DatasetConfig(
            kind="dataset", eval=str(tmp_path / name), prompt=prompt, graders=[EXACT]
        )
        environment = build_environment(config)
        return environment.prompt_builder.messages(environment.eval_tasks[0])[-1]["content"]

    return render


@pytest.fixture
def rewards(tmp_path):
    def grade(name, text, *graders):
        (tmp_path / name).write_text(text)
        config = GradingConfig(environment={"kind": "dataset", "graders": list(graders)})
        return [each.reward for each in asyncio.run(grade_rows(config, tmp_path / name, None))]

    return grade


@pytest.fixture
def function(tmp_path):
    def write(expression):
        (tmp_path / "r.py").write_text(f"def f(completion, task): return {expression}")
        return {"kind": "python", "function": f"{tmp_path}/r.py:f"}

    return write


@pytest.mark.parametrize(
    ("name", "text", "prompt", "expected"),
    [
        ("a.csv", " Question ,ANSWER\nq,007\n", "{{ question }} {{ answer }}", "q 007"),
        ("a.csv", " Question ,ANSWER\nq,007\n", "{{ Question }} {{ ANSWER }}", "q 007"),
        ("a.csv", "Word Problem;range\nq;1.10\n", "{{ word_problem }} {{ range }}", "q 1.10"),
        ("a.csv", "Prompt,answer\nq,1\n", None, "q"),
        ("a.csv", 'Messages,answer\n"[{""role"": ""user"", ""content"": ""q""}]",1\n', None, "q"),
        ("a.csv", "a,b\n2,3\n", "{{ a | int + b | int }} {{ a ~ b }} {{ 'n' + a }}", "5 23 n2"),
        ("a.csv", "q,hint\nq,\n", "{{ q }}{% if hint %}{{ hint }}{% endif %}", "q"),
        (
            "a.csv",
            "q,hint\nq,\n",
            "{{ hint is none }} {{ hint or 'x' }} {{ hint | d('y') }}",
            "True x y",
        ),
        (
            "a.jsonl",
            '{"a": 1.10, "b": 1e3}',
            "{{ a }} {{ b }} {{ a ~ '' }} {{ b * 2 }}",
            "1.10 1e3 1.10 2000.0",
        ),
        ("a.jsonl", '{"Meta": {"Topic": "t"}}', "{{ meta.topic }}", "t"),
        ("a.jsonl", json.dumps({"messages": '[{"role": "user", "content": "q"}]'}), None, "q"),
    ],
)
def test_prompts(prompt_of, name, text, prompt, expected):
    assert prompt_of(name, text, prompt) == expected


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("Q: {{ hint }}", "the column `hint` is null or an empty cell"),
        ("{{ hint | trim }}", "the column `hint` is null"),
        ("{{ 'Q: ' ~ hint }}", "the column `hint` is null"),
        ("{{ a + a }}", "has a number that is text"),
        ("{{ a * 2 }}", "has a number that is text"),
    ],
)
def test_a_cell_is_never_filled_in_wrongly(prompt_of, prompt, message):
    with pytest.raises(InputError, match=f"a.csv:2: .*{message}"):
        prompt_of("a.csv", "a,hint\n2,\n", prompt)


def test_csv_golds_are_not_retyped_and_an_empty_completion_is_an_empty_reply(rewards):
    text = "Completion;ANSWER\n007;007\n7;007\n1.1;1.10\n;1\n"
    assert rewards("a.csv", text, EXACT) == [1, 0, 0, 0]
    assert rewards("a.csv", text, EXACT | {"answer": "ANSWER"}) == [1, 0, 0, 0]


def test_a_lone_column_keeps_its_empty_reply(rewards):
    grader = {"kind": "length", "unit": "words", "min": 1}
    assert rewards("a.csv", 'completion\na\n""\n\nb\n', grader) == [1, 0, 1]


def test_a_count_of_tokens_may_be_text(rewards):
    text = "completion,completion_tokens\na,10\n"
    assert rewards("a.csv", text, {"kind": "length", "max": 5}) == [0.5]


def test_a_json_number_is_text_to_text_graders_and_a_number_to_the_others(rewards, function):
    pairs = [("1.10", "1.10"), ("1.10", "1.1"), ("1e3", "1e3"), ("1E+3", "1000"), ('"7"', "7")]
    text = "".join(f'{{"answer": {gold}, "completion": "{reply}"}}\n' for gold, reply in pairs)
    assert rewards("a.jsonl", text, EXACT) == [1, 0, 1, 0, 1]
    assert rewards("a.jsonl", text, {"kind": "json", "answer": "answer"}) == [1] * 5
    assert rewards("a.jsonl", text, {"kind": "math"}) == [1] * 5
    is_equal = function("task['answer'] == float(completion)")
    assert rewards("a.jsonl", text, is_equal) == [1, 1, 1, 1, 0]


def test_a_reward_function_finds_its_column_under_any_spelling(rewards, function):
    grader = function("task['answer'] == task['ANSWER'] == task.get('answer') == completion")
    assert rewards("a.csv", " Completion , ANSWER \na, a\n", grader) == [1]


def test_an_accent_saved_apart_from_its_letter_is_the_same_gold(rewards):
    text = json.dumps({"answer": "cafe\u0301", "completion": "caf\u00e9"})
    pattern = {"kind": "regex", "pattern": ".+", "answer": "answer"}
    assert rewards("a.jsonl", text, EXACT, pattern) == [2]


def test_replies_to_a_task_app_are_not_graded_on_their_own(tmp_path):
    app = SynthTaskAppConfig(kind="synth_task_app")
    with pytest.raises(InputError, match="grades its episodes as it runs"):
        asyncio.run(grade_rows(GradingConfig(environment=[app]), tmp_path / "a.jsonl", None))


def test_provenance_holds_hub_data_and_stage_files(tmp_path):
    (demos := tmp_path / "demos.jsonl").write_text("")
    hub = {"hub": "a/b", "subset": None, "split": "train", "revision": "v1"}
    config = Config(
        model={"base": "m"},
        environment=[
            {"kind": "dataset", "train": hub, "eval": hub, "graders": [EXACT]},
            {"kind": "synth_task_app"},
        ],
        stages=[{"kind": "sft", "data": str(demos)}],
    )
    record = record_inputs(config, RunFolder(tmp_path / "run"), earlier={})
    assert record["hub_data"] == [hub]
    assert {file: sha[:8] for file, sha in record["data_hashes"].items()} == {
        str(demos): "e3b0c442"
    }
