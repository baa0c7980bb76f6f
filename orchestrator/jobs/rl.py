"""Reinforcement learning: sample, grade, update, publish."""

import logging
from contextlib import aclosing
from typing import Any

from orchestrator.jobs.batches import Batch, Batches
from orchestrator.jobs.crew import Crew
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

log = logging.getLogger(__name__)

PHASES = ("sampling", "generating", "training", "publishing")


async def run(job: Job, workspace: Workspace) -> None:
    async with Crew(workspace, job, workspace.config.training) as crew:
        keeper = Keeper(workspace, job, crew.learners)
        start = await keeper.restore(workspace.config.training.steps)
        async with keeper.keeping():
            await _train(job, workspace, crew, keeper, start)


async def _train(
    job: Job, workspace: Workspace, crew: Crew, keeper: Keeper, start: Position
) -> None:
    config, results, progress = workspace.config, workspace.folder.results, workspace.progress
    steps, stage, stopwatch = config.training.steps, job.name, crew.stopwatch
    engine = TimedEngine(await crew.engine(start.step), stopwatch)
    player = workspace.player(engine)
    health = Health(config.rollout, steps, results.metrics(stage))
    lookout = Lookout(workspace.folder, stage)

    async with aclosing(Batches(workspace, player, stage, start)) as batches:
        for step in range(start.step + 1, steps + 1):
            if is_due(step - 1, config):
                await evaluate(job, workspace, player, step - 1)
                await keeper.save_if_best(step - 1)
                lookout.after_evaluation()

            with profiled_if_due(workspace, stage, step):
                stopwatch.reset()
                with stopwatch.phase("sampling"):
                    seed_global_generators(config.seed, stage, step)
                    batch = await batches.take(step)

                metrics: dict[str, Any] = {}
                try:
                    with stopwatch.phase("training"):
                        progress.begin_activity("training")
                        await engine.sleep()
                        with uninterrupted():
                            update = await crew.reinforce(batch, step)
                            updates = await keeper.updates()
                            metrics = _metrics(stage, step, batch) | update
                        await engine.publish(await crew.weights(step), version=step)
                        await engine.wake()
                finally:
                    if metrics:  # the step counts even if the samplers never get its weights
                        with uninterrupted():
                            metrics |= stopwatch.metrics(*PHASES)
                            results.add_step(metrics, batch.sampled)
                            position = Position(step, batches.tasks_drawn)
                            keeper.reach(position, is_wasted(metrics), updates)
                            _announce(progress, metrics)
            lookout.after_step(metrics)
            health.check(metrics, batch.sampled)
            await keeper.save_if_due(step)


def _metrics(stage: str, step: int, batch: Batch) -> dict[str, Any]:
    return {
        "stage": stage,
        "step": step,
        **training_metrics(batch.sampled, weights_version=step - 1),
        "stale_dropped": batch.stale_dropped,
    }


def _announce(progress: Progress, metrics: dict[str, Any]) -> None:
    tokens_per_second = metrics["completion_tokens"] / metrics["step_seconds"]
    progress.finish_step(metrics["step"], metrics["reward_mean"], tokens_per_second)
    log.info(
        "%s  grad norm %s  no signal %.0f%%  truncated %.0f%%  errors %.0f%%",
        progress,
        number(metrics["grad_norm"], ".2f"),
        *(100 * metrics[key] for key in ("no_signal_rate", "truncated_rate", "error_rate")),
    )
