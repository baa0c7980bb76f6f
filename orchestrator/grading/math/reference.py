"""Reads the answer out of a gold, which may be bare or a whole worked solution."""

import re
from functools import lru_cache

from orchestrator.grading.math.extraction import final_answers, require_readable
from orchestrator.grading.math.notation import standardize
from orchestrator.grading.math.prose import NoAnswerError

_MAX_WORDS = 6


@lru_cache(maxsize=1024)
def reference_answer(gold: str) -> str:
    """Raises `NoAnswerError`."""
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
    return answer
