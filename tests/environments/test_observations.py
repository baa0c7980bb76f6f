"""The text that a user's environment shows, and methods that would never be called."""

import pytest

from orchestrator.environments.observations import as_messages
from tests.scripted import ScriptedProject

TEXT = {"type": "text", "text": "Look."}


@pytest.fixture
def scripted(tmp_path):
    return ScriptedProject(tmp_path)


def test_parts_of_text_are_text_and_data_about_images_is_data():
    assert as_messages({"role": "user", "content": [TEXT, TEXT]})[0]["content"] == "Look.\nLook."
    assert as_messages({"type": "image", "size": 3})[0]["content"] == '{"type": "image", "size": 3}'


def own(scripted, members):
    source = f"""
        class Own:
            def __init__(self, task): self.task = task
            def prepare(self): return self.task["prompt"]
            {members}
    """
    return f"environment={{kind='python', factory='{scripted.write('own.py', source)}:Own'}}"


@pytest.mark.parametrize(
    ("called", "misnamed", "meant"),
    [
        ("advance = lambda *_: (None, 0, True)", "reward", "grade(messages)"),
        ("advance = lambda *_: (None, 0, True)", "compute_reward", "grade(messages)"),
        ("grade = lambda *_: 0", "step", "advance(turn)"),
    ],
)
def test_a_method_that_would_never_be_called_is_refused(scripted, called, misnamed, meant):
    members = f"{called}\n            def {misnamed}(self, given): return 1"
    run = scripted.evaluate(lambda *_: "a", own(scripted, members), expect=2)
    assert f"Own.{misnamed} is never called; rlrun calls `{meant}`" in run.result.output


def test_a_method_of_such_a_name_that_the_class_calls_is_left_alone(scripted):
    members = "advance = lambda self, turn: (None, self.reward(), True)\n            def reward(self): return 1"
    run = scripted.evaluate(lambda *_: "a", own(scripted, members))
    assert run.summary["evaluations"][0]["mean_reward"] == 1
