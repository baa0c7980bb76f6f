"""What differs from when a run last ran, and whether it may go on all the same."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.config.keys import join_key, leaves
from orchestrator.config.run import Config
from orchestrator.config.staged import Staged
from orchestrator.config.stages import SftStage
from orchestrator.config.writing import to_document
from orchestrator.errors import InputError
from orchestrator.store import files
from orchestrator.store.inputs import input_files, model_hash
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import counted

MAX_SHOWN = 30
FORCE = "Undo that, launch a new run, or pass --force to go on with it"


class Changes(NamedTuple):
    lines: list[str]
    extended: list[str]
    """The stages that are now longer."""


def review_changes(
    before: Config, after: Config, hashes: dict[str, str], folder: RunFolder, force: bool
) -> Changes:
    """Raises `InputError` with the differences, unless they only make the run longer."""
    old, new = dict(leaves(to_document(before))), dict(leaves(to_document(after)))
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    settings = [f"{join_key(k)}: {_shown(old.get(k))} -> {_shown(new.get(k))}" for k in keys]
    inputs = list(_changed_files(after, hashes, folder))
    pairs = list(zip(before.staged, after.staged, strict=False))
    growth = {late.name: _length(late) - _length(early) for early, late in pairs if late.trains}
    lines = settings + inputs

    if obstacle := next(_obstacles(before, after, growth, folder), None):
        raise _refusal(lines, obstacle)
    lengths = [key for key in keys if key[-2:] == ("training", "steps") or key[2:] == ("epochs",)]
    is_extension = lengths == keys and not inputs and min(growth.values(), default=0) >= 0
    if not is_extension and not force:
        raise _refusal(lines, FORCE)
    return Changes(lines, [name for name, more in growth.items() if more > 0])


def _obstacles(
    before: Config, after: Config, growth: dict[str, int], folder: RunFolder
) -> Iterator[str]:
    """The changes that what has been trained so far could not survive."""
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
        elif growth[name] > 0 and number < last:
            yield (
                f"`{name}` can't be extended, since a later stage has trained on from its weights. "
                f"To extend that one alone, use --set stages.{last}.training.steps=N"
            )
        elif growth[name] < 0 and (_counts_epochs(late) or _length(late) < steps[name]):
            yield f"`{name}` can't be cut short: it has done {counted(steps[name], 'step')}"


def _counts_epochs(staged: Staged[Config]) -> bool:
    return isinstance(staged.stage, SftStage) and staged.stage.epochs is not None


def _length(staged: Staged[Config]) -> int:
    return getattr(staged.stage, "epochs", None) or staged.config.training.steps


def _changed_files(config: Config, hashes: dict[str, str], folder: RunFolder) -> Iterator[str]:
    for file in input_files(config):
        was = hashes.get(str(file))
        if was and file.is_file() and (checksum := files.sha256(file)) != was:
            detail = f"SHA-256 {was[:12]} -> {checksum[:12]}"
            if folder.snapshots.has(was):
                copy = folder.snapshots.path(was)
                detail = f"{_first_difference(copy, file)}; the old file is {copy}"
            yield f"{file}: {detail}"
    if model_hash(config.model.base) != folder.run()["model_hash"]:
        yield f"{config.model.base}: these are not the model's files that the run began with"


def _first_difference(old: Path, new: Path) -> str:
    with old.open("rb") as early, new.open("rb") as late:
        for number, pair in enumerate(zip_longest(early, late), start=1):
            if pair[0] != pair[1]:
                was, is_now = (line and line.decode(errors="replace").rstrip() for line in pair)
                return f"line {number}: {_shown(was)} -> {_shown(is_now)}"
    return "it is being written to"


def _shown(value: Any) -> str:
    text = "(none)" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else f"{text[:117]}..."


def _refusal(lines: list[str], remedy: str) -> InputError:
    more = [f"and {len(lines) - MAX_SHOWN} more"] * (len(lines) > MAX_SHOWN)
    listed = "".join(f"\n  {line}" for line in (*lines[:MAX_SHOWN], *more))
    return InputError(
        f"the config or the data has changed since the run last ran:{listed}\n{remedy}"
    )
