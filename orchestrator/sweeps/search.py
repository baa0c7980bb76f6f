"""Proposes the settings of a hyperparameter search, with Optuna."""

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from statistics import fmean
from typing import Any

from orchestrator.config.fields import takes_fractions
from orchestrator.config.keys import split_key
from orchestrator.config.sweep import Search
from orchestrator.errors import InputError, missing_extra
from orchestrator.planning.sweep_trials import (
    Setting,
    SweepAxis,
    SweepSpace,
    Trial,
    canonical_json,
    trials_of,
)
from orchestrator.seeding import derive_seed

SIGNIFICANT_DIGITS = 3


def require_optuna() -> None:
    if find_spec("optuna") is None:
        raise missing_extra("optuna", "sweep")


def uses_results(search: Search, number: int) -> bool:
    """Whether the proposal with this number depends on the results of earlier ones."""
    return search.method == "tpe" and number >= search.random_trials


def propose(
    search: Search, ranges: list[SweepAxis], number: int, scores: Iterable[tuple[Setting, float]]
) -> Setting:
    """Depends only on its arguments, so there is no study to store. A higher score is better."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = derive_seed(search.seed, number) % 2**32
    sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
    if uses_results(search, number):
        sampler = optuna.samplers.TPESampler(n_startup_trials=1, seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    shapes = {axis.key: _distribution(axis) for axis in ranges}
    for setting, score in scores:
        params = {axis.key: _as_parameter(axis, setting[axis.key]) for axis in ranges}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=shapes, value=score))
    params = study.ask(shapes).params
    return {axis.key: _as_value(axis, params[axis.key]) for axis in ranges}


def is_within_ranges(setting: Setting, ranges: list[SweepAxis]) -> bool:
    def holds(axis: SweepAxis, value: Any) -> bool:
        if isinstance(axis.values, list):
            return canonical_json(value) in map(canonical_json, axis.values)
        kinds = (int,) if _is_whole(axis) else (int, float)
        return type(value) in kinds and axis.values["low"] <= value <= axis.values["high"]

    keys = {axis.key for axis in ranges}
    return setting.keys() == keys and all(holds(axis, setting[axis.key]) for axis in ranges)


def as_config_values(setting: Setting, ranges: list[SweepAxis]) -> Setting:
    """Replaces each recorded choice with the config's own value, in which a path knows its
    folder."""
    return {axis.key: _as_value(axis, _as_parameter(axis, setting[axis.key])) for axis in ranges}


def _is_whole(axis: SweepAxis) -> bool:
    return all(isinstance(end, int) for end in axis.ends) and not takes_fractions(
        split_key(axis.key)
    )


def _distribution(axis: SweepAxis) -> Any:
    from optuna import distributions

    if isinstance(axis.values, list):
        return distributions.CategoricalDistribution(range(len(axis.values)))
    shape = distributions.IntDistribution if _is_whole(axis) else distributions.FloatDistribution
    return shape(axis.values["low"], axis.values["high"], log=axis.values.get("log", False))


def _as_parameter(axis: SweepAxis, value: Any) -> Any:
    is_choice = isinstance(axis.values, list)
    return (
        list(map(canonical_json, axis.values)).index(canonical_json(value)) if is_choice else value
    )


def _as_value(axis: SweepAxis, parameter: Any) -> Any:
    if isinstance(axis.values, list):
        return axis.values[parameter]
    if _is_whole(axis):
        return parameter
    # Short enough to read, and yet fine enough for a range such as 0.99 to 0.999.
    low, high = axis.ends
    for digits in range(SIGNIFICANT_DIGITS, 17):
        rounded = float(f"{parameter:.{digits}g}")
        if low <= rounded <= high and abs(rounded - parameter) <= (high - low) / 200:
            return rounded
    return float(parameter)


class Proposals:
    """The settings that a search has proposed so far."""

    def __init__(self, search: Search | None, space: SweepSpace, recorded: list[Setting]) -> None:
        if not all(is_within_ranges(each, space.ranges) for each in recorded):
            raise InputError(
                "the search no longer covers all the settings that it has tried; ranges can only "
                "grow, so undo that, or choose another --run-dir"
            )
        self._search, self._space = search, space
        self.settings = [as_config_values(each, space.ranges) for each in recorded]

    @property
    def has_more(self) -> bool:
        return self._search is not None and len(self.settings) < self._search.trials

    def trials(self) -> list[Trial]:
        return trials_of(self.settings, self._space)

    def next(self, scores: Mapping[str, float | None]) -> list[Trial]:
        """`scores` has the trials that have ended. One without a score counts as the worst so
        far."""
        assert self._search
        number, history = len(self.settings), []
        worst = min((score for score in scores.values() if score is not None), default=0.0)
        for setting in self.settings if uses_results(self._search, number) else ():
            real = (each for each in trials_of([setting], self._space) if not each.control_of)
            own = [scores[each.name] for each in real if each.name in scores]
            if own:
                history.append((setting, fmean(worst if each is None else each for each in own)))
        self.settings.append(propose(self._search, self._space.ranges, number, history))
        return trials_of(self.settings[-1:], self._space)
