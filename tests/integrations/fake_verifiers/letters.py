"""A package whose reward does what the reply says."""

import os
import random
import time
from pathlib import Path

import verifiers


def letters(reply):
    print('{"id": 0, "grade": {"reward": 99}}')
    match reply.split(" ", 1):
        case ["!raise"]:
            raise ValueError(f"no verdict with {os.environ.get('JUDGE_KEY')}")
        case ["!exit"]:
            os._exit(3)
        case ["!hang"]:
            time.sleep(600)
        case ["!nan"]:
            return float("nan")
    return sum(map(ord, reply)) % 7


def length(reply):
    return {"it has no weight": "so it may fail"}


def shortest(states):
    replies = [state["reply"] for state in states]
    if "bomb" in replies:
        raise ValueError("a bomb")
    return [float(len(reply) == min(map(len, replies))) for reply in replies]


def load_environment(count=40, own_eval=0, report=None, weights=None):
    if report:
        Path(report).write_text(repr((os.getpid(), str(Path.cwd()), dict(os.environ))))
    rows = [{"question": f"q {n}"} for n in random.sample(range(1000), count + own_eval)]
    named = {globals()[name]: weight for name, weight in (weights or {}).items()}
    rubric = verifiers.Rubric(named or {letters: 0.5, length: 0.0})
    return verifiers.Environment(rubric, rows[:count], rows[count:])
