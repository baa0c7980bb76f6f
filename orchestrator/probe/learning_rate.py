"""Measures how far a step moves the policy, and reports a rate that wrecks it or leaves it still.

One update gives a direction. The weights are then moved along it, and the policy scores replies
that the update was not made on. No rate is suggested, since the best rates of real tasks give KLs
that are far apart.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.config.training import TrainingConfig
from orchestrator.probe.stage import StageProbe
from orchestrator.training.datum import Datum, finite_or_none
from orchestrator.training.optimizer import learning_rate
from orchestrator.training.trainer import Trainer
from orchestrator.wording import counted

KEY = "training.learning_rate"
MEASURABLE_KL = 0.05
"""A step of this size stands out from the rounding of a forward pass, even in bfloat16."""
NEGLIGIBLE_KL = 1e-4
"""For all of a stage's steps together. The KLs of independent steps add up."""
LEAST_USEFUL_KL = 0.05
"""For all of a stage's steps, if they went the same way. In the sweeps of the benchmarks, the runs
that could not reach this made little or no gain."""
WRECKING_LOSS = 2.0
"""A step wrecks the policy if the logprob of an average token falls by this."""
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


class ScheduleFactors(NamedTuple):
    """A stage's steps, in units of a first step at the peak rate."""

    total: float
    sum_of_squares: float
    largest: float
    """Adam's first step moves every weight by the rate. Later ones are smaller, since momentum
    averages noisy gradients, so after a warm-up no step is as large."""


def schedule_factors(training: TrainingConfig) -> ScheduleFactors:
    unit, beta = training.model_copy(update={"learning_rate": 1.0}), training.adam_beta1
    steps = range(1, training.steps + 1, math.ceil(training.steps / MAX_SCHEDULE_STEPS))
    rates = [learning_rate(unit, step) for step in steps]
    sizes = (math.sqrt((1 - beta) / (1 + beta) * (1 + beta**n) / (1 - beta**n)) for n in steps)
    largest = max(rate * size for rate, size in zip(rates, sizes, strict=True))
    squares = sum(rate**2 for rate in rates)
    return ScheduleFactors(steps.step * sum(rates), steps.step * squares, largest)


async def check_learning_rate(
    stage: StageProbe, search: RateSearch, training: TrainingConfig
) -> dict[str, float | None]:
    """Reports a rate that is far off, and returns the figures."""
    rate, schedule = training.learning_rate, schedule_factors(training)
    largest = rate * schedule.largest
    measurable = await search.rate_for(MEASURABLE_KL, largest)
    if measurable and largest < measurable:
        shift = Shift(MEASURABLE_KL * (largest / measurable) ** 2, 0.0)
    else:
        shift = await search.shift(largest)

    is_sampled = stage.resources.stage.samples_rollouts
    evidence = f"At a learning rate of {rate:g}, {_describe(shift, is_sampled)}."
    advice = f"{KEY} tenfold or more, and probe again. A sweep then finds the best rate."
    first_kl = shift.kl / schedule.largest**2
    if shift.loss >= WRECKING_LOSS:
        if math.isfinite(shift.loss):
            evidence += f" The logprob of an average token falls by {shift.loss:.1f}."
        title = "One step wrecks the policy"
        stage.report("rate_too_high", title, evidence, f"Lower {advice}", stops=True)
    elif measurable and first_kl * schedule.sum_of_squares < NEGLIGIBLE_KL:
        # A small random model needs far higher rates than the usual ones, which must still run.
        stops, fix = rate < LOWEST_USEFUL_RATE, f"Raise {advice}" if rate else f"Set {KEY} above 0."
        stage.report("rate_too_low", "The policy hardly moves", evidence, fix, stops=stops)
    elif measurable and is_sampled and (reach := first_kl * schedule.total**2) < LEAST_USEFUL_KL:
        evidence += (
            f" Even if every step went the same way, {counted(training.steps, 'step')} would move "
            f"it by only {reach:.2g}, so the run is unlikely to show a gain."
        )
        fix = f"Train for many more steps, or raise {advice}"
        stage.report("rate_too_low", "The policy hardly moves", evidence, fix)
    else:
        stage.lines.append(evidence)
    return {"learning_rate": rate, "kl": finite_or_none(shift.kl)}


def _describe(shift: Shift, is_sampled: bool) -> str:
    if not math.isfinite(shift.kl):
        return "one step makes the model's outputs infinite or NaN"
    if is_sampled:
        return f"one step moves the policy by a KL of about {shift.kl:.2g} a token"
    return f"one step changes the logprob of a row's token by about {math.sqrt(2 * shift.kl):.2g}"
