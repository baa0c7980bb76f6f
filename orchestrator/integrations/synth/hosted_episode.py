"""One environment on a hosted service, which outlasts lost replies."""

import asyncio
import hashlib
import json
import logging
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from orchestrator.integrations.remote import RELEASE_S, RemoteService, ServiceReply, is_transient
from orchestrator.integrations.synth.protocol import END_TOOL, Call, Description
from orchestrator.runtime.http import HttpError

log = logging.getLogger(__name__)

MAX_REBUILDS = 5
MAX_SNAPSHOT_IDS = 10_000


class StateReply(ServiceReply):
    observation: dict[str, Any]
    step_idx: int
    info: dict[str, Any] | None = None

    @property
    def digest(self) -> str:
        text = json.dumps([self.observation, self.step_idx], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()


class CreateReply(StateReply):
    env_id: Annotated[str, Field(min_length=1)]


class StepReply(StateReply):
    reward: float | None
    done: bool
    truncated: bool | None = None

    @property
    def is_over(self) -> bool:
        """In Crafter, only the observation reports a death."""
        ends = (self.observation.get(key) is True for key in ("terminated", "truncated"))
        return self.done or bool(self.truncated) or any(ends)


class SnapshotReply(ServiceReply):
    snapshot_id: str


class ReplayError(Exception):
    """The same seed and calls have led to a different state."""


@dataclass
class HostedService:
    """The service, the environment to ask it for, and which of its features work."""

    service: RemoteService
    env_name: str
    env_config: Mapping[str, Any]
    run_id: str = field(default_factory=lambda: f"rlrun-{uuid.uuid4()}")
    can_replay_at_once: bool = True
    """Whether sending all calls in one request gives the same state as sending them singly."""
    can_restore: bool = True
    snapshot_ids: dict[bytes, str] = field(default_factory=dict)
    """The service's ids. They are not in the snapshots, since equal states get different ids."""
    description: Description | None = None
    """Set if the service is `rlrun serve-env`."""
    step_options: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of each step's request."""
    has_cut_short: bool = False


class HostedEpisode:
    """One environment on the service, which can be rebuilt from its seed and its calls."""

    state: StateReply

    def __init__(self, host: HostedService, seed: int, config: Mapping[str, Any]) -> None:
        """`config` is added to the environment's own."""
        self._host, self._service, self._seed = host, host.service, seed
        self.url, self._config = host.service.url, {**host.env_config, **config}
        self._calls: list[Call] = []
        self._id: str | None = None

    async def create(self) -> None:
        self.state = await self._create()

    async def step(self, call: Call) -> StepReply:
        """A failed step may or may not have run, so it is retried only in a new environment that
        has been replayed to the state before it."""
        rebuilds = 0
        while True:
            try:
                if rebuilds:
                    await self._replay(self._calls, self.state.digest)
                self.state = reply = await self._step([call])
            except HttpError as error:
                if rebuilds == MAX_REBUILDS or not (is_transient(error) or error.status == 404):
                    raise
                rebuilds += 1
            else:
                self._calls.append(call)
                return reply

    async def end(self) -> float:
        """Has `rlrun serve-env` grade an episode that is not over, and returns what that adds."""
        host, state = self._host, self.state
        if not host.description or state.observation.get("terminated"):
            return 0.0
        if not host.has_cut_short:
            host.has_cut_short = True
            log.warning(
                "an episode stopped after %d of the %d turns that %s allows; unless the context "
                "was full, raise rollout.max_turns",
                *(state.step_idx, host.description.max_turns, self.url),
            )
        return (await self.step({"tool": END_TOOL, "args": {}})).reward or 0.0

    async def snapshot(self) -> bytes:
        history = {"seed": self._seed, "calls": self._calls, "digest": self.state.digest}
        snapshot, host = json.dumps(history, sort_keys=True).encode(), self._host
        has_room = len(host.snapshot_ids) < MAX_SNAPSHOT_IDS
        if host.can_restore and has_room and snapshot not in host.snapshot_ids:
            with suppress(HttpError):  # without the id, `restore` replays the calls
                saved = await self._service.call(
                    "/env/snapshot", {"env_id": self._id}, SnapshotReply
                )
                host.snapshot_ids[snapshot] = saved.snapshot_id
        return snapshot

    async def restore(self, snapshot: bytes) -> None:
        history = json.loads(snapshot)
        if history["seed"] != self._seed:
            raise ValueError(f"the snapshot is of seed {history['seed']}, not of {self._seed}")
        calls, digest = history["calls"], history["digest"]
        self.state = await self._restored(snapshot, digest) or await self._replay(calls, digest)
        self._calls = calls

    async def close(self) -> None:
        """Waits briefly for the service. After that, the request continues in the background."""
        if self._id:
            released, self._id = self._terminate(self._id), None
            if not self._service.health.fatal_error:
                await asyncio.wait([released], timeout=RELEASE_S)

    async def _restored(self, snapshot: bytes, digest: str) -> StateReply | None:
        if not self._host.can_restore or not (name := self._host.snapshot_ids.get(snapshot)):
            return None
        try:
            state = await self._open("/env/restore", {"snapshot_id": name})
        except HttpError as error:
            self._host.can_restore = is_transient(error)
            return None
        self._host.can_restore = state.digest == digest
        return state if self._host.can_restore else None

    async def _replay(self, calls: list[Call], digest: str) -> StateReply:
        """Sends all calls in one request if that works, since every request may fail too."""
        if len(calls) > 1 and self._host.can_replay_at_once:
            await self._create()
            if (together := await self._step(calls)).digest == digest:
                return together
        state = await self._create()
        for call in calls:
            state = await self._step([call])
        if state.digest != digest:
            raise ReplayError(f"{self._service.url} does not repeat an episode from its seed")
        self._host.can_replay_at_once &= len(calls) <= 1
        return state

    async def _create(self) -> StateReply:
        host = self._host
        body = {"env_name": host.env_name, "config": self._config, "seed": self._seed}
        return await self._open("/env/create", body | {"rl_run_id": host.run_id})

    async def _open(self, path: str, body: object) -> StateReply:
        """Safe to retry: at worst, the first attempt has left an idle environment behind."""
        await self.close()  # first, since the service may have room for only `max_episodes`
        created = await self._service.call(path, body, CreateReply, is_transient, self._undo)
        self._id = created.env_id
        return created

    async def _step(self, calls: list[Call]) -> StepReply:
        body = {"env_id": self._id, "tool_calls": calls, **self._host.step_options}
        return await self._service.call("/env/step", body, StepReply)

    async def _undo(self, reply: Any) -> None:
        match reply:
            case {"env_id": str(env_id)}:
                await self._terminate(env_id)

    def _terminate(self, env_id: str) -> asyncio.Future[None]:
        return self._service.release("/env/terminate", {"env_id": env_id})
