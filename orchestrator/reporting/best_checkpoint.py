"""Finds a run's best checkpoint and, after a collapse, the commands that make use of it."""

import logging
import shlex
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.config.training import TrainingConfig
from orchestrator.errors import InputError
from orchestrator.reporting import text
from orchestrator.reporting.collapse import Collapse, best_first, clear_fall, find_collapse
from orchestrator.reporting.evaluations import History, by_set, read_evaluations
from orchestrator.reporting.findings import Finding
from orchestrator.reporting.history import StageHistory, stage_histories
from orchestrator.store.run_folder import RunFolder

log = logging.getLogger(__name__)

RATE_DIVISOR = 10
MAX_LISTED_STEPS = 20

Stages = Mapping[str, StageHistory]


class Checkpoint(NamedTuple):
    stage: StageHistory
    own_step: int
    """Its step within that stage."""
    path: Path

    @property
    def step(self) -> int:
        """Its step as an evaluation counts it, over all stages."""
        return self.stage.first_step + self.own_step


def checkpoint_at(folder: RunFolder, stages: Stages, step: int) -> Checkpoint | None:
    """The checkpoint with the policy's weights after this step of the run, if it was kept."""
    for stage in (each for each in stages.values() if each.trains_policy):
        if 0 < (own := step - stage.first_step) <= len(stage.metrics):
            saved = folder.checkpoints(stage.name)
            found = (Checkpoint(stage, n, saved.path(n)) for n in stage.steps_with_weights_of(own))
            return next((each for each in found if each.path.is_dir()), None)
    return None


def choose_checkpoint(folder: RunFolder, step: int | None) -> Checkpoint:
    """The intact checkpoint of this step or, by default, the best that was kept. Raises
    `InputError` if there is none."""
    stages, histories = stage_histories(folder), by_set(read_evaluations(folder))
    steps = [step]
    if step is None:
        collapsed = (own for own in reversed(histories.values()) if find_collapse(own))
        history = next(collapsed, None) or next(iter(histories.values()), [])
        steps = [each["step"] for each in best_first(history)]
    found = (checkpoint_at(folder, stages, each or 0) for each in steps)
    if not (checkpoint := next(filter(None, found), None)):
        policies = (each for each in stages.values() if each.trains_policy)
        kept = [str(s.first_step + n) for s in policies for n in folder.checkpoints(s.name).steps()]
        what = "that was evaluated" if step is None else f"of step {step}"
        others = f"; --step can be {', '.join(kept[-MAX_LISTED_STEPS:])}" * bool(kept)
        raise InputError(f"{folder.path} has no checkpoint of the policy {what}{others}")
    if damage := folder.checkpoints(checkpoint.stage.name).find_damage(checkpoint.own_step):
        raise InputError(f"{checkpoint.path} is damaged: {damage}")
    return checkpoint


def with_recovery(
    collapse: Collapse, history: History, folder: RunFolder, stages: Stages
) -> Collapse:
    """Adds the best checkpoint that is left, and the commands that export it and go on from it."""
    by_step = {each["step"]: each for each in history}
    best, policies = by_step[collapse["best_step"]], [s for s in stages.values() if s.trains_policy]
    ends = ((s, by_step.get(s.first_step + len(s.metrics))) for s in policies if s.metrics)
    fallen = (s for s, end in ends if end and end["step"] > best["step"] and clear_fall(best, end))
    begun = [each for each in policies if each.first_step < collapse["step"]]
    stage = next(fallen, begun[-1])

    step, checkpoint = 0, None  # the model before training is always there
    for step in (each["step"] for each in best_first(history)):
        if step in (0, collapse["step"]) or (checkpoint := checkpoint_at(folder, stages, step)):
            break
    place = [str(folder.path), "--step", str(step if checkpoint else 0)]
    rate = _lower_rate(folder.settings(), stage.name)
    return collapse | {
        "stage": stage.name,
        "checkpoint": checkpoint and str(checkpoint.path),
        "checkpoint_step": checkpoint and step,
        "export_command": checkpoint and shlex.join(["rlrun", "export", *place]),
        "fork_command": shlex.join(["rlrun", "fork", *place, "--set", rate]),
    }


def _lower_rate(settings: dict[str, Any], stage: str) -> str:
    key, training = "training.learning_rate", settings.get("training", {})
    for number, table in enumerate(settings.get("stages", ())):
        if table["name"] == stage:
            key, training = f"stages.{number}.{key}", training | table.get("training", {})
    rate = training.get("learning_rate", TrainingConfig().learning_rate)
    return f"{key}={rate / RATE_DIVISOR:.3g}"


def collapse_finding(collapse: Collapse) -> Finding:
    """`collapse` is from `with_recovery`."""
    fall, *rest = text.collapse_lines(collapse)
    commands = (f"{purpose}: `{command}`" for purpose, command in text.recovery_commands(collapse))
    advice = "".join(f"{line}. " for line in (*rest, *commands)).rstrip()
    return Finding("collapse", collapse["stage"], "Held-out reward collapsed", f"{fall}.", advice)


def log_collapse(folder: RunFolder, set_name: str) -> None:
    """Says so if the set's newest evaluation begins a collapse, or ends one."""
    history = by_set(read_evaluations(folder))[set_name]
    collapse, earlier = find_collapse(history), find_collapse(history[:-1])
    if collapse and not earlier:
        collapse = with_recovery(collapse, history, folder, stage_histories(folder))
        log.warning("%s", text.finding_line(asdict(collapse_finding(collapse))))
    elif earlier and not collapse and not history[-1]["errors"]:
        log.info("%s is no longer clearly below its best", set_name)
