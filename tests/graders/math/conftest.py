import asyncio

import pytest

from orchestrator.graders.math.grader import MathGrader
from orchestrator.records import Attempt, Task


@pytest.fixture(scope="session")
def math_grader():
    grader = MathGrader("answer")
    yield grader
    asyncio.run(grader.close())


@pytest.fixture(scope="session")
def grade(math_grader):
    def run(gold, completion):
        return asyncio.run(math_grader.grade(Task("t", {"answer": gold}), Attempt(completion)))

    return run
