"""Checks `evaluation.slices` against the held-out tasks at preflight, and divides the tasks."""

import logging
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain, islice

from orchestrator.data.rows import column_names
from orchestrator.data.slices import MAX_VALUES, OTHERS, no_such_column, slice_tasks
from orchestrator.errors import InputError
from orchestrator.records import Slice, Task
from orchestrator.reporting.verdict import MIN_SLICE_TASKS
from orchestrator.stages.resources import Resources, RunResources
from orchestrator.validation.row_scan import ROWS_FOR_COLUMN_NAMES

log = logging.getLogger(__name__)


async def slices_of_run(run: RunResources) -> dict[str, list[Slice]]:
    """Returns each set's slices, or raises `InputError` for a column that no set has.

    It includes the sets of finished jobs, so that a resume can add slices to their scores."""
    columns: dict[str, list[str]] = defaultdict(list)
    owners: dict[str, tuple[Resources, str]] = {}
    for job in run.plan.in_order():
        resources = run.for_stage(job.stage)
        for label, name in job.sets.items() if resources.settings.evaluation.slices else ():
            columns[name] += resources.settings.evaluation.slices or ()
            owners.setdefault(name, (resources, label))
    slices, known = {}, list[str]()
    for name, owner in owners.items():
        tasks = await _tasks(*owner)
        slices[name] = slice_tasks(tasks, columns[name])
        known += (c for t in islice(tasks, ROWS_FOR_COLUMN_NAMES) for c in column_names(t.row))
    found = {each.column for each in chain(*slices.values())}
    if absent := [each for each in dict.fromkeys(chain(*columns.values())) if each not in found]:
        raise InputError(
            "\n".join(f"evaluation.slices: {no_such_column(each, known)}" for each in absent)
        )
    for name, own in slices.items():
        _log_limits(name, own, columns[name])
    return slices


async def _tasks(resources: Resources, label: str) -> list[Task]:
    for environment in resources.environments:
        if not environment.eval_tasks:  # some know their tasks only once they have started
            await environment.start()
    # The unreadable rows stay in, since only a job that is still to run knows them.
    own = (replace(each, left_out=set()) for each in resources.eval_sets if each.name == label)
    return [task for each in own for task in each.tasks]


def _log_limits(name: str, slices: list[Slice], columns: list[str]) -> None:
    counts = Counter(each.column for each in slices)
    for column in dict.fromkeys(columns):
        own = [each for each in slices if each.column == column]
        if not own:
            log.info("evaluation.slices: %s has no column `%s`", name, column)
        elif counts[column] == 1 and own[0].value != OTHERS:
            log.info("evaluation.slices: all tasks of %s have the same `%s`", name, column)
        elif all(len(each.tasks) < MIN_SLICE_TASKS or each.value == OTHERS for each in own):
            log.warning(
                "evaluation.slices: no value of `%s` has %d tasks of %s, so none can affect the "
                "verdict; evaluate more tasks, or name a column with fewer values",
                column,
                MIN_SLICE_TASKS,
                name,
            )
        elif any(each.value == OTHERS for each in own):
            log.warning(
                "evaluation.slices: `%s` has over %d values on %s, so the rarest share one slice",
                column,
                MAX_VALUES,
                name,
            )
