import random

import pytest

from orchestrator.config.run import Config
from orchestrator.data.fingerprints import Fingerprints
from orchestrator.data.row_dataset import RowDataset
from tests.graders.building import build_environment
from tests.project import write_lines


def numbered(*span):
    return [{"question": f"q{n}", "answer": n} for n in range(*span)]


@pytest.fixture
def build(tmp_path):
    def built(rows, **settings):
        train = str(write_lines(tmp_path / "train.jsonl", rows))
        usual = {"kind": "dataset", "train": train, "prompt": "{{ question }}"}
        environment = usual | {"graders": [{"kind": "exact"}]} | settings
        return build_environment(
            Config(model={"base": "m"}, environment=environment).environment[0]
        )

    return built


@pytest.fixture
def held_out(build):
    return lambda *rows, **keys: [task.row["question"] for task in build(*rows, **keys).eval_tasks]


@pytest.mark.parametrize("size", [None, 0.3])
def test_under_a_share_no_edit_moves_another_row(held_out, size):
    rng, rows = random.Random(0), numbered(400)
    everything = set(held_out(rows, held_out=size))
    assert len(everything) == pytest.approx(400 * (size or 0.1), rel=0.25)
    for _ in range(20):
        some = rng.choices(rows, k=rng.randrange(100, 400))
        present = {row["question"] for row in some}
        assert set(held_out(some, held_out=size)) == everything & present


def test_under_a_count_no_order_or_new_row_holds_out_a_training_row(held_out):
    rng, rows = random.Random(0), numbered(60)
    first = held_out(rows, held_out=12)
    assert held_out(rng.sample(rows, 60), held_out=12) == first
    assert held_out(rows, held_out=20)[:12] == first
    for count in (1, 5, 50):
        later = held_out(rows + numbered(60, 60 + count), held_out=12)
        assert len(later) == 12
        assert {each for each in later if int(each[1:]) < 60} <= set(first)


def test_golds_further_columns_and_the_templates_wording_move_no_row(held_out):
    edited = [row | {"answer": "7", "level": 2} for row in numbered(80)]
    assert held_out(edited, prompt="Q: {{ question }}", system="Hm.") == held_out(numbered(80))


@pytest.mark.parametrize("size", [None, 0.01, 0.5, 1, 99])
def test_neither_side_of_a_small_file_is_empty(build, size):
    for start in range(30):
        environment = build(numbered(start, start + 2 + start % 3), held_out=size)
        assert environment.train_tasks
        assert environment.eval_tasks


def test_different_values_that_give_one_prompt_stay_on_one_side(build):
    rows = numbered(40) + [row | {"question": row["question"].upper()} for row in numbered(40)]
    environment = build(rows, prompt="{{ question | lower }}", held_out=10)
    assert (len(environment.train_tasks), len(environment.eval_tasks)) == (60, 10)


def test_an_id_names_the_same_row_in_any_order_and_repeats_get_their_own(build, tmp_path):
    def by_id(rows):
        tasks = build(rows, eval=str(tmp_path / "train.jsonl")).eval_tasks
        return {task.id: task.row for task in tasks}

    rows = [*numbered(9), *numbered(2), *numbered(1), {"question": "q0", "answer": "other"}]
    assert len(by_id(rows)) == len(rows)
    assert by_id(rows).items() <= by_id(numbered(20, 25) + rows[::-1]).items()


def test_the_validation_rows_of_fine_tuning_follow_their_content(tmp_path):
    def validation(numbers):
        reply = {"role": "assistant", "content": "a"}
        rows = [{"messages": [{"role": "user", "content": f"q{n}"}, reply]} for n in numbers]
        stage = {"kind": "sft", "data": str(write_lines(tmp_path / "sft.jsonl", rows))}
        config = Config(model={"base": "m"}, stages=[stage])
        tasks = RowDataset(config.stages[0]).validation
        return {int(task.row["messages"][0]["content"][1:]) for task in tasks}

    assert 10 <= len(first := validation(range(400))) <= 30
    assert {n for n in validation(range(500, -1, -1)) if n < 400} == first
    assert (len(validation(range(19))), len(validation(range(6000)))) == (0, 200)


def test_an_id_is_the_same_however_the_file_was_saved(build, tmp_path):
    rows = [{"question": f"café {n}", "answer": n} for n in range(20)]
    saved = tmp_path / "saved.csv"
    lines = [f"{n};cafe\N{COMBINING ACUTE ACCENT} {n} \r\n" for n in range(20)]
    saved.write_text("".join(["Answer;Question\r\n", *lines]), encoding="utf-8-sig", newline="")
    clean, resaved = build(rows), build([], train=str(saved))
    assert [task.id for task in resaved.eval_tasks] == [task.id for task in clean.eval_tasks]


def test_a_long_template_adds_little_to_the_record_of_the_rows(build):
    system = " ".join(f"This is rule {n}." for n in range(40))
    rows = build(numbered(1000), system=system).train_tasks.store.fingerprints
    saved = rows.to_bytes()
    assert len(saved) < 80 * len(rows)
    assert list(Fingerprints.from_bytes(saved)) == list(rows)
    with pytest.raises(ValueError, match="truncated"):
        Fingerprints.from_bytes(saved[:-8])


@pytest.mark.parametrize("column", ["ID", "Task_ID"])
def test_rows_that_differ_only_in_an_id_that_the_prompt_shows_are_split_apart(build, column):
    def held_out(name):
        rows = [{name: n, "answer": n % 2} for n in range(100)]
        tasks = build(rows, prompt=f"Is {{{{ {name} }}}} odd?").eval_tasks
        return [task.row[name] for task in tasks]

    assert held_out(column) == held_out("number")
