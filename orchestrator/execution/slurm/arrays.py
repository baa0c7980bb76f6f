"""Submits many runs at once, as job arrays."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import groupby
from pathlib import Path
from typing import Any

from orchestrator.config.directives import Directive
from orchestrator.execution.launch import Run
from orchestrator.execution.slurm.downloads import download
from orchestrator.execution.slurm.requests import Part, Request
from orchestrator.execution.slurm.sbatch import Submission, record_jobs, within_nodes
from orchestrator.execution.slurm.script import render_script
from orchestrator.execution.slurm.submit import parts_left
from orchestrator.processes.signals import uninterrupted
from orchestrator.wording import counted

log = logging.getLogger(__name__)

MAX_TASKS = 1000  # within SLURM's default MaxArraySize
Member = tuple[Run, list[Part]]


def submit_arrays(name: str, runs: Sequence[Run], place: Path, at_once: int | None) -> None:
    """With `at_once`, the arrays run one after another, since a limit holds only within one."""
    downloads: dict[str, Path] = {}
    for run in runs:
        download(run.config, downloads)
    jobs: dict[Path, list[dict[str, Any]]] = defaultdict(list)
    saved = [run.folder.config for run in runs]
    with uninterrupted(), Submission(name, place, saved) as submission:
        for members in _alike(runs):
            configs, folders = [r.config for r, _ in members], [r.folder.path for r, _ in members]
            tasks = Directive("array", f"0-{len(members) - 1}" + f"%{at_once}" * bool(at_once))
            for number, parts in enumerate(zip(*(own for _, own in members), strict=True)):
                request = within_nodes(reduce(Request.covering, (each.request for each in parts)))
                script = render_script(request, configs, folders, downloads.values(), is_array=True)
                waits = ["aftercorr"] * (number > 0) + ["afterany"] * bool(at_once)
                after = ",".join(f"{kind}:{job}" for kind in waits for job in submission.ids[-1:])
                placing = [tasks, Directive("dependency", after)] if after else [tasks]
                submission.add(replace(parts[0], request=request), script, *placing)
                for task, ((run, _), part) in enumerate(zip(members, parts, strict=True)):
                    jobs[run.folder.path].append(submission.entry(part, run.folder, task))
                count = counted(len(members), "run")
                log.info("submitted %s as SLURM array %s", count, submission.ids[-1])
        for run in runs:
            record_jobs(run.folder, jobs[run.folder.path])


def _alike(runs: Sequence[Run]) -> Iterator[list[Member]]:
    """Those that ask for the same. A task goes on to the next stage, if that asks for no other."""
    kinds: dict[tuple[Request, ...], list[Member]] = defaultdict(list)
    for run in runs:
        stretches = groupby(parts_left(run), lambda part: part.request)
        parts = [reduce(Part.joined, stretch) for _, stretch in stretches]
        kinds[tuple(part.request for part in parts)].append((run, parts))
    for members in kinds.values():
        yield from (members[n : n + MAX_TASKS] for n in range(0, len(members), MAX_TASKS))
