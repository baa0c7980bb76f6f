"""How often the 95% intervals hold a known truth: python tests/benchmarks/interval_coverage.py"""

from itertools import product

import numpy as np

from orchestrator.reporting.statistics import mean_interval, paired_interval

TASKS = (30, 128, 500)
RATES = (0.02, 0.1, 0.3, 0.5, 0.9, 0.98)
CHANGES = ((0.02, 0.02), (0.02, 0.05), (0.1, 0.15), (0.5, 0.5), (0.5, 0.55), (0.3, 0.6), (0.9, 0.95))  # fmt: skip
REWARDS = {
    "0 or 1": lambda rng, chance: rng.binomial(1, chance),
    "0 or 1, 4 samples": lambda rng, chance: rng.binomial(4, chance) / 4,
    "0 or 1, 16 samples": lambda rng, chance: rng.binomial(16, chance) / 16,
    "fractional": lambda rng, chance: rng.beta(4 * chance + 1e-9, 4 * (1 - chance) + 1e-9),
    "continuous": lambda rng, chance: rng.normal(chance, 0.1),
}


def chances(rng, rate, tasks, trials):
    """Tasks differ as much as real ones do: at a rate of a half, any chance is as likely."""
    return rng.beta(2 * rate, 2 * (1 - rate), (trials, tasks))


def mean_coverage(reward, tasks, rate, trials):
    rng = np.random.default_rng(0)
    scores = REWARDS[reward](rng, chances(rng, rate, tasks, trials))
    return _share(map(mean_interval, scores.tolist()), rate)


def paired_coverage(reward, tasks, change, trials, redrawn=1.0):
    """`redrawn` is the share of tasks whose replies differ at all, as after a short greedy run."""
    rng, (early, late) = np.random.default_rng(0), change
    chance = chances(rng, early, tasks, trials)
    before = REWARDS[reward](rng, chance)
    after = REWARDS[reward](rng, chance + (1 - chance) * (late - early) / (1 - early))
    after = np.where(rng.random(chance.shape) < redrawn, after, before)
    return _share(map(paired_interval, before.tolist(), after.tolist()), redrawn * (late - early))


def _share(intervals, truth):
    return 100 * np.mean([low <= truth <= high for low, high in intervals])


def main(trials=2000):
    print("mean at", RATES)
    for reward, tasks in product(REWARDS, TASKS):
        _row(reward, tasks, [mean_coverage(reward, tasks, rate, trials) for rate in RATES])
    for redrawn, rewards in ((1.0, list(REWARDS)), (0.3, list(REWARDS)[:2])):
        print(f"paired, {redrawn:.0%} of the tasks redrawn, at", CHANGES)
        for reward, tasks in product(rewards, TASKS):
            _row(reward, tasks, [paired_coverage(reward, tasks, c, trials, redrawn) for c in CHANGES])  # fmt: skip


def _row(reward, tasks, shares):
    print(f"  {reward:20}{tasks:4}", *(f"{share:6.1f}" for share in shares), flush=True)


if __name__ == "__main__":
    main()
