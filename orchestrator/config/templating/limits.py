"""What one rendering may cost. It is counted, not timed, so that every machine agrees."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from orchestrator.config.files import MAX_CHARACTERS
from orchestrator.errors import InputError

MAX_SOURCE_CHARACTERS = 100_000
MAX_STEPS = 500_000
MAX_INCLUDE_DEPTH = 16
MAX_BITS = 64
CHARACTERS_PER_STEP = 20
STEPS_PER_INCLUDE = 100

TOO_LONG = f"a template may give at most {MAX_CHARACTERS:,} characters"
TOO_LARGE = f"a whole number in a template has at most {MAX_BITS} bits"


@dataclass
class _Budget:
    steps: int = 0
    depth: int = 0


_BUDGET = ContextVar[_Budget]("budget")


@contextmanager
def budgeted() -> Iterator[None]:
    token = _BUDGET.set(_Budget())
    try:
        yield
    finally:
        _BUDGET.reset(token)


def spend(steps: int) -> None:
    budget = _BUDGET.get()
    budget.steps += steps
    if budget.steps > MAX_STEPS:
        raise InputError(
            f"a template may take at most {MAX_STEPS:,} steps; use shorter loops and smaller values"
        )


def descend(levels: int) -> None:
    budget = _BUDGET.get()
    budget.depth += levels
    if budget.depth > MAX_INCLUDE_DEPTH:
        raise InputError(
            f"includes may nest at most {MAX_INCLUDE_DEPTH} deep; does a file include itself?"
        )


def weigh(value: Any) -> int:
    """Its characters and items, all paid for. A list that it holds twice counts twice."""
    if isinstance(value, str):
        spend(1 + len(value) // CHARACTERS_PER_STEP)
        return 1 + len(value)
    spend(1)
    if isinstance(value, int) and value.bit_length() > MAX_BITS:
        raise InputError(TOO_LARGE)
    if isinstance(value, dict):
        return 1 + sum(map(weigh, value.items()))
    return 1 + sum(map(weigh, value)) if isinstance(value, list | tuple) else 1
