"""Finds the values that a sentence offers beside its answer, as in `3, 4 or 5`."""

import re
from fractions import Fraction

from orchestrator.grading.math.limits import MAX_ANSWERS, NoAnswerError
from orchestrator.grading.math.mentions import Mention, is_announcement
from orchestrator.grading.math.numbers import plain_number, rounds_to
from orchestrator.grading.math.revisions import DOUBT, HEDGE
from orchestrator.grading.math.units import PERCENT, is_measure, is_unit, split_unit

# What may stand between two values of a list, and between a box and a value outside it.
_JOINER = re.compile(
    rf"(?i)(?:[\w ]{{0,30}}?\W{{0,3}}\b(?:or(?! equal)|{DOUBT})\b.{{0,20}}|,? and |[,;]? ?)"
)
_CLOSE_JOINER = re.compile(
    rf"(?i)(?:[\w %°]{{0,30}}?\W{{1,3}}(?<![\w%°] )|[%°]?(?: [\w%°/]+){{0,3}} )(?:or|{DOUBT})\b"
    r"(?:\W+(?:maybe|perhaps|possibly|even|else|about|it|is|the|answer|[a-z]))*\W*"
    rf"|[\w ,]{{0,40}}\b(?:{DOUBT})\W*|,? or, .{{0,30}}"
)
_RESTATEMENT = re.compile(
    r"(?i)[\w %°/]{0,30}?(?P<pause>,| ?\()? ?\bor,? (?P<about>(?:about|approximately|roughly) )?"
    r"(?:equivalently,? )?(?:[a-z] ?= ?)?"
)
_COUNTED = re.compile(
    r" ?[%°]| (?:[a-z]{2,}s|people|children|in(?=\W*$)|dozen|thousand|[mb]illion|[a-z]+/[a-z]+)\b"
)
OPEN_OPERATOR = re.compile(r"(?:[-+*/=^(\[{,\\]|\\times|\\frac|\\sqrt|^[^a-z]*\d x)$")


def offered_with(found: list[Mention], index: int) -> list[str]:
    """One mention, with those that the sentence joins to it as in `3, 4 or 5`."""
    first = last = index
    while first > 0 and _are_joined(found[first - 1], found[first]):
        first -= 1
    while last + 1 < len(found) and _are_joined(found[last], found[last + 1]):
        last += 1
    run = found[first : last + 1]
    if len(run) == 2 and _is_restated(found[index], *run):
        return [found[index].quantity]
    if last - first >= MAX_ANSWERS:
        raise NoAnswerError("too many answers are offered")
    is_open = OPEN_OPERATOR.search(found[last].value) and not found[last].boxed
    if is_open or re.fullmatch(r",? or\W*", found[last].after):
        raise NoAnswerError("the answer breaks off")
    if re.match(r",? or (?:more|less|fewer|so)\b", found[last].after):
        raise NoAnswerError("the answer is only a bound")
    return [mention.quantity for mention in run]


def _are_joined(left: Mention, right: Mention) -> bool:
    is_hedged = bool(HEDGE.search(right.before))
    if left.boxed != right.boxed:
        # `\boxed{3}, 4 or 5` is a list, and `\boxed{3} red or blue balls of 5` is not.
        is_listed = left.boxed and right.before == ", " and re.match(r",? or $|, $", right.after)
        return bool(is_listed or (is_hedged and _CLOSE_JOINER.fullmatch(right.before)))
    if right.before == " to ":
        return not left.before.endswith("from ")
    working = any(re.match(r"[$\d][^=]*=", mention.value) for mention in (left, right))
    return bool(_JOINER.fullmatch(right.before)) and (is_hedged or not working)


def _is_restated(answer: Mention, left: Mention, right: Mention) -> bool:
    """Whether `or` gives a marked answer in another form, as in `3 feet, or 36 inches`."""
    other = right if answer is left else left
    link = _RESTATEMENT.fullmatch(right.before)
    is_marked = answer.boxed or is_announcement(answer.before)
    if not (link and is_marked) or other.boxed or "either" in left.before.lower():
        return False
    (own_name, value, unit), (name, other_value, other_unit) = _measure(answer), _measure(other)
    if len(name) > 1 and name != own_name:  # the working, as in `9x = 81, or x = 9`
        return True
    if is_measure(unit) and is_measure(other_unit):
        # `1 hour 30 minutes` ends in the unit of `90 minutes`.
        has_larger_unit = is_unit(other.before.removesuffix("and ").strip()) and other is left
        if unit != other_unit or has_larger_unit:
            return answer.boxed or bool(link["pause"])
    if not (link["pause"] or link["about"]) and PERCENT not in (unit, other_unit):
        return False
    number, other_number = plain_number(value), plain_number(other_value)
    if unit != other_unit and PERCENT not in (unit, other_unit):
        is_bare_count = not other_unit and other_value.isdigit()
        return answer.boxed and bool(unit) and not is_bare_count
    if number is None or other_number is None:
        return bool(re.fullmatch(r"-?\d+\.\d+", other_value))
    scale = 1 if unit == other_unit else 100 if other_unit else Fraction(1, 100)
    return (
        number * scale == other_number
        or rounds_to(number * scale, other_value)
        or rounds_to(other_number / scale, value)
    )


def _measure(mention: Mention) -> tuple[str, str, str]:
    """The name before its `=`, its value, and its unit or the things that it counts."""
    name, _, value = mention.value.rpartition("=")
    words = _COUNTED.match(mention.after)
    label = mention.quantity.removeprefix(mention.value) or (words[0] if words else "")
    return name.strip(), *split_unit(f"{value.strip()}{label}")
