"""Wall time of the math grader's verdicts on hostile and ordinary replies.

Run from the repository root: python -m tests.benchmarks.math_deadline
"""

import asyncio
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from orchestrator.graders.math.grader import MathGrader
from orchestrator.records import Attempt, Task

LIMIT_SECONDS = 2
RUNAWAY = r"\boxed{\binom{10^{9}}{10^{8}}}"
HOSTILE_ANSWERS = [
    "9^{9^{9^{9^{9}}}}",
    "((99!)!)!",
    "(99999^{99999})^{99999}",
    r"\sum_{n=1}^{10^{9}} n^n",
    "(x+y+z+1)^{9999}",
    r"\sqrt{" * 19 + "2" + "}" * 19,
    "|" * 300 + "x" + "|" * 300,
    "x+" * 400 + "1",
    "1e9999," * 140,
    "9" * 100_000,
    "{" * 5_000 + "}" * 5_000,
]
# Each is repeated to fill the window that is read, and to fill megabytes.
FLOODS = [
    *"9 ,.$*({}\\a-=^|\n",
    *("1,", "1 ", "1 + ", "1, ", "1 or ", "a ", "a-", "1 m ", "1 pens + ", "1. ", "1\n", "$1 "),
    *("answer is ", "answer is 1 ", "answer is 1, ", "answer\n", "#### 1\n", "If 1 ", "(1) "),
    *(r"\boxed{", r"\boxed{1}", r"\boxed{1} or ", r"\text{", r"\frac", r"\begin{matrix}"),
    *("111,", "111 ", "x=", "1:", "maybe 1 ", "so \\boxed{1} "),
    *("A ", "A. ", "A. x\n", "(A) ", "option ", "<answer>", "<result> ", "check: 1. ", "\\{x|"),
]


def timed(grader, reply, gold="4"):
    async def run():
        start = time.perf_counter()
        await grader.grade(Task("t", {"answer": gold}), Attempt(reply))
        return time.perf_counter() - start

    return asyncio.run(run())


def slowest(grader, label, replies):
    times = ((timed(grader, reply, gold), reply[:30]) for reply in replies for gold in ("4", "C"))
    seconds, reply = max(times)
    print(f"{label}, slowest: {seconds:.3f} s ({reply!r})")
    return seconds


def main():
    cold = []
    for _ in range(3):
        grader = MathGrader("answer")
        with ThreadPoolExecutor(1) as thread:
            cold.append(thread.submit(timed, grader, RUNAWAY).result())
        asyncio.run(grader.close())
    print("first call, a runaway, from a thread:", *(f"{seconds:.2f} s" for seconds in cold))

    grader = MathGrader("answer")
    timed(grader, RUNAWAY)
    boxed = [rf"\boxed{{{answer}}}" for answer in HOSTILE_ANSWERS]
    floods = [unit * (900 // len(unit)) for unit in FLOODS]
    worst = max(
        *cold,
        slowest(grader, "right after a runaway", [r"\boxed{\sqrt{16}}"]),
        slowest(grader, "hostile answers", boxed),
        slowest(grader, "floods of 900 characters, boxed", [rf"\boxed{{{f}1}}" for f in floods]),
        *(
            slowest(grader, f"floods of {size}", (u * (size // len(u)) + "1?!" for u in FLOODS))
            for size in (7_900, 4_000_000)
        ),
    )
    for gold, reply, repeats in [
        ("48", r"\boxed{48}", 500),
        ("48", "Tom has 41 + 7 = 48 pens.", 500),
        (r"5\sqrt{3}", r"\boxed{\sqrt{75}}", 20),
        ("x^2+2x+1", r"\boxed{(x+1)^2}", 20),
        (r"\sin 2x", r"\boxed{2\sin x\cos x}", 5),
    ]:
        median = statistics.median(timed(grader, reply, gold) for _ in range(repeats))
        print(f"{reply}: median of {repeats}, {median * 1000:.2f} ms")
    asyncio.run(grader.close())
    return int(worst > LIMIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
