"""Whether a model can take a task's prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from orchestrator.environments.base import InitialObservation
from orchestrator.errors import InputError, describe_error
from orchestrator.records import Task
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.stages.resources import Resources


@dataclass(frozen=True)
class PromptFit:
    chat: Renderer
    vocabulary_size: int
    max_tokens: int
    why: str

    @classmethod
    def under(cls, resources: Resources, rules: EpisodeLimits) -> Self:
        rollout, total = resources.config.rollout, rules.max_total_tokens
        if limit := rollout.max_prompt_tokens:
            why = f"the limit is rollout.max_prompt_tokens ({limit})"
        else:
            reply = rules.sampling.max_new_tokens
            room = "rollout.max_total_tokens" if rollout.max_total_tokens else "the model's context"
            limit = total - reply
            why = f"max_new_tokens ({reply}) must fit beside it in {room} ({total})"
        return cls(resources.renderer, resources.vocabulary_size, limit, why)

    def __call__(self, opening: InitialObservation, task: Task) -> list[int]:
        try:
            ids = self.chat.encode_prompt(self.chat.render(opening.messages, opening.tools))
        except Exception as error:
            raise InputError(
                f"{task.origin}: the chat template or the tokenizer fails: {describe_error(error)}"
            ) from error
        if not ids:
            raise InputError(f"{task.origin}: the chat template gives an empty prompt")
        require_known(ids, self.vocabulary_size, task)
        if len(ids) > self.max_tokens:
            raise InputError(f"{task.origin}: the prompt has {len(ids)} tokens, but {self.why}")
        return ids


def prompt_check(
    resources: Resources, limits: EpisodeLimits
) -> Callable[[InitialObservation, Task], list[int]]:
    """A function that returns a prompt's ids or raises `InputError`. Equal checks compare equal."""
    return _no_ids if resources.config.topology.is_remote else PromptFit.under(resources, limits)


def _no_ids(opening: InitialObservation, task: Task) -> list[int]:
    """An endpoint has its own tokenizer, so its prompts cannot be checked here."""
    return []


def require_known(ids: list[int], vocabulary_size: int, task: Task) -> None:
    if max(ids) >= vocabulary_size:
        raise InputError(f"{task.origin}: the tokenizer gives id {max(ids)}, which the model lacks")
