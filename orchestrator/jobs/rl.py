"""Reinforcement learning: sample, grade, update, publish."""

import logging
from typing import Any

from orchestrator.jobs.batches import Batch, Batches
from orchestrator.jobs.evaluate import evaluate, is_due
from orchestrator.jobs.health import Health, is_wasted
from orchestrator.jobs.keeper import Keeper
from orchestrator.jobs.profiling import profiled_if_due
from orchestrator.jobs.randomness import seed_global_generators
from orchestrator.jobs.timed_engine import TimedEngine
from orchestrator.jobs.workspace import Workspace
from orchestrator.planning.plan import Job
from orchestrator.processes.signals import uninterrupted
from orchestrator.progress import Progress
from orchestrator.reporting.lookout import Lookout
from orchestrator.reporting.metrics import training_metrics
from orchestrator.reporting.wording import number
from orchestrator.store.checkpoints import Position
from orchestrator.training.trainer import Trainer

log = logging.getLogger(__name__)

SAMPLING_PHASES = ("sampling", "generating")
TRAINING_PHASES = ("training", "scoring", "forward", "backward", "optimizer", "publishing")


async def run(job: Job, workspace: Workspace) -> None:
    config, results, progress = workspace.config, workspace.folder.results, workspace.progress
    steps, stage = config.training.steps, job.name

    model = workspace.load_trainable(job)
    trainer = Trainer(model, config)  # before the restore: its reference is the first weights
    keeper = Keeper(workspace, job, model, trainer.optimizer)
    start = keeper.restore(steps)
    stopwatch = trainer.stopwatch
    engine = TimedEngine(workspace.engine(model, weights_version=start.step), stopwatch)
    player = workspace.player(engine)
    batches = Batches(workspace, player, stage, start.tasks_drawn)
    health = Health(config.rollout.max_error_rate, steps, results.metrics(stage))
    lookout = Lookout(workspace.folder, stage)

    with keeper.keeping():
        for step in range(start.step + 1, steps + 1):
            if is_due(step - 1, config):
                await evaluate(job, workspace, player, step - 1)
                keeper.save_if_best(step - 1)
                lookout.after_evaluation()

            with profiled_if_due(workspace, stage, step):
                stopwatch.reset()
                with stopwatch.phase("sampling"):
                    seed_global_generators(config.seed, stage, step)
                    batch = await batches.collect(step)

                with uninterrupted():
                    with stopwatch.phase("training"):
                        progress.begin_activity("training")
                        await engine.sleep()
                        update = _learn(trainer, batch, step)
                        await engine.publish(trainer.weights(), version=step)
                        await engine.wake()

                    metrics = {
                        "stage": stage,
                        "step": step,
                        **training_metrics(batch.sampled, weights_version=step - 1),
                        **update,
                        **stopwatch.metrics(*SAMPLING_PHASES, *TRAINING_PHASES),
                    }
                    results.add_step(metrics, batch.sampled)
                    keeper.reach(Position(step, batches.tasks_drawn), is_wasted(metrics))
                    _announce(progress, metrics)
            lookout.after_step(metrics)
            health.check(metrics, batch.sampled)
            keeper.save_if_due(step)


def _learn(trainer: Trainer, batch: Batch, step: int) -> dict[str, float | None]:
    update = trainer.step(batch.kept, step)
    if update["logprob_gap_max"] is None:
        update["logprob_gap_max"] = trainer.logprob_gap(batch.sampled[0].rollouts)
    return update


def _announce(progress: Progress, metrics: dict[str, Any]) -> None:
    tokens_per_second = metrics["completion_tokens"] / metrics["step_seconds"]
    progress.finish_step(metrics["step"], metrics["reward_mean"], tokens_per_second)
    log.info(
        "%s  grad norm %s  no signal %.0f%%  truncated %.0f%%  errors %.0f%%",
        progress,
        number(metrics["grad_norm"], ".2f"),
        *(100 * metrics[key] for key in ("no_signal_rate", "truncated_rate", "error_rate")),
    )
