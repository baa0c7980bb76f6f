"""Which evaluation sets of different stages are the same, and so can be compared."""

from collections.abc import Iterator
from typing import Any

from orchestrator.config.environments.base import RowsConfig
from orchestrator.config.environments.remote import PATIENCE_KEYS
from orchestrator.config.evaluation import Measurement
from orchestrator.config.keys import leaves
from orchestrator.config.run import Config
from orchestrator.environments.inheritance import owner

INHERITED = ("prompt", "system", "graders", "tools")
IDLE_KEYS = ("weight", "prompt", "system", "tools", "held_out", *PATIENCE_KEYS)
"""Settings of an environment that change neither its tasks nor how they are graded."""
GRADING_KEYS = ("factory", "options", "verify", "verifier_files")
"""Those that decide the rewards of an environment which has no `graders`."""

SetNames = dict[str, str]
"""From a set's name in a config to its name in the results."""


def name_sets(config: Config) -> dict[str, SetNames]:
    """For each view of the config. A set that a stage changes is named `SET@STAGE`."""
    taken: dict[str, Any] = {}
    names: dict[str, SetNames] = {}
    for view in config.views:
        names[view.name] = {}
        for label, definition in definitions(view.config):
            known = (name for name, other in taken.items() if other == (label, definition))
            name = next(known, f"{label}@{view.name}" if label in taken else label)
            taken[name] = label, definition
            names[view.name][label] = name
    return names


def definitions(config: Config) -> Iterator[tuple[str, Any]]:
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
        idle = {"weight", *PATIENCE_KEYS}
        tasks = environment.model_dump(exclude=idle | {"train"} if has_own_rows else idle)
        if environment.has_tasks:
            yield environment.label, (shared, measurement, tasks)
    for each in config.evaluation.sets:
        used = [getattr(owner(key, each, first), key) for key in INHERITED]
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

    for view, names in zip(config.views, name_sets(config).values(), strict=True):
        label = next((label for label, own in names.items() if own == name), None)
        first = next(iter(view.config.environment), None)
        for each in view.config.evaluation.sets:
            if each.name == label:
                tasks = rows(each.model_dump(include={"data"}))
                return tasks, scoring(owner("graders", each, first).graders or ())
        for environment in view.config.environment:
            if environment.label == label:
                own = environment.model_dump(exclude={*IDLE_KEYS, "graders"})
                train = rows({"train": own.pop("train", None)})
                tasks = rows(own["eval"]) if own.get("eval") else [*train, *contents(own)]
                if graders := getattr(environment, "graders", None):
                    return tasks, scoring(graders)
                return tasks, contents(environment.model_dump(include=set(GRADING_KEYS)))
    return None, None
