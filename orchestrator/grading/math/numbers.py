"""Reads plain numbers exactly, without sympy."""

import re
from fractions import Fraction
from itertools import pairwise

# Larger powers go to the worker, where they can be stopped.
MAX_POWER_BITS = 20_000

GROUPED = re.compile(
    r"(?<![\d.,])[1-9]\d{0,2}(?:(?:,\d{3})+(?!,?\d)|(?: \d{3})+(?! ?[\d/]))",
)
_DECIMAL = r"(?:\d+(?:\.\d*)?|\.\d+)"
_SCIENTIFIC = re.compile(
    rf"({_DECIMAL})(?:[eE]([-+]?\d{{1,4}})| ?(?:\\times|[x*]) ?10\^\{{ ?([-+]?\d{{1,4}}) ?\}})?"
)
_POWER = re.compile(r"(\d+)\^\{(-?\d+)\}")
_FRACTION = re.compile(r"(\d+)? ?\\frac ?\{([^{}]+)\} ?\{([^{}]+)\}")
_SLASHED = re.compile(rf"(?:(\d+) (?:and )?)?({_DECIMAL}) ?/ ?(-?{_DECIMAL})")
_REPEATING = re.compile(r"(\d*\.(\d*))\\(?:overline|bar)\{(\d+)\}")
_BARE_ARITHMETIC = re.compile(
    r"(?:[($]*\d(?:[\d.]|,\d)*\)* ?(?:[-+*x]|\\times|/(?= )) ?)+[($]*[\d.,]+\)*"
)
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9}
SCALES["trillion"] = 10**12
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SPELT = {word: value for value, word in enumerate(_SMALL.split())}
for _tens, _word in enumerate(_TENS.split(), start=2):
    _SPELT[_word] = 10 * _tens
    _SPELT |= {f"{_word}-{_SMALL.split()[ones]}": 10 * _tens + ones for ones in range(1, 10)}

NUMBER_WORDS = frozenset(_SPELT) | frozenset(SCALES)


def ungroup(text: str) -> str:
    """Removes thousands separators."""
    return GROUPED.sub(lambda number: re.sub("[, ]", "", number[0]), text)


def plain_number(text: str) -> Fraction | None:
    text = ungroup(text.strip())
    sign = -1 if text.startswith("-") else 1
    text = text[1:].lstrip() if text.startswith(("-", "+")) else text
    rest, _, last_word = text.rpartition(" ")
    scale = SCALES.get(last_word.lower(), 1)
    try:
        magnitude = _magnitude(rest if scale > 1 else text)
    except (ZeroDivisionError, ValueError):  # the second for more digits than Python converts
        return None
    return None if magnitude is None else sign * scale * magnitude


def is_unworked(text: str) -> bool:
    """Whether it is still a sum or a product of numbers, such as `41 + 7`."""
    return bool(_BARE_ARITHMETIC.fullmatch(text))


def is_false_equation(text: str) -> bool:
    """Whether two sides are numbers that differ by more than rounding, as in `47 = 48`."""
    sides = [(side.strip(), plain_number(side)) for side in text.split("=")]
    return any(
        left != right and not rounds_to(left, rounded)
        for (_, left), (rounded, right) in pairwise(sides)
        if left is not None and right is not None
    )


def rounds_to(number: Fraction, decimal: str) -> bool:
    """Whether `decimal` is the number to as many places as it has."""
    match = re.fullmatch(r"-?\d+(?:\.(\d+))?", decimal)
    return match is not None and abs(number - Fraction(decimal)) * 10 ** len(match[1] or "") < 0.5


def _magnitude(text: str) -> Fraction | None:
    if match := _SCIENTIFIC.fullmatch(text):
        return Fraction(match[1]) * Fraction(10) ** int(match[2] or match[3] or 0)
    if match := _FRACTION.fullmatch(text) or _SLASHED.fullmatch(text):
        top, bottom = (None if "/" in part else plain_number(part) for part in match.group(2, 3))
        if top is None or bottom is None or (match[1] and not 0 < top < bottom):
            return None
        return int(match[1] or 0) + top / bottom
    if match := _POWER.fullmatch(text):
        base, exponent = int(match[1]), int(match[2])
        fits = max(base.bit_length(), 1) * abs(exponent) <= MAX_POWER_BITS
        return Fraction(base) ** exponent if fits else None
    if match := _REPEATING.fullmatch(text):
        period = Fraction(int(match[3]), (10 ** len(match[3]) - 1) * 10 ** len(match[2]))
        return Fraction(f"0{match[1]}0") + period
    return Fraction(_SPELT[text.lower()]) if text.lower() in _SPELT else None
