"""Tells a sampler with the wrong weights from one whose rollouts are only stale."""

from dataclasses import replace

from orchestrator.config.run import Config
from orchestrator.inference.protocol import Engine, SamplingParams
from orchestrator.jobs.batches import Batch
from orchestrator.jobs.health import GROSS_MEAN_GAP
from orchestrator.processes.tasks import map_concurrently
from orchestrator.records import Rollout, Segment
from orchestrator.seeding import derive_seed
from orchestrator.training.learner import Learner, Learners, Metrics

REPLIES, MAX_TOKENS = 8, 32


class SamplerCheck:
    def __init__(self, config: Config, engine: Engine, learners: Learners) -> None:
        self._rollout, self._engine, self._learners = config.rollout, engine, learners
        self._is_due = False

    def note(self, update: Metrics) -> None:
        is_apart = (update["logprob_gap_mean"] or 0) > GROSS_MEAN_GAP
        self._is_due = is_apart and self._rollout.max_staleness > 0

    async def fresh_gap(self, batch: Batch) -> Metrics:
        """After a step with a large gap, measures it again on new replies to the batch's prompts.
        Call it before the update, while the sampler should have the trainer's weights."""
        played = [each for group in batch.sampled for each in group.rollouts if each.turns]
        if not (self._is_due and played):
            return {}
        spread = played[:: max(1, len(played) // REPLIES)][:REPLIES]
        fresh = await map_concurrently(self._sample_again, spread, REPLIES)
        return {"fresh_logprob_gap": await self._learners.call(Learner.logprob_gap, fresh)}

    async def _sample_again(self, rollout: Rollout) -> Rollout:
        prompt = rollout.segments[0].prompt_token_ids
        length = min(MAX_TOKENS, rollout.turns[0].token_count)  # so it fits in the context
        seed = derive_seed(rollout.seed, "sampler check")
        params = SamplingParams(length, self._rollout.temperature, seed=seed)
        sample = await self._engine.sample(prompt, params)
        segment = Segment(prompt, sample.token_ids, [1] * len(sample.token_ids), sample.logprobs)
        return replace(rollout, segments=[segment])
