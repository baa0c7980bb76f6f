"""Runs a plan's jobs one after another in this process."""

import logging

import torch
import transformers

from orchestrator.config.run import Config
from orchestrator.errors import RunError
from orchestrator.jobs import evaluate, preflight, rl
from orchestrator.jobs.workspace import Workspace
from orchestrator.planning.plan import Plan
from orchestrator.processes.memory import release_memory
from orchestrator.processes.signals import run_async
from orchestrator.progress import Progress
from orchestrator.store.run_folder import RunFolder

log = logging.getLogger(__name__)

JOBS = {"preflight": preflight.run, "evaluate": evaluate.run, "rl": rl.run}
MEMORY_REMEDIES = {
    "training": "lower training.micro_batch_tokens, or turn on training.gradient_checkpointing "
    "or model.lora",
    "loading weights": "choose a smaller model, model.lora or bfloat16",
}


def execute(config: Config, plan: Plan, folder: RunFolder, progress: Progress) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        run_async(_run_jobs(Workspace(config, plan, folder, progress)))
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        remedy = MEMORY_REMEDIES.get(progress.activity, "lower rollout.concurrency")
        raise RunError(
            f"out of memory in {progress.stage} while {progress.activity}; {remedy}"
        ) from error


async def _run_jobs(workspace: Workspace) -> None:
    async with workspace:
        for job in workspace.plan.in_order():
            log.info("%s: %s", job.name, job.description)
            workspace.progress.begin_stage(job.name)
            await JOBS[job.kind](job, workspace)
            release_memory()


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(
        error, MemoryError | torch.OutOfMemoryError
    ) or "can't allocate memory" in str(error)
