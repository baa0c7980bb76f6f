"""One episode on an OpenEnv server."""

import re
from typing import Any

from orchestrator.environments.outside.openenv_actions import (
    ACT,
    TextActions,
    ToolActions,
    objection,
)
from orchestrator.environments.outside.openenv_server import Server
from orchestrator.environments.outside.openenv_socket import RefusedError, Socket, Step
from orchestrator.environments.outside.openenv_views import Views
from orchestrator.environments.protocol import Opening, Outcome, Session
from orchestrator.environments.tools import MAX_CALLS, TOO_MANY_CALLS, BadCallError
from orchestrator.errors import InputError
from orchestrator.records import Message, ToolCall, Turn

LOST_OBJECTION = re.compile(r"Unable to serialize unknown type: <class '(Value|Assertion)Error'>")
"""An action's own validator has raised. The server fails to say so, and drops the session."""


class OpenEnvSession(Session):
    def __init__(
        self,
        server: Server,
        actions: TextActions | ToolActions,
        views: Views,
        reset: dict[str, Any],
    ) -> None:
        self._server, self._actions, self._views, self._reset = server, actions, views, reset
        self._socket: Socket | None = None
        self._sent: list[dict[str, Any]] = []
        self._steps: list[Step] = []
        """The reset's, and then one for each action that was taken."""

    async def prepare(self) -> Opening:
        self._socket, start = await self._server.begin("reset", self._reset)
        if start.done:
            raise InputError("the episode is over as soon as it is reset; check `reset`")
        self._steps.append(start)
        tools = self._actions.tools if isinstance(self._actions, ToolActions) else []
        return Opening(self._views.opening(start.observation), tools)

    async def advance(self, turn: Turn) -> Outcome:
        actions, before = self._actions, len(self._steps)
        if isinstance(actions, TextActions):
            results = [await self._answer_text(actions, turn.text)]
        elif turn.tool_calls:
            calls = enumerate(turn.tool_calls)
            results = [await self._answer_call(actions, call, number) for number, call in calls]
        elif actions.is_mcp:
            return Outcome(done=True)
        else:
            results = [{"role": "user", "content": f"Error: call the tool `{ACT}`"}]
        steps = self._steps[before:]
        reward, info = sum(step.reward or 0.0 for step in steps), {"actions_taken": len(steps)}
        return Outcome(results, reward, self._steps[-1].done, info=info)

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
        except RefusedError as error:
            if error.code == "SESSION_ERROR" and LOST_OBJECTION.search(error.refusal.message):
                await self._replay()
                raise BadCallError("the action is invalid") from None
            if reason := objection(error.refusal, action, self._server.config.rejections):
                raise BadCallError(reason) from None
            raise
        self._sent.append(action)
        self._steps.append(step)
        return step.observation

    async def _replay(self) -> None:
        await self.close()
        self._socket, start = await self._server.begin("reset", self._reset)
        steps = [start] + [await self._socket.step("step", action) for action in self._sent]
        if list(map(_gist, steps)) != list(map(_gist, self._steps)):
            raise ValueError("the server dropped the session, and its replay went another way")


def _gist(step: Step) -> object:
    """The metadata may hold a time or the episode's id."""
    return step.observation | {"metadata": None}, step.reward, step.done
