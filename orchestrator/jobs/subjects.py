"""What a stage measures: weights that the run holds, or somebody's endpoint."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from orchestrator.environments.base import InitialObservation
from orchestrator.jobs.vllm_checks import check_vllm
from orchestrator.planning.placement import samples_in_driver
from orchestrator.planning.plan import Job
from orchestrator.records import Task
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.factories import remote_chat_model
from orchestrator.rollout.openai_model import OpenAIChatModel
from orchestrator.rollout.runner import RolloutRunner
from orchestrator.stages.devices import assign_devices
from orchestrator.stages.resources import Resources, engine_player, policy_player
from orchestrator.validation.prompt_fit import PromptFit

PromptCheck = Callable[[InitialObservation, Task], list[int]]


class Subject(Protocol):
    async def check(self, job: Job) -> None:
        """Raises `InputError` if the job couldn't use it."""

    def prompt_check(self, rules: EpisodeLimits) -> PromptCheck:
        """It gives a prompt's ids, or raises `InputError`. Checks that are alike compare equal."""

    def doubts(self) -> Iterator[str]: ...

    def device_type(self) -> str | None:
        """Raises `InputError` if the stage's devices are not there."""

    def provenance(self) -> dict[str, str | None]:
        """For `run.json`."""

    async def player(self, job: Job) -> RolloutRunner: ...


def subject_of(workspace: Resources) -> Subject:
    return _Remote(workspace) if workspace.config.topology.is_remote else _Weights(workspace)


@dataclass(frozen=True)
class _Weights:
    workspace: Resources

    async def check(self, job: Job) -> None:
        if self.workspace.is_here:
            self.device_type()
            check_vllm(job, self.workspace)

    def prompt_check(self, rules: EpisodeLimits) -> PromptCheck:
        return PromptFit.under(self.workspace, rules)

    def doubts(self) -> Iterator[str]:
        template = self.workspace.chat.tokenizer.chat_template
        if not template:
            yield "the model has no chat template, so it continues the prompts as plain text"
        for name in self.workspace.config.model.chat_template_kwargs:
            if name not in str(template):
                yield f"model.chat_template_kwargs: the chat template never uses `{name}`"

    def device_type(self) -> str:
        workspace = self.workspace
        if samples_in_driver(workspace.config):
            return workspace.device.type
        seated = assign_devices(workspace.config, workspace.cluster)
        return "cuda" if seated.trainers[0].gpus else workspace.device.type

    def provenance(self) -> dict[str, str | None]:
        return {
            "model_revision": self.workspace.base.commit(),
            "device": self.device_type(),
            "dtype": str(self.workspace.dtype).removeprefix("torch."),
        }

    async def player(self, job: Job) -> RolloutRunner:
        workspace = self.workspace
        version = len(workspace.folder.results.metrics(job.weights)) if job.weights else 0
        if samples_in_driver(workspace.config):
            await workspace.samplers.close()
            engine = workspace.engine(workspace.load_weights(job), version)
        else:
            engine = await workspace.samplers.engine(workspace, workspace.weights_of(job), version)
        return engine_player(workspace, engine)


@dataclass(frozen=True)
class _Remote:
    workspace: Resources

    async def check(self, job: Job) -> None:
        await self._policy.client.start()

    def prompt_check(self, rules: EpisodeLimits) -> PromptCheck:
        return _no_ids

    def doubts(self) -> Iterator[str]:
        return iter(())

    def device_type(self) -> None:
        return None

    def provenance(self) -> dict[str, str | None]:
        return dict.fromkeys(("model_revision", "device", "dtype"))

    async def player(self, job: Job) -> RolloutRunner:
        return policy_player(self.workspace, self._policy, in_waves=False)  # it batches as it likes

    @property
    def _policy(self) -> OpenAIChatModel:
        workspace = self.workspace
        return workspace.shared.get(
            lambda: remote_chat_model(workspace.config), "remote", workspace.stage
        )


def _no_ids(opening: InitialObservation, task: Task) -> list[int]:
    """An endpoint has its own tokenizer. Nothing is trained on, so nothing can leak."""
    return []
