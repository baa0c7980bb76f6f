"""A synth-ai task app, which plays a whole episode for each POST to /rollout."""

import logging
import uuid
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

from orchestrator.config.environments.synth import SeededTasks, SynthTaskAppConfig
from orchestrator.data.tasks import SeedList
from orchestrator.environments.base import ChatEndpointInfo, Environment, Harness
from orchestrator.errors import InputError, did_you_mean
from orchestrator.integrations.remote import RemoteService, ServiceReply, is_transient
from orchestrator.integrations.synth.seeds import held_out_seeds, training_seeds
from orchestrator.records import Grade, Task
from orchestrator.runtime.http import HttpError

log = logging.getLogger(__name__)


class Taskset(ServiceReply):
    default_split: str | None = None
    splits: list[str] | None = None
    sizes: dict[str, NonNegativeInt | None] = Field(default_factory=dict)


class TaskInfo(ServiceReply):
    taskset: Taskset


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
    def fault(self) -> str:
        """An app answers 200, and with a reward, also where it had no reply from the model. The
        error's own text may hold a key."""
        for trajectory in self.trajectories:
            notes = [trajectory.final, *(step.info for step in trajectory.steps)]
            if any("error" in note for note in notes if note):
                return (
                    "reports an error; see the app's log, and check that it can reach "
                    "`rollout.endpoint`"
                )
            if not trajectory.steps:
                return "played no step"
        return "aborted the episode" if self.aborted else ""


class TaskAppEnvironment(Environment):
    tasks_to_check = 0

    def __init__(self, config: SynthTaskAppConfig) -> None:
        self.name, self._config = config.label, config
        self.capacity = min(config.connections, config.max_episodes or config.connections)
        self.train_tasks, self.eval_tasks = [], []
        self._service = RemoteService(config, key_header="X-API-Key")

    async def start(self) -> None:
        if self.eval_tasks:
            return
        await self._service.start()
        taskset, train, held_out = await self._taskset(), self._config.train, self._config.eval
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
        return TaskAppEpisode(self._service, self._config, task)

    async def close(self) -> None:
        await self._service.close()

    async def _taskset(self) -> Taskset:
        try:
            return (await self._service.call("/task_info", None, TaskInfo, is_transient)).taskset
        except HttpError as error:
            if error.status != 404:
                log.warning("%s, so the sizes of its splits are not known", error)
            return Taskset()

    def _split(self, tasks: SeededTasks, taskset: Taskset) -> tuple[str | None, int | None]:
        """Its name in the app, and its size."""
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
    def __init__(self, service: RemoteService, config: SynthTaskAppConfig, task: Task) -> None:
        self._service, self._config, self._row = service, config, task.row

    async def run(self, chat: ChatEndpointInfo) -> Grade:
        try:  # never sent twice: the first try may have had replies, which are recorded
            played = await self._service.call("/rollout", self._request(chat), RolloutReply)
        except HttpError as error:
            return Grade.error(str(error))
        if played.fault:
            return Grade.error(f"{self._service.url}/rollout {played.fault}")
        return Grade(played.metrics.mean_return)

    def _request(self, chat: ChatEndpointInfo) -> dict[str, Any]:
        config, row, name = self._config, self._row, f"rlrun-{uuid.uuid4()}"
        env_config = config.env_config | ({"split": row["split"]} if row["split"] else {})
        policy_config = config.policy_config | {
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
            "env": {"env_name": config.env_name, "seed": row["seed"], "config": env_config},
            "policy": {"policy_name": config.policy_name, "config": policy_config},
            "ops": ["agent", "env"] * chat.max_turns,
            "on_done": "terminate",  # or turns that are left over would start another episode
        }
