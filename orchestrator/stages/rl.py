"""The `rl` stage: samples groups of rollouts, grades them, and updates the policy.

Validating almost any config imports this module, so what only training needs is imported late.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.issues import Issue
from orchestrator.config.settings import GSPO_UPDATES_PER_STEP, Settings
from orchestrator.config.stages import CRITIC, POLICY, REFERENCE, ModelRole, describe_length
from orchestrator.records import Group, Rollout, Segment, split_by_seat
from orchestrator.seeding import derive_seed
from orchestrator.stages.base import StepOutput, TrainingContext, TrainingMethod, TrainingStage
from orchestrator.stages.critic import (
    CRITIC_CURVES,
    check_critic_keys,
    check_critic_model,
    check_critic_sees,
    critic_roles,
)
from orchestrator.wording import counted, either

if TYPE_CHECKING:
    from orchestrator.algorithms.advantage_source import AdvantageSource
    from orchestrator.planning.plan import Job
    from orchestrator.rollout.collector import RolloutBatch
    from orchestrator.stages.resources import Resources

# The size of the sample on which a large logprob gap is measured again.
GAP_CHECK_REPLIES = 8
GAP_CHECK_TOKENS = 32
CREDIT = "algorithm.credit"
UPDATES = "training.updates_per_step"
SUGGESTION_RANGE = 256


class RlStage(TrainingStage):
    """Reinforcement learning on the environment's tasks."""

    kind: Literal["rl"]

    samples_rollouts = True
    curves = CRITIC_CURVES

    def roles(self, settings: Settings) -> tuple[ModelRole, ...]:
        reference = (REFERENCE,) if settings.algorithm.kl_coef else ()
        return POLICY, *critic_roles(settings), *reference

    def describe(self, settings: Settings, weights: str) -> str:
        rollout = settings.rollout
        return (
            f"{describe_length(settings.training)} of {self.method_name(settings)} on "
            f"{weights}, {counted(rollout.prompts_per_step, 'prompt')} x "
            f"{counted(rollout.group_size, 'sample')}"
        )

    def method_name(self, settings: Settings) -> str:
        return settings.algorithm.name if type(self) is RlStage else self.label

    def compares_rollouts(self, settings: Settings) -> bool:
        """Whether a rollout's advantage depends on the other rewards of its group."""
        return settings.algorithm.critic is None

    @requires(Access.USER_CODE)
    def check_loss(self, context: CheckContext) -> Iterable[Issue]:
        """Loads the advantage estimator, and tries the loss on a small batch."""
        if not context.trains:  # an endpoint is evaluated without torch
            return ()
        from orchestrator.algorithms.advantages import advantage_estimator
        from orchestrator.algorithms.losses import check_surrogate

        if self.compares_rollouts(context.settings):
            advantage_estimator(context.settings.algorithm.advantage)
        check_surrogate(context.settings.algorithm)
        return ()

    @requires(Access.TOKENIZER)
    def check_critic(
        self, context: CheckContext, job: "Job", resources: "Resources"
    ) -> Iterator[Issue]:
        for role in self.roles(context.settings):
            if role.name == CRITIC.name and context.trains:
                yield from check_critic_model(context, role, resources)

    @requires(Access.TOKENIZER | Access.PROMPTS)
    def check_critic_images(
        self, context: CheckContext, job: "Job", resources: "Resources"
    ) -> Iterator[Issue]:
        for role in self.roles(context.settings):
            if role.name == CRITIC.name and context.trains:
                yield from check_critic_sees(context, role, resources)

    def check(self, context: CheckContext) -> Iterator[Issue]:
        yield from _check_tasks(context)
        yield from _check_batch(context)
        yield from check_critic_keys(context)
        yield from _check_credit(context, self.compares_rollouts(context.settings))
        settings = context.settings
        if settings.rollout.group_size < 2 and self.compares_rollouts(settings):
            yield context.error(
                "rollout.group_size",
                "must be 2 or more, or a group's rollouts cannot differ and nothing is learned; "
                "8 is usual",
            )
        elif settings.rollout.group_size < 2 and settings.rollout.curriculum:
            message = "goes by whether a task's rollouts differ; raise rollout.group_size"
            yield context.error("rollout.curriculum", message, "rollout.group_size")
        elif settings.rollout.group_size < 2 and context.stage.is_control:
            message = "must be 2 or more in a control, or a group has no rewards to shuffle"
            yield context.error("rollout.group_size", message, "algorithm.shuffle_rewards")
        penalty, limit = settings.algorithm.overlong_penalty, settings.rollout.max_new_tokens
        if penalty and penalty.buffer_tokens > limit:
            yield context.error(
                "algorithm.overlong_penalty.buffer_tokens",
                f"{penalty.buffer_tokens} is more than rollout.max_new_tokens; use {limit} or less",
                "rollout.max_new_tokens",
            )
        if context.stage.runs_rl:
            yield from self._check_warmup(context)

    def advantage_sources(self, context: TrainingContext) -> "list[AdvantageSource]":
        """Where the advantages come from. Those of several sources are added up."""
        from orchestrator.algorithms.critic import Critic
        from orchestrator.algorithms.policy_gradient import group_comparison

        if context.settings.algorithm.critic:
            return [Critic(context.settings, context.trainers[CRITIC.name])]
        return [group_comparison(context.settings)]

    def step_sources(self, context: TrainingContext) -> "list[AdvantageSource]":
        """All that a step learns from. It needs no sampler, so a probe can take a step with it."""
        return self.advantage_sources(context)

    def build(self, context: TrainingContext) -> "RlMethod":
        return RlMethod(context, self.step_sources(context))


class RlMethod(TrainingMethod["RolloutBatch"]):
    def __init__(self, context: TrainingContext, sources: "Sequence[AdvantageSource]") -> None:
        assert context.sampler
        self._context, self._engine = context, context.sampler.engine
        self._settings, self._rollout = _settings_as_begun(context), context.settings.rollout
        self._sources = sources
        # A critic learns from every group, so a curriculum asks what a group would teach alone.
        self._collector = context.rollout_collector(lambda group: self._teach([group]))
        self._last_gap = 0.0
        self._fresh_gap: dict[str, float | None] = {}

    async def batch(self, step: int) -> "RolloutBatch":
        from orchestrator.stages.monitors import MAX_MEAN_LOGPROB_GAP

        batch = await self._collector.take(step)
        needs_check = self._rollout.max_staleness and self._last_gap > MAX_MEAN_LOGPROB_GAP
        self._fresh_gap = await self._measure_fresh_gap(batch) if needs_check else {}
        return batch

    async def update(self, batch: "RolloutBatch", step: int) -> StepOutput:
        from orchestrator.algorithms.policy_gradient import policy_gradient_step
        from orchestrator.reporting.metrics import signal_metrics

        settings, trainers = self._settings, self._context.trainers
        update = await policy_gradient_step(
            settings, trainers, batch.kept, batch.sampled[0], step, self._sources
        )
        self._last_gap = update["logprob_gap_mean"] or 0
        of_group = self._has_signal if self._teach(batch.sampled) else lambda _: False
        metrics = {
            **signal_metrics(batch.sampled, of_group, self._rollout.curriculum),
            "stale_dropped": batch.stale_dropped,
            **update,
            **self._fresh_gap,
        }
        has_signal = self._step_has_signal(batch) and update.get("importance_masked_fraction") != 1
        return StepOutput(metrics, batch.sampled, self._collector.tasks_drawn, has_signal)

    async def aclose(self) -> None:
        await self._collector.aclose()

    def _has_signal(self, group: Group) -> bool:
        return any(each.has_signal(own) for each in self._sources for own in group.by_seat())

    def _step_has_signal(self, batch: "RolloutBatch") -> bool:
        """A KL term or an entropy bonus moves the weights too, but teaches no task."""
        masks = self._settings.algorithm.mask_truncated
        kept = split_by_seat(batch.kept)
        return self._teach([g for g in kept if not all(masks and r.truncated for r in g.rollouts)])

    def _teach(self, groups: Sequence[Group]) -> bool:
        return any(source.step_has_signal(split_by_seat(groups)) for source in self._sources)

    async def _measure_fresh_gap(self, batch: "RolloutBatch") -> dict[str, float | None]:
        """A large logprob gap may come from stale rollouts, or from a sampler with the wrong
        weights. To find out which, this measures it on new replies to the batch's prompts, at a
        time when the sampler should have the trainer's weights."""
        from orchestrator.algorithms.policy_gradient import logprob_gap
        from orchestrator.runtime.concurrency import map_concurrently

        rollouts = [each for group in batch.sampled for each in group.rollouts if each.turns]
        if not rollouts:
            return {}
        chosen = rollouts[:: max(1, len(rollouts) // GAP_CHECK_REPLIES)][:GAP_CHECK_REPLIES]
        fresh = await map_concurrently(self._sample_again, chosen, GAP_CHECK_REPLIES)
        gap = await logprob_gap(self._context.policy, fresh, self._rollout.temperature)
        return {"fresh_logprob_gap": gap["logprob_gap_mean"]}

    async def _sample_again(self, rollout: Rollout) -> Rollout:
        from orchestrator.inference.engine import SamplingParams

        prompt = rollout.segments[0].prompt
        length = min(GAP_CHECK_TOKENS, rollout.turns[0].token_count)  # so it fits in the context
        seed = derive_seed(rollout.seed, "sampler check")
        params = SamplingParams(length, self._rollout.temperature, seed=seed)
        sample = await self._engine.sample(prompt, params)
        ids, images = sample.token_ids, list(prompt.images)
        segment = Segment(list(prompt.token_ids), ids, [1] * len(ids), sample.logprobs, images)
        return replace(rollout, segments=[segment])


def _settings_as_begun(context: TrainingContext) -> Settings:
    """A GPU turns importance weights on by default, but not in a stage that began without them."""
    settings, steps = context.settings, context.resources.folder.results.metrics(context.job.name)
    if not steps or "importance_weight_mean" in steps[-1] or settings.importance_cap(on_gpu=False):
        return settings
    algorithm = settings.algorithm.model_copy(update={"importance_cap": False})
    return settings.model_copy(update={"algorithm": algorithm})


def _check_tasks(context: CheckContext) -> Iterator[Issue]:
    if not context.trains:
        return
    if context.run.stages and not context.settings.environment:
        message = "an RL stage needs tasks; add an [environment] to the run or to this stage"
        yield context.error(".kind", message, "environment")
    for number, environment in enumerate(context.settings.environment):
        if not environment.has_training_tasks:
            message = f"is required to train on `{environment.label}`; set it, or use `rlrun eval`"
            yield context.error(f"environment.{number}.train", message)


def _check_credit(context: CheckContext, compares_rollouts: bool) -> Iterator[Issue]:
    settings, algorithm = context.settings, context.settings.algorithm
    is_by_turn, environments = algorithm.credit == "turn", settings.environment
    no_groups = "applies to rewards that are compared within a group, and this stage compares none"
    if algorithm.discount != 1 and not (is_by_turn and compares_rollouts):
        reason = 'applies only with `credit = "turn"`' if compares_rollouts else no_groups
        fix = "set algorithm.critic.gamma instead" if algorithm.critic else "remove it"
        yield context.error("algorithm.discount", f"{reason}; {fix}", CREDIT, "algorithm.name")
    is_single_turn = environments and all(each.is_single_turn for each in environments)
    if is_by_turn and compares_rollouts and is_single_turn:
        message = "has no effect, since these environments end after one turn; remove it"
        yield context.warning(CREDIT, message, "environment")
    if algorithm.normalize_graders:
        conflict = _conflict_with_gdpo(settings) if compares_rollouts else f"{no_groups}; remove it"
        if conflict:
            related = (CREDIT, "algorithm.name", "algorithm.advantage", "environment")
            yield context.error("algorithm.normalize_graders", conflict, *related)


def _conflict_with_gdpo(settings: Settings) -> str | None:
    algorithm = settings.algorithm
    if algorithm.credit == "turn":
        return 'scores whole episodes, so it does not go with `credit = "turn"`; remove one of them'
    if algorithm.advantage != "standardized":
        return (
            f'does not go with `{algorithm.advantage}` advantages; set `advantage = "standardized"`'
        )
    if algorithm.kl_coef and algorithm.kl_in == "reward":
        return 'has no place for a KL penalty in the reward; set `kl_in = "loss"`'
    if settings.environment and not any(each.graders for each in settings.environment):
        return "needs graders, and these environments have none; remove it"
    return None


def _check_batch(context: CheckContext) -> Iterator[Issue]:
    """A step's rollouts are divided into updates, and an update's among the training GPUs."""
    settings, rollout = context.settings, context.settings.rollout
    size, updates = rollout.batch_size, settings.training.updates_per_step
    share, gpus = size // updates, settings.training_gpus
    if size % updates:
        fits = _nearby(updates, lambda count: size % count == 0) or [1]
        is_default = settings.algorithm.name == "gspo" and updates == GSPO_UPDATES_PER_STEP
        yield context.error(
            UPDATES,
            f"{updates} does not divide the {size} rollouts of a step (prompts_per_step x "
            f"group_size); {either(fits)} would" + f" ({updates} is gspo's default)" * is_default,
            *("rollout.prompts_per_step", "rollout.group_size", "algorithm.name"),
        )
    elif gpus > 1 and share % gpus and context.stage.runs_rl:
        counts = _nearby(
            rollout.prompts_per_step, lambda n: n * rollout.group_size % (updates * gpus) == 0
        )
        # Shares are balanced by tokens and nothing is trimmed, so only an empty one is an error.
        report = context.error if share < gpus else context.warning
        outcome = "so some would have none" if share < gpus else "so their shares will differ"
        yield report(
            "rollout.prompts_per_step",
            f"the {share} rollouts of an update do not divide among {gpus} training GPUs, "
            f"{outcome}; prompts_per_step = {either(counts or [updates * gpus])} would",
            *("rollout.group_size", UPDATES, "topology.gpus_for_training", "compute.gpu_count"),
        )


def _nearby(given: int, works: Callable[[int], bool]) -> list[int]:
    """Returns the two nearest values that would work."""
    candidates = range(max(1, given - SUGGESTION_RANGE), given + SUGGESTION_RANGE)
    return sorted(filter(works, candidates), key=lambda number: abs(number - given))[:2]
