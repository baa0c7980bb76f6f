"""Runs episodes on synth-ai's hosted environment service, one step at a time."""

import asyncio
import hashlib
import json
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from pydantic import Field
from referencing import Registry

from orchestrator.config.environments.synth import SynthEnvConfig
from orchestrator.data.prompts import row_template
from orchestrator.data.tasks import SeedList
from orchestrator.environments.base import Environment, InitialObservation, Session, StepResult
from orchestrator.environments.tools import MAX_CALLS, TOO_MANY_CALLS
from orchestrator.errors import InputError, describe_error, did_you_mean
from orchestrator.integrations.remote import RELEASE_S, RemoteService, ServiceReply, is_transient
from orchestrator.integrations.synth import crafter
from orchestrator.integrations.synth.seeds import held_out_seeds, training_seeds
from orchestrator.plain_data import to_plain_data, to_text
from orchestrator.records import Task, ToolCall, Turn
from orchestrator.runtime.concurrency import clean_up
from orchestrator.runtime.http import HttpError

REBUILDS = 5
MAX_REMEMBERED = 10_000

Call = dict[str, Any]


class StateReply(ServiceReply):
    observation: dict[str, Any]
    step_idx: int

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
    info: dict[str, Any] | None = None

    @property
    def is_over(self) -> bool:
        """Only the observation tells of a death in Crafter."""
        ends = (self.observation.get(key) is True for key in ("terminated", "truncated"))
        return self.done or bool(self.truncated) or any(ends)


class SnapshotReply(ServiceReply):
    snapshot_id: str


class ReplayError(Exception):
    """The same seed and calls have led somewhere else."""


@dataclass
class HostedService:
    """The service, and what has been learned of it."""

    service: RemoteService
    config: SynthEnvConfig
    run_id: str
    replays_at_once: bool = True
    restores: bool = True
    snapshot_ids: dict[bytes, str] = field(default_factory=dict)
    """Kept apart from the snapshots, since equal states get different ids."""


class HostedEpisode:
    state: StateReply

    def __init__(self, host: HostedService, seed: int) -> None:
        self._host, self._service, self._seed = host, host.service, seed
        self._calls: list[Call] = []
        self._id: str | None = None

    async def create(self) -> None:
        self.state = await self._create()

    async def step(self, call: Call) -> StepReply:
        """After a failure it is unknown whether the step ran, so it is tried again only in a new
        environment that has been brought to the state before it."""
        rebuilds = 0
        while True:
            try:
                if rebuilds:
                    await self._replay(self._calls, self.state.digest)
                self.state = stepped = await self._step([call])
            except HttpError as error:
                if rebuilds == REBUILDS or not (is_transient(error) or error.status == 404):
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
        """What takes longer goes on in the background."""
        if self._id:
            released, self._id = self._terminate(self._id), None
            if not self._service.health.verdict:
                await asyncio.wait([released], timeout=RELEASE_S)

    async def _restored(self, snapshot: bytes, digest: str) -> StateReply | None:
        if not self._host.restores or not (name := self._host.snapshot_ids.get(snapshot)):
            return None
        try:
            state = await self._open("/env/restore", {"snapshot_id": name})
        except HttpError as error:
            self._host.restores = is_transient(error)
            return None
        self._host.restores = state.digest == digest
        return state if self._host.restores else None

    async def _replay(self, calls: list[Call], digest: str) -> StateReply:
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

    async def _create(self) -> StateReply:
        config = self._host.config
        body = {"env_name": config.env_name, "config": config.env_config, "seed": self._seed}
        return await self._open("/env/create", body | {"rl_run_id": self._host.run_id})

    async def _open(self, path: str, body: object) -> StateReply:
        """A second try can't change a reward. At worst the first has left an environment idle."""
        await self.close()  # first, since the service may have room for only `max_episodes`
        created = await self._service.call(path, body, CreateReply, is_transient, self._undo)
        self._id = created.env_id
        return created

    async def _step(self, calls: list[Call]) -> StepReply:
        body = {"env_id": self._id, "tool_calls": calls}
        return await self._service.call("/env/step", body, StepReply)

    async def _undo(self, reply: Any) -> None:
        match reply:
            case {"env_id": str(env_id)}:
                await self._terminate(env_id)

    def _terminate(self, env_id: str) -> asyncio.Future[None]:
        return self._service.release("/env/terminate", {"env_id": env_id})


MAX_FIELD_CHARACTERS = 2000


class SynthFormatter:
    def __init__(self, config: SynthEnvConfig, redact: Callable[[str], str]) -> None:
        self._config, self._redact = config, redact
        source, tools = config.observation, config.tools or crafter.TOOLS
        self._template = row_template(source, "observation") if source else None
        self._schemas = [{"type": "function", "function": tool.model_dump()} for tool in tools]
        # With an empty registry, no `$ref` is fetched.
        self._validators = {
            tool.name: Draft202012Validator(tool.parameters, registry=Registry()) for tool in tools
        }
        self.reminder = f"Error: the reply calls no tool; call {' or '.join(self._validators)}"

    def opening(self, observation: dict[str, Any]) -> InitialObservation:
        system = self._config.system or (crafter.RULES if self._config.is_crafter else None)
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": self.text(observation)})
        return InitialObservation(messages, self._schemas)

    def text(self, observation: dict[str, Any]) -> str:
        return self._redact(to_text(self._written(observation)))

    def notes(self, info: Any) -> Any:
        """A step's `info`, fit to be saved."""
        match info := to_plain_data(info):
            case dict():
                kept = {key: each for key, each in info.items() if not _is_bulk(key, each)}
                return {self._redact(key): self.notes(each) for key, each in kept.items()}
            case list():
                return [self.notes(each) for each in info]
        return self._redact(info) if isinstance(info, str) else info

    def fault(self, call: ToolCall) -> str:
        """Why it is not to be sent. The service would take it for a move that does nothing."""
        if call.fault:
            return call.fault
        if call.name not in self._validators:
            return f"there is no tool `{call.name:.80}`{did_you_mean(call.name, self._validators)}"
        error = best_match(self._validators[call.name].iter_errors(call.arguments))
        return f"{error.message:.500}" if error else ""

    def _written(self, observation: dict[str, Any]) -> str:
        if self._template:
            try:
                return self._template.render(observation)
            except Exception as error:
                fault = f"{describe_error(error)}; the fields are {', '.join(observation)}"
                raise InputError(
                    f"can't fill in `observation`: {self._redact(fault):.800}"
                ) from None
        if self._config.is_crafter and (view := crafter.crafter_view(observation)):
            return view
        if isinstance(text := observation.get("text"), str):
            return text
        shown = (item for item in observation.items() if not _is_bulk(*item))
        return "\n".join(f"{key}: {to_text(value)}" for key, value in shown if value is not None)


def _is_bulk(key: str, value: Any) -> bool:
    is_map = isinstance(value, list | dict) and len(to_text(value)) > MAX_FIELD_CHARACTERS
    return is_map or "image" in key.lower()


class SynthEnvironment(Environment):
    tasks_to_check = 1

    def __init__(self, config: SynthEnvConfig) -> None:
        self.name, self.capacity = config.label, config.max_episodes
        self._service = RemoteService(config, key_header="X-API-Key")
        self._host = HostedService(self._service, config, run_id=f"rlrun-{uuid.uuid4()}")
        self._interface = SynthFormatter(config, self._service.redact)
        self._openings: dict[str, InitialObservation] = {}
        held_out = held_out_seeds(self.name, config.eval, size=None, is_shared=True)
        own = training_seeds(self.name, config.train, None, held_out) if config.train else []
        self.train_tasks, self.eval_tasks = SeedList(own), SeedList(held_out)

    async def start(self) -> None:
        await self._service.start()

    async def rehearse(self, task: Task) -> None:
        session = self.open(task, group_seed=0, seed=0)
        try:
            self._openings[task.id] = await session.prepare()
        except HttpError as error:
            fix = f"check that it has the `env_name` {self._host.config.env_name}, and `env_config`"
            raise InputError(f"{error}; {fix}") from None
        finally:
            await clean_up(session.close(), "a session")

    def check(self, task: Task) -> InitialObservation | None:
        return self._openings.get(task.id)

    def open(self, task: Task, group_seed: int, seed: int) -> Session:
        return SynthSession(HostedEpisode(self._host, task.row["seed"]), self._interface)

    async def close(self) -> None:
        await self._service.close()


class SynthSession(Session):
    def __init__(self, world: HostedEpisode, interface: SynthFormatter) -> None:
        self._world, self._interface = world, interface

    async def prepare(self) -> InitialObservation:
        await self._world.create()
        return self._interface.opening(self._world.state.observation)

    async def advance(self, turn: Turn) -> StepResult:
        if not turn.tool_calls:
            reminder = {"role": "user", "content": self._interface.reminder}
            return StepResult([reminder], done=False, info={"tool_errors": 1})
        results, reward, is_over, errors = [], 0.0, False, 0
        notes: list[Any] = []
        for number, call in enumerate(turn.tool_calls):
            if is_over:
                results.append(call.result("The episode is over."))
            elif fault := TOO_MANY_CALLS if number >= MAX_CALLS else self._interface.fault(call):
                results.append(call.result(f"Error: {fault}"))
                errors += 1
            else:
                stepped = await self._world.step({"tool": call.name, "args": call.arguments})
                results.append(call.result(self._interface.text(stepped.observation)))
                notes.append(self._interface.notes(stepped.info))
                reward, is_over = reward + (stepped.reward or 0.0), stepped.is_over
        return StepResult(results, reward, is_over, info={"tool_errors": errors, "steps": notes})

    async def snapshot(self) -> bytes:
        return await self._world.snapshot()

    async def restore(self, snapshot: bytes) -> None:
        await self._world.restore(snapshot)

    async def close(self) -> None:
        await self._world.close()
