"""Algebraic equivalence. Only the worker imports this, since any call here may never return."""

import re
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import verify
from sympy.parsing import sympy_parser

_MAX_EXPONENT = 100_000
# The parser fails on some names, and takes others for constants or operators: `E_1`, `\gamma`,
# the `T` of a transpose, the `d` of a differential. `dv/dt` would come out as 0.
_SUBSCRIPT = r" ?_ ?(?:\{(?:[^{}]|\{[^{}]*\})*\}|\\[a-zA-Z]+|\w)"
_OPERATOR = r"\\(?:log|sum|prod|int|lim|max|min|begin\{\w+\}|end\{\w+\}|Gamma(?= ?\())"
_NAME = re.compile(
    rf"{_OPERATOR}|(?P<name>\\frac\{{d ?[a-zA-Z]\}}\{{d ?[a-zA-Z]\}}"
    rf"|(?:\\(?:d?dot|hat|bar|vec|tilde) ?\{{[^{{}}]*\}}|\\[gG]amma|T|(?<![\d.])E|E(?![-+]?\d))"
    rf"(?:{_SUBSCRIPT})?'*|(?:\\[a-zA-Z]+|[a-zA-Z])(?:{_SUBSCRIPT}'*|'+))|\\[a-zA-Z]+|(?P<d>d)"
)
_CONVERSION = ConversionConfig(lowercase_symbols=False)


def forbid_evaluation() -> None:
    """sympy reads strings through `eval`; let it read only names and numerals.

    This also keeps decimals exact, which math-verify would round to six places.
    """

    def literal(text: str, *_: Any, **__: Any) -> Any:
        if text.isidentifier():
            return sympy.Symbol(text)
        if not re.fullmatch(r"-?[\d.]+(?:[eE][-+]?\d+)?", text):
            raise ValueError("neither a name nor a numeral")
        return sympy.Rational(text)

    sympy_parser.parse_expr = literal


def parses(latex: str) -> bool:
    parsed = _parse(latex)
    return parsed is not None and not parsed.has(sympy.nan, sympy.zoo)


def same_expression(gold_latex: str, answer_latex: str) -> bool:
    gold, answer = _parse(gold_latex), _parse(answer_latex)
    if gold is None or answer is None:
        return False
    if _is_astronomical(gold) or _is_astronomical(answer):
        return bool(gold == answer)
    if _is_scalar(gold) and _is_scalar(answer):
        gold, answer = gold.doit(), answer.doit()
        if gold.has(sympy.nan, sympy.zoo) or answer.has(sympy.nan, sympy.zoo):
            return False
        if gold == answer:
            return True
        if _differ_numerically(gold, answer):
            return False
        if (gold - answer).expand() == 0:  # far cheaper than math-verify's `simplify`
            return True
        # math-verify compares a lone symbol by name.
        gold, answer = gold + sympy.pi, answer + sympy.pi
    elif _is_range(gold) and _is_range(answer) and gold.free_symbols == answer.free_symbols:
        gold, answer = gold.as_set(), answer.as_set()
    return bool(verify(gold, answer, allow_set_relation_comp=True, timeout_seconds=None))


def _parse(latex: str) -> Any:
    # The parser would add or multiply numbers that only stand side by side.
    if re.search(r"(?<![_^])\d \d|^\{[^{}]*\}[ ,]*\{", latex):
        return None
    latex = latex.replace("°", r"^\circ").replace("%", r"\%")
    latex = _NAME.sub(_as_plain_variable, latex)
    try:
        parsed = latex2sympy(
            latex, convert_degrees=True, normalization_config=None, conversion_config=_CONVERSION
        )
        if not parsed.has(sympy.Symbol("i")):
            return parsed
        with sympy.evaluate(False):
            return parsed.xreplace({sympy.Symbol("i"): sympy.I})
    except MemoryError:
        raise
    except Exception:  # the parser raises the bare class
        return None


def _as_plain_variable(match: re.Match[str]) -> str:
    is_calculus = re.search(r"\\int|\\frac\{d\}", match.string)
    if not (match["name"] or (match["d"] and not is_calculus)):
        return match[0]
    stem, _, subscript = re.sub("[{} ]", "", match[0]).partition("_")
    name = stem + (subscript and "_" + subscript.replace("\\", ""))
    return rf"\variable{{v{name.encode().hex()}}}"


def _is_scalar(parsed: Any) -> bool:
    return isinstance(parsed, sympy.Expr) and not parsed.is_Matrix


def _is_range(parsed: Any) -> bool:
    """A chain such as `1 < x < 2`, which math-verify compares link by link."""
    return (
        isinstance(parsed, sympy.And) and not parsed.has(sympy.Eq) and len(parsed.free_symbols) == 1
    )


def _is_astronomical(parsed: Any) -> bool:
    """Detects huge powers and factorials from the inside out, before they use up the time."""
    for node in sympy.postorder_traversal(parsed):
        if isinstance(node, sympy.Pow | sympy.factorial) and node.args[-1].is_number:
            size = abs(node.args[-1].doit().evalf())
            if size.is_comparable and size > _MAX_EXPONENT:
                return True
    return False


def _differ_numerically(gold: Any, answer: Any) -> bool:
    """math-verify takes any difference below about 1e-15 for zero, and is slow to say no."""
    symbols = sorted(gold.free_symbols | answer.free_symbols, key=str)
    point = {symbol: sympy.Rational(13 + 6 * n, 17) for n, symbol in enumerate(symbols)}
    difference = (gold - answer).subs(point)
    coarse, fine = difference.evalf(30), difference.evalf(60, maxn=300)
    if not (fine.is_number and fine.is_finite) or fine.is_zero:
        return False
    # A true difference keeps its digits as precision grows; rounding noise shrinks.
    return bool(abs(coarse - fine) < abs(fine) / 10**10)
