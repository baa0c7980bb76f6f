"""Turns any config into that of a run whose only stage generates, for `rlrun generate`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.config.document import ConfigDocument
from orchestrator.config.files import ConfigFile
from orchestrator.config.issues import Location
from orchestrator.config.keys import join_key, leaves
from orchestrator.config.merging import overrides_of, stage_document
from orchestrator.config.overrides import ParsedOverride
from orchestrator.config.registry import STAGES, load_kind
from orchestrator.config.section import referenced_stage
from orchestrator.errors import InputError, did_you_mean
from orchestrator.store.layout import run_that_made, run_that_saved
from orchestrator.store.outputs import saved_outputs
from orchestrator.store.run_folder import RunFolder

KIND = "generate"
TRAINING_KEYS = ("algorithm", "training", "tracking", "evaluation.gate", "evaluation.every")
TASK_TABLES = ("environment", "rollout", "sandbox")
MODEL_TABLES = ("model", "topology", "compute", "rollout")

Table = dict[str, Any]


def generation_overrides(
    source: Path | ConfigFile,
    overrides: Sequence[str],
    name: str | None,
    keys: Mapping[str, Any],
    model: str | None,
) -> list[str]:
    """Returns `overrides`, and then those that leave only the config's stage of this `name`, or its
    first one that generates, or else a new one. The `keys` that are not None are set in it."""
    document = ConfigDocument.read(source, overrides)
    stages = document.data.get("stages")
    tables = [each for each in stages if isinstance(each, dict)] if isinstance(stages, list) else []
    number, stage = _choose_stage(tables, name)
    location = document.location(("stages", str(number)) if number is not None else ())

    # A teacher becomes the run's own model, so that the student, and torch, need not be at hand.
    own = stage_document(document.data, overrides_of(stage))
    moved = {key: own[key] for key in MODEL_TABLES if own.get(key) != document.data.get(key)}
    stage = {key: value for key, value in stage.items() if key not in MODEL_TABLES}
    runs = [run_that_saved(document.files[0].path)]
    runs += [run_that_made(os.path.realpath(model))[0]] if model else []
    graded = {key: document.data.get(key) for key in ("environment", "evaluation")}
    saved = _saved_graders(graded | {"stages": [stage]}, runs)
    return [
        *overrides,
        *(f"{key}=" for key in TRAINING_KEYS),
        *(ParsedOverride(key, value, location) for key, value in moved.items()),
        ParsedOverride("stages", [stage], location),
        *(ParsedOverride(key, path, location) for key, path in saved),
        *(
            ParsedOverride(f"stages.0.{key}", value, Location(f"--{key.replace('_', '-')}"))
            for key, value in keys.items()
            if value is not None
        ),
    ]


def _choose_stage(tables: list[Table], name: str | None) -> tuple[int | None, Table]:
    """A new stage takes its tasks from the last stage of RL, which may have its own."""
    found: dict[str, tuple[int, Table]] = {}
    for number, table in enumerate(tables):
        if table.get("kind") == KIND:
            own = str(table.get("name") or (f"{KIND}-{len(found) + 1}" if found else KIND))
            found[own] = number, table | {"name": own}
    if name is not None and name not in found:
        raise InputError(f"--stage must name a stage of kind `{KIND}`{did_you_mean(name, found)}")
    if found:
        return found[name or next(iter(found))]
    last = next((each for each in reversed(tables) if _is_rl(each)), {})
    return None, {"kind": KIND} | {key: last[key] for key in TASK_TABLES if key in last}


def _saved_graders(tables: Table, runs: Iterable[Path | None]) -> Iterator[tuple[str, str]]:
    """Finds the folder of each grader's `stage:NAME` in these runs, since that stage will not
    run here."""
    folders: dict[str, Path] = {}
    for run in filter(None, runs):
        folders = saved_outputs(RunFolder.open(run), with_rows=False) | folders
    for parts, value in leaves(tables):
        if "graders" in parts and (folder := folders.get(referenced_stage(value) or "")):
            yield join_key(parts), str(folder)


def _is_rl(table: Table) -> bool:
    kind = STAGES.get(str(table.get("kind")))
    return bool(kind and load_kind(kind).samples_rollouts)
