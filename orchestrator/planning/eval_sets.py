"""Decides which evaluation sets are the same, across stages and runs, so that scores can be compared."""

from collections.abc import Iterator
from typing import Any

from orchestrator.config.environment import RowsConfig
from orchestrator.config.evaluation import Measurement
from orchestrator.config.keys import leaves
from orchestrator.config.run import Config, weights_in_results
from orchestrator.config.sweep import Objective
from orchestrator.config.traits import Trait, keys_with
from orchestrator.environments.evaluation_sets import setting_owner

INHERITED = ("prompt", "system", "graders", "tools")
IDLE_KEYS = ("weight", "prompt", "system", "tools", "held_out")
"""Settings of an environment that change neither its tasks nor how they are graded."""

SetNames = dict[str, str]
"""From a set's name in a config to its name in the results."""


def result_set_names(config: Config) -> dict[str, SetNames]:
    """For each view of the config. A set that a stage changes is named `SET@STAGE`."""
    taken: dict[str, Any] = {}
    names: dict[str, SetNames] = {}
    for view in config.views:
        names[view.name] = {}
        for label, definition in set_definitions(view.config):
            known = (name for name, other in taken.items() if other == (label, definition))
            name = next(known, f"{label}@{view.name}" if label in taken else label)
            taken[name] = label, definition
            names[view.name][label] = name
    return names


def set_definitions(config: Config) -> Iterator[tuple[str, Any]]:
    """Each set, with all that decides what a given model scores on it."""
    rollout, first = config.rollout, next(iter(config.environment), None)
    shared = (
        config.model.chat_template,
        config.model.chat_template_kwargs,
        (config.max_turns, rollout.max_total_tokens, rollout.max_observation_tokens),
    )
    measurement = config.evaluation.model_dump(include=set(Measurement.model_fields))
    for environment in config.environment:
        has_own_rows = isinstance(environment, RowsConfig) and environment.eval
        idle = {"weight", *keys_with(Trait.OPERATIONAL, type(environment))}
        tasks = environment.model_dump(exclude=idle | {"train"} if has_own_rows else idle)
        if environment.has_tasks:
            yield environment.label, (shared, measurement, tasks)
    for each in config.evaluation.sets:
        used = [getattr(setting_owner(key, each, first), key) for key in INHERITED]
        yield each.name, (shared, each.model_dump(), used)


def tasks_and_graders(
    config: Config,
    name: str | None,
    hashes: dict[str, str],
    grader: str | None = None,
    has_same_rows: bool = False,
) -> tuple[object, object]:
    """For comparing runs: what decides the ids of a set's tasks, and what decides their rewards,
    or the score of one `grader`. A file or a plug-in counts by its entry in `hashes`. Where
    the runs are known to have evaluated the same rows, the file that held them doesn't count."""

    def content(value: Any) -> object:
        source, _, function = str(value).rpartition(":")
        return (hashes[source], function) if source in hashes else hashes.get(value, value)

    def contents(settings: Any) -> list[object]:
        return [content(value) for _, value in leaves(settings)]

    def rows(source: Any) -> list[object]:
        return [] if has_same_rows else contents(source)

    def scoring(graders: Any) -> list[object]:
        if grader is None:
            return contents([each.model_dump() for each in graders])
        named = (each for each in graders if (each.name or each.kind) == grader)
        return contents([each.model_dump(exclude={"weight"}) for each in named])

    for view, names in zip(config.views, result_set_names(config).values(), strict=True):
        label = next((label for label, own in names.items() if own == name), None)
        first = next(iter(view.config.environment), None)
        for each in view.config.evaluation.sets:
            if each.name == label:
                tasks = rows(each.model_dump(include={"data"}))
                return tasks, scoring(setting_owner("graders", each, first).graders or ())
        for environment in view.config.environment:
            if environment.label == label:
                operational = keys_with(Trait.OPERATIONAL, type(environment))
                own = environment.model_dump(exclude={*IDLE_KEYS, *operational, "graders"})
                train = rows({"train": own.pop("train", None)})
                tasks = rows(own["eval"]) if own.get("eval") else [*train, *contents(own)]
                if graders := getattr(environment, "graders", None):
                    return tasks, scoring(graders)
                grading = keys_with(Trait.GRADING, type(environment))
                return tasks, contents(environment.model_dump(include=set(grading)))
    return None, None


OTHER_TASKS, OTHER_GRADERS = "on other tasks", "under other graders"


def comparison_basis(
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
    names = (name for own in result_set_names(config).values() for name in own.values())
    return objective.set or next(names, None)


def _measurements(config: Config, name: str | None) -> Iterator[tuple[Measurement, float | None]]:
    """Of the set in each stage that has it, with the number of rows that are held out for it."""
    for view, names in zip(config.views, result_set_names(config).values(), strict=True):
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
