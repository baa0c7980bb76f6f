"""What `validate` takes for the same task, and what it doesn't."""

import json

import pytest
import tomli_w

from tests.project import rlrun, write_lines

DATASET = {"kind": "dataset", "prompt": "{{ question }}", "graders": [{"kind": "exact"}]}
QUESTION = "Tom has 3 pens. How many are left if he loses 1?"
OTHER = {"question": "Name a colour.", "answer": "red"}


def said(**messages):
    return [{"role": role, "content": text} for role, text in messages.items()]


@pytest.fixture
def write(tmp_path):
    return lambda name, rows: str(write_lines(tmp_path / name, rows))


@pytest.fixture
def validate(tmp_path, write):
    def issues(environment, **sections):
        config = tmp_path / "config.toml"
        config.write_text(
            tomli_w.dumps({"model": {"base": "a/b"}, "environment": environment} | sections)
        )
        result = rlrun("validate", config, "--strict", "--format", "json")
        found = [(each["key"], each["message"]) for each in json.loads(result.stdout)]
        assert result.exit_code == 2 * bool(found)
        return found

    return issues


@pytest.fixture
def after_fine_tuning(validate, write):
    def issues(messages, rows, **settings):
        demos = write("demos.jsonl", [{"messages": [*messages, *said(assistant="2")]}])
        environment = {k: v for k, v in (DATASET | settings).items() if v}
        environment["eval"] = write("exam.jsonl", rows)
        return validate(environment, stages=[{"kind": "sft", "data": demos}])

    return issues


@pytest.mark.parametrize(
    ("messages", "settings"),
    [
        (said(user=QUESTION), {"system": "Be brief."}),
        (said(system="You are a tutor.", user=QUESTION), {}),
        (said(user=QUESTION), {"prompt": "Please solve {{ question }} and box it"}),
        (said(user=f"Question: {QUESTION}\nAnswer:"), {"prompt": "{{ question }} Think."}),
        (said(user=f'Solve "<q>{QUESTION}</q>"'), {}),
        (said(user="Hello", assistant="Hi") + said(user=QUESTION), {}),
    ],
)
def test_a_demonstration_is_found_under_any_system_prompt_or_template(
    after_fine_tuning, messages, settings
):
    rows = [OTHER, {"question": QUESTION, "answer": 2}]
    ((key, message),) = after_fine_tuning(messages, rows, **settings)
    assert key.endswith("eval")
    assert message.startswith("1 of 2 evaluation prompts is also trained on in `stages.0.data`")
    assert "exam.jsonl:2 is demos.jsonl:1" in message


def test_a_demonstration_is_found_in_a_prompt_that_was_saved_with_its_template(after_fine_tuning):
    rows = [{"question": f"Problem: {q}", "answer": 2} for q in (QUESTION, "Name a colour.")]
    assert len(after_fine_tuning(said(user=QUESTION), rows)) == 1


@pytest.mark.parametrize(
    ("messages", "rows", "settings"),
    [
        (said(user="What is 2 + 3 + 4?"), [{"question": "What is 2 + 3"}, OTHER], {}),
        (said(user="Tom has 3 pens. How many has he?"), [{"question": QUESTION}, OTHER], {}),
        (said(user="Double: 12"), [{"n": 12}, {"n": 13}], {"prompt": "Square: {{ n }}"}),
        (
            said(user="Put it in French.\ndog"),
            [{"task": "Put it in French.", "word": word} for word in ("cat", "cow")],
            {"prompt": "{{ task }}\n{{ word }}"},
        ),
        (
            said(user="Think step by step."),
            [{"question": f"What is {n} + 1? Think step by step."} for n in (1, 2)],
            {},
        ),
        (
            said(system="Ann is 9.", user="How old is she?"),
            [{"messages": said(system=f"Ann is {n}.", user="How old is she?")} for n in (7, 8)],
            {"prompt": None},
        ),
    ],
    ids=["a prefix", "a sentence", "a number", "an instruction", "a suffix", "context as system"],
)
def test_rows_that_share_only_a_part_do_not_overlap(after_fine_tuning, messages, rows, settings):
    assert after_fine_tuning(messages, [row | {"answer": 2} for row in rows], **settings) == []


def test_the_same_operands_in_another_order_or_sum_do_not_overlap(validate, write):
    files = {
        "train": write(
            "train.jsonl", [{"a": 2, "b": 3, "answer": -1}, {"a": 4, "b": 1, "answer": 3}]
        ),
        "eval": write("exam.jsonl", [{"a": 3, "b": 2, "answer": 1}, {"a": 2, "b": 2, "answer": 0}]),
    }
    products = write("products.jsonl", [{"a": 2, "b": n, "answer": 2 * n} for n in (3, 4)])
    sets = [{"name": "products", "data": products, "prompt": "{{ a }} * {{ b }}"}]
    environment = DATASET | files | {"prompt": "{{ a }} - {{ b }}"}
    assert validate(environment, evaluation={"sets": sets}) == []


def test_a_set_that_names_the_training_file_is_found_under_another_template(validate, write):
    train = write(
        "train.jsonl", [{"question": f"q{n}", "french": f"f{n}", "answer": 1} for n in range(9)]
    )
    sets = [{"name": "again", "data": train, "prompt": "En français : {{ french }}"}]
    found = validate(DATASET | {"train": train, "held_out": 2}, evaluation={"sets": sets})
    assert [(key, message[:7]) for key, message in found] == [("evaluation.sets.0.data", "7 of 9 ")]


def test_one_stages_set_is_compared_with_another_stages_training(validate, write):
    rows = [{"question": f"q{n}", "answer": 1} for n in range(9)]
    demos = [{"messages": said(user=row["question"], assistant="1")} for row in rows[:3]]
    exam = {"name": "exam", "data": write("exam.jsonl", rows)}
    stages = [
        {"kind": "rl"},
        {"kind": "sft", "data": write("demos.jsonl", demos)},
        {"kind": "evaluate", "evaluation": {"sets": [exam]}},
    ]
    ((key, message),) = validate({"kind": "arithmetic"}, stages=stages)
    assert key == "stages.2.evaluation.sets.0.data"
    assert message.startswith("3 of 9 evaluation prompts are also trained on in `stages.1.data`")


def test_a_file_overlaps_with_its_copy_in_another_format(validate, write, tmp_path):
    (tmp_path / "exam.csv").write_text("Question,id,answer\n7,a,1\n8,b,1\n")
    train = write("train.jsonl", [{"question": n, "answer": 1} for n in (6, 7)])
    sets = [{"name": "exam", "data": "exam.csv", "prompt": "Q{{ question }}"}]
    other = write("other.jsonl", [OTHER])
    ((_, message),) = validate(DATASET | {"train": train, "eval": other}, evaluation={"sets": sets})
    assert "exam.csv:2 is train.jsonl:2" in message
