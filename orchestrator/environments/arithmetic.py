"""Generated word problems with one operation each."""

import math
import operator
import random
from collections.abc import Iterator

from orchestrator.config.environments.prompted import ArithmeticConfig
from orchestrator.records import Task

MAX_TASKS = 10_000
NAMES = ("Tom", "Mia", "Sam", "Ana", "Leo", "Zoe", "Ben", "Eva", "Max", "Amy", "Omar", "Lily")
THINGS = ("pens", "apples", "coins", "books", "cards", "shells", "stamps", "marbles", "eggs")
OPERATIONS = {
    "add": (operator.add, "{name} has {a} {things} and gets {b} more."),
    "subtract": (operator.sub, "{name} has {a} {things} and gives away {b}."),
    "multiply": (operator.mul, "{name} has {a} boxes with {b} {things} in each."),
}
QUESTION = " How many {things} does {name} have now?"


def arithmetic_task_count(config: ArithmeticConfig) -> int:
    return min(MAX_TASKS, _calculations(config))


def arithmetic_tasks(config: ArithmeticConfig) -> Iterator[Task]:
    """No two share a calculation, in any wording or order. They are the same for every seed."""
    rng, operations = random.Random(0), sorted(set(config.operations))
    for number in rng.sample(range(_calculations(config)), arithmetic_task_count(config)):
        pair, index = divmod(number, len(operations))
        # Pairs are numbered row by row through the triangle in which b is at most a.
        row = (math.isqrt(8 * pair + 1) - 1) // 2
        a, b = 2 + row, 2 + pair - math.comb(row + 1, 2)
        calculate, story = OPERATIONS[operations[index]]
        words = {"name": rng.choice(NAMES), "things": rng.choice(THINGS)}
        question = (story + QUESTION).format(a=a, b=b, **words)
        task_id = f"{operations[index]}-{a}-{b}"
        columns = {"question": question, "answer": str(calculate(a, b))}
        yield Task(task_id, columns, origin=f"arithmetic task {task_id}")


def _calculations(config: ArithmeticConfig) -> int:
    return len(set(config.operations)) * math.comb(config.max_operand, 2)
