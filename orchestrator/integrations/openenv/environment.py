"""Runs episodes on an OpenEnv server, with a session for each."""

import logging
import re
from typing import Any

from orchestrator.config.environments.openenv import FIRST_HELD_OUT_SEED, OpenEnvConfig
from orchestrator.data.tasks import SeedList
from orchestrator.environments.base import Environment, InitialObservation, Session, StepResult
from orchestrator.environments.tools import MAX_CALLS, TOO_MANY_CALLS, BadCallError
from orchestrator.errors import InputError
from orchestrator.integrations.openenv import actions
from orchestrator.integrations.openenv.actions import (
    ACT,
    ObservationFormatter,
    TextActions,
    ToolActions,
    invalid_action_reason,
)
from orchestrator.integrations.openenv.client import (
    OpenEnvClient,
    OpenEnvError,
    OpenEnvSocket,
    OpenEnvStep,
)
from orchestrator.integrations.remote import ServiceReply, is_transient
from orchestrator.records import Message, Task, ToolCall, Turn
from orchestrator.runtime.http import HttpError

UNSERIALIZABLE_ERROR = re.compile(
    r"Unable to serialize unknown type: <class '(Value|Assertion)Error'>"
)
"""An action's own validator has raised. The server fails to say so, and drops the session."""


class OpenEnvSession(Session):
    def __init__(
        self,
        server: OpenEnvClient,
        actions: TextActions | ToolActions,
        views: ObservationFormatter,
        reset: dict[str, Any],
    ) -> None:
        self._server, self._actions, self._views, self._reset = server, actions, views, reset
        self._socket: OpenEnvSocket | None = None
        self._sent: list[dict[str, Any]] = []
        self._steps: list[OpenEnvStep] = []
        """The reset's, and then one for each action that was taken."""

    async def prepare(self) -> InitialObservation:
        self._socket, start = await self._server.begin("reset", self._reset)
        if start.done:
            raise InputError("the episode is over as soon as it is reset; check `reset`")
        self._steps.append(start)
        tools = self._actions.tools if isinstance(self._actions, ToolActions) else []
        return InitialObservation(self._views.opening(start.observation), tools)

    async def advance(self, turn: Turn) -> StepResult:
        actions, before = self._actions, len(self._steps)
        if isinstance(actions, TextActions):
            results = [await self._answer_text(actions, turn.text)]
        elif turn.tool_calls:
            calls = enumerate(turn.tool_calls)
            results = [await self._answer_call(actions, call, number) for number, call in calls]
        elif actions.is_mcp:
            return StepResult(done=True)
        else:
            results = [{"role": "user", "content": f"Error: call the tool `{ACT}`"}]
        steps = self._steps[before:]
        reward, info = sum(step.reward or 0.0 for step in steps), {"actions_taken": len(steps)}
        return StepResult(results, reward, self._steps[-1].done, info=info)

    async def close(self) -> None:
        socket, self._socket = self._socket, None
        if socket:
            await self._server.end(socket)

    async def _answer_text(self, actions: TextActions, reply: str) -> Message:
        try:
            content = self._views.text(await self._take(actions.of(reply)))
        except BadCallError as error:
            content = f"Error: {error}"
        return {"role": "user", "content": content}

    async def _answer_call(self, actions: ToolActions, call: ToolCall, number: int) -> Message:
        show = self._views.tool_result if actions.is_mcp else self._views.text
        try:
            if number >= MAX_CALLS:
                raise BadCallError(TOO_MANY_CALLS)
            if self._steps[-1].done:
                raise BadCallError("the episode is over")
            return call.result(show(await self._take(actions.of(call))))
        except BadCallError as error:
            return call.result(f"Error: {error}")

    async def _take(self, action: dict[str, Any]) -> dict[str, Any]:
        """An action whose reply is lost may have been taken, so it is never sent again."""
        assert self._socket
        try:
            step = await self._socket.step("step", action)
        except OpenEnvError as error:
            if error.code == "SESSION_ERROR" and UNSERIALIZABLE_ERROR.search(error.refusal.message):
                await self._replay()
                raise BadCallError("the action is invalid") from None
            if reason := invalid_action_reason(
                error.refusal, action, self._server.config.rejections
            ):
                raise BadCallError(reason) from None
            raise
        self._sent.append(action)
        self._steps.append(step)
        return step.observation

    async def _replay(self) -> None:
        await self.close()
        self._socket, start = await self._server.begin("reset", self._reset)
        steps = [start] + [await self._socket.step("step", action) for action in self._sent]
        if list(map(_comparable, steps)) != list(map(_comparable, self._steps)):
            raise ValueError("the server dropped the session, and its replay went another way")


def _comparable(step: OpenEnvStep) -> object:
    """The metadata may hold a time or the episode's id."""
    return step.observation | {"metadata": None}, step.reward, step.done


log = logging.getLogger(__name__)


class Schemas(ServiceReply):
    action: dict[str, Any]


class OpenEnvEnvironment(Environment):
    tasks_to_check = 1

    def __init__(self, config: OpenEnvConfig) -> None:
        self.name, self._config = config.label, config
        self._server, self._views = (
            OpenEnvClient(config, self._set_capacity),
            ObservationFormatter(config),
        )
        self._actions: actions.TextActions | actions.ToolActions | None = None
        self._openings: dict[str, InitialObservation] = {}
        held_out = range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + config.held_out)
        self.train_tasks = SeedList(range(config.seeds), columns=config.reset)
        self.eval_tasks = SeedList(held_out, columns=config.reset | config.eval_reset)

    async def start(self) -> None:
        if self._actions:
            return
        await self._server.service.start()
        try:
            await self._server.measure()
            self._actions = await self._read_actions()
        except HttpError as error:
            raise InputError(f"{error}; check that it is a working OpenEnv server") from None
        except InputError as error:
            raise InputError(f"{self._server.service.url}: {error}") from None

    async def rehearse(self, task: Task) -> None:
        first, second = await self._opening(task), await self._opening(task)
        self._openings[task.id] = first
        if first != second:
            log.warning(
                "%s opens %s differently each time, so the server ignores the seed: a group's "
                "rollouts and two evaluations will not share their tasks",
                *(self.name, task.id),
            )

    def check(self, task: Task) -> InitialObservation | None:
        return self._openings.get(task.id)

    def open(self, task: Task, group_seed: int, seed: int) -> Session:
        assert self._actions
        return OpenEnvSession(self._server, self._actions, self._views, task.row)

    async def close(self) -> None:
        await self._server.service.close()

    def _set_capacity(self, sessions: int) -> None:
        self.capacity = sessions

    async def _read_actions(self) -> actions.TextActions | actions.ToolActions:
        schema = (await self._server.service.call("/schema", None, Schemas, is_transient)).action
        try:
            if not actions.is_mcp(schema):
                return actions.schema_actions(schema, self._config)
            socket, listing = await self._server.begin("step", {"type": "list_tools"})
            await self._server.end(socket)
            return actions.mcp_actions(listing.observation["tools"], self._config)
        except (KeyError, TypeError, AttributeError):
            raise InputError("its description of the actions can't be read") from None

    async def _opening(self, task: Task) -> InitialObservation:
        session = self.open(task, group_seed=0, seed=0)
        try:
            return await session.prepare()
        except (HttpError, InputError) as error:
            raise InputError(f"{self.name}: {task.origin}: {error}") from None
        finally:
            await session.close()
