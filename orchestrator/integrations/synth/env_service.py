"""Runs episodes on synth-ai's hosted environment service, one step at a time."""

import asyncio
import hashlib
import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from pydantic import Field
from referencing import Registry

from orchestrator.data.prompts import row_template
from orchestrator.environments.base import Environment, InitialObservation, Session, StepResult
from orchestrator.environments.tools import MAX_CALLS, TOO_MANY_CALLS
from orchestrator.errors import InputError, describe_error, did_you_mean
from orchestrator.integrations.remote import RELEASE_S, RemoteService, ServiceReply, is_transient
from orchestrator.plain_data import to_plain_data, to_text
from orchestrator.records import Task, ToolCall, Turn
from orchestrator.runtime.concurrency import clean_up
from orchestrator.runtime.http import HttpError

MAX_REBUILDS = 5
MAX_SNAPSHOT_IDS = 10_000

MAX_FIELD_CHARACTERS = 2000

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


class HostedEpisode:
    """One environment on the service, which can be rebuilt from its seed and its calls."""

    state: StateReply

    def __init__(self, host: HostedService, seed: int) -> None:
        self._host, self._service, self._seed = host, host.service, seed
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
        body = {"env_name": host.env_name, "config": host.env_config, "seed": self._seed}
        return await self._open("/env/create", body | {"rl_run_id": host.run_id})

    async def _open(self, path: str, body: object) -> StateReply:
        """Safe to retry: at worst, the first attempt has left an idle environment behind."""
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


class SynthFormatter:
    """Turns observations into text, and validates the model's tool calls."""

    def __init__(
        self,
        system: str | None,
        template: str | None,
        tools: list[dict[str, Any]],
        default_view: Callable[[dict[str, Any]], str | None] | None,
        redact: Callable[[str], str],
    ) -> None:
        self._system, self._default_view, self._redact = system, default_view, redact
        self._template = row_template(template, "observation") if template else None
        self._schemas = [{"type": "function", "function": tool} for tool in tools]
        # With an empty registry, no `$ref` is fetched.
        self._validators = {
            tool["name"]: Draft202012Validator(tool["parameters"], registry=Registry())
            for tool in tools
        }
        self.reminder = f"Error: the reply calls no tool; call {' or '.join(self._validators)}"

    def initial_observation(self, observation: dict[str, Any]) -> InitialObservation:
        messages = [{"role": "system", "content": self._system}] if self._system else []
        messages.append({"role": "user", "content": self.text(observation)})
        return InitialObservation(messages, self._schemas)

    def text(self, observation: dict[str, Any]) -> str:
        return self._redact(to_text(self._render(observation)))

    def clean_info(self, info: Any) -> Any:
        """A step's `info`, redacted and without large fields, for saving."""
        match info := to_plain_data(info):
            case dict():
                kept = {key: each for key, each in info.items() if not _is_too_large(key, each)}
                return {self._redact(key): self.clean_info(each) for key, each in kept.items()}
            case list():
                return [self.clean_info(each) for each in info]
        return self._redact(info) if isinstance(info, str) else info

    def call_error(self, call: ToolCall) -> str:
        """Why the call is invalid, if it is. The service would treat it as a no-op."""
        if call.fault:
            return call.fault
        if call.name not in self._validators:
            return f"there is no tool `{call.name:.80}`{did_you_mean(call.name, self._validators)}"
        error = best_match(self._validators[call.name].iter_errors(call.arguments))
        return f"{error.message:.500}" if error else ""

    def _render(self, observation: dict[str, Any]) -> str:
        if self._template:
            try:
                return self._template.render(observation)
            except Exception as error:
                reason = f"{describe_error(error)}; the fields are {', '.join(observation)}"
                raise InputError(
                    f"cannot fill in `observation`: {self._redact(reason):.800}"
                ) from None
        if self._default_view and (view := self._default_view(observation)):
            return view
        if isinstance(text := observation.get("text"), str):
            return text
        shown = (item for item in observation.items() if not _is_too_large(*item))
        return "\n".join(f"{key}: {to_text(value)}" for key, value in shown if value is not None)


def _is_too_large(key: str, value: Any) -> bool:
    is_map = isinstance(value, list | dict) and len(to_text(value)) > MAX_FIELD_CHARACTERS
    return is_map or "image" in key.lower()


class SynthEnvironment(Environment):
    tasks_to_check = 1

    def __init__(
        self,
        name: str,
        train_tasks: Sequence[Task],
        eval_tasks: Sequence[Task],
        capacity: int | None,
        host: HostedService,
        formatter: SynthFormatter,
    ) -> None:
        self.name, self.train_tasks, self.eval_tasks = name, train_tasks, eval_tasks
        self.capacity, self._host, self._formatter = capacity, host, formatter
        self._service = host.service
        self._initial: dict[str, InitialObservation] = {}

    async def start(self) -> None:
        await self._service.start()

    async def self_test(self, task: Task) -> None:
        session = self.open(task, group_seed=0, seed=0)
        try:
            self._initial[task.id] = await session.prepare()
        except HttpError as error:
            fix = f"check that it has the `env_name` {self._host.env_name}, and `env_config`"
            raise InputError(f"{error}; {fix}") from None
        finally:
            await clean_up(session.close(), "a session")

    def check_task(self, task: Task) -> InitialObservation | None:
        return self._initial.get(task.id)

    def open(self, task: Task, group_seed: int, seed: int) -> Session:
        return SynthSession(HostedEpisode(self._host, task.row["seed"]), self._formatter)

    async def close(self) -> None:
        await self._service.close()


class SynthSession(Session):
    def __init__(self, episode: HostedEpisode, formatter: SynthFormatter) -> None:
        self._episode, self._formatter = episode, formatter

    async def prepare(self) -> InitialObservation:
        await self._episode.create()
        return self._formatter.initial_observation(self._episode.state.observation)

    async def advance(self, turn: Turn) -> StepResult:
        if not turn.tool_calls:
            reminder = {"role": "user", "content": self._formatter.reminder}
            return StepResult([reminder], done=False, info={"tool_errors": 1})
        results, reward, is_over, errors = [], 0.0, False, 0
        infos: list[Any] = []
        for number, call in enumerate(turn.tool_calls):
            if is_over:
                results.append(call.result("The episode is over."))
            elif (
                error := TOO_MANY_CALLS if number >= MAX_CALLS else self._formatter.call_error(call)
            ):
                results.append(call.result(f"Error: {error}"))
                errors += 1
            else:
                reply = await self._episode.step({"tool": call.name, "args": call.arguments})
                results.append(call.result(self._formatter.text(reply.observation)))
                infos.append(self._formatter.clean_info(reply.info))
                reward, is_over = reward + (reply.reward or 0.0), reply.is_over
        return StepResult(results, reward, is_over, info={"tool_errors": errors, "steps": infos})

    async def snapshot(self) -> bytes:
        return await self._episode.snapshot()

    async def restore(self, snapshot: bytes) -> None:
        await self._episode.restore(snapshot)

    async def close(self) -> None:
        await self._episode.close()
