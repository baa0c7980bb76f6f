"""Rules for the algorithm, the batch and the schedule."""

from collections.abc import Iterator

from orchestrator.config.issues import Issue
from orchestrator.config.rules.numbers import nearby
from orchestrator.config.run import Config
from orchestrator.config.settings import GSPO_UPDATES_PER_STEP
from orchestrator.wording import either

BATCH = ("rollout.prompts_per_step", "rollout.group_size")
UPDATES = "training.updates_per_step"


def _limits_suit_the_loss(config: Config) -> Iterator[Issue]:
    algorithm = config.algorithm
    clip, cap = ["clip_low", "clip_high"], ["ratio_cap"]
    used, unused = (cap, clip) if algorithm.loss == "cispo" else (clip, cap)
    for key in unused:
        if getattr(algorithm, key) is not None:
            yield Issue(
                f"algorithm.{key}",
                f"has no effect on this loss; set `{'` or `'.join(used)}`",
                related=("algorithm.loss", "algorithm.name"),
            )


def _batch_divides_into_updates(config: Config) -> Iterator[Issue]:
    size, updates = config.rollout.batch_size, config.training.updates_per_step
    if size % updates and config.has_rl_stage:
        fits = nearby(updates, lambda count: size % count == 0) or [1]
        is_default = config.algorithm.name == "gspo" and updates == GSPO_UPDATES_PER_STEP
        yield Issue(
            UPDATES,
            f"{updates} does not divide the {size} rollouts of a step (prompts_per_step x "
            f"group_size); {either(fits)} would" + f" ({updates} is gspo's default)" * is_default,
            related=(*BATCH, "algorithm.name"),
        )


def _update_divides_among_gpus(config: Config) -> Iterator[Issue]:
    rollout, updates, gpus = config.rollout, config.training.updates_per_step, config.training_gpus
    share, remainder = divmod(rollout.batch_size, updates)
    if gpus < 2 or remainder or share % gpus == 0 or not config.runs_rl:
        return
    counts = nearby(
        rollout.prompts_per_step, lambda count: count * rollout.group_size % (updates * gpus) == 0
    )
    # Shares are balanced by tokens and nothing is trimmed, so only an empty one is an error.
    outcome = "so some would have none" if share < gpus else "so their shares will differ"
    yield Issue(
        "rollout.prompts_per_step",
        f"the {share} rollouts of an update do not divide among {gpus} training GPUs, {outcome}; "
        f"prompts_per_step = {either(counts or [updates * gpus])} would",
        "error" if share < gpus else "warning",
        related=(BATCH[1], UPDATES, "topology.gpus_for_training", "compute.gpu_count"),
    )


def _penalty_fits(config: Config) -> Iterator[Issue]:
    penalty, limit = config.algorithm.overlong_penalty, config.rollout.max_new_tokens
    if config.has_rl_stage and penalty and penalty.buffer_tokens > limit:
        yield Issue(
            "algorithm.overlong_penalty.buffer_tokens",
            f"{penalty.buffer_tokens} is more than rollout.max_new_tokens; use {limit} or less",
            related=("rollout.max_new_tokens",),
        )


def _warmup_ends(config: Config) -> Iterator[Issue]:
    training = config.training
    is_sft = any(not sft.epochs and sft.warmup_ratio is None for _, sft in config.sft_stages)
    if training.warmup_steps > training.steps and (config.runs_rl or is_sft):
        yield Issue(
            "training.warmup_steps",
            f"{training.warmup_steps} is more than `steps`; {training.steps} or less would do",
            related=("training.steps",),
        )


RULES = (
    _limits_suit_the_loss,
    _batch_divides_into_updates,
    _update_divides_among_gpus,
    _penalty_fits,
    _warmup_ends,
)
