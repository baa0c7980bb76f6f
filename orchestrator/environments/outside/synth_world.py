"""One environment on synth-ai's hosted service, which can be made again from its history."""

import asyncio
import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from orchestrator.config.environments.synth import SynthEnvConfig
from orchestrator.environments.outside.service import RELEASE_S, Service, Shape, may_pass
from orchestrator.http import HttpError

REBUILDS = 5
MAX_REMEMBERED = 10_000

Call = dict[str, Any]


class State(Shape):
    observation: dict[str, Any]
    step_idx: int

    @property
    def digest(self) -> str:
        text = json.dumps([self.observation, self.step_idx], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()


class Created(State):
    env_id: Annotated[str, Field(min_length=1)]


class Stepped(State):
    reward: float | None
    done: bool
    truncated: bool | None = None
    info: dict[str, Any] | None = None

    @property
    def is_over(self) -> bool:
        """Only the observation tells of a death in Crafter."""
        ends = (self.observation.get(key) is True for key in ("terminated", "truncated"))
        return self.done or bool(self.truncated) or any(ends)


class Saved(Shape):
    snapshot_id: str


class ReplayError(Exception):
    """The same seed and calls have led somewhere else."""


@dataclass
class Host:
    """The service, and what has been learned of it."""

    service: Service
    config: SynthEnvConfig
    run_id: str
    replays_at_once: bool = True
    restores: bool = True
    snapshot_ids: dict[bytes, str] = field(default_factory=dict)
    """Kept apart from the snapshots, since equal states get different ids."""


class World:
    state: State

    def __init__(self, host: Host, seed: int) -> None:
        self._host, self._service, self._seed = host, host.service, seed
        self._calls: list[Call] = []
        self._id: str | None = None

    async def create(self) -> None:
        self.state = await self._create()

    async def step(self, call: Call) -> Stepped:
        """After a failure it is unknown whether the step ran, so it is tried again only in a new
        environment that has been brought to the state before it."""
        rebuilds = 0
        while True:
            try:
                if rebuilds:
                    await self._replay(self._calls, self.state.digest)
                self.state = stepped = await self._step([call])
            except HttpError as error:
                if rebuilds == REBUILDS or not (may_pass(error) or error.status == 404):
                    raise
                rebuilds += 1
            else:
                self._calls.append(call)
                return stepped

    async def snapshot(self) -> bytes:
        history = {"seed": self._seed, "calls": self._calls, "digest": self.state.digest}
        snapshot, host = json.dumps(history, sort_keys=True).encode(), self._host
        has_room = len(host.snapshot_ids) < MAX_REMEMBERED
        if host.restores and has_room and snapshot not in host.snapshot_ids:
            with suppress(HttpError):  # a replay needs nothing of it
                saved = await self._service.call("/env/snapshot", {"env_id": self._id}, Saved)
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
        """What takes longer goes on in the background."""
        if self._id:
            released, self._id = self._terminate(self._id), None
            if not self._service.health.verdict:
                await asyncio.wait([released], timeout=RELEASE_S)

    async def _restored(self, snapshot: bytes, digest: str) -> State | None:
        if not self._host.restores or not (name := self._host.snapshot_ids.get(snapshot)):
            return None
        try:
            state = await self._open("/env/restore", {"snapshot_id": name})
        except HttpError as error:
            self._host.restores = may_pass(error)
            return None
        self._host.restores = state.digest == digest
        return state if self._host.restores else None

    async def _replay(self, calls: list[Call], digest: str) -> State:
        """In one request if that gives the same state, since each request may fail too."""
        if len(calls) > 1 and self._host.replays_at_once:
            await self._create()
            if (together := await self._step(calls)).digest == digest:
                return together
        state = await self._create()
        for call in calls:
            state = await self._step([call])
        if state.digest != digest:
            raise ReplayError(f"{self._service.url} does not repeat an episode from its seed")
        self._host.replays_at_once &= len(calls) <= 1
        return state

    async def _create(self) -> State:
        config = self._host.config
        body = {"env_name": config.env_name, "config": config.env_config, "seed": self._seed}
        return await self._open("/env/create", body | {"rl_run_id": self._host.run_id})

    async def _open(self, path: str, body: object) -> State:
        """A second try can't change a reward. At worst the first has left an environment idle."""
        await self.close()  # first, since the service may have room for only `max_episodes`
        created = await self._service.call(path, body, Created, may_pass, self._undo)
        self._id = created.env_id
        return created

    async def _step(self, calls: list[Call]) -> Stepped:
        body = {"env_id": self._id, "tool_calls": calls}
        return await self._service.call("/env/step", body, Stepped)

    async def _undo(self, reply: Any) -> None:
        match reply:
            case {"env_id": str(env_id)}:
                await self._terminate(env_id)

    def _terminate(self, env_id: str) -> asyncio.Future[None]:
        return self._service.release("/env/terminate", {"env_id": env_id})
