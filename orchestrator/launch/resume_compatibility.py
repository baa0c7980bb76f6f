"""Finds what has changed since a run last ran, and decides whether it can be resumed."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Set
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from orchestrator.config.command import CommandSettings
from orchestrator.config.environment import RowsConfig
from orchestrator.config.keys import Parts, join_key, leaves
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.run import Config, to_document
from orchestrator.config.traits import Trait, keys_with, traits_at
from orchestrator.data.image_record import ImageRecord
from orchestrator.errors import InputError
from orchestrator.launch.relocation import apply_moves
from orchestrator.planning.eval_sets import result_set_names, set_definitions
from orchestrator.redaction import redact, redact_settings
from orchestrator.store import files
from orchestrator.store.inputs import (
    ConfigAccess,
    input_files,
    model_folders,
    model_hash,
    plugin_hashes,
    plugin_sources,
    task_checksums,
)
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.source_files import plugin_files
from orchestrator.wording import counted

MAX_SHOWN = 30
MAY_CHANGE = {Trait.LENGTH, Trait.OPERATIONAL, Trait.PLACEMENT}


class ResumeChanges(NamedTuple):
    lines: list[str]
    """One for each setting or file that has changed."""
    redone: list[str]
    """The stages that are now longer, and those that must produce their rows again."""
    alters_sets: bool
    """Whether an evaluation set has changed, so that old and new scores cannot be compared."""
    hashes: dict[str, str]
    """The present hash of each file that was compared."""


def check_resume_changes(
    after: Config, folder: RunFolder, moves: dict[str, str], force: bool
) -> ResumeChanges:
    """Compares the config and its files with those that the run last used.

    Changes that only extend the run, move it or leave its results alone are accepted. Others need
    `force`, and those that would invalidate its checkpoints are always refused, with `InputError`.
    """
    before = Config.model_validate(apply_moves(folder.settings(), moves))
    settings = _changed_settings(before, after)
    hashes = {moves.get(path, path): was for path, was in folder.run()["data_hashes"].items()}
    known = (file for file in input_files(after) if str(file) in hashes and file.is_file())
    present = {str(file): files.sha256(file) for file in known}
    inputs = dict(ImageRecord.of(folder.path).changes())
    inputs |= dict(_changed_files(after, hashes, present, folder))
    inputs |= dict(_changed_tasks(after, folder, moves))
    inputs |= dict(_changed_models(after, folder, moves))
    inputs |= dict(_changed_plugins(after, folder, moves, inputs))
    lines = [*settings.values(), *(f"{path}: {how}" for path, how in inputs.items())]

    pairs = list(zip(before.resolved_stages, after.resolved_stages, strict=False))
    growth = {new.name: _growth(old, new) for old, new in pairs if new.trains}
    if reason := next(
        chain(
            _incompatible_stages(before, after, growth, folder, force),
            _enlarged_splits(pairs, folder),
        ),
        None,
    ):
        raise _refusal(lines, reason)
    traits = [traits_at(before, key) | traits_at(after, key) for key in settings]
    changes_length = any(Trait.LENGTH in each for each in traits)
    changes_results = any(each.isdisjoint(MAY_CHANGE) for each in traits)
    if changes_length and not changes_results and not any(growth.values()):
        raise _refusal(lines, "That makes no stage longer: each has its own `steps` or `epochs`")
    if (changes_results or inputs or min(growth.values(), default=0) < 0) and not force:
        raise _refusal(lines, "Undo that, launch a new run, or pass --force to continue with it")

    old_sets, new_sets, plugins = _eval_sets(before), _eval_sets(after), plugin_sources(before)
    alters_sets = any(
        new_sets.get(name) != definition
        or not inputs.keys().isdisjoint(_files_in(definition, plugins))
        for name, definition in old_sets.items()
    )
    extended = [name for name, more in growth.items() if more > 0]
    keys = [key for key, own in zip(settings, traits, strict=True) if own.isdisjoint(MAY_CHANGE)]
    outdated = _outdated_rows(after, keys, inputs.keys(), folder)
    return ResumeChanges(lines, [*extended, *outdated], alters_sets, present)


def _outdated_rows(
    config: Config, keys: list[Parts], changed_files: Set[str], folder: RunFolder
) -> Iterator[str]:
    """The stages that produce without training, and that these changes affect. Once a later stage
    has trained, only a change to a stage's own table counts: a change to the whole run applies from
    now on, as it does for a training stage that has finished."""
    trained, stages = {line["stage"] for line in folder.results.metrics()}, config.resolved_stages
    for number, stage in enumerate(stages):
        if stage.trains or not stage.spec.produces:
            continue
        unread = {"stages", "name", "tags", *stage.spec.unused_sections}
        tables = stage.settings.model_dump(exclude=unread), stage.spec, config.model.base
        is_affected = any(key[0] not in unread for key in keys) or not changed_files.isdisjoint(
            _files_in(tables, plugin_sources(config))
        )
        is_used = any(each.name in trained for each in stages[number + 1 :])
        if (is_affected and not is_used) or any(key[:2] == ("stages", str(number)) for key in keys):
            yield stage.name


def _refusal(lines: list[str], advice: str) -> InputError:
    more = [f"and {len(lines) - MAX_SHOWN} more"] * (len(lines) > MAX_SHOWN)
    listed = "".join(f"\n  {line}" for line in (*lines[:MAX_SHOWN], *more))
    return InputError(
        f"the config or the data has changed since the run last ran:{listed}\n{advice}"
    )


def _changed_settings(before: Config, after: Config) -> dict[Parts, str]:
    """A line for each key whose value differs."""
    documents = to_document(before), to_document(after)
    old, new = (dict(leaves(document)) for document in documents)
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    values = redact_settings([(old.get(key), new.get(key)) for key in keys], *documents)
    return {
        key: f"{join_key(key)}: {_shown(was)} -> {_shown(is_now)}"
        for key, (was, is_now) in zip(keys, values, strict=True)
    }


def _changed_files(
    config: Config, hashes: dict[str, str], present: dict[str, str], folder: RunFolder
) -> Iterator[tuple[str, str]]:
    access = ConfigAccess.of_run(folder.run())
    for name, checksum in present.items():
        if checksum != (was := hashes[name]):
            detail = f"SHA-256 {was[:12]} -> {checksum[:12]}"
            # The line goes into the log and the reports, so a private file is not quoted.
            if folder.snapshots.has(was) and not access.is_private(Path(name)):
                copy = folder.snapshots.path(was)
                detail = f"{_first_difference(copy, Path(name))}; the old file is {copy}"
            yield name, detail


def _changed_tasks(
    config: Config, folder: RunFolder, moves: dict[str, str]
) -> Iterator[tuple[str, str]]:
    present = task_checksums(config)
    for path, was in folder.run().get("task_checksums", {}).items():
        now = present.get(path := moves.get(path, path), was)
        if names := sorted(name for name in was | now if was.get(name) != now.get(name)):
            how = (
                "is new" if names[0] not in was else "has changed" if names[0] in now else "is gone"
            )
            others = f", and {len(names) - 1:,} more differ" * (len(names) > 1)
            yield path, f"the task `{names[0]}` {how}{others}"


def _changed_models(
    config: Config, folder: RunFolder, moves: dict[str, str]
) -> Iterator[tuple[str, str]]:
    run, named = folder.run(), model_folders(config)
    others = ((moves.get(path, path), was) for path, was in run.get("model_hashes", {}).items())
    hashes = {path: was for path, was in others if path in named}
    for path, was in (hashes | {config.model.base: run["model_hash"]}).items():
        if model_hash(path) != was:
            yield path, "the model's files differ from those that the run began with"


def _changed_plugins(
    config: Config, folder: RunFolder, moves: dict[str, str], changed: dict[str, str]
) -> Iterator[tuple[str, str]]:
    """Changes to plug-ins that no changed file explains: a helper that is gone or new, or an
    installed module that was upgraded."""
    run, present = folder.run(), plugin_hashes(config)
    for old, was in run.get("plugin_hashes", {}).items():
        if present.get(source := moves.get(old, old), was) == was:
            continue
        before = [moves.get(file, file) for file in run["plugin_files"][old]]
        after = list(map(str, plugin_files(source)))
        if not changed.keys().isdisjoint(after):
            continue
        is_same_place = before[:1] == after[:1]
        lost = [f"its helper {file} is gone" for file in before if file not in after]
        new = [f"it has a new helper, {file}" for file in after if file not in before]
        hashes = f"SHA-256 {was[:12]} -> {present[source][:12]}, with its helpers"
        yield source, "; ".join([*lost, *new] * is_same_place) or hashes


def _first_difference(old: Path, new: Path) -> str:
    with old.open("rb") as before, new.open("rb") as after:
        for number, pair in enumerate(zip_longest(before, after), start=1):
            if pair[0] != pair[1]:
                was, is_now = (line and line.decode(errors="replace").rstrip() for line in pair)
                return f"line {number}: {_shown(was)} -> {_shown(is_now)}"
    return "it is being written to"


def _shown(value: Any) -> str:
    text = "(none)" if value is None else redact(json.dumps(value, ensure_ascii=False))
    return text if len(text) <= 120 else f"{text[:117]}..."


def _incompatible_stages(
    before: Config, after: Config, growth: dict[str, float], folder: RunFolder, force: bool
) -> Iterator[str]:
    """The reasons why the weights trained so far cannot continue under the new config."""
    steps = Counter(line["stage"] for line in folder.results.metrics())
    if not steps and not folder.results.evaluations():
        return
    is_same_folder = model_hash(after.model.base) == folder.run()["model_hash"]
    is_same_name = after.model.base == before.model.base or folder.run()["model_hash"]
    if not (is_same_folder and is_same_name) or after.model.revision != before.model.revision:
        yield "A run cannot continue from another model; launch a new one"
    stages = before.resolved_stages
    last = max((n for n, each in enumerate(stages) if steps[each.name]), default=-1)
    for number, (old, new) in enumerate(zip_longest(stages[: last + 1], after.resolved_stages)):
        if old is None or not (old.spec.produces or (new and new.spec.produces)):
            continue
        name = old.name
        if new is None or (new.name, new.spec.kind) != (name, old.spec.kind):
            yield f"The stages up to `{stages[last].name}` have run, so they must stay"
        elif not new.trains:
            continue
        elif key := next(_changed_fixed_keys(old, new), None):
            yield f"`{name}` has begun, so its {key} cannot change"
        elif _unit(old) != _unit(new) and not _own_length(new, new):
            yield f"`{name}` has begun, so its length stays in {_unit(old)}; raise those instead"
        elif growth[name] > 0 and number < last and not new.trains_policy:
            if not force:
                yield (
                    f"If `{name}` is extended, the stages after it start again; pass --force for "
                    f"that. To extend `{stages[last].name}` alone, use "
                    f"--set stages.{last}.training.{_unit(stages[last])}=N"
                )
        elif growth[name] > 0 and number < last:
            yield (
                f"`{name}` cannot be extended, since a later stage has trained on from its "
                "weights. To extend that one alone, use "
                f"--set stages.{last}.training.{_unit(stages[last])}=N"
            )
        elif growth[name] < 0 and (
            _own_length(new, new)
            or new.settings.training.epochs
            or new.settings.training.steps < steps[name]
        ):
            yield f"`{name}` cannot be cut short: it has done {counted(steps[name], 'step')}"


def _changed_fixed_keys(old: ResolvedStage, new: ResolvedStage) -> Iterator[str]:
    for prefix, was, now in (
        ("model.", old.settings.model, new.settings.model),
        ("training.", old.settings.training, new.settings.training),
        ("", old.spec, new.spec),
    ):
        for key in keys_with(Trait.FIXED_ONCE_BEGUN, type(now)):
            if was.model_dump().get(key) != now.model_dump().get(key):
                yield prefix + key
    if old.is_control != new.is_control:  # it would be neither a control nor a real run
        yield "algorithm.shuffle_rewards"
    was_critic, critic = old.settings.algorithm.critic, new.settings.algorithm.critic
    if new.spec.samples_rollouts and bool(was_critic) != bool(critic):
        yield "algorithm.name"  # its checkpoints hold a critic, or lack one
    elif new.spec.samples_rollouts and was_critic and critic and was_critic.model != critic.model:
        yield "algorithm.critic.model"


def _growth(old: ResolvedStage, new: ResolvedStage) -> float:
    """By how many steps, or epochs, the stage is longer than it was."""
    was, now = (
        _own_length(each, new) or each.settings.training.epochs or each.settings.training.steps
        for each in (old, new)
    )
    return now - was


def _unit(stage: ResolvedStage) -> str:
    return "epochs" if stage.settings.training.epochs else "steps"


def _own_length(stage: ResolvedStage, like: ResolvedStage) -> int | None:
    """The stage's own measure of its length, such as `epochs`, if that is set. The keys are those
    of the class of `like`, since the saved config is read without importing the user's stages."""
    keys = keys_with(Trait.LENGTH, type(like.spec))
    return next(filter(None, (getattr(stage.spec, key, None) for key in keys)), None)


def _enlarged_splits(
    pairs: list[tuple[ResolvedStage, ResolvedStage]], folder: RunFolder
) -> Iterator[str]:
    """A run keeps its held-out split, so it cannot hold out more rows once it has trained."""
    for before, after in pairs:
        if not after.spec.samples_rollouts or not folder.results.metrics(before.name):
            continue
        for old, new in zip(before.settings.environment, after.settings.environment, strict=False):
            if (
                isinstance(old, RowsConfig)
                and isinstance(new, RowsConfig)
                and new.train
                and not new.eval
                and (new.held_out or math.inf) > (old.held_out or 0)
                and (old.eval or new.held_out != old.held_out)
            ):
                yield (
                    f"`{new.label}` would hold out other rows, some of which have been trained "
                    "on; name an `eval` file, or launch a new run"
                )


def _eval_sets(config: Config) -> dict[str, Any]:
    """The definition of each evaluation set, by its name in the results."""
    names = result_set_names(config)
    views = ((names[view.name], set_definitions(view.settings)) for view in config.views)
    return {own[label]: definition for own, found in views for label, definition in found}


def _files_in(value: object, plugins: list[str]) -> Iterator[str]:
    """Every string in a set's definition that may be the path of a file, with plug-ins' helpers."""
    if isinstance(value, str):
        yield value
        if (source := value.rpartition(":")[0] or value) in plugins:
            yield from (source, *map(str, plugin_files(source)))
    elif isinstance(value, BaseModel | dict):
        if isinstance(value, CommandSettings):
            yield from _files_in(value.scripts, plugins)
        yield from _files_in(list(dict(value).values()), plugins)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _files_in(each, plugins)
