"""The filters, methods and operators that a template may use. Each is paid for before it runs."""

import operator
import re
from collections.abc import Callable, Iterable
from string import Formatter
from typing import Any

from jinja2 import Undefined
from jinja2.filters import FILTERS as JINJA_FILTERS
from jinja2.filters import do_indent, do_trim
from jinja2.utils import Namespace

from orchestrator.config.templating.fragments import Fragment
from orchestrator.config.templating.limits import (
    CHARACTERS_PER_STEP,
    MAX_BITS,
    TOO_LARGE,
    spend,
    weigh,
)
from orchestrator.config.templating.values import as_text, check_data
from orchestrator.errors import InputError

MAX_WIDTH = 99
TOO_WIDE = f"a width or a precision must be a plain number of at most {MAX_WIDTH}"
PERCENT_WIDTH = re.compile(r"[%)][-#0 +]*+(?:\d{0,2}\.)?(?:\*|\d{3})")
BRACE_WIDTH = re.compile(r"\{|\d{3}")
TAKE_A_WIDTH = frozenset({"batch", "indent", "round", "zfill"})

FILTER_NAMES = """
    abs batch capitalize count dictsort first float format int items join last length list lower
    map max min reject rejectattr replace reverse round select selectattr sort title unique upper
"""
TEXT_METHODS = """
    capitalize count endswith format isdigit join lower lstrip partition removeprefix removesuffix
    replace rpartition rsplit rstrip split splitlines startswith strip title upper zfill
"""
METHODS: dict[type, list[str]] = {
    str: TEXT_METHODS.split(),
    dict: ["get", "items", "keys", "values"],
    list: ["count", "index"],
}
OPERATORS = {"*": operator.mul, "**": operator.pow, "%": operator.mod}


class Metered:
    """A filter, or a method with its `owner`. None takes longer than the size of its subject
    times that of its other arguments."""

    def __init__(self, name: str, function: Callable[..., Any], *owner: Any) -> None:
        self._name, self._function, self._owner = name, function, owner
        self.jinja_pass_arg = getattr(function, "jinja_pass_arg", None)

    def __repr__(self) -> str:
        return self._name

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        own = arguments[1:] if self.jinja_pass_arg else arguments
        subject, *rest = (*self._owner, *own, *named.values())
        spend(weigh(subject) * weigh(rest) // CHARACTERS_PER_STEP)
        check_data([subject, rest])
        if self._name in TAKE_A_WIDTH and any(_is_wide(each) for each in rest):
            raise InputError(TOO_WIDE)
        if self._name == "format":
            _check_format(str(subject), with_braces=bool(self._owner))
        result = self._function(*arguments, **named)
        if isinstance(result, Iterable) and not isinstance(result, str | tuple | dict | Undefined):
            result = list(result)  # a generator would do its work after it was paid for
        weigh(result)
        return result


class OpaqueNamespace(Namespace):
    def __repr__(self) -> str:
        return "namespace"  # printing what it holds would be work that is not paid for


def calculate(symbol: str, left: Any, right: Any) -> Any:
    if symbol == "*":
        for sequence, count in ((left, right), (right, left)):
            if isinstance(sequence, str | list | tuple) and isinstance(count, int):
                spend(weigh(sequence) * max(count, 0) // CHARACTERS_PER_STEP)
    elif symbol == "%" and isinstance(left, str):
        spend(weigh(left) * weigh(right) // CHARACTERS_PER_STEP)
        check_data(right)
        _check_format(left, with_braces=False)
    elif symbol == "**" and isinstance(left, int) and isinstance(right, int):
        bits = (abs(left).bit_length() - 1) * max(right, 0)
        if bits > MAX_BITS:
            raise InputError(TOO_LARGE)
    return OPERATORS[symbol](left, right)


def _is_wide(argument: Any) -> bool:
    return isinstance(argument, int) and abs(argument) > MAX_WIDTH


def _check_format(text: str, with_braces: bool) -> None:
    if with_braces:
        is_wide = any(BRACE_WIDTH.search(spec or "") for _, _, spec, _ in Formatter().parse(text))
    else:
        is_wide = bool(PERCENT_WIDTH.search(text))
    if is_wide:
        raise InputError(TOO_WIDE)


def _range(*bounds: int) -> list[int]:
    numbers = range(*bounds)
    spend(len(numbers))
    return list(numbers)


def _trim(text: Any, chars: str | None = None) -> str:
    return text.trimmed() if isinstance(text, Fragment) and not chars else do_trim(text, chars)


def _indent(text: Any, *arguments: Any, **named: Any) -> str:
    """A macro's lines stay TOML, where indentation means nothing."""
    return text if isinstance(text, Fragment) else do_indent(text, *arguments, **named)


_FILTERS: dict[str, Callable[..., Any]] = {
    **{name: JINJA_FILTERS[name] for name in FILTER_NAMES.split()},
    "indent": _indent,
    "string": lambda value: "".join(as_text(value)),
    "sum": lambda numbers: sum(numbers),  # with a list to start from, it is quadratic
    "trim": _trim,
}
FILTERS: dict[str, Callable[..., Any]] = {
    **{name: Metered(name, function) for name, function in _FILTERS.items()},
    **{name: JINJA_FILTERS[name] for name in ("default", "d")},
}
# Jinja's own would format a string with `%`, unpaid.
TESTS: dict[str, Callable[..., bool]] = {
    "divisibleby": lambda value, num: calculate("%", value, num) == 0,
    "even": lambda value: calculate("%", value, 2) == 0,
    "odd": lambda value: calculate("%", value, 2) == 1,
}
GLOBALS = {"range": _range, "dict": dict, "namespace": OpaqueNamespace}
