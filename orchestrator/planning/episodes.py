"""Works out how long an episode can get, from the config alone."""

from orchestrator.config.environment import PromptedConfig
from orchestrator.config.settings import Settings


def longest_episode(settings: Settings) -> int | None:
    """The most tokens that an episode of training or of any evaluation set can reach, with its
    prompt. None if only the model's context limits it.

    A server is started with room for this many, so it is a bound and never an estimate.
    """
    rollout = settings.rollout
    # Later turns add observations and the template's own tokens, which no setting bounds. Preflight
    # enforces `max_prompt_tokens`, and it sees every prompt only in a prompted environment.
    is_prompt_and_reply = settings.max_turns == 1 and all(
        isinstance(each, PromptedConfig) for each in settings.environment
    )
    if not (rollout.max_prompt_tokens and is_prompt_and_reply):
        return rollout.max_total_tokens
    replies = (each.max_new_tokens or 0 for _, each in settings.evaluation.measurements())
    total = rollout.max_prompt_tokens + max(rollout.max_new_tokens, *replies)
    return min(total, rollout.max_total_tokens or total)
