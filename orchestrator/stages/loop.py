"""The training loop, which every kind of training stage runs in.

The stage supplies batches and updates. The loop owns evaluation, weight sync, logging, checkpoints
and resume. Asynchronous RL needs no second loop: the stage's collector just samples ahead.
"""

import sys
import traceback
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, aclosing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from orchestrator.config.section import Product
from orchestrator.config.stages import POLICY
from orchestrator.config.training import TrainingConfig
from orchestrator.errors import RunError
from orchestrator.models.adapters import read_layout
from orchestrator.models.profiling import Stopwatch
from orchestrator.planning.placement import samples_in_driver
from orchestrator.planning.plan import Job
from orchestrator.reporting.history import stage_histories
from orchestrator.reporting.metrics import is_wasted_step
from orchestrator.rollout.shuffled_rewards import with_true_rewards
from orchestrator.runtime.signals import uninterrupted
from orchestrator.seeding import seed_global_generators
from orchestrator.stages.base import (
    StepOutput,
    TrainingContext,
    TrainingMethod,
    TrainingStage,
    Validation,
)
from orchestrator.stages.evaluate import evaluate_sets
from orchestrator.stages.models import Sampler, start_trainers
from orchestrator.stages.outputs import discard_later_work, new_output
from orchestrator.stages.resources import Resources
from orchestrator.stages.step_logger import StepLogger
from orchestrator.store.run_folder import TrainProgress
from orchestrator.training.checkpointer import Checkpointer
from orchestrator.training.spec import TrainerSpec

POLICY_GRADIENT_METRICS = ("clip_fraction", "logprob_gap_max", "logprob_gap_mean")
"""Every line of `metrics.jsonl` has these keys. They are null if the method does not set them."""


async def train(stage: TrainingStage, job: Job, resources: Resources) -> None:
    """Trains a stage from its newest checkpoint to its last step, and saves its weights."""
    settings, plan, folder = resources.settings, resources.plan, resources.folder
    training, save_tokenizer = stage.schedule(resources), stage.tokenizer_saver(resources)
    saved = folder.checkpoints(job.name)
    if job.produces is not Product.POLICY and saved.newest_intact().step < training.steps:
        discard_later_work(job, plan, folder)
    specs = trainer_specs(stage, job, resources, training)
    resumed = read_layout(map(saved.path, saved.steps()))
    specs[POLICY.name] = replace(specs[POLICY.name], resumed_adapter=resumed)

    async with start_trainers(specs, resources) as trainers:
        policy, stopwatch = trainers[POLICY.name], Stopwatch(resources.device)
        checkpointer = Checkpointer(
            job.name,
            trainers,
            save_tokenizer,
            folder,
            resources.progress,
            training=training,
            seed=settings.seed,
            best_steps=lambda: stage_histories(folder)[job.name].kept_steps,
        )
        start = await checkpointer.restore(plan.before(job), [j.name for j in plan.after(job)])

        async with checkpointer.saving_on_exit():
            sampler = None
            if stage.samples_rollouts:
                sampler = await Sampler.start(policy, start.step, job, resources, stopwatch)
            context = TrainingContext(job, resources, trainers, sampler, start)
            logger = StepLogger(
                job.name,
                folder,
                resources.progress,
                settings.rollout,
                training.steps,
                stage.curves,
                resources.resolved.is_control,
            )
            with _noting_own_line(stage):
                async with aclosing(stage.build(context)) as method:
                    loop = _Loop(method, context, training.steps, checkpointer, logger, stopwatch)
                    await loop.run()
            if sampler and samples_in_driver(settings):
                await sampler.sleep()  # frees the KV cache, which may fill the GPU

        resources.progress.begin_activity("saving the weights")
        with new_output(job, plan, folder) as output:
            await policy.save_weights(output, merge=not job.saves_adapter)
            save_tokenizer(output)


def trainer_specs(
    stage: TrainingStage, job: Job, resources: Resources, training: TrainingConfig
) -> dict[str, TrainerSpec]:
    """Describes the model of each of the stage's roles, with what the plan has decided."""
    settings = resources.settings
    if training.offload_optimizer is None:
        training = training.model_copy(update={"offload_optimizer": job.offloads_optimizer})
    spec = TrainerSpec(
        settings.model,
        training,
        resources.initial_weights(job),
        (settings.seed, job.name),
        full_sharding=job.full_sharding,
    )
    return {role.name: stage.trainer_spec(role, spec) for role in stage.roles(settings)}


@contextmanager
def _noting_own_line(stage: TrainingStage) -> Iterator[None]:
    """If the stage is the user's own, adds to an exception the line of its file that raised it."""
    try:
        yield
    except Exception as error:
        if "kind" in stage.needs.import_paths:
            file = getattr(sys.modules.get(type(stage).__module__), "__file__", None)
            frames = traceback.extract_tb(error.__traceback__)
            if lines := [frame.lineno for frame in frames if frame.filename == file]:
                error.add_note(f"{file}:{lines[-1]}")
        raise


@dataclass(frozen=True)
class _Loop:
    method: TrainingMethod[Any]
    context: TrainingContext
    steps: int
    checkpointer: Checkpointer
    logger: StepLogger
    stopwatch: Stopwatch

    async def run(self) -> None:
        for step in range(self.context.start.step + 1, self.steps + 1):
            # After the last step, the plan's next job evaluates the saved weights.
            if self._evaluates_after(step - 1):
                await self._evaluate(step - 1)
                await self.checkpointer.save_if_best(step - 1)
            losses = (await self._validate(0)).metrics("_before") if step == 1 else {}
            async with self._profiled_if_due(step):
                await self._step(step, losses)
            self.logger.check_last_step()
            await self.checkpointer.save_if_due(step)
        # A stage that was stopped at its last step must not pass merely by being resumed.
        self.logger.check_signal()

    async def _step(self, step: int, losses: dict[str, Any]) -> None:
        context, sampler = self.context, self.context.sampler
        self.stopwatch.reset()
        with self.stopwatch.phase("sampling"):
            seed_global_generators(context.settings.seed, context.job.name, step)
            batch = await self.method.batch(step)

        with ExitStack() as on_exit, self.stopwatch.phase("training"):
            context.resources.progress.begin_activity("training")
            if sampler:
                await sampler.sleep()
            with uninterrupted():
                output = await self.method.update(batch, step)
                if not isinstance(output, StepOutput):
                    raise RunError(
                        f"`{type(self.method).__name__}.update` must return a `StepOutput`, "
                        "as in `StepOutput(result.metrics())`"
                    )
                validates = self._evaluates_after(step) or step == self.steps
                losses |= (await self._validate(step) if validates else Validation()).metrics()
                # From here on the step counts, even if the sampler never gets its weights.
                updates = await self.checkpointer.update_count()
                on_exit.callback(self._record, step, output, losses, updates)
            if sampler:
                await sampler.wake(step)

    def _record(self, step: int, output: StepOutput, losses: dict[str, Any], updates: int) -> None:
        unset = {key: None for key in POLICY_GRADIENT_METRICS if key not in output.metrics}
        metrics = {**output.metrics, **unset}
        with uninterrupted():
            reached = TrainProgress(step, output.tasks_drawn, self.context.state())
            groups = with_true_rewards(output.groups)
            line = self.logger.record(
                step, metrics, groups, losses, self.stopwatch, output.has_signal
            )
            self.checkpointer.note_step(reached, updates, is_wasted_step(line))

    def _evaluates_after(self, step: int) -> bool:
        every = self.context.settings.evaluation.every
        return every is not None and step > 0 and step % every == 0

    async def _evaluate(self, step: int) -> None:
        job, resources = self.context.job, self.context.resources
        if sampler := self.context.sampler:
            await evaluate_sets(job, resources, sampler.runner, step)
            self.logger.check_evaluations()
        elif job.sets:
            sampler = await Sampler.start(self.context.policy, step, job, resources, self.stopwatch)
            await evaluate_sets(job, resources, sampler.runner, step)
            await sampler.sleep()

    async def _validate(self, step: int) -> Validation:
        with self.stopwatch.phase("validating"):
            return await self.method.validate(step)

    def _profiled_if_due(self, step: int) -> AbstractAsyncContextManager[None]:
        if step != self.context.settings.training.profile_step:
            return nullcontext()
        resources = self.context.resources
        folder = resources.folder.logs / f"profile-{self.context.job.name}-{step}"
        on_writing = partial(resources.progress.begin_activity, "writing the profile")
        return self.context.policy.profiled(step, folder, on_writing)
