"""The critic of an RL stage: its role, its curves and the checks of its settings."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from orchestrator.config.checks import CheckContext
from orchestrator.config.figures import Curve
from orchestrator.config.issues import Issue
from orchestrator.config.kind import Needs
from orchestrator.config.section import HUB_ID
from orchestrator.config.settings import Settings
from orchestrator.config.stages import CRITIC, ModelRole
from orchestrator.errors import InputError

if TYPE_CHECKING:
    from orchestrator.models.source import ModelSource
    from orchestrator.stages.resources import Resources

TABLE, NAME = "algorithm.critic", "algorithm.name"
CRITIC_CURVES: tuple[Curve, ...] = (
    Curve("value_loss", "Value loss", "Half the critic's squared error.", in_progress=True),
    Curve(
        "explained_variance",
        "Explained variance",
        "The share of the returns' variance that the critic foresaw. At 0 it is no better than "
        "their mean.",
    ),
)


def critic_roles(settings: Settings) -> tuple[ModelRole, ...]:
    """The critic, if the algorithm has one. It shares the policy's dtype, LoRA and quantization."""
    if (critic := settings.algorithm.critic) is None:
        return ()
    own = settings.model.model_copy(update={"base": critic.model, "revision": critic.revision})
    source = own if critic.model else None
    return (CRITIC._replace(source=source, learning_rate=critic.learning_rate),)


def check_critic_keys(context: CheckContext) -> Iterator[Issue]:
    algorithm, training = context.settings.algorithm, context.settings.training
    critic, is_ppo = algorithm.critic, algorithm.name == "ppo"
    if is_ppo != (algorithm.advantage == "gae"):
        message = '`gae` needs a critic; set name = "ppo"'
        if is_ppo:
            message = "`ppo` takes its advantages from its critic; remove this, or use `grpo`"
        yield context.error("algorithm.advantage", message, NAME)
    if critic is None:
        return
    if not is_ppo:
        message = f'`{algorithm.name}` has no critic; remove this table, or set name = "ppo"'
        yield context.error(TABLE, message, NAME)
        return
    if algorithm.dynamic_sampling:
        message = "has no effect with a critic, which learns from equal rewards too; remove it"
        yield context.error("algorithm.dynamic_sampling", message, NAME)
    if critic.revision and not (critic.model and HUB_ID.fullmatch(critic.model)):
        message = "applies only if the critic's `model` is on the hub; remove it"
        yield context.error(f"{TABLE}.revision", message, f"{TABLE}.model")
    if not training.epochs and (reason := critic.why_too_short(training.steps)):
        yield context.error(f"{TABLE}.warmup_steps", reason, "training.steps")


def check_critic_model(
    context: CheckContext, role: ModelRole, resources: "Resources"
) -> Iterator[Issue]:
    """Tries the value head on the critic's architecture, without any weights."""
    from orchestrator.models.loading import load_meta_model
    from orchestrator.models.source import ModelSource

    critic = context.settings.algorithm.critic
    assert critic
    # This is checked again once an earlier stage has written the critic's model.
    own = None if resources.run.awaits(Needs.of(critic)) else role.source
    weights = ModelSource.of(own) if own else resources.base
    try:
        load_meta_model(weights, has_value_head=True)
        if own:
            _check_reads_the_policy(weights, resources)
    except InputError as error:
        yield context.error(f"{TABLE}.model" if own else NAME, str(error))
    else:
        if own and HUB_ID.fullmatch(own.base):
            _pin(weights.commit(), resources)


def check_critic_sees(
    context: CheckContext, role: ModelRole, resources: "Resources"
) -> Iterator[Issue]:
    from orchestrator.models.source import ModelSource
    from orchestrator.models.vision.processor import check_sees_alike

    critic, image = context.settings.algorithm.critic, resources.prompt_image
    if critic and image and role.source and not resources.run.awaits(Needs.of(critic)):
        try:
            check_sees_alike(ModelSource.of(role.source), resources.renderer.processor, image)
        except InputError as error:
            yield context.error(f"{TABLE}.model", str(error))


def _pin(commit: str | None, resources: "Resources") -> None:
    """Preflight saves the config afterwards, so that a resume starts from the same weights."""
    for config in (resources.run.config, resources.run.written_config):
        critic = config.stage_named(resources.name).settings.algorithm.critic
        assert critic
        critic.revision = commit


def _check_reads_the_policy(weights: "ModelSource", resources: "Resources") -> None:
    own, policy = weights.tokenizer().get_vocab(), resources.base.tokenizer().get_vocab()
    if different := [text for text, token in policy.items() if own.get(text) != token]:
        first = min(different, key=policy.__getitem__)
        raise InputError(
            f"has another vocabulary, in which {first!r} is not token {policy[first]}; a critic "
            "reads the policy's tokens, so choose a model with the same tokenizer"
        )
    if (rows := weights.vocabulary_size()) < resources.vocabulary_size:
        raise InputError(
            f"has embeddings for {rows:,} tokens, and the policy can sample "
            f"{resources.vocabulary_size:,}; choose a model with as many"
        )
    length = weights.context_length()
    if length < (resources.settings.rollout.max_total_tokens or resources.context_length):
        raise InputError(
            f"reads {length:,} tokens, and an episode may be longer; set "
            f"rollout.max_total_tokens to {length} or less"
        )
