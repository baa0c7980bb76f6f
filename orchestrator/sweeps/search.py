"""Proposes settings with Optuna."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

from orchestrator.config.fields import takes_fractions
from orchestrator.config.keys import split_key
from orchestrator.config.sweep import Search
from orchestrator.errors import missing_extra
from orchestrator.planning.axes import Axis, identity
from orchestrator.planning.trials import Setting
from orchestrator.seeding import derive_seed

SIGNIFICANT_DIGITS = 3


def require_optuna() -> None:
    if find_spec("optuna") is None:
        raise missing_extra("optuna", "sweep")


def learns_by(search: Search, number: int) -> bool:
    return search.method == "tpe" and number >= search.random_trials


def propose(
    search: Search, ranges: list[Axis], number: int, merits: Iterable[tuple[Setting, float]]
) -> Setting:
    """It depends only on its arguments, so there is no study to keep. Higher merit is better."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = derive_seed(search.seed, number) % 2**32
    sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
    if learns_by(search, number):
        sampler = optuna.samplers.TPESampler(n_startup_trials=1, seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    shapes = {axis.key: _distribution(axis) for axis in ranges}
    for setting, merit in merits:
        params = {axis.key: _as_parameter(axis, setting[axis.key]) for axis in ranges}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=shapes, value=merit))
    params = study.ask(shapes).params
    return {axis.key: _as_value(axis, params[axis.key]) for axis in ranges}


def is_within_ranges(setting: Setting, ranges: list[Axis]) -> bool:
    def holds(axis: Axis, value: Any) -> bool:
        if isinstance(axis.values, list):
            return identity(value) in map(identity, axis.values)
        kinds = (int,) if _is_whole(axis) else (int, float)
        return type(value) in kinds and axis.values["low"] <= value <= axis.values["high"]

    keys = {axis.key for axis in ranges}
    return setting.keys() == keys and all(holds(axis, setting[axis.key]) for axis in ranges)


def own_values(setting: Setting, ranges: list[Axis]) -> Setting:
    """A recorded choice as the config has it, where a path knows its folder."""
    return {axis.key: _as_value(axis, _as_parameter(axis, setting[axis.key])) for axis in ranges}


def _is_whole(axis: Axis) -> bool:
    return all(isinstance(end, int) for end in axis.ends) and not takes_fractions(
        split_key(axis.key)
    )


def _distribution(axis: Axis) -> Any:
    from optuna import distributions

    if isinstance(axis.values, list):
        return distributions.CategoricalDistribution(range(len(axis.values)))
    shape = distributions.IntDistribution if _is_whole(axis) else distributions.FloatDistribution
    return shape(axis.values["low"], axis.values["high"], log=axis.values.get("log", False))


def _as_parameter(axis: Axis, value: Any) -> Any:
    is_choice = isinstance(axis.values, list)
    return list(map(identity, axis.values)).index(identity(value)) if is_choice else value


def _as_value(axis: Axis, parameter: Any) -> Any:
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
