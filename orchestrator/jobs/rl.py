"""Reinforcement learning: sample, grade, update, publish."""

from contextlib import aclosing

from orchestrator.jobs.batches import Batches
from orchestrator.jobs.crew import Crew
from orchestrator.jobs.evaluate import evaluate, is_due
from orchestrator.jobs.journal import Journal
from orchestrator.jobs.keeper import Keeper
from orchestrator.jobs.players import engine_player
from orchestrator.jobs.randomness import seed_global_generators
from orchestrator.jobs.sampler_check import SamplerCheck
from orchestrator.jobs.timed_engine import TimedEngine
from orchestrator.jobs.workspace import Workspace
from orchestrator.planning.plan import Job
from orchestrator.processes.signals import uninterrupted
from orchestrator.store.checkpoints import Position


async def run(job: Job, workspace: Workspace) -> None:
    async with Crew(workspace, job, workspace.config.training) as crew:
        keeper = Keeper(workspace, job, crew.learners)
        start = await keeper.restore(workspace.config.training.steps)
        async with keeper.keeping():
            await _train(job, workspace, crew, keeper, start)


async def _train(
    job: Job, workspace: Workspace, crew: Crew, keeper: Keeper, start: Position
) -> None:
    config, stage, stopwatch = workspace.config, job.name, crew.stopwatch
    engine = TimedEngine(await crew.engine(start.step), stopwatch)
    player = engine_player(workspace, engine)
    journal = Journal(workspace, stage, keeper, stopwatch)
    sampler_check = SamplerCheck(config, engine, crew.learners)

    async with aclosing(Batches(workspace, player, stage, start)) as batches:
        for step in range(start.step + 1, config.training.steps + 1):
            if is_due(step - 1, config):
                await evaluate(job, workspace, player, step - 1)
                await keeper.save_if_best(step - 1)
                journal.lookout.after_evaluation()

            with journal.step(step):
                with stopwatch.phase("sampling"):
                    seed_global_generators(config.seed, stage, step)
                    batch = await batches.take(step)
                    gap = await sampler_check.fresh_gap(batch)

                with stopwatch.phase("training"):
                    workspace.progress.begin_activity("training")
                    await engine.sleep()
                    with uninterrupted():
                        update = await crew.reinforce(batch, step) | gap
                        await journal.note(Position(step, batches.tasks_drawn), batch, update)
                    await engine.publish(await crew.weights(step), version=step)
                    await engine.wake()

            sampler_check.note(update)
            await keeper.save_if_due(step)
