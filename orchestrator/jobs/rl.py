"""Reinforcement learning: sample, grade, update, publish."""

import logging
import time
from typing import Any

from orchestrator.jobs.batches import Batches
from orchestrator.jobs.evaluate import evaluate
from orchestrator.jobs.health import Health
from orchestrator.jobs.keeper import Keeper
from orchestrator.jobs.workspace import Workspace
from orchestrator.models.loading import add_lora
from orchestrator.planning.plan import Job
from orchestrator.processes.signals import uninterrupted
from orchestrator.progress import Progress
from orchestrator.reporting.metrics import training_metrics
from orchestrator.reporting.wording import number
from orchestrator.seeding import derive_seed
from orchestrator.training.trainer import Trainer

log = logging.getLogger(__name__)


async def run(job: Job, workspace: Workspace) -> None:
    config, folder, progress = workspace.config, workspace.folder, workspace.progress
    training, stage = config.training, job.name

    model = workspace.load_weights(job)
    if config.model.lora:
        seed = derive_seed(config.seed, stage, "lora")
        model = add_lora(model, config.model.lora, config.model.revision, seed)
    trainer = Trainer(model, config)
    player = workspace.player(model, weights_version=0)
    batches = Batches(workspace, player, stage)
    health = Health(config)
    keeper = Keeper(workspace, model, stage)

    progress.begin_stage(stage, training.steps)
    with keeper.rescuing():
        for step in range(1, training.steps + 1):
            started = time.perf_counter()
            batch = await batches.collect(step)

            with uninterrupted():
                progress.begin_activity("training")
                await player.engine.sleep()
                update = trainer.step(batch.kept, step)
                if update["logprob_gap_max"] is None:
                    update["logprob_gap_max"] = trainer.logprob_gap(batch.sampled[0].rollouts)
                await player.engine.publish(trainer.weights(), version=step)
                await player.engine.wake()

                metrics = {
                    "stage": stage,
                    "step": step,
                    **training_metrics(batch.sampled, weights_version=step - 1),
                    **update,
                    "step_seconds": time.perf_counter() - started,
                }
                folder.add_training_rollouts(stage, step, batch.sampled)
                folder.add_metrics(metrics)
                _announce(progress, metrics)
            health.check(metrics, batch.sampled)

            if _is_due(step, training.checkpoint_every):
                keeper.save_checkpoint(step)
            if _is_due(step, config.evaluation.every) and step < training.steps:
                await evaluate(workspace, player, step, must_score=False)
        keeper.save_final()


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _announce(progress: Progress, metrics: dict[str, Any]) -> None:
    tokens_per_second = metrics["completion_tokens"] / metrics["step_seconds"]
    progress.finish_step(metrics["step"], metrics["reward_mean"], tokens_per_second)
    log.info(
        "%s  grad norm %s  no signal %.0f%%  truncated %.0f%%  errors %.0f%%",
        progress,
        number(metrics["grad_norm"], ".2f"),
        *(100 * metrics[key] for key in ("no_signal_rate", "truncated_rate", "error_rate")),
    )
