"""The nearest values that would work."""

from collections.abc import Callable

REACH = 256


def nearby(given: int, works: Callable[[int], bool], count: int = 2) -> list[int]:
    candidates = range(max(1, given - REACH), given + REACH)
    return sorted(filter(works, candidates), key=lambda number: abs(number - given))[:count]
