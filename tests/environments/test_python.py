import asyncio
import functools
import json
import sys
import threading

import pytest

from orchestrator.environments.observations import as_messages, as_step_result
from orchestrator.environments.python import environment as python
from orchestrator.environments.python.config import PythonEnvironmentConfig
from orchestrator.errors import InputError
from orchestrator.plain_data import to_plain_data
from orchestrator.records import Task, Turn

ASKED = {"role": "user", "content": "Hello"}


def test_a_call_that_hangs_does_not_keep_close_from_running(monkeypatch):
    monkeypatch.setattr(python, "CLOSE_WAIT_S", 0.05)
    closed = threading.Event()

    class Hanging:
        def prepare(self):
            return "Hello"

        def advance(self, turn):
            closed.wait(30)

        def close(self):
            closed.set()

    monkeypatch.setattr(sys.modules[__name__], "Hanging", Hanging, raising=False)
    environment = PythonEnvironmentConfig(kind="python", factory=f"{__name__}:Hanging").build(None)

    async def main():
        session = environment.open(environment.train_tasks[0], group_seed=0, seed=0)
        await session.prepare()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.advance(Turn("", 1, "stop", 0)), 0.05)
        await asyncio.wait_for(session.close(), 5)

    asyncio.run(main())
    assert closed.is_set()


def test_an_integer_too_long_for_json_is_rounded():
    outcome = as_step_result((-(10**5000), 0, False, {"value": 25 * 10**5000, "fits": 10**4000}))
    assert outcome.observations[0]["content"] == "-1e+5000"
    assert json.loads(json.dumps(to_plain_data(outcome.info))) == {
        "value": "2.5e+5001",
        "fits": 10**4000,
    }


def test_messages_may_be_a_tuple_and_a_call_needs_no_content():
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
    assert as_messages((ASKED, call)) == [ASKED, call | {"content": ""}]


@pytest.mark.parametrize("fields", [{"role": None}, {"tool_calls": ["f"]}, {"tool_calls": 1}, {"tool_calls": [{"function": "f"}]}])  # fmt: skip
def test_a_message_of_another_shape_is_refused(fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        as_messages([ASKED | fields])


class Shop:
    def prepare(self):
        return "Hello"

    def grade(self, messages):
        return 1

    def look(self, item: str):
        return item


def opening(**members):
    async def main():
        own = python._UserEpisode(type("Mine", (Shop,), members))
        try:
            return await python.PythonSession(own, Task("t", {})).prepare()
        finally:
            own.caller.close()

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"advance": lambda self: 0}, r"Mine.advance takes \(\), but is called as `advance\(turn\)`"),
        ({"grade": lambda self, completion, task: 0}, r"is called as `grade\(messages\)`"),
        ({"prepare": lambda self, task: "Hello"}, "`task` and `seed` go to the factory"),
        ({"prepare": lambda self: ("Hello", [self.look])}, "set `self.tools`"),
        ({"prepare": lambda self: [{"role": "user", "text": "Hello"}]}, "without `content`"),
        ({"tools": lambda self: [self.look]}, "`tools` is a method; make it a list"),
        ({"tools": {"look": Shop().look}}, "`tools` is a dict; make it a list"),
        ({"tools": [Shop.look]}, r"set `self.tools = \[self.look\]` in `__init__`"),
    ],
)  # fmt: skip
def test_a_member_of_the_wrong_shape_is_refused_before_play(members, message):
    with pytest.raises(InputError, match=message):
        opening(**members)


def test_a_likely_slip_is_warned_of_once(caplog):
    members = {"grade": lambda self, completion: 0}
    assert opening(**members) == opening(**members)
    assert caplog.text.count("the list of all messages as `completion`") == 1


def test_unusual_members_that_work_are_left_alone(caplog):
    def step(way: str):
        return way

    assert opening(tools=None, grade=lambda self, *given, extra=1: 1).messages == [ASKED]
    assert len(opening(step=staticmethod(step), tools=[step]).tools) == 1
    assert (
        opening(prepare=lambda self: {"role": "wolf"}).messages[0]["content"] == '{"role": "wolf"}'
    )
    supplying = functools.wraps(lambda self, messages, judge: 1)(lambda self, messages: 1)
    assert opening(grade=supplying).messages == [ASKED]
    assert not caplog.text
