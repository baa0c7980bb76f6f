"""Runs episodes on an OpenEnv server, with a session for each."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from orchestrator.config.environment import RemoteConfig
from orchestrator.environments.base import Environment, InitialObservation, Session, StepResult
from orchestrator.environments.image_finder import ImageFinder
from orchestrator.environments.tools import MAX_CALLS, TOO_MANY_CALLS, BadCallError
from orchestrator.errors import InputError
from orchestrator.images.files import has_pillow
from orchestrator.images.messages import with_pieces
from orchestrator.integrations.openenv.actions import (
    ACT,
    ActionSettings,
    ObservationFormatter,
    TextActions,
    ToolActions,
    invalid_action_reason,
    is_mcp,
    mcp_actions,
    schema_actions,
)
from orchestrator.integrations.openenv.client import (
    OpenEnvClient,
    OpenEnvError,
    OpenEnvSocket,
    OpenEnvStep,
)
from orchestrator.integrations.openenv.screens import with_screens
from orchestrator.integrations.remote import ServiceReply, is_transient
from orchestrator.records import Message, Task, ToolCall, Turn
from orchestrator.runtime.http import HttpError

UNSERIALIZABLE_ERROR = re.compile(
    r"Unable to serialize unknown type: <class '(Value|Assertion)Error'>"
)
"""What the server says, before it drops the session, when an action's own validator raises."""


log = logging.getLogger(__name__)


class SchemaReply(ServiceReply):
    action: dict[str, Any]


class OpenEnvEnvironment(Environment):
    tasks_to_check = 1

    def __init__(
        self,
        config: RemoteConfig,
        train_tasks: Sequence[Task],
        eval_tasks: Sequence[Task],
        action_settings: ActionSettings,
        formatter: ObservationFormatter,
    ) -> None:
        self.name, self.train_tasks, self.eval_tasks = config.label, train_tasks, eval_tasks
        self._settings, self._formatter = action_settings, formatter
        self._client = OpenEnvClient(config, self._set_capacity)
        self._actions: TextActions | ToolActions | None = None
        self._initial: dict[str, InitialObservation] = {}

    async def start(self) -> None:
        if self._actions:
            return
        await self._client.service.start()
        try:
            await self._client.measure_capacity()
            self._actions = await self._read_actions()
        except HttpError as error:
            raise InputError(f"{error}; check that it is a working OpenEnv server") from None
        except InputError as error:
            raise InputError(f"{self._client.service.url}: {error}") from None

    async def self_test(self, task: Task) -> None:
        first, second = await self._reset_once(task), await self._reset_once(task)
        self._initial[task.id] = first
        if first != second:
            log.warning(
                "%s starts %s differently each time, so the server ignores the seed: a group's "
                "rollouts and two evaluations will not share their tasks",
                *(self.name, task.id),
            )

    def check_task(self, task: Task) -> InitialObservation | None:
        return self._initial.get(task.id)

    def open(self, task: Task, group_seed: int, seed: int) -> Session:
        assert self._actions
        return OpenEnvSession(
            self._client, self._actions, self._formatter, task.row, self._settings.rejections
        )

    async def close(self) -> None:
        await self._client.service.close()

    def _set_capacity(self, sessions: int) -> None:
        self.capacity = sessions

    async def _read_actions(self) -> TextActions | ToolActions:
        schema = (
            await self._client.service.call("/schema", None, SchemaReply, is_transient)
        ).action
        try:
            if not is_mcp(schema):
                return schema_actions(schema, self._settings)
            socket, listing = await self._client.begin("step", {"type": "list_tools"})
            await self._client.end(socket)
            return mcp_actions(listing.observation["tools"], self._settings)
        except (KeyError, TypeError, AttributeError):
            raise InputError("its description of the actions cannot be read") from None

    async def _reset_once(self, task: Task) -> InitialObservation:
        session = self.open(task, group_seed=0, seed=0)
        try:
            return await session.prepare()
        except (HttpError, InputError) as error:
            raise InputError(f"{self.name}: {task.origin}: {error}") from None
        finally:
            await session.close()


class OpenEnvSession(Session):
    def __init__(
        self,
        client: OpenEnvClient,
        actions: TextActions | ToolActions,
        formatter: ObservationFormatter,
        reset: dict[str, Any],
        rejections: list[str],
    ) -> None:
        self._client, self._actions, self._formatter, self._reset = (
            client,
            actions,
            formatter,
            reset,
        )
        self._rejections = rejections
        self._socket: OpenEnvSocket | None = None
        self._sent: list[dict[str, Any]] = []
        self._steps: list[OpenEnvStep] = []
        """The reply to the reset, and then one for each action."""

    async def prepare(self) -> InitialObservation:
        self._socket, start = await self._client.begin("reset", self._reset)
        if start.done:
            raise InputError("the episode is over as soon as it is reset; check `reset`")
        self._steps.append(start)
        tools = self._actions.tools if isinstance(self._actions, ToolActions) else []
        finder = ImageFinder()
        messages = self._formatter.initial_messages(self._found(start.observation, finder))
        return InitialObservation([self._shown(each, finder) for each in messages], tools)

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
            await self._client.end(socket)

    async def _answer_text(self, actions: TextActions, reply: str) -> Message:
        try:
            observation = await self._send_action(actions.action_for(reply))
        except BadCallError as error:
            return {"role": "user", "content": f"Error: {error}"}
        content = self._formatter.text(self._found(observation, finder := ImageFinder()))
        return self._shown({"role": "user", "content": content}, finder)

    async def _answer_call(self, actions: ToolActions, call: ToolCall, number: int) -> Message:
        show = self._formatter.tool_result if actions.is_mcp else self._formatter.text
        try:
            if number >= MAX_CALLS:
                raise BadCallError(TOO_MANY_CALLS)
            if self._steps[-1].done:
                raise BadCallError("the episode is over")
            observation = await self._send_action(actions.action_for(call))
            result = call.result(show(self._found(observation, finder := ImageFinder())))
        except BadCallError as error:
            return call.result(f"Error: {error}")
        return self._shown(result, finder)

    def _found(self, observation: dict[str, Any], finder: ImageFinder) -> dict[str, Any]:
        """To a model that cannot see, a screen stays the numbers that it is."""
        fields = (
            with_screens(observation)
            if self.sees_images is not False and has_pillow()
            else observation
        )
        return {name: finder.replaced(each) for name, each in fields.items()}

    def _shown(self, message: Message, finder: ImageFinder) -> Message:
        return with_pieces(message, finder.shown(message["content"], self.sees_images))

    async def _send_action(self, action: dict[str, Any]) -> dict[str, Any]:
        """An action whose reply is lost may have been taken, so it is never sent again."""
        assert self._socket
        try:
            step = await self._socket.step("step", action)
        except OpenEnvError as error:
            if error.code == "SESSION_ERROR" and UNSERIALIZABLE_ERROR.search(error.details.message):
                await self._replay()
                raise BadCallError("the action is invalid") from None
            if reason := invalid_action_reason(error.details, action, self._rejections):
                raise BadCallError(reason) from None
            raise
        self._sent.append(action)
        self._steps.append(step)
        return step.observation

    async def _replay(self) -> None:
        """Rebuilds a dropped session by repeating its actions in a new one."""
        await self.close()
        self._socket, start = await self._client.begin("reset", self._reset)
        steps = [start] + [await self._socket.step("step", action) for action in self._sent]
        if list(map(_comparable, steps)) != list(map(_comparable, self._steps)):
            raise ValueError("the server dropped the session, and its replay went another way")


def _comparable(step: OpenEnvStep) -> object:
    """Ignores the metadata, which may hold a time or the episode's id."""
    return step.observation | {"metadata": None}, step.reward, step.done
