"""Checks that the model can see a stage's images, and that they fit in its limits on tokens."""

from collections.abc import Iterator

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.issues import Issue
from orchestrator.errors import InputError, require_extra
from orchestrator.models.support import sees_images, why_no_images
from orchestrator.planning.images import ImageEstimate
from orchestrator.validation.context import RunContext
from orchestrator.validation.model import BASE, MAX_PIXELS, MAX_PROMPT, MAX_TOTAL

TRAIN_VISION = "model.train_vision"


@requires(Access.FILES)
def check_model_sees(context: CheckContext) -> Iterator[Issue]:
    settings, reason = context.settings, why_no_images(context.model_json)
    keys = {MAX_PIXELS: settings.model.max_pixels, TRAIN_VISION: settings.model.train_vision}
    for key in (key for key, is_set in keys.items() if is_set and reason):
        message = f"is for a model that sees, and {BASE} {reason}; remove it"
        yield context.error(key, message, BASE)
    for number, environment in enumerate(settings.environment):
        if not environment.picture_side:
            continue
        key = f"environment.{number}"
        if reason:
            message = (
                f"`{environment.label}` shows pictures, and {BASE} {reason}; name a model that sees"
            )
            yield context.error(key, message, BASE)
        try:
            require_extra("vision", "PIL")
        except InputError as error:
            yield context.warning(key, f"shows pictures, but {error}", blocks_launch=True)


@requires(Access.FILES)
def check_rows_are_seen(run: RunContext) -> Iterator[Issue]:
    """Preflight does this for the rows that are not known yet."""
    for context in run.stages:
        for key, row in run.data.stages[context.stage.name].rows_with_images.items():
            if reason := why_no_images(context.model_json):
                message = f"{row} has an image, and {BASE} {reason}; name a model that sees"
                yield context.stage.located(context.error(key, message, BASE))
            try:
                require_extra("vision", "PIL")
            except InputError as error:
                message = f"{row} has an image, but {error}. Until then, no image is decoded here"
                yield context.stage.located(context.warning(key, message, blocks_launch=True))


@requires(Access.FILES)
def check_tower_is_used(run: RunContext) -> Iterator[Issue]:
    stages = [each for each in run.stages if each.trains and each.settings.model.train_vision]
    if not any(run.may_have_images(each.stage) for each in stages):
        for context in (each for each in stages if sees_images(each.model_json)):
            message = "has no effect, since nothing that is trained on has an image; remove it"
            yield context.stage.located(context.warning(TRAIN_VISION, message, "environment"))


@requires(Access.FILES)
def check_images_fit(run: RunContext) -> Iterator[Issue]:
    """Counts only the images. Preflight counts each prompt's text too."""
    for context in run.stages:
        inputs = run.plan_inputs.stages[context.stage.name]
        for images, find_issues in (
            (inputs.prompt_images, _prompt_issues),
            (inputs.row_images, _row_issues),
        ):
            if images and not images.is_assumed:
                yield from map(context.stage.located, find_issues(context, images, inputs.context))


def _prompt_issues(
    context: CheckContext, images: ImageEstimate, length: int | None
) -> Iterator[Issue]:
    settings, rollout = context.settings, context.settings.rollout
    if not (context.samples_tasks or settings.set_names):
        return
    total = rollout.max_total_tokens or length
    whole = MAX_TOTAL if rollout.max_total_tokens else "the model's context"
    in_episode = images.prompt_tokens + (settings.max_turns - 1) * images.later_turn_tokens
    for name, limit in {MAX_PROMPT: rollout.max_prompt_tokens, whole: total}.items():
        if limit and images.prompt_tokens > limit:
            message = _too_long("a prompt", images.prompt_tokens, name, limit)
            yield context.error(MAX_PIXELS, message, MAX_PROMPT, MAX_TOTAL, BASE)
            return
    if total and in_episode > total:
        message = _too_long(f"{settings.max_turns} turns", in_episode, whole, total)
        yield context.warning(MAX_PIXELS, f"{message}, or episodes will be cut short", MAX_TOTAL)


def _row_issues(
    context: CheckContext, images: ImageEstimate, length: int | None
) -> Iterator[Issue]:
    own = context.stage.spec.row_batch()
    limit = own.max_tokens or length
    if context.trains and limit and images.prompt_tokens > own.sequences * limit:
        name = "the stage's `max_tokens`" if own.max_tokens else "the model's context"
        message = _too_long("a row", images.prompt_tokens, name, limit)
        yield context.error(MAX_PIXELS, message, "stages.0.max_tokens", BASE)


def _too_long(holder: str, tokens: int, name: str, limit: int) -> str:
    return (
        f"the images of {holder} take {tokens:,} tokens, which is more than {name} ({limit:,}); "
        "set a lower pixel budget, or allow more tokens"
    )


RUN_CHECKS = (check_rows_are_seen, check_tower_is_used, check_images_fit)
STAGE_CHECKS = (check_model_sees,)
