"""Runs a plan's jobs one after another in this process."""

import logging
import shutil
import time
from collections.abc import Callable, Sequence
from importlib import import_module

from orchestrator.config.run import Config
from orchestrator.launch.shared_jobs import shared_job
from orchestrator.planning.plan import Job, Plan
from orchestrator.progress import Progress
from orchestrator.runtime.hardware import gc_frozen, gc_paused, release_memory
from orchestrator.runtime.signals import run_async
from orchestrator.stages.base import StandaloneStage, TrainingStage
from orchestrator.stages.evaluate import run_evaluation
from orchestrator.stages.grader_models import grader_models
from orchestrator.stages.outputs import is_job_finished, record_job_finished
from orchestrator.stages.resources import RunResources
from orchestrator.store.run_folder import RunFolder
from orchestrator.validation import preflight
from orchestrator.validation.image_rules import images_of_run
from orchestrator.validation.preflight import check_on_login_node
from orchestrator.wording import counted

log = logging.getLogger(__name__)

NEED_TORCH = (
    "orchestrator.inference.builtin.engine",
    "orchestrator.stages.loop",
    "orchestrator.validation.meta_model",
)


def run_jobs_locally(
    config: Config,
    plan: Plan,
    folder: RunFolder,
    progress: Progress,
    share: Sequence[str],
    after_preflight: Callable[[], None],
) -> None:
    """Runs the jobs that are not finished yet. Under SLURM, `share` names those that this batch job
    has the hardware for, and it stops after the last of them."""
    stages = tuple(sorted({job.stage for job in plan.jobs if job.name in share}, reverse=True))
    run = RunResources(config, plan, folder, progress, stages, images_of_run(config, folder))
    if not config.topology.is_remote:
        set_up_torch(folder)
    try:
        with gc_frozen():
            run_async(_run_jobs(run, share, after_preflight))
    finally:
        shutil.rmtree(folder.published, ignore_errors=True)  # the servers have stopped by now


def set_up_torch(folder: RunFolder) -> None:
    """Also imports what a local model needs, which is slow, and best done in one go."""
    with gc_paused():
        for module in NEED_TORCH:
            import_module(module)
    from orchestrator.models.device import set_up_libraries

    threads = set_up_libraries()
    log.info("torch computes on %s", counted(threads, "CPU thread"))
    folder.update_run(threads=threads)


def check_before_submitting(config: Config, plan: Plan, folder: RunFolder) -> None:
    run = RunResources(config, plan, folder, Progress(), images=images_of_run(config, folder))
    run_async(check_on_login_node(run))


async def _run_jobs(
    run: RunResources, share: Sequence[str], after_preflight: Callable[[], None]
) -> None:
    plan, folder = run.plan, run.folder
    jobs = plan.in_order()
    if share:
        jobs = jobs[: [job.name for job in jobs].index(share[-1]) + 1]
    async with run:
        for job in jobs:
            run.progress.begin_stage(job.name)
            # Preflight always runs, because the machine and its services may have changed.
            if job.kind != "preflight" and is_job_finished(job, plan, folder):
                log.info("%s: already done", job.name)
                continue
            log.info("%s: %s", job.name, job.description)
            folder.update_run(job=job.name)
            if job.kind != "preflight":
                await preflight.check_new_outputs(job, run)
            async with shared_job(job, plan, folder) as is_copied:
                if not is_copied:
                    started = time.perf_counter()
                    async with grader_models(job, run.for_stage(job.stage)):
                        await _run_job(job, run)
                    record_job_finished(
                        job, plan, folder, job_seconds=time.perf_counter() - started
                    )
            if job.kind == "preflight":
                after_preflight()
            release_memory()
            if not run.config.topology.is_remote:
                from orchestrator.models.device import empty_cache

                empty_cache()  # the next job may use the GPU from other processes


async def _run_job(job: Job, run: RunResources) -> None:
    if job.kind == "preflight":
        await preflight.run_preflight(job, run)
        return
    resources = run.for_stage(job.stage)
    await resources.check_device(job)
    if job.kind == "evaluate":  # the plan adds these before and after any stage
        await run_evaluation(job, resources)
    elif isinstance(resources.stage, TrainingStage):
        from orchestrator.stages.loop import train

        await train(resources.stage, job, resources)
    else:
        assert isinstance(resources.stage, StandaloneStage)
        await resources.stage.run(job, resources)
