"""Checks that are on their way to the stages' own modules."""

from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.config.checks import CheckContext, Purpose
from orchestrator.config.issues import Issue
from orchestrator.config.settings import GSPO_UPDATES_PER_STEP
from orchestrator.stages.evaluate import EvaluateStage
from orchestrator.stages.rl import RlStage
from orchestrator.stages.sft import SftStage
from orchestrator.wording import either

UPDATES = "training.updates_per_step"
SUGGESTION_RANGE = 256


def check_tasks(self: RlStage, context: CheckContext) -> Iterator[Issue]:
    if not context.trains:
        return
    if context.run.stages and not context.settings.environment:
        message = "an RL stage needs tasks; add an [environment] to the run or to this stage"
        yield context.error(".kind", message, "environment")
    for number, environment in enumerate(context.settings.environment):
        if not environment.has_training_tasks:
            message = f"is required to train on `{environment.label}`; set it, or use `rlrun eval`"
            yield context.error(f"environment.{number}.train", message)


def check_batch(self: RlStage, context: CheckContext) -> Iterator[Issue]:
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


def check_rl(self: RlStage, context: CheckContext) -> Iterator[Issue]:
    settings = context.settings
    penalty, limit = settings.algorithm.overlong_penalty, settings.rollout.max_new_tokens
    if penalty and penalty.buffer_tokens > limit:
        yield context.error(
            "algorithm.overlong_penalty.buffer_tokens",
            f"{penalty.buffer_tokens} is more than rollout.max_new_tokens; use {limit} or less",
            "rollout.max_new_tokens",
        )
    if context.stage.runs_rl:
        yield from check_warmup(context)


def check_warmup(context: CheckContext) -> Iterator[Issue]:
    training = context.settings.training
    if training.warmup_steps > training.steps:
        message = f"{training.warmup_steps} is more than `steps`; use {training.steps} or less"
        yield context.error("training.warmup_steps", message, "training.steps")


def check_sft(self: SftStage, context: CheckContext) -> Iterator[Issue]:
    training = context.stage.overrides.get("training") or ()
    conflicts = (
        ("demonstrations", self.demonstrations is not None, "data"),
        ("validation_rows", self.validation_rows is not None, "validation_data"),
        ("training.steps", "steps" in training, "epochs"),
        ("training.warmup_steps", "warmup_steps" in training, "warmup_ratio"),
    )
    for name, is_set, other in conflicts:
        if is_set and getattr(self, other) is not None:
            message = f"has no effect when `{other}` is set; remove one of them"
            yield context.error(f".{name}", message, f".{other}")
    if not self.epochs and self.warmup_ratio is None:
        yield from check_warmup(context)
    if self.data and self.validation_data == self.data:
        message = "is the same as `data`; remove it, and some rows are held out instead"
        yield context.warning(".validation_data", message, ".data")
    if not self.data and not self.demonstrations:
        message = (
            f"a launch needs it; set it, or pass --set stages.{context.stage.number}.data=FILE"
        )
        yield context.warning(".data", message, blocks_launch=True)
    has_solver = any(each.has_solver for each in context.settings.environment)
    if self.demonstrations and not has_solver and context.purpose is not Purpose.READ:
        message = "needs an environment with a solver, `wordle` or `sokoban`; or set `data`"
        yield context.error(".demonstrations", message, "environment")


def check_sets(self: EvaluateStage, context: CheckContext) -> Iterator[Issue]:
    if context.purpose is Purpose.TRAIN and not context.settings.set_names:
        message = "there is nothing to evaluate on; add an [environment] or [[evaluation.sets]]"
        yield context.error(".kind", message, "environment")


PENDING: list[Any] = [
    (RlStage, check_tasks),
    (RlStage, check_batch),
    (RlStage, check_rl),
    (SftStage, check_sft),
    (EvaluateStage, check_sets),
]
