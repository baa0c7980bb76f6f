"""The `coding` environment: generated one-line functions, in HumanEval's row format."""

import random
from collections.abc import Iterator
from itertools import product
from typing import Literal

from pydantic import Field

from orchestrator.config.environment import GeneratedConfig
from orchestrator.config.graders import Graders
from orchestrator.config.section import Text
from orchestrator.environments.base import Environment
from orchestrator.records import Task

CONSTANTS = range(2, 42)
# A name, its parameter, what it returns in words, and the same in Python.
FUNCTIONS = (
    ("shift", "n", "n plus {k}", "n + {k}"),
    ("remaining", "n", "{k} minus n", "{k} - n"),
    ("scale", "n", "n times {k}, plus one", "n * {k} + 1"),
    ("leftover", "n", "the remainder of n divided by {k}", "n % {k}"),
    ("is_multiple", "n", "whether n is a multiple of {k}", "n % {k} == 0"),
    ("at_most", "n", "n, but never more than {k}", "min(n, {k})"),
    ("distance", "n", "how far n is from {k}", "abs(n - {k})"),
    ("large_ones", "xs", "the numbers in xs that are above {k}", "[x for x in xs if x > {k}]"),
    ("scale_all", "xs", "each number in xs multiplied by {k}", "[x * {k} for x in xs]"),
    ("total", "xs", "the sum of xs, minus {k}", "sum(xs) - {k}"),
    ("count_small", "xs", "how many numbers in xs are below {k}", "sum(x < {k} for x in xs)"),
    ("has", "xs", "whether {k} is in xs", "{k} in xs"),
)
GENERATORS = {
    "n": "def generate(rng):\n    return rng.randint(0, 3 * {k})\n",
    "xs": "def generate(rng):\n    return rng.choices(range(2 * {k}), k=rng.randint(0, 9))\n",
}


class CodingConfig(GeneratedConfig):
    """480 generated one-line Python functions, for the `unit_tests` and `property` graders. A
    quarter are held out, and those differ from the others only in a constant."""

    kind: Literal["coding"]
    prompt: Text = "Complete this Python function.\n\n```python\n{{ prompt }}```"
    """The user's message, as a Jinja template that can use the row's columns."""
    system: Text | None = None
    """A system message, as a Jinja template that can use the row's columns."""
    graders: Graders = Field(default=[{"kind": "unit_tests"}], validate_default=True)
    """The reward functions. The reward is the weighted sum of their scores."""

    def build(self, sandboxes: object) -> Environment:
        from orchestrator.environments.prompted import PromptedEnvironment

        return PromptedEnvironment(self, *self.split_tasks())

    def count_tasks(self) -> int:
        return len(FUNCTIONS) * len(CONSTANTS)

    def generate_tasks(self) -> Iterator[Task]:
        choices = list(product(FUNCTIONS, CONSTANTS))
        for (name, parameter, words, python), k in random.Random(0).sample(choices, len(choices)):
            numbers = [0, 1, k - 1, k, k + 1, 2 * k, 3 * k + 2]
            inputs = numbers if parameter == "n" else [[], [k], [k + 1, 1], numbers, numbers[4:]]
            expression = python.format(k=k)
            function = eval(f"lambda {parameter}: {expression}")  # from FUNCTIONS
            asserts = "".join(f"    assert candidate({x}) == {function(x)}\n" for x in inputs)
            row = {
                "prompt": f'def {name}({parameter}):\n    """Return {words.format(k=k)}."""\n',
                "entry_point": name,
                "canonical_solution": f"    return {expression}\n",
                "test": f"def check(candidate):\n{asserts}",
                "generator": GENERATORS[parameter].format(k=k),
            }
            yield Task(f"{name}-{k}", row, origin=f"coding task {name}-{k}")
