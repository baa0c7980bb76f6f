"""The `sft` stage: supervised fine-tuning on the assistant's replies."""

import logging
import math
from collections.abc import Iterable
from typing import Any

from orchestrator.algorithms.supervised import supervised_step, validation_loss
from orchestrator.config.stages import SftStage
from orchestrator.config.training import TrainingConfig
from orchestrator.data.sft import SftDataset
from orchestrator.metrics.logger import DivergenceMonitor, is_wasted_step
from orchestrator.models.profiling import Stopwatch
from orchestrator.planning.plan import Job
from orchestrator.progress import Progress
from orchestrator.records import Task
from orchestrator.reporting.metrics import NO_ROLLOUTS
from orchestrator.reporting.text import number
from orchestrator.rollout.demonstrations import encode_demonstration
from orchestrator.runtime.signals import uninterrupted
from orchestrator.seeding import derive_seed
from orchestrator.stages.evaluate import evaluate_sets, is_evaluation_due
from orchestrator.stages.resources import Resources
from orchestrator.stages.trainers import (
    current_engine,
    profiled_if_due,
    start_trainers,
    weight_sync,
)
from orchestrator.store.run_folder import TrainProgress
from orchestrator.training.checkpointer import Checkpointer
from orchestrator.training.datum import Datum

log = logging.getLogger(__name__)


async def run_sft(job: Job, resources: Resources) -> None:
    config, results, progress = resources.config, resources.folder.results, resources.progress
    data, ((_, stage),) = resources.demonstrations, config.sft_stages
    training, seed = _schedule(config.training, stage, data), derive_seed(config.seed, job.name)

    def encoded(rows: Iterable[Task]) -> list[Datum]:
        return [
            Datum.from_segments(encode_demonstration(resources.renderer, row).segments)
            for row in rows
        ]

    async def validate() -> float | None:
        progress.begin_activity("validating")
        return await validation_loss(policy, encoded(data.validation))

    async with start_trainers(resources, job, training) as models:
        policy = models["policy"]
        sync = weight_sync(resources, job, policy)
        keeper, stopwatch = Checkpointer(resources, job, policy), Stopwatch(resources.device)
        start = await keeper.restore(training.steps)
        health = DivergenceMonitor(config.rollout, training.steps, results.metrics(job.name))

        async with keeper.keeping():
            for step in range(start.step + 1, training.steps + 1):
                if is_evaluation_due(step - 1, config):
                    engine = await current_engine(resources, sync, step - 1)
                    await evaluate_sets(job, resources, resources.runner(engine), step - 1)
                    await engine.sleep()
                    await keeper.save_if_best(step - 1)
                before = {"validation_loss_before": await validate()} if step == 1 else {}

                async with profiled_if_due(resources, job, policy, step):
                    with uninterrupted():
                        stopwatch.reset()
                        progress.begin_activity("training")
                        rows = encoded(data.batch(step, seed))
                        update = await supervised_step(policy, rows, step)
                        seconds = stopwatch.metrics()
                        validates = is_evaluation_due(step, config) or step == training.steps
                        metrics = {
                            "stage": job.name,
                            "step": step,
                            **NO_ROLLOUTS,
                            **update,
                            **before,
                            "validation_loss": await validate() if validates else None,
                            **seconds,
                        }
                        results.add_step(metrics)
                        keeper.reach(
                            TrainProgress(step), is_wasted_step(metrics), await keeper.updates()
                        )
                        _announce(progress, metrics)
                health.check(metrics)
                await keeper.save_if_due(step)


def _schedule(training: TrainingConfig, stage: SftStage, data: SftDataset) -> TrainingConfig:
    steps = stage.epochs * data.steps_per_epoch if stage.epochs else training.steps
    ratio = stage.warmup_ratio
    warmup = training.warmup_steps if ratio is None else math.ceil(round(ratio * steps, 6))
    return training.model_copy(update={"steps": steps, "warmup_steps": warmup})


def _announce(progress: Progress, metrics: dict[str, Any]) -> None:
    tokens_per_second = metrics["completion_tokens"] / metrics["step_seconds"]
    progress.finish_step(metrics["step"], None, tokens_per_second)
    line = f"loss {number(metrics['loss'])}  grad norm {number(metrics['grad_norm'], '.2f')}"
    if metrics["validation_loss"] is not None:
        line += f"  validation loss {metrics['validation_loss']:.3f}"
    log.info("%s  %s", progress, line)
