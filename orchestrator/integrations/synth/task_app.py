"""Runs episodes on a synth-ai task app, which runs a whole one for each POST to /rollout."""

import asyncio
import logging
import uuid
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

from orchestrator.config.environment import RemoteConfig
from orchestrator.data.tasks import SeedList
from orchestrator.environments.base import ChatEndpointInfo, Environment, Harness
from orchestrator.errors import InputError, did_you_mean
from orchestrator.integrations.remote import RemoteService, ServiceReply, is_transient
from orchestrator.integrations.synth.protocol import Description, described
from orchestrator.integrations.synth.seeds import SeededTasks, held_out_seeds, training_seeds
from orchestrator.records import Grade, Task
from orchestrator.runtime.http import HttpError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AppSettings:
    """The config's keys that are sent to the app with each episode."""

    env_name: str | None
    env_config: dict[str, Any]
    policy_name: str | None
    policy_config: dict[str, Any]


class Taskset(ServiceReply):
    default_split: str | None = None
    splits: list[str] | None = None
    sizes: dict[str, NonNegativeInt | None] = Field(default_factory=dict)


class TaskInfo(ServiceReply):
    taskset: Taskset
    environments: dict[str, Description] | None = None
    """Only `rlrun serve-env` lists them."""


class TrajectoryStep(ServiceReply):
    info: dict[str, Any] | None = None


class Trajectory(ServiceReply):
    steps: list[TrajectoryStep]
    final: dict[str, Any] | None = None


class RolloutMetrics(ServiceReply):
    mean_return: float


class RolloutReply(ServiceReply):
    aborted: bool = False
    trajectories: Annotated[list[Trajectory], Field(min_length=1)]
    metrics: RolloutMetrics

    @property
    def error_message(self) -> str:
        """An app answers 200 with a reward even if it could not reach the model.

        Its own error text is not quoted, since that may contain a key."""
        for trajectory in self.trajectories:
            infos = [trajectory.final, *(step.info for step in trajectory.steps)]
            if any("error" in info for info in infos if info):
                return (
                    "reports an error; see the app's log, and check that it can reach "
                    "`rollout.endpoint`"
                )
            if not trajectory.steps:
                return "took no step"
        return "aborted the episode" if self.aborted else ""


class TaskAppEnvironment(Environment):
    tasks_to_check = 0

    def __init__(
        self,
        config: RemoteConfig,
        service: RemoteService,
        settings: AppSettings,
        train: SeededTasks | None,
        held_out: SeededTasks,
    ) -> None:
        self.name, self._settings = config.label, settings
        self._train, self._held_out = train, held_out
        self.capacity = min(config.connections, config.max_episodes or config.connections)
        self.train_tasks, self.eval_tasks = [], []
        self._service = service

    async def start(self) -> None:
        if self.eval_tasks:
            return
        await self._service.start()
        taskset, train, held_out = await self._taskset(), self._train, self._held_out
        eval_split, eval_size = self._split(held_out, taskset)
        train_split, train_size = self._split(train, taskset) if train else (None, None)
        # A split that has no name may be any.
        is_shared = bool(train) and (train_split == eval_split or None in (train_split, eval_split))
        seeds = held_out_seeds(self.name, held_out, eval_size, is_shared)
        if train:
            own = training_seeds(self.name, train, train_size, seeds if is_shared else ())
            self.train_tasks = SeedList(own, train.split or "seed", _columns(train, "rl"))
        self.eval_tasks = SeedList(seeds, held_out.split or "seed", _columns(held_out, "eval"))

    def open(self, task: Task, group_seed: int, seed: int) -> Harness:
        return TaskAppEpisode(self._service, self._settings, task)

    async def close(self) -> None:
        await self._service.close()

    async def _taskset(self) -> Taskset:
        try:
            info = await self._service.call("/task_info", None, TaskInfo, is_transient)
        except HttpError as error:
            if error.status != 404:
                log.warning("%s, so the sizes of its splits are not known", error)
            return Taskset()
        if own := described(self._service.url, self._settings.env_name, info.environments):
            return Taskset(default_split=next(iter(own.sizes), None), sizes=dict(own.sizes))
        return info.taskset

    def _split(self, tasks: SeededTasks, taskset: Taskset) -> tuple[str | None, int | None]:
        """The split's name in the app, and its size if the app reports one."""
        known = {*taskset.sizes, *(taskset.splits or ())}
        name = tasks.split or taskset.default_split
        if name == "validation":  # synth-ai's apps take it for their test split
            name = "test" if name not in known and "test" in known else name
        elif tasks.split and known and name not in known:
            hint = self._service.redact(did_you_mean(tasks.split, known))
            raise InputError(f"{self._service.url} has no split `{name}`{hint:.200}")
        if (size := taskset.sizes.get(name or "")) == 0:
            raise InputError(f"{self._service.url} has no task in a split; choose another `split`")
        return name, size


def _columns(tasks: SeededTasks, mode: str) -> dict[str, Any]:
    return {"split": tasks.split, "mode": mode}


class TaskAppEpisode(Harness):
    def __init__(self, service: RemoteService, settings: AppSettings, task: Task) -> None:
        self._service, self._settings, self._row = service, settings, task.row
        self._run_id = f"rlrun-{uuid.uuid4()}"

    async def run(self, chat: ChatEndpointInfo) -> Grade:
        try:  # not retried, since the first attempt's replies may already be recorded
            reply = await self._service.call("/rollout", self._request(chat), RolloutReply)
        except asyncio.CancelledError:
            self._abort()
            raise
        except HttpError as error:
            if error.kind in ("timeout", "broken"):
                self._abort()
            return Grade.error(str(error))
        if reply.error_message:
            return Grade.error(f"{self._service.url}/rollout {reply.error_message}")
        return Grade(reply.metrics.mean_return)

    def _abort(self) -> None:
        """The app would otherwise play on. One without this route answers 404."""
        self._service.release("/run/abort", {"run_id": self._run_id})

    def _request(self, chat: ChatEndpointInfo) -> dict[str, Any]:
        settings, row, name = self._settings, self._row, self._run_id
        env_config = settings.env_config | ({"split": row["split"]} if row["split"] else {})
        policy_config = settings.policy_config | {
            "inference_url": chat.url,
            "model": chat.model,
            "temperature": chat.temperature,
            "top_p": chat.top_p,
            "max_tokens": chat.max_new_tokens,
            "trace_correlation_id": name,
        }
        return {
            "run_id": name,
            "mode": row["mode"],
            "env": {"env_name": settings.env_name, "seed": row["seed"], "config": env_config},
            "policy": {"policy_name": settings.policy_name, "config": policy_config},
            "ops": ["agent", "env"] * chat.max_turns,
            "on_done": "terminate",  # or turns that are left over would start another episode
        }
