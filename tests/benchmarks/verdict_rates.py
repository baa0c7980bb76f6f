"""How often each verdict is given to simulated runs: python tests/benchmarks/verdict_rates.py"""

from collections import Counter

import numpy as np

from orchestrator.records import Slice
from orchestrator.reporting.verdict import training_verdict

SHAPES = ((1, 2), (1, 10), (5, 2), (10, 1), (10, 10))
"""Sets, and graders of each."""
TASKS = (30, 128)
SCORES = (
    lambda rng, chance: rng.binomial(1, chance),
    lambda rng, chance: rng.binomial(4, chance) / 4,
    lambda rng, chance: rng.beta(4 * chance + 1e-9, 4 * (1 - chance) + 1e-9),
    lambda rng, chance: rng.normal(chance, 0.1),
)
RATES = (0.05, 0.3, 0.5, 0.95)


def simulated(rng, sets, graders, tasks, gain=0.0, fall=0.0):
    """Each grader draws a kind of score and a mean, and tasks differ in difficulty. The first
    grader of the first set truly gains `gain`, and the last of the last truly loses `fall`. Those
    two give 0 or 1, and start at a mean of a half."""
    histories = {}
    for number in range(sets):
        shifts = np.zeros(graders)
        shifts[0] += gain * (number == 0)
        shifts[-1] -= fall * (number == sets - 1)
        scores = np.array([_before_and_after(rng, tasks, shift) for shift in shifts], float)
        histories[f"set{number}"] = [_evaluation(step, scores[:, step]) for step in (0, 1)]
    return histories


def _before_and_after(rng, tasks, shift):
    draw, rate = (
        (SCORES[0], 0.5) if shift else (SCORES[rng.integers(len(SCORES))], rng.choice(RATES))
    )
    chance = rng.beta(2 * rate, 2 * (1 - rate), tasks)
    later = chance + 2 * shift * (1 - chance if shift > 0 else chance)
    return draw(rng, chance), draw(rng, later)


def _evaluation(step, scores):
    def by_task(values):
        return {task: [value] for task, value in enumerate(values.tolist())}

    graders = {f"grader{number}": by_task(own) for number, own in enumerate(scores)}
    return {
        "step": step, "samples": 1, "rewards": by_task(scores.sum(0)),
        "components": dict.fromkeys(graders), "grader_scores": graders,
    }  # fmt: skip


def verdict_rates(sets, graders, tasks, trials, **truth):
    rng = np.random.default_rng(0)
    runs = (simulated(rng, sets, graders, tasks, **truth) for _ in range(trials))
    counts = Counter(training_verdict([run])["verdict"] for run in runs)
    return Counter({verdict: count / trials for verdict, count in counts.items()})


def slice_rates(slices, tasks, trials, gain=0.0, fall=0.0):
    """One set, in equal slices. The first truly gains `gain`, and the last truly loses `fall`. Each
    other one is unchanged, with its own kind of score and its own mean."""
    rng, counts = np.random.default_rng(0), Counter()
    size, shifts = tasks // slices, [gain, *[0] * (slices - 2), -fall]
    parts = [Slice("kind", str(n), range(n * size, (n + 1) * size)) for n in range(slices)]
    for _ in range(trials):
        scores = np.hstack([_before_and_after(rng, size, shift) for shift in shifts])
        history = [_evaluation(step, scores[None, step]) | {"slices": parts} for step in (0, 1)]
        details = training_verdict([{"set": history}])["verdict_details"]
        counts[any("slice" in each for each in details["worse"])] += 1
    return counts[True] / trials


def print_slice_rates(trials=1000):
    print("slices tasks | a slice is called worse, if none is | if one falls by 0.2, by 0.4")
    for slices, tasks in ((2, 128), (4, 128), (16, 128), (4, 512), (16, 512), (64, 512)):
        shares = [slice_rates(slices, tasks, trials, gain=0.4)]
        shares += [slice_rates(slices, tasks, trials // 10, gain=0.4, fall=f) for f in (0.2, 0.4)]
        print(f"{slices:6}{tasks:6}", *(f"{100 * s:6.1f}" for s in shares), flush=True)


def main(trials=400):
    print("sets graders tasks | no change: better, mixed, worse | gain of 0.4: better, mixed | and a fall of 0.2, 0.4: mixed or worse")  # fmt: skip
    for sets, graders in SHAPES:
        for tasks in TASKS:
            flat = verdict_rates(sets, graders, tasks, trials)
            gain = verdict_rates(sets, graders, tasks, trials, gain=0.4)
            falls = (
                verdict_rates(sets, graders, tasks, trials // 4, gain=0.4, fall=f)
                for f in (0.2, 0.4)
            )
            shares = [flat["better"], flat["mixed"], flat["worse"], gain["better"], gain["mixed"]]
            shares += [each["mixed"] + each["worse"] for each in falls]
            print(f"{sets:4}{graders:8}{tasks:6}", *(f"{100 * s:6.1f}" for s in shares), flush=True)


if __name__ == "__main__":
    main()
    print_slice_rates()
