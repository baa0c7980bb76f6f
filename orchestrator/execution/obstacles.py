"""The changes that what has been trained so far could not survive."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from orchestrator.config.environments.base import RowsConfig
from orchestrator.config.run import Config
from orchestrator.config.staged import Staged
from orchestrator.config.stages import SftStage
from orchestrator.store.inputs import model_hash
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import counted


def larger_splits(
    pairs: list[tuple[Staged[Config], Staged[Config]]], folder: RunFolder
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


def broken_stages(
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
        elif growth[name] < 0 and (_counts_epochs(late) or length(late) < steps[name]):
            yield f"`{name}` can't be cut short: it has done {counted(steps[name], 'step')}"


def _batching(staged: Staged[Config]) -> dict[str, Any]:
    return staged.stage.model_dump(include={"batch_size", "validation_rows"})


def _counts_epochs(staged: Staged[Config]) -> bool:
    return isinstance(staged.stage, SftStage) and staged.stage.epochs is not None


def length(staged: Staged[Config]) -> int:
    return getattr(staged.stage, "epochs", None) or staged.config.training.steps
