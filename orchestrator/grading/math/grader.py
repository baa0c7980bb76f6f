"""Rewards a reply whose final answer equals the gold."""

import asyncio
import re
from concurrent.futures import Future
from importlib.util import find_spec

from orchestrator.errors import GraderError, missing_extra
from orchestrator.grading.gold import gold_text_or_list
from orchestrator.grading.math.comparison import Comparison, expressions_in, option_of
from orchestrator.grading.math.extraction import final_answers, final_options
from orchestrator.grading.math.limits import NoAnswerError, Outcome
from orchestrator.grading.math.reference import reference_answers
from orchestrator.grading.math.worker_client import WorkerClient
from orchestrator.grading.protocol import Grader
from orchestrator.grading.thinking import after_thinking
from orchestrator.records import Attempt, Grade, Task

# Shorter replies are read faster than a thread could be woken.
_INLINE_CHARACTERS = 1_000


class _NeedsAlgebraError(Exception):
    """The comparison cannot be finished in this process."""


class MathGrader(Grader):
    def __init__(self, answer: str) -> None:
        if find_spec("math_verify") is None:
            raise missing_extra("math_verify")
        self._column = answer
        self._worker = WorkerClient()
        self._parsed_golds: set[tuple[str, ...]] = set()

    def check(self, task: Task) -> None:
        golds = self._golds(task)
        if parsing := self._start_parsing(golds):
            self._require_parsed(golds, parsing.result())

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        golds, reply = self._golds(task), attempt.completion
        if parsing := self._start_parsing(golds):
            self._require_parsed(golds, await asyncio.wrap_future(parsing))
        try:
            if len(reply) <= _INLINE_CHARACTERS:
                golds, answers, outcome = _read_and_compare(golds, reply)
            else:
                golds, answers, outcome = await asyncio.to_thread(_read_and_compare, golds, reply)
        except NoAnswerError as reason:
            return Grade(0.0, detail=f"no answer: {reason}")
        outcome = outcome or await asyncio.wrap_future(self._worker.ask("accepts", golds, answers))
        return _grade(", ".join(golds), answers, outcome)

    async def close(self) -> None:
        self._worker.close()

    def _golds(self, task: Task) -> list[str]:
        value = gold_text_or_list(task, self._column)
        try:
            return reference_answers(value)
        except NoAnswerError as reason:
            raise self._unusable(str(value), str(reason)) from None

    def _start_parsing(self, golds: list[str]) -> Future[Outcome] | None:
        if tuple(golds) in self._parsed_golds:
            return None
        expressions = [found for gold in golds for found in expressions_in(gold)]
        return self._worker.ask("parses", golds, expressions) if expressions else None

    def _require_parsed(self, golds: list[str], outcome: Outcome) -> None:
        if outcome is Outcome.NO:
            raise self._unusable(", ".join(golds), "it is not a number, a word or valid LaTeX")
        # A gold that is too slow to parse still matches a reply that writes it the same way.
        if outcome not in (Outcome.YES, Outcome.OUT_OF_TIME):
            raise self._unusable(", ".join(golds), f"parsing it {outcome}")
        self._parsed_golds.add(tuple(golds))

    def _unusable(self, gold: str, reason: str) -> GraderError:
        return GraderError(
            f"the gold answer {_quoted(gold)} in `{self._column}` cannot be read: {reason}"
        )


def _read_and_compare(
    golds: list[str], completion: str
) -> tuple[list[str], list[str], Outcome | None]:
    """What is compared, and the outcome, which is None where it takes the worker."""
    golds, answers = _read(golds, after_thinking(completion))
    try:
        accepted = Comparison(_refuse_algebra).accepts(golds, answers)
    except _NeedsAlgebraError:
        return golds, answers, None
    return golds, answers, Outcome.YES if accepted else Outcome.NO


def _read(golds: list[str], reply: str) -> tuple[list[str], list[str]]:
    """Where the gold is an option, the reply's letter counts, and failing that its value."""
    gold = ", ".join(golds)
    # A small letter may be an option, or a value such as `e`.
    option = option_of(f"({gold}) {gold}" if re.fullmatch("[a-j]", gold) else gold)
    if option is None:
        return golds, final_answers(reply)
    if letters := final_options(reply):
        return [option.letter], letters
    if not option.text:
        raise NoAnswerError("no option is chosen")
    return [option.text], final_answers(reply)


def _refuse_algebra(gold: str, answer: str) -> bool:
    raise _NeedsAlgebraError


def _grade(gold: str, answers: list[str], outcome: Outcome) -> Grade:
    read = f"read {_quoted(', '.join(answers))}"
    if outcome is Outcome.YES:
        return Grade(1.0, detail=read)
    if outcome is Outcome.NO:
        several = " as several answers" if len(answers) > 1 else ""
        return Grade(0.0, detail=f"{read}{several}, expected {_quoted(gold)}")
    return Grade.failed(f"{read}, and comparing it with {_quoted(gold)} {outcome}")


def _quoted(text: str) -> str:
    return f"`{text}`" if len(text) <= 60 else f"`{text[:57]}...`"
