"""The `rl` stage: samples groups of rollouts, grades them, and updates the policy."""

from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import replace

from orchestrator.algorithms.policy_gradient import logprob_gap, policy_gradient_step
from orchestrator.config.run import Config
from orchestrator.inference.engine import Engine, SamplingParams
from orchestrator.inference.timed_engine import TimedEngine
from orchestrator.metrics.logger import MAX_MEAN_LOGPROB_GAP, StepLogger
from orchestrator.models.profiling import Stopwatch
from orchestrator.planning.plan import Job
from orchestrator.records import ModelInput, Rollout, Segment
from orchestrator.rollout.collector import RolloutBatch, RolloutCollector
from orchestrator.runtime.concurrency import map_concurrently
from orchestrator.runtime.signals import uninterrupted
from orchestrator.seeding import derive_seed, seed_global_generators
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
from orchestrator.training.datum import Metrics
from orchestrator.training.trainer import Trainer

REPLIES, MAX_TOKENS = 8, 32


class SamplerCheck:
    def __init__(self, config: Config, engine: Engine, policy: Trainer) -> None:
        self._rollout, self._engine, self._policy = config.rollout, engine, policy
        self._is_due = False

    def note(self, update: Metrics) -> None:
        is_apart = (update["logprob_gap_mean"] or 0) > MAX_MEAN_LOGPROB_GAP
        self._is_due = is_apart and self._rollout.max_staleness > 0

    async def fresh_gap(self, batch: RolloutBatch) -> Metrics:
        """After a step with a large gap, measures it again on new replies to the batch's prompts.
        Call it before the update, while the sampler should have the trainer's weights."""
        played = [each for group in batch.sampled for each in group.rollouts if each.turns]
        if not (self._is_due and played):
            return {}
        spread = played[:: max(1, len(played) // REPLIES)][:REPLIES]
        fresh = await map_concurrently(self._sample_again, spread, REPLIES)
        gap = await logprob_gap(self._policy, fresh, self._rollout.temperature)
        return {"fresh_logprob_gap": gap["logprob_gap_mean"]}

    async def _sample_again(self, rollout: Rollout) -> Rollout:
        prompt = rollout.segments[0].prompt_token_ids
        length = min(MAX_TOKENS, rollout.turns[0].token_count)  # so it fits in the context
        seed = derive_seed(rollout.seed, "sampler check")
        params = SamplingParams(length, self._rollout.temperature, seed=seed)
        sample = await self._engine.sample(ModelInput.from_tokens(prompt), params)
        segment = Segment(prompt, sample.token_ids, [1] * len(sample.token_ids), sample.logprobs)
        return replace(rollout, segments=[segment])


async def run_rl(job: Job, resources: Resources) -> None:
    training, has_reference = resources.config.training, resources.config.algorithm.kl_coef > 0
    async with start_trainers(resources, job, training, has_reference) as models:
        keeper = Checkpointer(resources, job, models["policy"])
        start = await keeper.restore(resources.config.training.steps)
        async with keeper.keeping():
            await _train(job, resources, models, keeper, start)


async def _train(
    job: Job,
    resources: Resources,
    models: Mapping[str, Trainer],
    keeper: Checkpointer,
    start: TrainProgress,
) -> None:
    config, stage, stopwatch = resources.config, job.name, Stopwatch(resources.device)
    policy = models["policy"]
    sync = weight_sync(resources, job, policy)
    engine = TimedEngine(await current_engine(resources, sync, start.step), stopwatch)
    player = resources.runner(engine)
    journal = StepLogger(resources, stage, keeper, stopwatch)
    sampler_check = SamplerCheck(config, engine, policy)

    async with aclosing(RolloutCollector(resources, player, stage, start)) as batches:
        for step in range(start.step + 1, config.training.steps + 1):
            if is_evaluation_due(step - 1, config):
                await evaluate_sets(job, resources, player, step - 1)
                await keeper.save_if_best(step - 1)
                journal.lookout.after_evaluation()

            async with profiled_if_due(resources, job, policy, step):
                with journal.step(step):
                    with stopwatch.phase("sampling"):
                        seed_global_generators(config.seed, stage, step)
                        batch = await batches.take(step)
                        gap = await sampler_check.fresh_gap(batch)

                    with stopwatch.phase("training"):
                        resources.progress.begin_activity("training")
                        await engine.sleep()
                        with uninterrupted():
                            update = (
                                await policy_gradient_step(
                                    config, models, batch.kept, batch.sampled[0], step
                                )
                                | gap
                            )
                            await journal.note(
                                TrainProgress(step, batches.tasks_drawn), batch, update
                            )
                        with stopwatch.phase("publishing"):
                            await sync.push(engine, step)
                        await engine.wake()

            sampler_check.note(update)
            await keeper.save_if_due(step)
