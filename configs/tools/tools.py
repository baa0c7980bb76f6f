from typing import Literal


def calculate(a: int, operation: Literal["+", "-", "*"], b: int) -> int:
    """Works out a sum, a difference or a product."""
    return {"+": a + b, "-": a - b, "*": a * b}[operation]
