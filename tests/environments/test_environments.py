import asyncio
import re
from collections import Counter
from itertools import islice

import pytest

from orchestrator.environments.arithmetic import ArithmeticConfig
from orchestrator.environments.base import task_stream
from orchestrator.environments.dataset import DatasetConfig
from orchestrator.errors import InputError
from orchestrator.records import Attempt, Turn
from tests.graders.building import build_environment
from tests.project import write_lines

EXACT = [{"kind": "exact"}]


@pytest.fixture
def dataset(tmp_path):
    def build(rows, **settings):
        file = write_lines(tmp_path / "train.jsonl", rows)
        config = DatasetConfig(kind="dataset", train=str(file), graders=EXACT, **settings)
        return build_environment(config)

    return build


def numbered(count):
    return [{"prompt": f"q{n}", "answer": n} for n in range(count)]


def arithmetic(**settings):
    return build_environment(ArithmeticConfig(kind="arithmetic", graders=EXACT, **settings))


@pytest.mark.parametrize("kind", ["dataset", "arithmetic"])
@pytest.mark.parametrize("right", [True, False])
def test_a_session_opens_advances_grades_and_closes(kind, right, dataset):
    environment = dataset(numbered(4)) if kind == "dataset" else arithmetic()
    task = environment.train_tasks[0]
    reply = str(task.row["answer"]) if right else "wrong"

    async def play():
        session = environment.open(task, group_seed=0, seed=0)
        opening = await session.prepare()
        assert opening == environment.check_task(task)
        assert (await session.advance(Turn(reply, 1, "stop", 0))).done
        await session.close()
        return await environment.graders.grade(task, Attempt(reply))

    assert asyncio.run(play()).reward == right


def test_held_out_prompts_are_never_trained_on_even_if_repeated(dataset):
    environment = dataset(numbered(50) * 3, held_out=20)
    held_out = [task.row["prompt"] for task in environment.eval_tasks]
    assert len(set(held_out)) == len(held_out) == 20
    assert len(environment.train_tasks) == 90
    assert not set(held_out) & {task.row["prompt"] for task in environment.train_tasks}


@pytest.mark.parametrize(("rows", "held_out", "expected"), [(50, 5, 5), (2, None, 1), (10, 99, 5)])
def test_how_many_are_held_out(dataset, rows, held_out, expected):
    assert len(dataset(numbered(rows), held_out=held_out).eval_tasks) == expected


@pytest.mark.parametrize(("ids", "expected"), [("ab", "[ab]"), ("aa", "train-[0-9a-f]{12}")])
def test_rows_keep_their_own_ids_if_those_are_distinct(dataset, ids, expected):
    environment = dataset([row | {"id": id_} for row, id_ in zip(numbered(2), ids, strict=True)])
    found = {task.id for task in (*environment.train_tasks, *environment.eval_tasks)}
    assert [bool(re.fullmatch(expected, each)) for each in found] == [True, True]


def test_a_rows_text_is_never_read_as_a_template(dataset):
    rows = [{"order": {"items": f"{{{{ 7 * {n} }}}} <b>"}, "answer": 1} for n in (7, 8)]
    environment = dataset(rows, prompt="Q: {{ order.items }}\n", system="Be {{ answer }}")
    system, user = environment.check_task(environment.train_tasks[0]).messages
    assert system == {"role": "system", "content": "Be 1"}
    assert re.fullmatch(r"Q: \{\{ 7 \* \d }} <b>\n", user["content"])


@pytest.mark.parametrize(
    ("line", "prompt", "message"),
    [
        ('{"prompt": "a",}', None, "not valid JSON"),
        ('[{"prompt": "a"}]', None, "JSON array"),
        ('"a"', None, "not a JSON object"),
        ('{"prompt": null}', None, "the prompt is empty"),
        ('{"prompt": null}', "{{ prompt }}", "is null"),
        ('{"prompt": 5}', None, "must be text"),
        ('{"q": {"text": "a"}}', None, "no column `messages` or `prompt`.*`q.text`"),
        ('{"q": "a"}', "{{ prompt }}", "'prompt' is undefined; the row has `q`"),
        ('{"messages": [{"role": "assistant", "content": "4"}]}', None, "gives the answer away"),
        ('{"a":' * 70 + "1" + "}" * 70, None, "at most 64 levels"),
        ('{"a":' * 7000 + "1" + "}" * 7000, None, "at most 64 levels"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_refused_with_its_file_and_line(tmp_path, line, prompt, message):
    file = tmp_path / "data.jsonl"
    file.write_text('{"prompt": "fine"}\n\n' + line)
    config = DatasetConfig(kind="dataset", train=str(file), prompt=prompt, graders=EXACT)
    with pytest.raises(InputError, match=f"data.jsonl:3: .*{message}"):
        build_environment(config)


def test_arithmetic_answers_are_right_and_no_calculation_is_in_both_splits():
    environment = arithmetic(operations=["add", "subtract", "multiply"], max_operand=20)
    calculations = []
    for task in (*environment.train_tasks, *environment.eval_tasks):
        question = task.row["question"]
        a, b = map(int, re.findall(r"\d+", question))
        sign, value = (
            ("+", a + b)
            if "more" in question
            else ("-", a - b)
            if "away" in question
            else ("*", a * b)
        )
        assert int(task.row["answer"]) == value >= 0
        calculations.append((sign, min(a, b), max(a, b)))
    assert len(set(calculations)) == len(calculations) > 500


def test_each_epoch_holds_every_task_once_in_a_seeded_order(dataset):
    environment = dataset(numbered(11), held_out=1)

    def ids(seed):
        return [task.id for _, task in islice(task_stream([environment], [1], seed), 20)]

    assert len(set(ids(0)[:10])) == len(set(ids(0)[10:])) == 10
    assert ids(0)[:10] != ids(0)[10:]
    assert ids(0) == ids(0) != ids(1)


def test_environments_mix_by_weight(dataset):
    stream = task_stream([dataset(numbered(4)), arithmetic()], [1, 3], seed=0)
    assert Counter(each.name for each, _ in islice(stream, 8)) == {"dataset": 2, "arithmetic": 6}


def test_arithmetic_has_only_the_operations_and_numbers_asked_for():
    environment = arithmetic(operations=["multiply"], max_operand=6)
    assert {task.id for task in (*environment.train_tasks, *environment.eval_tasks)} == {
        f"multiply-{a}-{b}" for a in range(2, 7) for b in range(2, a + 1)
    }
