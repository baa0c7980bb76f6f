"""The process that does symbolic work: imports sympy once, then forks for each question.

Questions and outcomes are lines on stdin and stdout. Every fork starts from the same state, so
an outcome does not depend on earlier questions.
"""

import contextlib
import gc
import json
import logging
import os
import resource
import select
import signal
import sys
from collections.abc import Callable
from enum import StrEnum

from orchestrator.graders.math.comparison import Comparison

# For each question. With the worker's start, this stays within two seconds.
CPU_SECONDS = 0.7
MEMORY_BYTES = 512 * 2**20


class MathResult(StrEnum):
    YES = "yes"
    NO = "no"
    OUT_OF_TIME = "ran out of time"
    OUT_OF_MEMORY = "ran out of memory"
    CRASHED = "crashed"


Decide = Callable[[str, list[str], list[str]], bool]

# Exit codes that no crash of the interpreter produces.
_EXIT_CODES = {MathResult.YES: 10, MathResult.NO: 11, MathResult.OUT_OF_MEMORY: 12}
_OUTCOMES = {code: outcome for outcome, code in _EXIT_CODES.items()}
_OUTCOMES[-signal.SIGPROF] = MathResult.OUT_OF_TIME


def serve(parent: int) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    decide = _load()
    # End of input is not enough: a fork of the parent may hold the pipe open.
    while os.getppid() == parent:
        if select.select([sys.stdin], [], [], 0.2)[0]:
            if not (question := sys.stdin.readline()):
                return
            print(decide_in_fork(decide, question), flush=True)


def _load() -> Decide:
    gc.disable()
    logging.disable()
    from orchestrator.graders.math import symbolic

    def decide(question: str, golds: list[str], texts: list[str]) -> bool:
        if question == "parses":
            return all(map(symbolic.parses, texts))
        return Comparison(symbolic.same_expression).accepts(golds, texts)

    symbolic.forbid_evaluation()
    # Fills the parser's caches and sympy's lazy imports, which every fork would pay for again.
    if not symbolic.same_expression(r"\frac{x^{2}-1}{\sqrt{4}(x-1)}", r"0.5x+\frac{1}{2}"):
        raise RuntimeError("math-verify fails on a known identity")
    gc.freeze()
    gc.enable()
    return decide


def decide_in_fork(decide: Decide, question: str) -> MathResult:
    if child := os.fork():
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return _OUTCOMES.get(exit_code, MathResult.CRASHED)
    outcome = MathResult.NO  # what sympy cannot work with is not shown to be equal
    try:
        os.dup2(2, 1)  # nothing that an answer makes it print may be read as the worker's reply
        _limit_resources()
        outcome = MathResult.YES if decide(*json.loads(question)) else MathResult.NO
    except MemoryError:
        outcome = MathResult.OUT_OF_MEMORY
    finally:
        os._exit(_EXIT_CODES[outcome])


def _limit_resources() -> None:
    # The kernel ends the process, even inside one long multiplication. Counting CPU time
    # keeps a busy machine from failing right answers.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    with contextlib.suppress(ValueError, OSError):  # already lower, or macOS
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))


if __name__ == "__main__":
    serve(parent=int(sys.argv[1]))
