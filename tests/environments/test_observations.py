"""What a user's environment may show a text model, and methods that would never be called."""

import io

import pytest
from PIL import Image

from orchestrator.environments.observations import as_messages
from orchestrator.errors import RunError
from tests.scripted import ScriptedProject

TEXT = {"type": "text", "text": "Look."}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def png():
    Image.new("RGB", (2, 2)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def scripted(tmp_path):
    return ScriptedProject(tmp_path)


@pytest.mark.parametrize(
    "observation",
    [
        [{"role": "user", "content": [TEXT, IMAGE]}],
        [TEXT, {"type": "image", "source": {"data": "AAAA"}}],
        Image.new("RGB", (2, 2)),
        Image.open(io.BytesIO(png())),
        {"score": 3, "screens": [Image.new("L", (2, 2))]},
        {"screen": png()},
        {"screen": IMAGE["image_url"]["url"]},
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_image_is_refused(observation):
    with pytest.raises(RunError, match="models are given text only"):
        as_messages(observation)


def test_parts_of_text_are_text_and_data_about_images_is_data():
    assert as_messages({"role": "user", "content": [TEXT, TEXT]})[0]["content"] == "Look.\nLook."
    assert as_messages({"type": "image", "size": 3})[0]["content"] == '{"type": "image", "size": 3}'


def own(scripted, members):
    source = f"""
        from PIL import Image
        class Own:
            def __init__(self, task): self.task = task
            def prepare(self): return self.task["prompt"]
            {members}
    """
    return f"environment={{kind='python', factory='{scripted.write('own.py', source)}:Own'}}"


@pytest.mark.parametrize(
    ("member", "code"), [("advance(self, turn)", 1), ("prepare(self)", 2)], ids=["later", "first"]
)
def test_an_image_stops_the_run_before_the_model_sees_it(scripted, member, code):
    members = (
        f"grade = lambda *_: 1\n            def {member}: return Image.new('L', (1, 1)), 0, False"
    )
    run = scripted.evaluate(lambda *_: "a", own(scripted, members), expect=code)
    assert "gave the model a PIL image" in run.result.output
    assert "PIL" not in str(scripted.server.requests)


def test_a_reply_that_makes_a_tool_give_an_image_is_told_so(scripted):
    tools = scripted.write("tools.py", f"def look(n: int):\n    return n or {png()!r}")
    say = lambda n, rest: "done" if rest else ("look", {"n": n})  # noqa: E731
    run = scripted.evaluate(say, f"environment.tools=['{tools}:look']")
    told = [rollout["messages"][2]["content"] for rollout in run.rollouts("eval")]
    assert ["models are given text only" in each for each in told].count(True) == 1


def test_a_tool_that_gives_only_images_stops_the_run(scripted):
    tools = scripted.write("tools.py", f"def look():\n    return [{IMAGE!r}]")
    run = scripted.evaluate(
        lambda *_: ("look", {}), f"environment.tools=['{tools}:look']", expect=1
    )
    assert "a part of type `image_url`" in run.summary["error"]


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
