"""The `arithmetic` environment: generated word problems with one operation each."""

import math
import operator
import random
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from orchestrator.config.environment import GeneratedConfig
from orchestrator.config.graders import Graders
from orchestrator.config.section import Text
from orchestrator.data.rows import LabelledRow
from orchestrator.records import Task

if TYPE_CHECKING:
    from orchestrator.environments.base import Environment

MAX_TASKS = 10_000
NAMES = ("Tom", "Mia", "Sam", "Ana", "Leo", "Zoe", "Ben", "Eva", "Max", "Amy", "Omar", "Lily")
THINGS = ("pens", "apples", "coins", "books", "cards", "shells", "stamps", "marbles", "eggs")
OPERATIONS = {
    "add": (operator.add, "{name} has {a} {things} and gets {b} more."),
    "subtract": (operator.sub, "{name} has {a} {things} and gives away {b}."),
    "multiply": (operator.mul, "{name} has {a} boxes with {b} {things} in each."),
}
QUESTION = " How many {things} does {name} have now?"


class ArithmeticConfig(GeneratedConfig):
    """Generated word problems, with the columns `question`, `answer` and `operation`. A quarter of
    them, up to 512, are held out."""

    kind: Literal["arithmetic"]
    operations: Annotated[list[Literal["add", "subtract", "multiply"]], Field(min_length=1)] = [
        "add",
        "subtract",
    ]
    """Each problem has one of these."""
    max_operand: Annotated[int, Field(ge=5, le=10**9)] = 50
    """The largest number in a problem."""
    prompt: Text = "{{ question }}"
    """The user's message, as a Jinja template that can use the row's columns."""
    system: Text | None = None
    """A system message, as a Jinja template that can use the row's columns."""
    graders: Graders = Field(default=[{"kind": "math"}], validate_default=True)
    """The reward functions. The reward is the weighted sum of their scores."""

    task_keys = ("operations", "max_operand")

    def build(self, sandboxes: object) -> "Environment":
        from orchestrator.environments.prompted import PromptedEnvironment

        return PromptedEnvironment(self, *self.split_tasks())

    def count_tasks(self) -> int:
        return min(MAX_TASKS, self._count_calculations())

    def generate_tasks(self) -> Iterator[Task]:
        """No two tasks share a calculation, in any wording or order of operands."""
        rng, operations = random.Random(0), sorted(set(self.operations))
        for number in rng.sample(range(self._count_calculations()), self.count_tasks()):
            pair, index = divmod(number, len(operations))
            # Pairs are numbered row by row through the triangle in which b is at most a.
            row = (math.isqrt(8 * pair + 1) - 1) // 2
            a, b = 2 + row, 2 + pair - math.comb(row + 1, 2)
            calculate, story = OPERATIONS[operations[index]]
            words = {"name": rng.choice(NAMES), "things": rng.choice(THINGS)}
            question = (story + QUESTION).format(a=a, b=b, **words)
            task_id = f"{operations[index]}-{a}-{b}"
            columns = {"question": question, "answer": str(calculate(a, b))}
            labelled = LabelledRow(columns | {"operation": operations[index]}, identity=columns)
            yield Task(task_id, labelled, origin=f"arithmetic task {task_id}")

    def _count_calculations(self) -> int:
        return len(set(self.operations)) * math.comb(self.max_operand, 2)
