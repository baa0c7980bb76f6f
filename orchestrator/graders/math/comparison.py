"""Decides whether two answers are the same, leaving only algebra to the caller."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from orchestrator.graders.math.values import (
    PERCENT,
    Structure,
    is_unevaluated,
    plain_number,
    split_outside_brackets,
    split_unit,
    structure_of,
    without_grouping,
    without_separators,
)

_NAME = r"(?:[a-zA-Z]+|\\[a-zA-Z]+)(?:_\{?\w+\}?)?"
_MEMBERSHIP = re.compile(rf"^{_NAME} ?\\in(?![a-z]) ?")
_SUBSCRIPT = re.compile(r"_ ?(?:\{(?:[^{}]|\{[^{}]*\})*\}|\\?\w)")
_ARGUMENTS = re.compile(r"(?<=[a-zA-Z'}])\([\w, ]+\)|\^\{-1\}")
_NAME_STYLE = re.compile(r"\\(?:overline|overrightarrow|vec|bar|[lr]?vert)|m?\\angle|[|{} \\]")
_OPERATOR = re.compile(r"\\(?:times|frac|sqrt|binom|pi|sin|cos|tan|log|ln|[cl]?dots|[lr]floor)")
_CHOICE = re.compile(
    r"(?i:option |choice )?(?:\(([A-Ja-j])\)|([A-J])(?:\)|[.:] |$))(?P<text>[^()]*)"
)
_WORDS = re.compile(r"(?i)no|(?=.*[aeiou])[^\W\d_]{3}[^\W\d_]*|[^\W\d_]{2,}(?:[ '-][^\W\d_]+)+")
_PROSE = re.compile(r"^[^\d\\]{12,}$|(?<![\\a-z])[a-z]{3,} [a-z]{3,}")
_INEQUALITY = re.compile(r"[<>]|\\[lgn]eq?(?![a-z])")


class Option(NamedTuple):
    letter: str
    text: str


@dataclass(frozen=True, slots=True)
class Comparison:
    same_expression: Callable[[str, str], bool]
    """Compares a gold and an answer when neither their text nor exact arithmetic decides."""

    def accepts(self, golds: list[str], answers: list[str]) -> bool:
        """The items of a gold that is a list are the parts of one answer, or all say the same."""
        whole = ", ".join(golds)
        forms = [whole, f"({whole})", f"[{whole}]"] if len(golds) > 1 else []
        return any(self._accepts(form, answers) for form in forms) or all(
            self._accepts(gold, answers) for gold in golds
        )

    def _accepts(self, gold: str, answers: list[str]) -> bool:
        """Several answers must each be the gold, or together be its several solutions."""
        if len(answers) > 1 and structure_of(gold) and self.same(gold, ", ".join(answers)):
            return True
        return all(self.same(gold, answer) for answer in answers)

    def same(self, gold: str, answer: str) -> bool:
        if (gold_number := plain_number(gold)) is not None:
            if (number := plain_number(answer)) is not None:
                return gold_number == number
            if _PROSE.search(split_unit(_assignment(answer)[1])[0]):
                return False
        gold, answer = without_grouping(gold), without_grouping(answer)
        if _unspaced(gold) == _unspaced(answer):
            return True
        offered = option_of(answer.upper() if len(answer) == 1 else answer)
        if option := option_of(gold):
            return offered is not None and option.letter == offered.letter
        if offered and offered.text:
            return self.same(gold, offered.text)
        structures = structure_of(gold), structure_of(answer)
        if any(structure and structure.kind == "set" for structure in structures):
            return self._same_structure(gold, answer)
        gold_name, gold_value = _assignment(gold)
        name, value = _assignment(answer)
        if gold_name and not _is_name(gold_name, gold_value):
            return bool(name) and self.same_expression(gold, answer)
        has_letters = re.search("[a-zA-Z]", _OPERATOR.sub("", name))
        if gold_name and has_letters and not _may_name_the_same(gold_name, name):
            return self.same_expression(gold, answer)
        if (gold_value, value) != (gold, answer):
            return self.same(gold_value, value)
        return self._same_quantity(gold, answer)

    def _same_quantity(self, gold: str, answer: str) -> bool:
        (gold, gold_unit), (answer, unit) = split_unit(gold), split_unit(answer)
        if gold_unit and unit and not _compatible(gold_unit, unit):
            return False
        gold_number, number = plain_number(gold), plain_number(answer)
        if gold_number is not None and number is not None:
            if gold_unit == PERCENT != unit:
                return _same_as_percent(number, gold_number)
            if unit == PERCENT != gold_unit:
                return _same_as_percent(gold_number, number)
            return gold_number == number
        if gold_number is not None and is_unevaluated(answer):  # or copying the question would pay
            return False
        if structure_of(gold) or structure_of(answer):
            return self._same_structure(gold, answer)
        if _WORDS.fullmatch(gold) or _WORDS.fullmatch(answer):
            return gold.casefold() == answer.casefold()
        if _unspaced(gold) == _unspaced(answer):
            return True
        return bool(answer) and self.same_expression(
            without_separators(gold), without_separators(answer)
        )

    def _same_structure(self, gold: str, answer: str) -> bool:
        expected = structure_of(gold) or Structure("value", [gold])
        if expected.kind == "set" and re.fullmatch(r"\d+(?:,[1-9]\d\d)+", answer):
            answer = answer.replace(",", ", ")
        given = structure_of(answer) or Structure("value", [answer])
        if bool(_coordinates(expected)) != bool(_coordinates(given)):
            expected, given = _coordinates(expected) or expected, _coordinates(given) or given
        kinds = {expected.kind, given.kind}
        if kinds == {"ratio", "value"}:
            return len(expected.parts + given.parts) == 3 and self.same(
                *(_quotient(each.parts) for each in (expected, given))
            )
        if "value" in kinds and "set" not in kinds:
            # An inequality may describe an interval, and a product may give a matrix.
            algebraic = _INEQUALITY.search(gold + answer) or "matrix" in kinds
            return bool(algebraic) and self.same_expression(
                _spaced(gold, expected), _spaced(answer, given)
            )
        if kinds == {"set", "value"} and len(expected.parts) != len(given.parts):
            # `x = \{1, 2\}` names its set.
            values = _assignment(gold)[1], _assignment(answer)[1]
            if expected.kind == "value" and values[0] != gold:
                return self.same(values[0], answer)
            return given.kind == "value" and values[1] != answer and self.same(gold, values[1])
        if len(expected.parts) != len(given.parts):
            return False
        if kinds <= {"set", "value"}:
            return self._same_members(expected.parts, given.parts)
        unbracketed = (expected.kind, given.kind) == ("()", "set") and "{" not in answer[:2]
        if len(kinds) > 1 and not unbracketed:
            return False
        return all(map(self.same, expected.parts, given.parts))

    def _same_members(self, expected: list[str], given: list[str]) -> bool:
        unmatched = list(given)
        for member in expected:
            match = next((other for other in unmatched if self.same(member, other)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return True


def option_of(text: str) -> Option | None:
    """Reads one option of a multiple-choice question, such as `C` or `(C) 12`."""
    match = _CHOICE.fullmatch(text)
    if not match or re.search(r"\b(?:or|and)\b|, ?[A-J]\b", text):
        return None
    return Option((match[1] or match[2]).upper(), match["text"].strip())


def expressions_in(gold: str) -> list[str]:
    """The parts of a gold that only the LaTeX parser can validate."""
    gold = without_grouping(gold)
    if plain_number(gold) is not None or option_of(gold):
        return []
    name, value = _assignment(gold)
    if (structure := structure_of(gold)) and (structure.kind == "set" or not name):
        return [found for part in structure.parts for found in expressions_in(part)]
    if name and not _is_name(name, value):
        return [gold]
    if (value := split_unit(value)[0]) != gold:
        return expressions_in(value)
    infinite = re.fullmatch(r"[-+]? ?\\infty", gold)
    return [] if infinite or _WORDS.fullmatch(gold) else [without_separators(gold)]


def _assignment(text: str) -> tuple[str, str]:
    """The first and last side of a chain of equalities; the first is empty where there is none."""
    exact, *rounded = split_outside_brackets(_MEMBERSHIP.sub("", text), r"\\approx")
    first, *others = split_outside_brackets(exact, "=")
    value = others[-1] if others else first
    # After `x` or `100 / 3` the rounded number is the result; after `\sqrt{2}` it is a remark.
    if rounded and re.fullmatch(r"[a-zA-Z]*|[\d., ]+(?:[-+*/]|\\times)[\d., ]+", value):
        value = rounded[-1]
    return (first if others else ""), value


def _is_name(left: str, value: str) -> bool:
    """Whether `left = value` names a quantity, as `|AB| = 6` does. `x + y = 6` is an equation."""
    left = _ARGUMENTS.sub("", _SUBSCRIPT.sub("", left))
    if not re.search(r"[-+\d]", left):
        return True
    is_one_term = len(split_outside_brackets(re.sub(r"\|[^|]*\|", "x", left), "[-+]")) == 1
    is_constant = value != "0" and not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", split_unit(value)[0])
    return is_one_term and is_constant and not re.match(r"[\d(]", left)


def _may_name_the_same(gold_name: str, name: str) -> bool:
    """`S` may be `S_{ABC}`, and any symbol may be what words describe, but `x` is not `y`."""
    if any(
        re.search(r"(?<![\\a-zA-Z])[a-zA-Z][a-z]{3}", _SUBSCRIPT.sub("", each))
        for each in (gold_name, name)
    ):
        return True
    shorter, longer = sorted((_NAME_STYLE.sub("", each) for each in (gold_name, name)), key=len)
    return shorter in (longer, longer.partition("_")[0])


def _coordinates(structure: Structure) -> Structure | None:
    """`y = 2, x = 1` as the point `(1, 2)`."""
    values = dict(map(_assignment, structure.parts))
    if structure.kind != "set" or "" in values or not 1 < len(values) == len(structure.parts):
        return None
    return Structure("()", [values[name] for name in sorted(values)])


def _same_as_percent(bare: Fraction, percentage: Fraction) -> bool:
    """45% is 0.45, and 45 with its sign left out. Below 1 the second reading is too doubtful."""
    return bare == percentage / 100 or (bare == percentage and abs(bare) >= 1)


def _compatible(gold_unit: str, unit: str) -> bool:
    """Whether they are one unit, or one only says less, as `°` does beside `°C`."""
    shorter, longer = sorted((gold_unit, unit), key=len)
    return shorter in (longer, longer.partition("/")[0], longer[0] == "°" and "°")


def _spaced(text: str, structure: Structure) -> str:
    """An interval written so that the parser can't take `[5,250)` for one number."""
    is_interval = len(structure.kind) == 2
    return ", ".join(structure.parts).join(structure.kind) if is_interval else text


def _quotient(parts: list[str]) -> str:
    return parts[0] if len(parts) == 1 else rf"\frac{{{parts[0]}}}{{{parts[1]}}}"


def _unspaced(text: str) -> str:
    # A space between digits counts: `1 1/2` is not `11/2`. So does one after a comma there.
    return re.sub(r"(?<![\d,]) | (?!\d)|(?<=,) (?!\d{3})", "", text)
