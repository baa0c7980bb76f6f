"""Reads the answer out of a gold, which may be bare, a whole worked solution, or a list."""

import ast
import json
import re
from functools import lru_cache
from typing import Any

from orchestrator.grading.math.extraction import final_answers, require_readable, unworded
from orchestrator.grading.math.limits import NoAnswerError
from orchestrator.grading.math.notation import standardize
from orchestrator.tables.values import SpelledFloat

_MAX_WORDS = 6
# A list that was saved as text. `[1, 2]`, with no quotes, is an interval.
_QUOTED = r"""'(?:[^'\\]|\\.)*'|\"(?:[^"\\]|\\.)*\""""
_SAVED_LIST = re.compile(rf"\[\s*(?:(?:(?:{_QUOTED})[\s,]*)*|(?P<number>-?[\d.]+))\]")


def reference_answers(gold: Any) -> list[str]:
    """One answer, or one for each item of a list. Raises `NoAnswerError`."""
    if isinstance(gold, str) and (saved := _SAVED_LIST.fullmatch(gold.strip())):
        gold = saved["number"] or [_unquoted(item) for item in re.findall(_QUOTED, gold)]
    if not isinstance(gold, list):
        return [_reference_answer(_as_text(gold))]
    if not gold:
        raise NoAnswerError("the list is empty")
    answers = [_item_answer(item) for item in gold]
    require_readable(", ".join(answers))
    return answers


def _item_answer(item: Any) -> str:
    first, *others = reference_answers(item)
    return f"({', '.join([first, *others])})" if others else first


def _unquoted(item: str) -> str:
    """Python and JSON double each backslash, but a person may have left LaTeX as it is."""
    is_escaped = not re.search(r"\\(?!n(?![a-z])|u[\da-f]{4}|['\"])", item.replace("\\\\", ""))
    try:
        return str(ast.literal_eval(item)) if is_escaped else item[1:-1]
    except (SyntaxError, ValueError):
        return item[1:-1]


def _as_text(gold: Any) -> str:
    if gold is None or isinstance(gold, dict):
        raise NoAnswerError("it is not text, a number or a list of them")
    return str(gold) if isinstance(gold, str | SpelledFloat) else json.dumps(gold)


@lru_cache(maxsize=1024)
def _reference_answer(gold: str) -> str:
    if r"\boxed" in gold or r"\fbox" in gold or ("####" not in gold and "nswer" in gold):
        return ", ".join(final_answers(gold))
    marked = gold.rpartition("####")[2].strip()
    require_readable(marked)
    answer = " ".join(standardize(marked).split()).removesuffix(".").strip()
    require_readable(answer)
    if answer.lower() in ("nan", "null", "n/a"):
        raise NoAnswerError("it stands for a missing value")
    if len(re.findall(r"(?<![\\{\w])[a-zA-Z]{2,}(?=[ .]|$)", answer)) > _MAX_WORDS:
        raise NoAnswerError(r"it is prose with no `####` or `\boxed` answer")
    return ", ".join(unworded(answer))
