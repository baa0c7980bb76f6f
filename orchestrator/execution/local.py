"""Runs a plan's jobs one after another in this process."""

import logging
import shutil
import time
from collections.abc import Callable, Sequence

from orchestrator.config.run import Config
from orchestrator.execution.sharing import sharing
from orchestrator.jobs import evaluate, export, preflight, rl, sft
from orchestrator.jobs.login_checks import check_on_login_node
from orchestrator.jobs.outputs import is_finished, record_finished
from orchestrator.jobs.workspace import Workspace
from orchestrator.models.device import set_up_libraries
from orchestrator.planning.plan import Plan
from orchestrator.processes.memory import collecting_only_new_objects, release_memory
from orchestrator.processes.signals import run_async
from orchestrator.progress import Progress
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import counted

log = logging.getLogger(__name__)

JOBS = {
    "preflight": preflight.run,
    "evaluate": evaluate.run,
    "sft": sft.run,
    "rl": rl.run,
    "export": export.run,
}


def execute(
    config: Config,
    plan: Plan,
    folder: RunFolder,
    progress: Progress,
    share: Sequence[str],
    after_preflight: Callable[[], None],
) -> None:
    """With a `share` of the jobs, it ends after the last of those."""
    stages = tuple(sorted({job.stage for job in plan.jobs if job.name in share}, reverse=True))
    workspace = Workspace(config, plan, folder, progress, stages_here=stages)
    threads = set_up_libraries()
    log.info("torch computes on %s", counted(threads, "CPU thread"))
    folder.update_run(threads=threads)
    try:
        with collecting_only_new_objects():
            run_async(_run_jobs(workspace, share, after_preflight))
    finally:
        shutil.rmtree(folder.published, ignore_errors=True)  # its readers have been stopped


def check_before_submitting(config: Config, plan: Plan, folder: RunFolder) -> None:
    run_async(check_on_login_node(Workspace(config, plan, folder, Progress())))


async def _run_jobs(
    workspace: Workspace, share: Sequence[str], after_preflight: Callable[[], None]
) -> None:
    plan, folder = workspace.plan, workspace.folder
    jobs = plan.in_order()
    if share:
        jobs = jobs[: [job.name for job in jobs].index(share[-1]) + 1]
    async with workspace.shared:
        for job in jobs:
            workspace.progress.begin_stage(job.name)
            # The machine and its services may not be those that the run began with.
            if job.kind != "preflight" and is_finished(job, plan, folder):
                log.info("%s: already done", job.name)
                continue
            log.info("%s: %s", job.name, job.description)
            folder.update_run(job=job.name)
            async with sharing(job, plan, folder) as is_copied:
                if not is_copied:
                    started = time.perf_counter()
                    await JOBS[job.kind](job, workspace.of_stage(job.stage))
                    record_finished(job, plan, folder, job_seconds=time.perf_counter() - started)
            if job.kind == "preflight":
                after_preflight()
            release_memory()
