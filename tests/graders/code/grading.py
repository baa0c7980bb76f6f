import asyncio

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.records import Attempt, Task
from tests.graders.building import running

ADD = {
    "prompt": 'import math\n\ndef helper(x):\n    return x\n\ndef add(a, b):\n    """Their sum."""\n',
    "entry_point": "add",
    "canonical_solution": "    return a + b\n",
    "test": "def check(candidate):\n    assert True\n    assert candidate(1, 2) == helper(3)\n"
    "    for n in (4, 5):\n        assert abs(candidate(n, 0.5) - n - 0.5) < 1e-9\n"
    "    total = candidate(-1, -1)\n    assert total == -2\n",
}


def grades(grader, row, *replies, sandbox=None):
    """One after another, on the same backend."""

    async def run():
        async with running(grader, sandbox=sandbox or SandboxConfig()) as rubric:
            attempts = (r if isinstance(r, Attempt) else Attempt(r) for r in replies)
            return [await rubric.grade(Task("t", row), attempt) for attempt in attempts]

    return asyncio.run(run())


def rewards(grader, row, *replies, **options):
    return [grade.reward for grade in grades(grader, row, *replies, **options)]


def self_test(grader, row):
    async def run():
        async with running(grader) as rubric:
            task = Task("t", row, "rows.jsonl:7")
            rubric.check(task)
            await rubric.self_test(task)

    asyncio.run(run())
