"""Rewards a reply whose final answer equals the gold."""

import asyncio
from concurrent.futures import Future
from importlib.util import find_spec

from orchestrator.errors import GraderError, missing_extra
from orchestrator.grading.gold import gold_text
from orchestrator.grading.math.comparison import Comparison, expressions_in
from orchestrator.grading.math.extraction import final_answers
from orchestrator.grading.math.limits import Outcome
from orchestrator.grading.math.prose import NoAnswerError
from orchestrator.grading.math.reference import reference_answer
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
        self._parsed_golds: set[str] = set()

    def check(self, task: Task) -> None:
        gold = self._gold(task)
        if parsing := self._start_parsing(gold):
            self._require_parsed(gold, parsing.result())

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        gold = self._gold(task)
        if parsing := self._start_parsing(gold):
            self._require_parsed(gold, await asyncio.wrap_future(parsing))
        try:
            if len(attempt.completion) <= _INLINE_CHARACTERS:
                answers, outcome = _read_and_compare(gold, attempt.completion)
            else:
                answers, outcome = await asyncio.to_thread(
                    _read_and_compare, gold, attempt.completion
                )
        except NoAnswerError as reason:
            return Grade(0.0, detail=f"no answer: {reason}")
        outcome = outcome or await asyncio.wrap_future(self._worker.ask("accepts", gold, answers))
        return Grade(float(outcome is Outcome.YES), detail=_detail(gold, answers, outcome))

    async def close(self) -> None:
        self._worker.close()

    def _gold(self, task: Task) -> str:
        text = gold_text(task, self._column)
        try:
            return reference_answer(text)
        except NoAnswerError as reason:
            raise self._unusable(text, str(reason)) from None

    def _start_parsing(self, gold: str) -> Future[Outcome] | None:
        expressions = [] if gold in self._parsed_golds else expressions_in(gold)
        return self._worker.ask("parses", gold, expressions) if expressions else None

    def _require_parsed(self, gold: str, outcome: Outcome) -> None:
        if outcome is Outcome.NO:
            raise self._unusable(gold, "it is not a number, a word or valid LaTeX")
        if outcome is not Outcome.YES:
            raise self._unusable(gold, f"parsing it {outcome}")
        self._parsed_golds.add(gold)

    def _unusable(self, gold: str, reason: str) -> GraderError:
        return GraderError(
            f"the gold answer {_quoted(gold)} in `{self._column}` cannot be read: {reason}"
        )


def _read_and_compare(gold: str, completion: str) -> tuple[list[str], Outcome | None]:
    """The outcome is None where it takes the worker."""
    answers = final_answers(after_thinking(completion))
    try:
        accepted = Comparison(_refuse_algebra).accepts(gold, answers)
    except _NeedsAlgebraError:
        return answers, None
    return answers, Outcome.YES if accepted else Outcome.NO


def _refuse_algebra(gold: str, answer: str) -> bool:
    raise _NeedsAlgebraError


def _detail(gold: str, answers: list[str], outcome: Outcome) -> str:
    read = f"read {_quoted(', '.join(answers))}"
    if outcome is Outcome.YES:
        return read
    if outcome is Outcome.NO:
        several = " as several answers" if len(answers) > 1 else ""
        return f"{read}{several}, expected {_quoted(gold)}"
    return f"{read}, and comparing it with {_quoted(gold)} {outcome}"


def _quoted(text: str) -> str:
    return f"`{text}`" if len(text) <= 60 else f"`{text[:57]}...`"
