"""Decides which evaluation sets are the same, so that their scores can be compared.

Within a run, that decides what each stage's sets are called in the results. Across runs, it
decides whether a sweep or a comparison may rank them.
"""

from collections.abc import Iterator
from typing import Any

from orchestrator.config.command import CommandSettings
from orchestrator.config.environment import PromptedConfig, RowsConfig
from orchestrator.config.evaluation import Measurement
from orchestrator.config.keys import leaves
from orchestrator.config.run import Config, weights_in_results
from orchestrator.config.seats import SEAT_KEYS, SeatsConfig
from orchestrator.config.settings import Settings, graders_of_set
from orchestrator.config.sweep import Objective
from orchestrator.config.tools import McpSettings, ToolKeys, tool_needs
from orchestrator.config.traits import Trait, keys_with
from orchestrator.environments.evaluation_sets import (
    agent_of_set,
    map_of_set,
    row_tools_of_set,
    setting_owner,
)
from orchestrator.records import grader_of

# What a named set takes from the first environment, unless it has its own.
INHERITED_KEYS = ("prompt", "system", "graders", "tools", "call_tool")
# In any kind of environment, these change neither the ids of its tasks nor how they are graded.
NEUTRAL_KEYS = (
    *("weight", "prompt", "system", "held_out", "continue_final_message"),
    *("tools", "call_tool", "mcp", "row_tools"),
)
# How two runs may differ, as a message would put it.
OTHER_TASKS, OTHER_GRADERS = "on other tasks", "under other graders"
OTHER_ROWS, OTHER_LOSS = "on other validation rows", "under another loss"

SetNames = dict[str, str]
"""Maps a set's name in the config to its name in the results."""


def result_set_names(config: Config) -> dict[str, SetNames]:
    """The names for each of `config.views`. A set that a stage changes is named `SET@STAGE`."""
    taken: dict[str, Any] = {}
    names: dict[str, SetNames] = {}
    for stage in config.views:
        names[stage.name] = {}
        for label, definition in set_definitions(stage.settings):
            known = (name for name, other in taken.items() if other == (label, definition))
            name = next(known, f"{label}@{stage.name}" if label in taken else label)
            taken[name] = label, definition
            names[stage.name][label] = name
    return names


def set_definitions(settings: Settings) -> Iterator[tuple[str, Any]]:
    """Each set's name, with every setting that affects what a given model scores on it."""
    rollout, first = settings.rollout, next(iter(settings.environment), None)
    shared = (
        settings.model.chat_template,
        settings.model.chat_template_kwargs,
        settings.topology.extra_body,
        (settings.max_turns, rollout.max_total_tokens, rollout.max_observation_tokens),
    )
    measurement = settings.evaluation.model_dump(include=set(Measurement.model_fields))
    for environment in (
        e.for_evaluation().without_relative_graders() for e in settings.environment
    ):
        has_own_rows = isinstance(environment, RowsConfig) and environment.eval
        ignored = {"weight", *keys_with(Trait.OPERATIONAL, type(environment))}
        tasks = environment.model_dump(exclude=ignored | {"train"} if has_own_rows else ignored)
        tasks["scripts"] = environment.needs.scripts
        if isinstance(environment, PromptedConfig):
            tasks["mcp"] = _server_definitions(environment)
        if environment.is_evaluated:
            yield environment.label, (shared, measurement, tasks)
    for each in settings.evaluation.sets:
        used = [getattr(setting_owner(key, each, first), key) for key in INHERITED_KEYS]
        used[INHERITED_KEYS.index("graders")] = graders_of_set(settings, each.name)
        used += [_server_definitions(setting_owner("mcp", each, first))]
        used += [row_tools_of_set(each, first)]
        if each.images is None and isinstance(first, RowsConfig) and first.images is not None:
            used += [first.images]
        if agent := agent_of_set(each, first):
            used = [agent.model_dump(exclude={"weight"}), agent.scripts]
        yield each.name, (shared, each.model_dump(exclude={"mcp"}), used, map_of_set(each, first))


def _server_definitions(table: ToolKeys) -> list[object]:
    operational = set(keys_with(Trait.OPERATIONAL, McpSettings))
    servers = (each.model_dump(exclude=operational) for each in table.mcp or ())
    return [*servers, tool_needs(table).scripts]


def stages_that_grade(settings: Settings) -> dict[str, list[str]]:
    """For each set, the stages whose outputs its graders use."""
    return {
        name: [
            output.stage
            for each in graders_of_set(settings, name)
            for output in each.needs.outputs.values()
        ]
        for name in settings.set_names
    }


def tasks_and_graders(
    config: Config,
    name: str | None,
    hashes: dict[str, str],
    grader: str | None = None,
    has_same_rows: bool = False,
) -> tuple[object, object]:
    """Two values for comparing runs: what determines the ids of a set's tasks, and what
    determines their rewards or, with `grader`, that grader's scores.

    A file or a plug-in is identified by its entry in `hashes`. With `has_same_rows`, the runs are
    known to have evaluated the same rows, so the file that held those is ignored.
    """

    def content(value: Any) -> object:
        return _content(value, hashes)

    def contents(settings: Any) -> list[object]:
        return [content(value) for _, value in leaves(settings)]

    def rows(source: Any) -> list[object]:
        return [] if has_same_rows else contents(source)

    def scoring(graders: Any) -> list[object]:
        if grader is None:
            return contents([each.model_dump() for each in graders])
        named = (each for each in graders if (each.name or each.kind) == grader_of(grader))
        return contents([each.model_dump(exclude={"weight"}) for each in named])

    for stage, names in zip(config.views, result_set_names(config).values(), strict=True):
        label = next((label for label, own in names.items() if own == name), None)
        first = next(iter(stage.settings.environment), None)
        for each in stage.settings.evaluation.sets:
            if each.name == label:
                tasks = rows(each.model_dump(include={"data"}) | _mapped(map_of_set(each, first)))
                return tasks, scoring(graders_of_set(stage.settings, each.name))
        for environment in (each.for_evaluation() for each in stage.settings.environment):
            if environment.label == label:
                operational = keys_with(Trait.OPERATIONAL, type(environment))
                neutral = {
                    *NEUTRAL_KEYS,
                    *SEAT_KEYS,
                    *CommandSettings.model_fields,
                    *operational,
                    "graders",
                }
                own = environment.model_dump(exclude=neutral)
                mapped = _mapped(own.pop("map", None))
                train = rows({"train": own.pop("train", None)} | mapped)
                held_out = rows({"eval": own.get("eval")} | mapped)
                tasks = held_out if own.get("eval") else [*train, *contents(own)]
                grading = environment.model_dump(
                    include=set(keys_with(Trait.GRADING, type(environment)))
                )
                scripts = [content(each.path) for each in environment.needs.scripts]
                own_reward = [*contents(grading), *scripts] if environment.has_own_reward else []
                scores = scoring(graders_of_set(stage.settings, label))
                return tasks, scores if grader and scores else [*own_reward, *scores]
    return None, None


def _content(value: Any, hashes: dict[str, str]) -> object:
    source, _, function = str(value).rpartition(":")
    return (hashes[source], function) if source in hashes else hashes.get(value, value)


def _other_players(config: Config, name: str | None, hashes: dict[str, str]) -> list[object]:
    """What plays the seats of a set's episodes that the model does not."""
    for stage, names in zip(config.views, result_set_names(config).values(), strict=True):
        for each in stage.settings.environment:
            if names.get(each.label) == name and isinstance(each, SeatsConfig) and each.seats:
                players = leaves(each.other_players(config.model))
                return [_content(value, hashes) for _, value in players]
    return []


def _mapped(map_path: str | None) -> dict[str, str]:
    return {"map": map_path} if map_path else {}


def comparison_basis(
    config: Config, objective: Objective, hashes: dict[str, str], has_same_rows: bool = False
) -> dict[str, object]:
    """What two runs must have in common for the objective to rank them. Each key describes a run
    that differs in that part. A file is identified by its hash, or else by its path."""
    if objective.stage or objective.metric == "validation_loss":
        return _validation_basis(config, objective, hashes)
    name = _set_name(config, objective)
    tasks, graders = tasks_and_graders(config, name, hashes, objective.grader, has_same_rows)
    basis = {OTHER_TASKS: tasks}
    if objective.metric not in ("mean_tokens", "truncated_rate"):
        basis[OTHER_GRADERS] = graders
        basis["against other opponents"] = _other_players(config, name, hashes)
    if objective.metric == "pass_at_k":
        rules = [(each.samples, each.pass_reward) for each, _ in _measurements(config, name)]
        basis["with another `samples` or `pass_reward`"] = rules[:1]
    return basis


def first_difference(one: dict[str, object], other: dict[str, object]) -> str | None:
    """How two results of `comparison_basis` differ, if they do."""
    return next((words for words, part in one.items() if other.get(words) != part), None)


def task_range(config: Config, objective: Objective) -> object:
    """How many of the set's tasks are skipped, and the most that are then evaluated. This is for
    configs that have not run yet. Finished runs are compared by their tasks' ids."""
    if objective.stage or objective.metric == "validation_loss":
        return None
    for each, held_out in _measurements(config, _set_name(config, objective)):
        if isinstance(held_out, float):  # a share of a number of rows that is not known here
            return each.skip, each.instances, held_out
        limits = (each.instances, held_out and held_out - each.skip)
        return each.skip, min(filter(None, limits), default=None)
    return None


def resolved_objective(config: Config, objective: Objective) -> Objective:
    figures = {each.name: each.spec.figures for each in config.resolved_stages if each.trains}
    has_sets = any(result_set_names(config).values())
    return objective.resolved(figures, has_sets, objective_weights(config, objective))


def objective_weights(config: Config, objective: Objective) -> dict[str, float]:
    return weights_in_results(config, _set_name(config, objective) or "")


def _set_name(config: Config, objective: Objective) -> str | None:
    names = (name for own in result_set_names(config).values() for name in own.values())
    return objective.set or next(names, None)


def _measurements(config: Config, name: str | None) -> Iterator[tuple[Measurement, float | None]]:
    """How each stage that has the set measures it, and how many rows are held out for it."""
    for stage, names in zip(config.views, result_set_names(config).values(), strict=True):
        evaluation = stage.settings.evaluation
        yield from ((each, None) for each in evaluation.sets if names[each.name] == name)
        for each in stage.settings.environment:
            if names.get(each.label) == name:
                is_split = isinstance(each, RowsConfig) and not each.eval
                yield evaluation, getattr(each, "held_out", None) if is_split else None


def _validation_basis(
    config: Config, objective: Objective, hashes: dict[str, str]
) -> dict[str, object]:
    """That of the objective's stage, or else of the last stage that has a validation set."""
    named = (each.spec for each in config.resolved_stages if objective.stage in (None, each.name))
    specs = [spec for spec in named if objective.stage or spec.validation_set]
    if not specs:
        return {OTHER_ROWS: []}
    spec, rows = specs[-1], specs[-1].validation_set or ()
    is_absolute = any(f.key == objective.metric and not f.depends_on_loss for f in spec.figures)
    return {
        OTHER_ROWS: [hashes.get(str(value), value) for value in rows],
        OTHER_LOSS: () if is_absolute else spec.loss_settings,
    }
