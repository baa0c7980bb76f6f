"""How often the 95% intervals hold a known truth: python tests/benchmarks/interval_coverage.py"""

from itertools import product
from typing import NamedTuple

import numpy as np

from orchestrator.reporting.confidence_intervals import mean_interval, paired_interval

TASKS = (10, 30, 128, 500)
RATES = (0.02, 0.1, 0.3, 0.5, 0.9, 0.98)
CHANGES = ((0.02, 0.02), (0.02, 0.05), (0.1, 0.15), (0.5, 0.5), (0.5, 0.55), (0.3, 0.6), (0.9, 0.95))  # fmt: skip
REWARDS = {
    "0 or 1": lambda rng, chance: rng.binomial(1, chance),
    "0 or 1, 4 samples": lambda rng, chance: rng.binomial(4, chance) / 4,
    "0 or 1, 16 samples": lambda rng, chance: rng.binomial(16, chance) / 16,
    "fractional": lambda rng, chance: rng.beta(4 * chance + 1e-9, 4 * (1 - chance) + 1e-9),
    "continuous": lambda rng, chance: rng.normal(chance, 0.1),
}
# Other shapes of score, each with its true mean.
SHAPES = {
    "beta near 0": (lambda rng, size: rng.beta(0.1, 5, size), 0.1 / 5.1),
    "beta near 1": (lambda rng, size: rng.beta(10, 0.5, size), 10 / 10.5),
    "format 0.1, rarely right": (lambda rng, size: 0.1 * rng.binomial(1, 0.5, size) + 0.9 * rng.binomial(1, 0.03, size), 0.077),
    "under 0.2, rarely 1": (lambda rng, size: np.where(rng.random(size) < 0.05, 1, rng.uniform(0, 0.2, size)), 0.145),
    "beta, 4 samples": (lambda rng, size: rng.beta(0.05, 2, (4, *size)).mean(0), 0.05 / 2.05),
    "-1, rarely 1": (lambda rng, size: 2.0 * rng.binomial(1, 0.05, size) - 1, -0.9),
    "0 to 100, near 0": (lambda rng, size: 100 * rng.beta(0.3, 5, size), 30 / 5.3),
    "log-normal": (lambda rng, size: rng.lognormal(0, 1, size), np.exp(0.5)),
    "exponential penalty": (lambda rng, size: -rng.exponential(3, size), -3),
    "normal around 50": (lambda rng, size: rng.normal(50, 10, size), 50),
}  # fmt: skip


class Result(NamedTuple):
    coverage: float
    """In percent."""
    width: float


def chances(rng, rate, tasks, trials):
    """Tasks differ as much as real ones do: at a rate of a half, any chance is as likely."""
    return rng.beta(2 * rate, 2 * (1 - rate), (trials, tasks))


def mean_coverage(reward, tasks, rate, trials):
    rng = np.random.default_rng(0)
    scores = REWARDS[reward](rng, chances(rng, rate, tasks, trials))
    return _result(map(mean_interval, scores.tolist()), rate)


def paired_coverage(reward, tasks, change, trials, redrawn=1.0):
    """`redrawn` is the share of tasks whose replies differ at all, as after a short greedy run."""
    rng, (early, late) = np.random.default_rng(0), change
    chance = chances(rng, early, tasks, trials)
    before = REWARDS[reward](rng, chance)
    after = REWARDS[reward](rng, chance + (1 - chance) * (late - early) / (1 - early))
    after = np.where(rng.random(chance.shape) < redrawn, after, before)
    return _result(map(paired_interval, before.tolist(), after.tolist()), redrawn * (late - early))


def shape_coverage(shape, tasks, trials):
    """Of the mean, of a change from scores of 0, and of the change between two like models."""
    rng, (draw, truth) = np.random.default_rng(0), SHAPES[shape]
    first, second = draw(rng, (trials, tasks)).tolist(), draw(rng, (trials, tasks)).tolist()
    return [
        _result(map(mean_interval, first), truth),
        _result((paired_interval([0.0] * tasks, scores) for scores in first), truth),
        _result(map(paired_interval, first, second), 0),
    ]


def cluster_coverage(images, most_questions, change, trials, is_told=True):
    """Of the mean and of the change, where an image decides the chances of all its questions."""
    rng, (early, late), means, changes = np.random.default_rng(0), change, [], []
    for chance, moved in zip(chances(rng, early, images, trials), chances(rng, late, images, trials), strict=True):  # fmt: skip
        own = np.repeat(range(images), rng.integers(1, most_questions + 1, images))
        before, after = (rng.binomial(1, each[own]).tolist() for each in (chance, moved))
        clusters = own.tolist() if is_told else ()
        means.append(mean_interval(before, clusters=clusters))
        changes.append(paired_interval(before, after, clusters=clusters))
    return [_result(means, early), _result(changes, late - early)]


def _result(intervals, truth):
    low, high = np.array(list(intervals)).T
    return Result(100 * np.mean((low <= truth) & (truth <= high)), np.mean(high - low))


def main(trials=2000):
    print("Each cell has the coverage in percent and the mean width.\nmean at", RATES)
    for reward, tasks in product(REWARDS, TASKS):
        _row(reward, tasks, [mean_coverage(reward, tasks, rate, trials) for rate in RATES])
    for redrawn, rewards in ((1.0, list(REWARDS)), (0.3, list(REWARDS)[:2])):
        print(f"paired, {redrawn:.0%} of the tasks redrawn, at", CHANGES)
        for reward, tasks in product(rewards, TASKS):
            _row(reward, tasks, [paired_coverage(reward, tasks, c, trials, redrawn) for c in CHANGES])  # fmt: skip
    print("other shapes: the mean, the change from 0, and the change between two like models")
    for shape, tasks in product(SHAPES, TASKS):
        _row(shape, tasks, shape_coverage(shape, tasks, trials))
    for is_told in (True, False):
        print("the mean and the change", "with" if is_told else "without", "clusters, at", CHANGES[::3])  # fmt: skip
        for most, images in product((5, 20), (4, 10, 30)):
            results = [r for c in CHANGES[::3] for r in cluster_coverage(images, most, c, trials, is_told)]  # fmt: skip
            _row(f"up to {most} questions an image", images, results)


def _row(reward, tasks, results):
    cells = (f"{coverage:7.1f} {width:6.3f}" for coverage, width in results)
    print(f"  {reward:26}{tasks:4}", *cells, flush=True)


if __name__ == "__main__":
    main()
