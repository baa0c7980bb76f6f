"""The code graders on every backend."""

from tests.graders.code.forgeries import FORGERIES, SEARCHES, forged
from tests.graders.code.grading import ADD, rewards
from tests.sandbox.conftest import backend, image  # noqa: F401

FORGED = ("hard exit", "own descriptors", "always equal", "subclass of int", "frames")


def test_unit_tests(backend):  # noqa: F811
    names = [*FORGERIES, *SEARCHES] if backend.backend == "container" else FORGED
    replies = [forged(name, ADD["canonical_solution"]) for name in names]
    grader = {"kind": "unit_tests", "timeout_s": 20}
    assert rewards(grader, ADD, "return a + b", *replies, sandbox=backend) == [1] + [0] * len(names)


def test_io_tests(backend):  # noqa: F811
    row = {"tests": [{"input": "é", "output": "éé"}]}
    assert rewards(
        {"kind": "io_tests"}, row, "print(input() * 2)", "print(1)", sandbox=backend
    ) == [1, 0]
