"""Rewards a reply whose final answer equals the gold, with a worker process for the algebra."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec
from typing import Literal

from orchestrator.errors import GraderError, missing_extra
from orchestrator.graders.base import Grader
from orchestrator.graders.gold import (
    gold_text_or_list,
    require_empty_reply_fails,
    require_gold_passes,
)
from orchestrator.graders.math.comparison import Comparison, expressions_in, option_of
from orchestrator.graders.math.extraction import (
    NoAnswerError,
    final_answers,
    final_options,
    gold_answers,
)
from orchestrator.graders.math.values import NUMBER_WORDS, plain_number
from orchestrator.graders.math.worker import MathResult
from orchestrator.heartbeat import beat
from orchestrator.records import Attempt, Grade, Task
from orchestrator.runtime.child_processes import ChildLog, RestartCounter, describe_exit
from orchestrator.thinking import after_thinking

# Far beyond any start or question: only a stopped or starved worker takes this long.
REPLY_TIMEOUT_S = 60
_EXIT_TIMEOUT_S = 5

# Shorter replies are read faster than a thread could be woken.
_INLINE_CHARACTERS = 1_000


class MathWorkerError(Exception):
    """The worker failed, which says nothing about the answer. A new one serves the next call."""


class _NeedsAlgebraError(Exception):
    """The comparison cannot be finished in this process."""


class MathGrader(Grader):
    def __init__(self, answer: str) -> None:
        if find_spec("math_verify") is None:
            raise missing_extra("math_verify", "eval")
        self._column = answer
        self._worker = MathWorkerClient()
        self._parsed_golds: set[tuple[str, ...]] = set()

    def check(self, task: Task) -> None:
        golds = self._golds(task)
        if parsing := self._start_parsing(golds):
            self._require_parsed(golds, parsing.result())

    async def self_test(self, task: Task) -> None:
        reply = rf"\boxed{{{', '.join(self._golds(task))}}}"
        await require_gold_passes(self, task, self._column, reply)
        await require_empty_reply_fails(self, task, self._column)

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
            return Grade.unreadable(f"no answer: {reason}")
        outcome = outcome or await asyncio.wrap_future(self._worker.ask("accepts", golds, answers))
        return _grade(", ".join(golds), answers, outcome)

    async def close(self) -> None:
        self._worker.close()

    def _golds(self, task: Task) -> list[str]:
        value = gold_text_or_list(task, self._column)
        try:
            return gold_answers(value)
        except NoAnswerError as reason:
            raise self._unusable(str(value), str(reason)) from None

    def _start_parsing(self, golds: list[str]) -> Future[MathResult] | None:
        if tuple(golds) in self._parsed_golds:
            return None
        expressions = [found for gold in golds for found in expressions_in(gold)]
        return self._worker.ask("parses", golds, expressions) if expressions else None

    def _require_parsed(self, golds: list[str], outcome: MathResult) -> None:
        if outcome is MathResult.NO:
            raise self._unusable(", ".join(golds), "it is not a number, a word or valid LaTeX")
        # A gold that is too slow to parse still matches a reply that writes it the same way.
        if outcome not in (MathResult.YES, MathResult.OUT_OF_TIME):
            raise self._unusable(", ".join(golds), f"parsing it {outcome}")
        self._parsed_golds.add(tuple(golds))

    def _unusable(self, gold: str, reason: str) -> GraderError:
        return GraderError(
            f"the gold answer {_quoted(gold)} in `{self._column}` cannot be read: {reason}"
        )


def _read_and_compare(
    golds: list[str], completion: str
) -> tuple[list[str], list[str], MathResult | None]:
    """Returns the golds and answers that were compared, and the result, or None for algebra."""
    golds, answers = _read(golds, after_thinking(completion))
    try:
        accepted = Comparison(_refuse_algebra).accepts(golds, answers)
    except _NeedsAlgebraError:
        return golds, answers, None
    return golds, answers, MathResult.YES if accepted else MathResult.NO


def _read(golds: list[str], reply: str) -> tuple[list[str], list[str]]:
    """If the gold is a multiple-choice option, the reply's letter counts, or else its value."""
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


def _grade(gold: str, answers: list[str], outcome: MathResult) -> Grade:
    read = f"read {_quoted(', '.join(answers))}"
    if outcome is MathResult.YES:
        return Grade(1.0, detail=read)
    if outcome is MathResult.NO:
        several = " as several answers" if len(answers) > 1 else ""
        detail = f"{read}{several}, expected {_quoted(gold)}"
        is_prose = all(map(_has_no_number, answers)) and plain_number(gold) is not None
        return Grade.unreadable(detail) if is_prose else Grade(0.0, detail=detail)
    return Grade.failed(f"{read}, and comparing it with {_quoted(gold)} {outcome}")


def _has_no_number(answer: str) -> bool:
    """Without a number in the reply, its last words are taken for the answer."""
    return not re.search(r"[\d\\]", answer) and NUMBER_WORDS.isdisjoint(answer.lower().split())


def _quoted(text: str) -> str:
    return f"`{text}`" if len(text) <= 60 else f"`{text[:57]}...`"


class MathWorkerClient:
    """Starts the worker when it is first needed, and sends it one question at a time."""

    def __init__(self) -> None:
        self._worker: _WorkerProcess | None = None
        self._restarts = RestartCounter("the math worker")
        self._closed = False
        self._lock = threading.Lock()
        # Waiting questions queue here, and leave the event loop's own threads free.
        self._queue = ThreadPoolExecutor(1, thread_name_prefix="math-worker")

    def ask(
        self, question: Literal["parses", "accepts"], golds: list[str], texts: list[str]
    ) -> Future[MathResult]:
        return self._queue.submit(self._answer, json.dumps([question, golds, texts]))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._worker:
                self._worker.kill()
        self._queue.shutdown()
        if self._worker:
            self._discard(self._worker)

    def _answer(self, line: str) -> MathResult:
        # One fork may be killed from outside. If the next dies too, the question is the cause.
        outcome = self._exchange(line)
        return self._exchange(line) if outcome is MathResult.CRASHED else outcome

    def _exchange(self, line: str) -> MathResult:
        worker = self._running()
        try:
            outcome = MathResult(worker.reply_to(line))
        except TimeoutError:
            raise self._discard(worker, f"gave no reply in {REPLY_TIMEOUT_S} s") from None
        except (OSError, ValueError):
            raise self._discard(worker) from None
        beat()
        return outcome

    def _running(self) -> "_WorkerProcess":
        if self._worker and self._worker.process.poll() is not None:
            self._discard(self._worker)
        with self._lock:
            if self._closed:
                raise MathWorkerError("the math grader is closed")
            self._restarts.check()
            self._worker = self._worker or _WorkerProcess()
            return self._worker

    def _discard(self, worker: "_WorkerProcess", reason: str = "") -> MathWorkerError:
        with self._lock:
            self._worker = None
        reason = reason or describe_exit(worker.wait(0.5))  # time to finish its traceback
        log = worker.close()
        if not self._closed:
            self._restarts.record(reason, log)
        last_line = log.rpartition("\n")[2]
        return MathWorkerError(f"the math worker {reason}: {last_line}".removesuffix(": "))


class _WorkerProcess:
    def __init__(self) -> None:
        self._log = ChildLog()
        self._channel, theirs = socket.socketpair()  # unlike a pipe, it takes a deadline
        self._channel.settimeout(REPLY_TIMEOUT_S)
        self._replies = self._channel.makefile("rb")
        module = "orchestrator.graders.math.worker"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-Wignore", "-m", module, f"{os.getpid()}"],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._log.fileno(),
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0"},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )

    def reply_to(self, line: str) -> str:
        self._channel.sendall(f"{line}\n".encode())
        return self._replies.readline().decode(errors="replace").strip()

    def wait(self, seconds: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode

    def kill(self) -> None:
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> str:
        """Kills the process, and returns the end of its log."""
        self.kill()
        self.wait(_EXIT_TIMEOUT_S)
        with self._channel, self._replies, contextlib.closing(self._log):
            return self._log.last_lines()
