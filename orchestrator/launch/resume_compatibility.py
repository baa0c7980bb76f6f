"""Finds what has changed since a run last ran, and decides whether it can be resumed."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from orchestrator.config.environment import RowsConfig
from orchestrator.config.keys import Parts, join_key, leaves
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.run import Config, to_document
from orchestrator.config.stages import SftStage
from orchestrator.config.traits import Trait, traits_at
from orchestrator.errors import InputError
from orchestrator.launch.relocation import apply_moves
from orchestrator.planning.eval_sets import result_set_names, set_definitions
from orchestrator.redaction import redact, redact_settings
from orchestrator.store import files
from orchestrator.store.inputs import (
    ConfigAccess,
    input_files,
    model_hash,
    plugin_hashes,
    plugin_sources,
)
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.source_files import plugin_files
from orchestrator.wording import counted


def _enlarged_splits(
    pairs: list[tuple[ResolvedStage, ResolvedStage]], folder: RunFolder
) -> Iterator[str]:
    """A run keeps its split, so it can't hold out more once it has trained."""
    for early, late in pairs:
        if early.stage.kind != "rl" or not folder.results.metrics(early.name):
            continue
        for old, new in zip(early.config.environment, late.config.environment, strict=False):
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


def _incompatible_stages(
    before: Config, after: Config, growth: dict[str, int], folder: RunFolder
) -> Iterator[str]:
    steps = Counter(line["stage"] for line in folder.results.metrics())
    if not steps and not folder.results.evaluations():
        return
    is_same_folder = model_hash(after.model.base) == folder.run()["model_hash"]
    is_same_name = after.model.base == before.model.base or folder.run()["model_hash"]
    if not (is_same_folder and is_same_name) or after.model.revision != before.model.revision:
        yield "A run can't go on from another model; launch a new one"
    last = max((n for n, each in enumerate(before.staged) if steps[each.name]), default=-1)
    for number, (early, late) in enumerate(zip_longest(before.staged[: last + 1], after.staged)):
        if early is None or not (early.trains or (late and late.trains)):
            continue
        name = early.name
        if late is None or (late.name, late.stage.kind) != (name, early.stage.kind):
            yield f"The stages up to `{before.staged[last].name}` have run, so they must stay"
        elif late.config.model.lora != early.config.model.lora:
            yield f"`{name}` has begun, so its model.lora can't change"
        elif late.config.model.dtype != early.config.model.dtype:
            yield f"`{name}` has begun, so its model.dtype can't change"
        elif _batching(late) != _batching(early):
            yield f"`{name}` has begun, so its batch_size and validation rows can't change"
        elif growth[name] > 0 and number < last:
            yield (
                f"`{name}` can't be extended, since a later stage has trained on from its weights. "
                f"To extend that one alone, use --set stages.{last}.training.steps=N"
            )
        elif growth[name] < 0 and (_counts_epochs(late) or _stage_length(late) < steps[name]):
            yield f"`{name}` can't be cut short: it has done {counted(steps[name], 'step')}"


def _batching(staged: ResolvedStage) -> dict[str, Any]:
    return staged.stage.model_dump(include={"batch_size", "validation_rows"})


def _counts_epochs(staged: ResolvedStage) -> bool:
    return isinstance(staged.stage, SftStage) and staged.stage.epochs is not None


def _stage_length(staged: ResolvedStage) -> int:
    return getattr(staged.stage, "epochs", None) or staged.config.training.steps


MAX_SHOWN = 30
FORCE = "Undo that, launch a new run, or pass --force to go on with it"


class ResumeChanges(NamedTuple):
    lines: list[str]
    extended: list[str]
    """The stages that are now longer."""
    alters_sets: bool
    """Whether scores from before can no longer be compared with those to come."""
    hashes: dict[str, str]
    """Of the files that were compared, as they are now."""


def check_resume_changes(
    after: Config, folder: RunFolder, moves: dict[str, str], force: bool
) -> ResumeChanges:
    """Raises `InputError` with the differences, unless they only extend or move the run."""
    before = Config.model_validate(apply_moves(folder.settings(), moves))
    hashes = {moves.get(path, path): was for path, was in folder.run()["data_hashes"].items()}
    documents = to_document(before), to_document(after)
    old, new = (dict(leaves(document)) for document in documents)
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    values = redact_settings([(old.get(key), new.get(key)) for key in keys], *documents)
    settings = [
        f"{join_key(key)}: {_shown(was)} -> {_shown(is_now)}"
        for key, (was, is_now) in zip(keys, values, strict=True)
    ]
    known = (file for file in input_files(after) if str(file) in hashes and file.is_file())
    present = {str(file): files.sha256(file) for file in known}
    inputs = dict(_changed_files(after, hashes, present, folder))
    inputs |= dict(_changed_plugins(after, folder, moves, inputs))
    pairs = list(zip(before.staged, after.staged, strict=False))
    growth = {
        late.name: _stage_length(late) - _stage_length(early)
        for early, late in pairs
        if late.trains
    }
    lines = settings + [f"{path}: {how}" for path, how in inputs.items()]

    obstacles = (
        *_incompatible_stages(before, after, growth, folder),
        *_enlarged_splits(pairs, folder),
    )
    if obstacles:
        raise _refusal(lines, obstacles[0])
    lengths = [key for key in keys if key[-2:] == ("training", "steps") or key[2:] == ("epochs",)]
    others = [k for k in keys if k not in lengths and not _is_free(k, before, after)]
    if lengths and not others and not any(growth.values()):
        raise _refusal(lines, "That makes no stage longer: each has its own `steps` or `epochs`")
    if (others or inputs or min(growth.values(), default=0) < 0) and not force:
        raise _refusal(lines, FORCE)
    old_sets, new_sets, plugins = _sets(before), _sets(after), plugin_sources(before)
    alters_sets = any(
        new_sets.get(name) != definition
        or not inputs.keys().isdisjoint(_files_in(definition, plugins))
        for name, definition in old_sets.items()
    )
    extended = [name for name, more in growth.items() if more > 0]
    return ResumeChanges(lines, extended, alters_sets, present)


def _is_free(key: Parts, before: Config, after: Config) -> bool:
    traits = traits_at(before, key) | traits_at(after, key)
    return Trait.OPERATIONAL in traits or Trait.PLACEMENT in traits


def _sets(config: Config) -> dict[str, Any]:
    names = result_set_names(config)
    views = ((names[view.name], set_definitions(view.config)) for view in config.views)
    return {own[label]: definition for own, found in views for label, definition in found}


def _files_in(value: object, plugins: list[str]) -> Iterator[str]:
    """All that may be the path of a file which a set's definition depends on."""
    if isinstance(value, str):
        yield value
        if (source := value.rpartition(":")[0]) in plugins:
            yield from (source, *map(str, plugin_files(source)))
    elif isinstance(value, BaseModel | dict):
        yield from _files_in(list(dict(value).values()), plugins)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _files_in(each, plugins)


def _changed_files(
    config: Config, hashes: dict[str, str], present: dict[str, str], folder: RunFolder
) -> Iterator[tuple[str, str]]:
    access = ConfigAccess.of_run(folder.run())
    for name, checksum in present.items():
        if checksum != (was := hashes[name]):
            detail = f"SHA-256 {was[:12]} -> {checksum[:12]}"
            # The lines end up in the log and the reports.
            if folder.snapshots.has(was) and not access.is_private(Path(name)):
                copy = folder.snapshots.path(was)
                detail = f"{_first_difference(copy, Path(name))}; the old file is {copy}"
            yield name, detail
    if model_hash(config.model.base) != folder.run()["model_hash"]:
        yield config.model.base, "these are not the model's files that the run began with"


def _changed_plugins(
    config: Config, folder: RunFolder, moves: dict[str, str], changed: dict[str, str]
) -> Iterator[tuple[str, str]]:
    """What no changed file accounts for: a helper that is gone or new, or a module that is now
    another, as after an upgrade."""
    run, present = folder.run(), plugin_hashes(config)
    for old, was in run.get("plugin_hashes", {}).items():
        if present.get(source := moves.get(old, old), was) == was:
            continue
        early = [moves.get(file, file) for file in run["plugin_files"][old]]
        late = list(map(str, plugin_files(source)))
        if not changed.keys().isdisjoint(late):
            continue
        is_same_place = early[:1] == late[:1]
        lost = [f"its helper {file} is gone" for file in early if file not in late]
        new = [f"it has a new helper, {file}" for file in late if file not in early]
        hashes = f"SHA-256 {was[:12]} -> {present[source][:12]}, with its helpers"
        yield source, "; ".join([*lost, *new] * is_same_place) or hashes


def _first_difference(old: Path, new: Path) -> str:
    with old.open("rb") as early, new.open("rb") as late:
        for number, pair in enumerate(zip_longest(early, late), start=1):
            if pair[0] != pair[1]:
                was, is_now = (line and line.decode(errors="replace").rstrip() for line in pair)
                return f"line {number}: {_shown(was)} -> {_shown(is_now)}"
    return "it is being written to"


def _shown(value: Any) -> str:
    text = "(none)" if value is None else redact(json.dumps(value, ensure_ascii=False))
    return text if len(text) <= 120 else f"{text[:117]}..."


def _refusal(lines: list[str], remedy: str) -> InputError:
    more = [f"and {len(lines) - MAX_SHOWN} more"] * (len(lines) > MAX_SHOWN)
    listed = "".join(f"\n  {line}" for line in (*lines[:MAX_SHOWN], *more))
    return InputError(
        f"the config or the data has changed since the run last ran:{listed}\n{remedy}"
    )
