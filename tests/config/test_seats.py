"""What `validate` and `plan` say of an environment with several seats."""

import pytest

from tests.configs import faults, model_folder, plan, write

CONFIG = """
    [model]
    base = "./model"
    [environment]
    kind = "python"
    factory = "./game.py:Game"
"""
TWO = "environment.seats=['a', 'b']"
FUNCTION = "environment.opponent.function=./game.py:move"


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(model_folder(tmp_path / "model") / "model.safetensors", "")
    write(tmp_path / "game.py", "class Game: ...\ndef move(messages): ...\n")
    return write(tmp_path / "config.toml", CONFIG)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["environment.seats=1"], "seats: "),
        (["environment.seats=10000000000"], "64"),
        (["environment.seats=['a', 'a']"], "names `a` twice"),
        ([FUNCTION], "opponent: needs `seats`"),
        ([TWO, "environment.opponent=start"], "self"),
        ([TWO, "environment.opponent.functon=x"], "did you mean `function`"),
        ([TWO, "environment.opponent.function=./gone.py:move"], "opponent.function: "),
        ([TWO, "environment.opponent.model=./gone"], "is not a folder"),
        ([TWO, "environment.opponent.model=stage:sft"], "cannot be a stage's output"),
        ([TWO, "environment.opponent.url=http://localhost/v1"], "is required with `url`"),
        ([TWO, FUNCTION, "environment.opponent.temperature=0.5"], "that a function plays"),
        ([TWO, "environment.opponent.system='{{ oops'"], "opponent.system: "),
        ([TWO, "environment.fixed_seats={B={}}"], "did you mean `b`"),
        ([TWO, "environment.fixed_seats={a={}, b={}}"], "leaves the model no seat"),
        ([TWO, "environment.fixed_seats={a={}}", FUNCTION], "has no seat to take"),
    ],
)
def test_a_mistake_is_named(config, overrides, message):
    errors = [each for each in faults(config, *overrides) if each["severity"] == "error"]
    assert [message in f"{each['key']}: {each['message']}" for each in errors] == [True], errors


def test_the_plan_counts_each_seats_rollouts_and_the_frozen_opponent(config):
    gpu = ("compute.gpu_count=1", "compute.gpu_type=B200")
    alone, against_function, against_itself = (
        plan(config, *gpu, *own) for own in ([], [TWO, FUNCTION], [TWO])
    )
    for key in ("training_rollouts", "evaluation_rollouts"):
        assert against_function[key] == 2 * alone[key]
    one, two, three = (
        each["memory"][0]["parts"] for each in (alone, against_function, against_itself)
    )
    assert two["kv_cache"] > one["kv_cache"]  # a seat is also told the other's replies
    assert three["graders"] - two["graders"] > three["weights"]
