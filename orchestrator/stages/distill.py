"""The `distill` stage: the student samples replies to the environment's prompts, and learns from
how likely a teacher finds each token.

Validation imports this module, so what only training needs is imported late.
"""

import logging
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Literal
from urllib.parse import urlsplit

from pydantic import PositiveFloat

from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.environment import PromptedConfig
from orchestrator.config.figures import Curve, Figure
from orchestrator.config.issues import Issue
from orchestrator.config.kind import Needs
from orchestrator.config.model import ModelConfig
from orchestrator.config.settings import Settings
from orchestrator.config.stages import POLICY, ModelRole, describe_length
from orchestrator.errors import InputError, RunError, missing_extra
from orchestrator.records import Group, TrainerState
from orchestrator.seeding import derive_seed
from orchestrator.stages.base import HeldOutRow, StepOutput, TrainingContext, Validation
from orchestrator.stages.rl import RlMethod, RlStage
from orchestrator.stages.teacher import LocalTeacherConfig, ServerTeacherConfig, TeacherConfig
from orchestrator.wording import counted

if TYPE_CHECKING:
    from orchestrator.algorithms.advantage_source import AdvantageSource
    from orchestrator.algorithms.distillation import Comparison
    from orchestrator.algorithms.teachers import Teacher
    from orchestrator.environments.evaluation_sets import EvalSet
    from orchestrator.planning.plan import Job
    from orchestrator.rollout.collector import RolloutBatch
    from orchestrator.stages.resources import Resources
    from orchestrator.training.spec import TrainerSpec

log = logging.getLogger(__name__)

TEACHER = "teacher"
REWARD_KEYS = ("shuffle_rewards", "advantage", "credit", "overlong_penalty")
"""The keys of `[algorithm]` that only say how rewards are used."""
REPEAT_TOKENS, LOOPING_SHARE = 4, 0.5
"""A reply loops if at least this share of its n-grams of this length repeat an earlier one."""


class DistillStage(RlStage):
    """On-policy distillation from a teacher, on the environment's prompts. Graders are optional."""

    kind: Literal["distill"]  # type: ignore[assignment]
    teacher: TeacherConfig
    """A model with the student's vocabulary: a hub id, a folder, `stage:NAME` or a server's URL, or
    a table with that as its `model` or `url`."""
    teacher_coef: PositiveFloat = 1.0
    """The weight of the teacher's advantages, which are added to those from the rewards."""
    use_rewards: bool = True
    """Whether an environment's rewards are trained on too. With `false` they are only measured."""

    needs_rewards = False
    curves = (
        *RlStage.curves,
        Curve(
            "teacher_kl",
            "Teacher KL",
            "The student's logprob minus the teacher's, for the average sampled token.",
            in_progress=True,
        ),
    )
    figures = (
        Figure(
            "teacher_kl",
            "Teacher KL",
            "A token of the student's own replies, sampled at temperature 1. It says how like the "
            "teacher they are, and not how good.",
            sign=-1,
            is_goal=True,
            depends_on_loss=True,
        ),
        Figure(
            "reply_tokens",
            "Reply length",
            "In tokens.",
            tolerance=0.3,
            warning="The replies became much shorter, which alone can lower the teacher KL. Read "
            "some, to see whether the teacher is as brief.",
        ),
        Figure(
            "looping",
            "Looping replies",
            "The share that mostly repeat themselves.",
            sign=-1,
            tolerance=0.0,
            warning="More replies repeat themselves. Both models predict a loop well, so that "
            "lowers the teacher KL without the student having learned anything.",
        ),
        Figure("entropy", "Entropy", "A token of the same replies.", sign=0),
    )

    @property
    def needs(self) -> Needs:
        return Needs.union([super().needs, Needs.of(self.teacher).under(TEACHER)])

    @property
    def loss_settings(self) -> tuple[object, ...]:
        return (self.teacher.model,)

    def trains_on_rewards(self, settings: Settings) -> bool:
        return self.use_rewards and any(each.has_rewards for each in settings.environment)

    def compares_rollouts(self, settings: Settings) -> bool:
        return self.trains_on_rewards(settings) and super().compares_rollouts(settings)

    def roles(self, settings: Settings) -> tuple[ModelRole, ...]:
        roles = super().roles(settings)
        if not self.trains_on_rewards(settings):  # a critic would have no rewards to predict
            roles = tuple(each for each in roles if each == POLICY or not each.is_trained)
        if isinstance(teacher := self.teacher, ServerTeacherConfig):
            return roles
        # The values are valid already, and a path must not be resolved twice.
        keys = teacher.model_dump(exclude={"model"})
        source = ModelConfig.model_construct(base=teacher.model, **keys)
        return *roles, ModelRole(TEACHER, is_trained=False, source=source)

    def trainer_spec(self, role: ModelRole, policy: "TrainerSpec") -> "TrainerSpec":
        """The ranks always divide the teacher's weights, unless they are quantized."""
        from orchestrator.models.families import MXFP4, checkpoint_quantization

        spec = super().trainer_spec(role, policy)
        if role.name != TEACHER or not isinstance(self.teacher, LocalTeacherConfig):
            return spec
        weights = self.teacher.weights(policy.weights)
        stored = checkpoint_quantization(weights.config().to_dict())
        is_quantized = self.teacher.quantization or stored not in (None, MXFP4)
        return replace(spec, weights=weights, full_sharding=not is_quantized)

    def describe(self, settings: Settings, weights: str) -> str:
        teacher, rollout = self.teacher, settings.rollout
        name = teacher.model or "a server"
        if isinstance(teacher, ServerTeacherConfig):
            name = f"{teacher.model or 'the model'} at {urlsplit(teacher.url).hostname}"
        rewards = f" plus {settings.algorithm.name}" * self.trains_on_rewards(settings)
        return (
            f"{describe_length(settings.training)} of distillation from {name}{rewards} on "
            f"{weights}, {counted(rollout.prompts_per_step, 'prompt')} x "
            f"{counted(rollout.group_size, 'sample')}"
        )

    def method_name(self, settings: Settings) -> str:
        return "on-policy distillation" if type(self) is DistillStage else self.label

    def check(self, context: CheckContext) -> Iterator[Issue]:
        for issue in super().check(context):
            if issue.key == "rollout.group_size":
                advice = ". To learn from the teacher alone, set this stage's use_rewards = false"
                issue = replace(issue, message=issue.message + advice)
            yield issue
        teacher, algorithm = self.teacher, context.settings.algorithm
        if isinstance(teacher, LocalTeacherConfig) and teacher.revision and not teacher.is_on_hub:
            message = "applies only to a model on the hub; remove it"
            yield context.warning(".teacher.revision", message, ".teacher.model")
        if not self.trains_on_rewards(context.settings):
            if algorithm.kl_coef and algorithm.kl_in == "reward":
                message = 'this stage trains on no reward to subtract the KL from; use "loss"'
                yield context.error("algorithm.kl_in", message, "algorithm.kl_coef", "environment")
            defaults = AlgorithmConfig(name=algorithm.name)
            changed = [k for k in REWARD_KEYS if getattr(algorithm, k) != getattr(defaults, k)]
            for key in changed + ["name"] * bool(algorithm.critic):
                yield from _unused(context, f"algorithm.{key}", "it trains on no rewards")
        evaluation = context.settings.evaluation
        if not context.settings.set_names and (
            evaluation.temperature not in (0, 1) or evaluation.top_p < 1
        ):
            key = "top_p" if evaluation.top_p < 1 else "temperature"
            reason = "the held-out KL is measured on the student's whole distribution"
            yield from _unused(context, f"evaluation.{key}", reason)
        reason = "the teacher gives every group signal"
        if algorithm.dynamic_sampling:
            yield from _unused(context, "algorithm.dynamic_sampling", reason)
        if context.settings.rollout.curriculum:
            yield from _unused(context, "rollout.curriculum", reason)

    @requires(Access.FILES)
    def check_folder(self, context: CheckContext) -> Iterator[Issue]:
        folder = isinstance(self.teacher, LocalTeacherConfig) and Path(self.teacher.model)
        if context.trains and folder and folder.is_absolute() and not os.path.isdir(folder):  # noqa: PTH112 (never raises)
            yield context.error(".teacher", f"no such folder: {folder}; name a folder or a hub id")

    @requires(Access.MACHINE)
    def check_quantization(self, context: CheckContext) -> Iterator[Issue]:
        is_quantized = isinstance(self.teacher, LocalTeacherConfig) and self.teacher.quantization
        if context.trains and is_quantized and find_spec("bitsandbytes") is None:
            message = str(missing_extra("bitsandbytes", "quantization"))
            yield context.warning(".teacher.quantization", message, blocks_launch=True)

    @requires(Access.TOKENIZER | Access.PROMPTS)
    def check_local_teacher(
        self, context: CheckContext, job: "Job", resources: "Resources"
    ) -> Iterator[Issue]:
        if not context.trains or not isinstance(self.teacher, LocalTeacherConfig):
            return
        from orchestrator.algorithms.teachers import check_local_teacher
        from orchestrator.models.loading import load_meta_model
        from orchestrator.models.vision.processor import check_sees_alike

        weights = self.teacher.weights(resources.initial_weights(job))
        try:
            load_meta_model(weights)
            check_local_teacher(weights, resources.renderer, resources.vocabulary_size)
            if resources.prompt_image:
                check_sees_alike(weights, resources.renderer.processor, resources.prompt_image)
            _check_context(resources, weights.context_length())
        except InputError as error:
            yield context.error(".teacher", str(error))
        else:
            if self.teacher.is_on_hub:
                _pin(resources, "revision", weights.commit())

    @requires(Access.CLUSTER | Access.PROMPTS)
    async def check_server(
        self, context: CheckContext, job: "Job", resources: "Resources"
    ) -> AsyncIterator[Issue]:
        if not context.trains or not isinstance(self.teacher, ServerTeacherConfig):
            return
        from orchestrator.algorithms.teachers import SERVER_TAKES_NO_IMAGES

        try:
            if resources.prompt_image:
                raise InputError(SERVER_TAKES_NO_IMAGES)
            server = self.teacher.connect(resources)
            name, length = await server.identify()
            await server.check(length)
            if length:  # a server scores a prompt only with room for one more token
                _check_context(resources, length - 1)
        except InputError as error:
            yield context.error(".teacher", str(error))
        else:
            _pin(resources, "model", name)

    def step_sources(self, context: TrainingContext) -> "list[AdvantageSource]":
        from orchestrator.algorithms.distillation import Distillation
        from orchestrator.algorithms.teachers import LocalTeacher

        teacher: Teacher
        if isinstance(self.teacher, ServerTeacherConfig):
            teacher = self.teacher.connect(context.resources)
        else:
            trainer = context.trainers[TEACHER]
            teacher = LocalTeacher(trainer, trainer.spec.weights.vocabulary_size())
        # The teacher comes first, so that its outage ends a step before a critic has been updated.
        sources: list[AdvantageSource] = [Distillation(context.policy, teacher, self.teacher_coef)]
        if self.trains_on_rewards(context.settings):
            sources += self.advantage_sources(context)
        return sources

    def build(self, context: TrainingContext) -> "DistillMethod":
        from orchestrator.algorithms.distillation import Distillation

        sources = self.step_sources(context)
        assert isinstance(sources[0], Distillation)
        return DistillMethod(context, sources, sources[0].teacher)


def _pin(resources: "Resources", key: str, value: str | None) -> None:
    """Preflight saves the config afterwards, so that a resume gets the same teacher."""
    for config in (resources.run.config, resources.run.written_config):
        stage = config.stage_named(resources.name).spec
        assert isinstance(stage, DistillStage)
        setattr(stage.teacher, key, value)


def _unused(context: CheckContext, key: str, reason: str) -> Iterator[Issue]:
    """A key of the whole run may be meant for another stage."""
    others = (each for each in context.run.resolved_stages if each.name != context.stage.name)
    if context.stage.owns(key) or not any(each.spec.samples_rollouts for each in others):
        message = f"has no effect on this stage, since {reason}; remove it"
        yield context.warning(key, message, ".kind", "environment")


def _check_context(resources: "Resources", length: int) -> None:
    settings = resources.settings
    longest = settings.rollout.max_total_tokens or resources.context_length
    is_prompted = all(isinstance(each, PromptedConfig) for each in settings.environment)
    if is_prompted and settings.max_turns == 1:
        longest = resources.longest_first_turn
    if longest > length:
        raise InputError(
            f"can score {length:,} tokens, and an episode may be longer; set "
            f"rollout.max_total_tokens to {length} or less"
        )


class DistillMethod(RlMethod):
    def __init__(
        self, context: TrainingContext, sources: "Sequence[AdvantageSource]", teacher: "Teacher"
    ) -> None:
        super().__init__(context, sources)
        self._teacher = teacher
        self._graded = {each.label for each in context.settings.environment if each.has_rewards}

    async def update(self, batch: "RolloutBatch", step: int) -> StepOutput:
        """The 0 that an environment without graders gives is left out of the mean reward."""
        output = await super().update(batch, step)
        graded = (g for g in output.groups if g.rollouts[0].environment in self._graded)
        rewards = [reward for group in graded for reward in group.rewards]
        mean = fmean(rewards) if rewards else None
        # A teacher leaves a curriculum nothing to repeat, so the two means are the same.
        means = output.metrics.keys() & {"unbiased_reward_mean"} | {"reward_mean"}
        return replace(output, metrics={**output.metrics, **dict.fromkeys(sorted(means), mean)})

    async def validate(self, step: int) -> Validation:
        """Samples replies to the held-out prompts, and has both models score them."""
        from orchestrator.algorithms.distillation import compare

        context, resources, sampler = self._context, self._context.resources, self._context.sampler
        assert sampler
        own = {each.label for each in context.settings.environment}
        sets = {k: v for k, v in resources.measured_sets(context.job).items() if v.name in own}
        await sampler.wake(step)
        sampled = {name: await self._sample(each) for name, each in sets.items()}
        await sampler.sleep()
        resources.progress.begin_activity("validating")
        rows, overlap = list[HeldOutRow](), resources.folder.run().get("overlap", {})
        try:
            for name, groups in sampled.items():
                rollouts = [rollout for group in groups for rollout in group.rollouts]
                seen = set(overlap.get(name, ()))
                for each in await compare(context.policy, self._teacher, rollouts):
                    task = each.rollout.task_id
                    rows.append(HeldOutRow(f"{name}/{task}", _figures(each), task in seen))
        except RunError as error:
            if step in (0, context.policy.spec.training.steps):
                raise
            # This step is finished first, so that a checkpoint can hold it if the next one fails.
            log.warning("step %d has no held-out teacher KL, since %s", step, error)
            rows = []
        await sampler.wake(step)
        return Validation(rows=rows)

    async def _sample(self, held_out: "EvalSet") -> list[Group]:
        """The log ratio estimates the KL only on samples from the student's whole distribution. The
        seeds are the same at every step, which narrows the paired interval."""
        from orchestrator.rollout.runner import GroupRequest
        from orchestrator.stages.evaluate import RETRY_DELAYS_S

        context, name, tasks = self._context, held_out.name, held_out.tasks
        assert context.sampler
        sampling = held_out.measurement.model_copy(update={"temperature": 1.0, "top_p": 1.0})
        seed = derive_seed(context.settings.seed, "teacher KL", name)
        state = TrainerState.for_evaluation(context.policy.spec.training.steps)
        requests = [
            GroupRequest(
                held_out.environment, task, derive_seed(seed, task.id), state, is_evaluation=True
            )
            for task in tasks
        ]
        context.resources.progress.begin_activity("validating", len(tasks) * sampling.samples)
        limits = context.resources.episode_limits(sampling)
        return await context.sampler.runner.run(requests, sampling.samples, limits, RETRY_DELAYS_S)


def _figures(compared: "Comparison") -> dict[str, float]:
    from orchestrator.algorithms.teachers import trained_tokens

    tokens = trained_tokens(compared.rollout)
    grams = list(zip(*(tokens[start:] for start in range(REPEAT_TOKENS)), strict=False))
    is_looping = bool(grams) and len(set(grams)) <= (1 - LOOPING_SHARE) * len(grams)
    return {
        "teacher_kl": fmean(compared.log_ratios),
        "reply_tokens": len(tokens),
        "looping": float(is_looping),
        "entropy": -fmean(compared.student),
    }
