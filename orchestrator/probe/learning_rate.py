"""Finds the learning rate at which a step moves the policy by a target KL, and judges the config's.

One update gives a direction. The weights are then moved along it by several rates, and each time
the policy scores replies that the update was not made on.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.config.training import TrainingConfig
from orchestrator.probe.stage import StageProbe
from orchestrator.training.datum import Datum
from orchestrator.training.optimizer import finite_or_none, learning_rate
from orchestrator.training.trainer import Trainer

KEY = "training.learning_rate"
TARGET_KL = 0.05
"""For each token, in one step of a short run."""
SHORT_RUN_STEPS = 4.0
"""In steps at the peak rate; ten on a linear schedule come to about this. The KLs of independent
steps add up, so a longer run divides the same total among its steps."""
WRECKING_LOSS = 2.0
"""A step wrecks the policy if the logprob of an average token falls by this."""
TOO_HIGH_FACTOR, TOO_LOW_FACTOR = 10, 30
LOWEST_USEFUL_RATE = 1e-7
"""Published recipes for language models stay at or above it."""

FIRST_RATES = (1e-6, 1e-3)
MAX_RATE, MAX_TRIES, MAX_LEAP = 1.0, 8, 30.0
CLOSE_ENOUGH = 2.0
"""Within this factor of the rate, the KL is taken to grow with the rate's square."""
MAX_SCHEDULE_STEPS = 10_000


class Shift(NamedTuple):
    """How a step changed the logprobs of some tokens."""

    kl: float
    """Half the mean square of the changes. For a small step, that is the KL on sampled tokens, and
    unlike k3 it is not ruled by one rare token."""
    loss: float
    """How far they fell on average."""


class RateSearch:
    """The policy must have made one step at a rate of 0, in `updates` updates."""

    def __init__(
        self, policy: Trainer, data: Sequence[Datum], temperature: float, updates: int
    ) -> None:
        self._policy, self._data, self._temperature = policy, data, temperature
        self._updates, self._rate = updates, 0.0
        self._before: Tensor | None = None
        self._shifts: dict[float, Shift] = {}

    async def shift(self, rate: float) -> Shift:
        if self._before is None:
            await self._policy.dither_weights()
            self._before = await self._logprobs()
        if rate not in self._shifts:
            await self._policy.move_weights((rate - self._rate) * self._updates)
            self._rate = rate
            change = await self._logprobs() - self._before
            shift = Shift(float(change.square().mean()) / 2, -float(change.mean()))
            self._shifts[rate] = shift if math.isfinite(shift.kl) else Shift(math.inf, math.inf)
        return self._shifts[rate]

    async def rate_for(self, kl: float, guess: float) -> float | None:
        """Returns None if no rate moves the policy that far."""
        rate, low, high = min(max(guess, FIRST_RATES[0]), FIRST_RATES[1]), 0.0, math.inf
        for _ in range(MAX_TRIES):
            found = (await self.shift(rate)).kl
            factor = min(max(math.sqrt(kl / found), 1 / MAX_LEAP), MAX_LEAP) if found else MAX_LEAP
            if 1 / CLOSE_ENOUGH <= factor <= CLOSE_ENOUGH:
                return rate * factor
            low, high = (rate, high) if factor > 1 else (low, rate)
            if high <= CLOSE_ENOUGH * low:
                return math.sqrt(low * high)
            if low == MAX_RATE:
                break
            rate = min(rate * factor, MAX_RATE)
            if low and high < math.inf and not low * 1.2 < rate < high / 1.2:
                rate = math.sqrt(low * high)
        return None

    async def _logprobs(self) -> Tensor:
        outputs = await self._policy.forward(self._data, self._temperature)
        return torch.tensor([each for own in outputs for each in own.logprobs], dtype=torch.float64)


def schedule_factors(training: TrainingConfig) -> tuple[float, float]:
    """Returns the run's length in steps at the peak rate, and the size of its largest step as a
    share of a first step at that rate.

    Adam's first step moves every weight by the rate. Later ones are smaller, since momentum
    averages noisy gradients, so after a warm-up no step is as large."""
    unit, beta = training.model_copy(update={"learning_rate": 1.0}), training.adam_beta1
    steps = range(1, training.steps + 1, math.ceil(training.steps / MAX_SCHEDULE_STEPS))
    rates = [learning_rate(unit, step) for step in steps]
    sizes = (math.sqrt((1 - beta) / (1 + beta) * (1 + beta**n) / (1 - beta**n)) for n in steps)
    largest = max(rate * size for rate, size in zip(rates, sizes, strict=True))
    return steps.step * sum(rate**2 for rate in rates), largest


async def check_learning_rate(
    stage: StageProbe, search: RateSearch, training: TrainingConfig
) -> dict[str, float | None]:
    """Reports a rate that is far off, and returns the figures."""
    rate, (length, share) = training.learning_rate, schedule_factors(training)
    largest = rate * share
    for_one_step = await search.rate_for(TARGET_KL, largest)
    if for_one_step and largest < for_one_step:
        # Measuring so small a step would mostly show the rounding of the forward pass.
        shift = Shift(TARGET_KL * (largest / for_one_step) ** 2, 0.0)
    else:
        shift = await search.shift(largest)
    target = TARGET_KL * min(1, SHORT_RUN_STEPS / length)
    best = for_one_step and float(f"{for_one_step * math.sqrt(target / TARGET_KL):.1e}")

    is_sampled = stage.resources.stage.samples_rollouts
    evidence = f"At a learning rate of {rate:g}, {_describe(shift, is_sampled)}."
    advice = f"A rate of {best:g} would suit a run of this length." if best else ""
    suggested = {KEY: best} if best else {}
    # Rows that the model did not write may rightly become far more likely in one step.
    is_far_above = is_sampled and for_one_step and largest > TOO_HIGH_FACTOR * for_one_step
    if shift.loss >= WRECKING_LOSS or is_far_above:
        wrecks = shift.loss >= WRECKING_LOSS
        if wrecks and math.isfinite(shift.loss):
            evidence += f" The logprob of an average token falls by {shift.loss:.1f}."
        title = "One step wrecks the policy" if wrecks else "The learning rate is high"
        fix = advice or f"Lower {KEY}."
        stage.report("rate_too_high", title, evidence, fix, stops=wrecks, suggested=suggested)
    elif best and rate * TOO_LOW_FACTOR < best:
        # A small random model needs far higher rates than the usual ones, which must still run.
        stops = rate < LOWEST_USEFUL_RATE
        title = "The policy hardly moves"
        stage.report("rate_too_low", title, evidence, advice, stops=stops, suggested=suggested)
    else:
        stage.lines.append(f"{evidence} {advice if is_sampled else ''}".rstrip())
    return {
        "learning_rate": rate,
        "kl": finite_or_none(shift.kl),
        "target_kl": target,
        "suggested_learning_rate": best,
    }


def _describe(shift: Shift, is_sampled: bool) -> str:
    if not math.isfinite(shift.kl):
        return "one step makes the model's outputs infinite or NaN"
    if is_sampled:
        return f"one step moves the policy by a KL of about {shift.kl:.2g} a token"
    return f"one step changes the logprob of a row's token by about {math.sqrt(2 * shift.kl):.2g}"
