"""Grading that fails, or is no longer wanted."""

import asyncio

import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.graders import failures as grader_failures
from orchestrator.records import Attempt, Task
from orchestrator.sandbox.base import SandboxError
from orchestrator.sandbox.pool import SandboxPool
from tests.graders.building import rubric
from tests.graders.code.grading import ADD
from tests.sandbox.test_pool import FakeBackend


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(
        grader_failures, "RETRY_DELAYS_S", [0] * len(grader_failures.RETRY_DELAYS_S)
    )


@pytest.mark.parametrize(("failures", "reward"), [(2, 1), (99, None)])
def test_a_function_that_raises_is_tried_three_times(tmp_path, failures, reward):
    calls = tmp_path / "calls"
    (tmp_path / "rewards.py").write_text(
        "def score():\n"
        f"    with open({str(calls)!r}, 'a') as file:\n"
        "        file.write('.')\n"
        f"        return 1 / (file.tell() > {failures})\n"
    )
    graders = rubric({"kind": "python", "function": f"{tmp_path}/rewards.py:score"})
    grade = asyncio.run(graders.grade(Task("t", {}), Attempt("")))
    assert (grade.reward, calls.read_text()) == (reward, "...")


@pytest.mark.parametrize("step", ["open", "exec"])
@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("unit_tests", ADD),
        ("io_tests", {"tests": [{"input": "", "output": ""}]}),
        ("property", ADD | {"generator": "def generate(rng): return 1, 2"}),
        ("script", {}),
    ],
)
def test_a_broken_sandbox_is_tried_three_times_and_gives_no_reward(monkeypatch, kind, row, step):
    class Broken(FakeBackend):
        async def step(self, name):
            self.faults[step] = SandboxError(step, "the host is down")
            await super().step(name)

    backend = Broken()
    monkeypatch.setattr("orchestrator.sandbox.pool.build_sandbox_backend", lambda *_: backend)
    grader = {"kind": kind} | ({"script": __file__} if kind == "script" else {})
    graders = rubric(grader, sandboxes=SandboxPool(SandboxConfig()))
    grade = asyncio.run(graders.grade(Task("t", row), Attempt("def add(a, b): return a + b")))
    assert (grade.reward, grade.status, backend.steps.count(step)) == (None, "error", 3)
    assert "the host is down" in grade.detail


def test_a_cancelled_grade_ends_its_function_and_is_not_tried_again(tmp_path):
    (tmp_path / "rewards.py").write_text(
        "import asyncio\n"
        "async def score():\n"
        f"    with open({str(tmp_path / 'calls')!r}, 'a', buffering=1) as file:\n"
        "        print('began', file=file)\n"
        "        try:\n"
        "            await asyncio.sleep(5)\n"
        "        except asyncio.CancelledError:\n"
        "            print('cancelled', file=file)\n"
        "            raise\n"
    )
    graders = rubric({"kind": "python", "function": f"{tmp_path}/rewards.py:score"})
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(graders.grade(Task("t", {}), Attempt("")), 0.05))
    assert (tmp_path / "calls").read_text().split() == ["began", "cancelled"]


def calling(city):
    call = {"function": {"name": "submit", "arguments": {"city": city}}}
    return Attempt("", [{"role": "assistant", "content": "", "tool_calls": [call]}])


def unprinted(city):
    """The episode of an agent that prints nothing."""
    return Attempt("", [{"role": "assistant", "content": city}])


def grades_in_turn(tmp_path, source, *attempts):
    (tmp_path / "rewards.py").write_text(source)
    graders = rubric({"kind": "python", "function": f"{tmp_path}/rewards.py:score"})

    async def run():
        return [await graders.grade(Task("t", {}), each) for each in attempts]

    return [(each.reward, each.status) for each in asyncio.run(run())]


@pytest.mark.parametrize("attempt", [calling, unprinted])
@pytest.mark.parametrize("error", ["KeyError", "urllib.error.URLError"])
def test_a_reply_without_a_completion_cannot_escape_its_score(tmp_path, attempt, error):
    source = (
        "import urllib.error\n"
        "def score(messages):\n"
        "    if 'Paris' not in str(messages):\n"
        f"        raise {error}('no such city')\n"
        "    return 1\n"
    )
    grades = grades_in_turn(tmp_path, source, attempt("Paris"), attempt("Atlantis"))
    assert grades == [(1, "ok"), (0, "failed")]


def test_a_blank_reply_that_was_scored_does_not_make_an_outage_a_failure(tmp_path):
    source = "def score(completion): return 1 / 0 if completion else 0"
    blank = Attempt("", [{"role": "assistant", "content": ""}])
    assert grades_in_turn(tmp_path, source, blank, Attempt("Paris")) == [(0, "ok"), (None, "error")]
