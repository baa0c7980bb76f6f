"""What two runs must have in common for one of their scores to be compared."""

from collections.abc import Iterator

from orchestrator.config.environments.base import RowsConfig
from orchestrator.config.evaluation import Measurement
from orchestrator.config.run import Config
from orchestrator.config.sweep import Objective
from orchestrator.config.weights import weights_in_results
from orchestrator.planning.yardsticks import name_sets, tasks_and_graders

OTHER_TASKS, OTHER_GRADERS = "on other tasks", "under other graders"


def basis_of(
    config: Config, objective: Objective, hashes: dict[str, str], has_same_rows: bool = False
) -> dict[str, object]:
    """Each part is keyed by the words for a run that differs in it. A file counts by its hash, or
    by its path if it has none."""
    if objective.metric == "validation_loss":
        return {"on other validation rows": _validation_rows(config, hashes)}
    name = _set_name(config, objective)
    tasks, graders = tasks_and_graders(config, name, hashes, objective.grader, has_same_rows)
    basis = {OTHER_TASKS: tasks}
    if objective.metric not in ("mean_tokens", "truncated_rate"):
        basis[OTHER_GRADERS] = graders
    if objective.metric == "pass_at_k":
        rules = [(each.samples, each.pass_reward) for each, _ in _measurements(config, name)]
        basis["with another `samples` or `pass_reward`"] = rules[:1]
    return basis


def first_difference(one: dict[str, object], other: dict[str, object]) -> str | None:
    return next((words for words, part in one.items() if other.get(words) != part), None)


def task_range(config: Config, objective: Objective) -> object:
    """How many of the set's tasks are passed over, and how many at most are then evaluated.
    Finished runs are told apart by their tasks' ids instead."""
    if objective.metric == "validation_loss":
        return None
    for each, held_out in _measurements(config, _set_name(config, objective)):
        if isinstance(held_out, float):  # a share of a number of rows that is not known here
            return each.skip, each.instances, held_out
        limits = (each.instances, held_out and held_out - each.skip)
        return each.skip, min(filter(None, limits), default=None)
    return None


def objective_weights(config: Config, objective: Objective) -> dict[str, float]:
    return weights_in_results(config, _set_name(config, objective) or "")


def _set_name(config: Config, objective: Objective) -> str | None:
    names = (name for own in name_sets(config).values() for name in own.values())
    return objective.set or next(names, None)


def _measurements(config: Config, name: str | None) -> Iterator[tuple[Measurement, float | None]]:
    """Of the set in each stage that has it, with the number of rows that are held out for it."""
    for view, names in zip(config.views, name_sets(config).values(), strict=True):
        evaluation = view.config.evaluation
        yield from ((each, None) for each in evaluation.sets if names[each.name] == name)
        for each in view.config.environment:
            if names.get(each.label) == name:
                is_split = isinstance(each, RowsConfig) and not each.eval
                yield evaluation, getattr(each, "held_out", None) if is_split else None


def _validation_rows(config: Config, hashes: dict[str, str]) -> object:
    for _, stage in reversed(config.sft_stages):
        if stage.validation_data:
            return hashes.get(str(stage.validation_data), stage.validation_data)
        if stage.validation_rows != 0:
            data = hashes.get(str(stage.data), stage.data)
            return data, stage.demonstrations, stage.validation_rows
    return None
