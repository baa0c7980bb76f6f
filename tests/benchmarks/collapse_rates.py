"""Simulates runs, to measure how often a collapse is reported.

python -m tests.benchmarks.collapse_rates [RUNS]
"""

import random
import sys

from orchestrator.reporting.collapse import find_collapse
from orchestrator.reporting.evaluations import LOOKS

REWARDS = {
    "0 or 1": lambda rng, level: float(rng.random() < level),
    "rarely 0": lambda rng, level: float(rng.random() < level + 0.4),
    "continuous": lambda rng, level: rng.gauss(level, 0.3),
    "heavy-tailed": lambda rng, level: level * rng.lognormvariate(0, 1.5),
}


def share_with_alarm(levels, tasks, reward, runs):
    """`levels` has the true level at each evaluation. An alarm at any of them counts. Every score
    is drawn anew, which gives the best the most luck."""
    rng, alarms = random.Random(0), 0
    for _ in range(runs):
        history = []
        for step, level in enumerate(levels):
            rewards = {str(task): [REWARDS[reward](rng, level)] for task in range(tasks)}
            line = {"set": "set", "step": step, "samples": 1, "errors": 0, "rewards": rewards}
            history.append(line | {LOOKS: len(levels)})
            if find_collapse(history):
                alarms += 1
                break
    return alarms / runs


if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 1000
    for reward in REWARDS:
        for tasks, count in ((16, 5), (64, 3), (64, 11), (256, 11), (64, 41)):
            share = share_with_alarm([0.5] * count, tasks, reward, runs)
            print(f"flat, {reward}, {tasks} tasks, {count} evaluations: {share:.1%}", flush=True)
    for tasks in (32, 64, 256):
        for fall in (0.2, 0.4):
            share = share_with_alarm([0.2, *[0.8] * 7, *[0.8 - fall] * 3], tasks, "0 or 1", runs)
            print(f"falls by {fall}, {tasks} tasks, 11 evaluations: {share:.1%}", flush=True)
