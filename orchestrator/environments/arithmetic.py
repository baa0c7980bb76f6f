"""Generated word problems with one operation each."""

import operator
import random

from orchestrator.config.environment import ArithmeticConfig
from orchestrator.records import Task

DRAWS = 10_000
MAX_EVAL_TASKS = 512
NAMES = ("Tom", "Mia", "Sam", "Ana", "Leo", "Zoe", "Ben", "Eva", "Max", "Amy", "Omar", "Lily")
THINGS = ("pens", "apples", "coins", "books", "cards", "shells", "stamps", "marbles", "eggs")
OPERATIONS = {
    "add": (operator.add, "{name} has {a} {things} and gets {b} more."),
    "subtract": (operator.sub, "{name} has {a} {things} and gives away {b}."),
    "multiply": (operator.mul, "{name} has {a} boxes with {b} {things} in each."),
}
QUESTION = " How many {things} does {name} have now?"


def arithmetic_tasks(config: ArithmeticConfig) -> tuple[list[Task], list[Task]]:
    """Training and evaluation tasks that share no calculation, in any wording or order.
    They are the same for every seed."""
    rng = random.Random(0)
    tasks: dict[str, Task] = {}
    operands = range(2, config.max_operand + 1)
    for _ in range(DRAWS):
        operation = rng.choice(config.operations)
        b, a = sorted((rng.choice(operands), rng.choice(operands)))
        name, things = rng.choice(NAMES), rng.choice(THINGS)
        task_id = f"{operation}-{a}-{b}"
        if task_id not in tasks:
            calculate, story = OPERATIONS[operation]
            question = (story + QUESTION).format(a=a, b=b, name=name, things=things)
            row = {"question": question, "answer": str(calculate(a, b))}
            tasks[task_id] = Task(task_id, row, origin=f"arithmetic task {task_id}")
    distinct = list(tasks.values())
    held_out = min(MAX_EVAL_TASKS, len(distinct) // 4)
    return distinct[held_out:], distinct[:held_out]
