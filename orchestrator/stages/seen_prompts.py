"""Finds the held-out seeds whose prompt was also trained on.

Different seeds may make the same task. That shows only once they have been played, so preflight
cannot compare them with the training data, as it does rows."""

import logging
from collections.abc import Callable, Iterator
from itertools import chain
from typing import TYPE_CHECKING

from orchestrator.data.fingerprints import conversation_fingerprint
from orchestrator.data.prompts import prompt_messages
from orchestrator.data.splits import SplitRecord
from orchestrator.data.tasks import SeedList
from orchestrator.errors import InputError
from orchestrator.planning.plan import Job
from orchestrator.records import Message, Rollout, Task
from orchestrator.rollout.grading import prompt_length
from orchestrator.store.layout import run_that_made
from orchestrator.store.results import Line
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import counted

if TYPE_CHECKING:
    from orchestrator.stages.resources import Resources

log = logging.getLogger(__name__)


def record_seen_prompts(job: Job, resources: "Resources") -> None:
    """Adds them to the run's `overlap`. It looks only at episodes of one turn, where the prompt is
    all that the model is given, and only at the first seat, whose prompt holds nobody's move."""
    folder = resources.folder
    results, overlap = folder.results, folder.run().get("overlap", {})
    latest = {each["set"]: each["step"] for each in results.evaluations()}
    for eval_set in resources.eval_sets:
        name, seating = job.sets.get(eval_set.name, ""), eval_set.environment.seating
        if not isinstance(eval_set.tasks, SeedList) or name not in latest:
            continue
        first_seat = seating.seats[0] if seating and seating.seats else None
        rollouts = [r for r in results.evaluation_rollouts(name, latest[name]) if r["turns"]]
        prompts = {r["task_id"]: _prompt(r) for r in rollouts if r.get("seat") == first_seat}
        # If all tasks have the same prompt, they differ in hidden state, as Wordle's do.
        if len({*map(repr, prompts.values())}) < 2 or any(len(r["turns"]) > 1 for r in rollouts):
            continue
        is_trained_on = _training_prompts(folder)
        if seen := [task for task, prompt in prompts.items() if is_trained_on(prompt)]:
            log.warning(
                "%s of %s: the same prompt came up in training", counted(len(seen), "task"), name
            )
            overlap[name] = list(dict.fromkeys([*overlap.get(name, ()), *seen]))
            folder.update_run(overlap=overlap)


def _training_prompts(folder: RunFolder) -> Callable[[list[Message]], bool]:
    """Returns a test of whether a prompt is in the rollouts or the rows that the run or its base
    model is trained on."""
    record = SplitRecord.load(folder) or SplitRecord()
    of_rows = {each for rows in record.trained.values() for each in rows.column("prompt")}
    rollouts = chain(_training_rollouts(folder), _base_models_rollouts(folder))
    of_rollouts = {hash(repr(_prompt(each))) for each in rollouts if each["turns"]}

    def is_in_rows(prompt: list[Message]) -> bool:
        # A row's fingerprint ends at its first reply, which may only be an example.
        is_whole = prompt_messages(prompt) == prompt
        return is_whole and conversation_fingerprint(Task("", {}), prompt).prompt in of_rows

    return lambda prompt: hash(repr(prompt)) in of_rollouts or is_in_rows(prompt)


def _training_rollouts(folder: RunFolder, last_stage: str = "") -> Iterator[Line]:
    lines = folder.results.metrics()
    ends = [number for number, line in enumerate(lines, 1) if line["stage"] == last_stage]
    for line in lines[: max(ends, default=None)]:
        if line.get("rollouts"):
            yield from folder.results.training_rollouts(line["stage"], line["step"])


def _base_models_rollouts(folder: RunFolder) -> Iterator[Line]:
    """Those of the run that made the base model, of the run that made its base, and so on."""
    visited = {folder.path}
    try:
        while True:
            run, stage = run_that_made(folder.settings()["model"]["base"])
            if not run or run in visited:
                return
            visited.add(run)
            folder = RunFolder.open(run)
            yield from _training_rollouts(folder, stage)
    except (InputError, OSError, ValueError) as error:
        log.warning("held-out seeds are not compared with the base model's training: %s", error)


def _prompt(saved: Line) -> list[Message]:
    rollout = Rollout.from_saved(saved)
    return rollout.messages[: prompt_length(rollout)]
