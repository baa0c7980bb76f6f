"""Settings of graders that no other test changes."""

import asyncio

import pytest

from orchestrator.records import Attempt, Task
from tests.configs import write
from tests.graders.building import running
from tests.loopback import Loopback, Reply


def grades(grader, row, *replies):
    async def run():
        async with running(grader) as rubric:
            return await asyncio.gather(
                *(rubric.grade(Task("t", row), Attempt(r)) for r in replies)
            )

    return asyncio.run(run())


@pytest.mark.parametrize(
    "grader", [{"kind": "math"}, {"kind": "exact"}, {"kind": "json"}, {"kind": "regex", "pattern": r"\d"}],
    ids=lambda grader: grader["kind"],
)  # fmt: skip
def test_a_grader_has_its_own_gold_column_name_and_weight(grader):
    own = grader | {"answer": "gold", "name": "mine", "weight": 3}
    right, wrong = grades(own, {"answer": "1", "gold": "2"}, "2", "1")
    assert (right.reward, right.components, wrong.reward) == (3, {"mine": 1}, 0)


@pytest.mark.parametrize(("settings", "most"), [({}, 6), ({"concurrency": 2}, 2)])
def test_a_function_is_called_only_so_often_at_once(tmp_path, settings, most):
    source = """
        import asyncio
        calls = []
        async def score():
            calls.append(1)
            await asyncio.sleep(0.05)
            return len(calls) * calls.pop()
    """
    grader = {"kind": "python", "function": f"{write(tmp_path / 'r.py', source)}:score"}
    assert max(grade.reward for grade in grades(grader | settings, {}, *"abcdef")) == most


def test_a_judge_has_its_own_rubric_scale_length_and_connections():
    def answer(request):
        if not request.body:
            return Reply()
        label = request.body["messages"][-1]["content"].rpartition("\n")[2].removesuffix("N")
        return Reply(body={"choices": [{"message": {"content": f"{label}3"}}]})

    with Loopback(answer) as server:
        judge = {"kind": "judge", "url": f"{server.url}/v1", "model": "m", "rubric": "Say {{ q }}."}
        own = {"scale": 4, "max_tokens": 77, "concurrency": 2}
        assert [each.reward for each in grades(judge | own, {"q": "hi"}, *"abcdef")] == [0.75] * 6
    asked = [request for request in server.requests if request.body]
    system, user = (message["content"] for message in asked[0].body["messages"])
    assert ("Say hi." in system, "to 4 (best)" in user) == (True, True)
    assert {request.body["max_tokens"] for request in asked} == {77}
    assert len({request.port for request in asked}) <= 2
