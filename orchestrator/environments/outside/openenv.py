"""An OpenEnv server, with a session for each episode."""

import logging
from typing import Any

from orchestrator.config.environments.openenv import FIRST_HELD_OUT_SEED, OpenEnvConfig
from orchestrator.environments.outside import openenv_actions as actions
from orchestrator.environments.outside.openenv_server import Server
from orchestrator.environments.outside.openenv_session import OpenEnvSession
from orchestrator.environments.outside.openenv_views import Views
from orchestrator.environments.outside.service import Shape, may_pass
from orchestrator.environments.protocol import Environment, Opening, Session
from orchestrator.environments.seeds import SeedList
from orchestrator.errors import InputError
from orchestrator.http import HttpError
from orchestrator.records import Task

log = logging.getLogger(__name__)


class Schemas(Shape):
    action: dict[str, Any]


class OpenEnvEnvironment(Environment):
    tasks_to_check = 1

    def __init__(self, config: OpenEnvConfig) -> None:
        self.name, self._config = config.label, config
        self._server, self._views = Server(config, self._set_capacity), Views(config)
        self._actions: actions.TextActions | actions.ToolActions | None = None
        self._openings: dict[str, Opening] = {}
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

    def check(self, task: Task) -> Opening | None:
        return self._openings.get(task.id)

    def open(self, task: Task, group_seed: int, seed: int) -> Session:
        assert self._actions
        return OpenEnvSession(self._server, self._actions, self._views, task.row)

    async def close(self) -> None:
        await self._server.service.close()

    def _set_capacity(self, sessions: int) -> None:
        self.capacity = sessions

    async def _read_actions(self) -> actions.TextActions | actions.ToolActions:
        schema = (await self._server.service.call("/schema", None, Schemas, may_pass)).action
        try:
            if not actions.is_mcp(schema):
                return actions.schema_actions(schema, self._config)
            socket, listing = await self._server.begin("step", {"type": "list_tools"})
            await self._server.end(socket)
            return actions.mcp_actions(listing.observation["tools"], self._config)
        except (KeyError, TypeError, AttributeError):
            raise InputError("its description of the actions can't be read") from None

    async def _opening(self, task: Task) -> Opening:
        session = self.open(task, group_seed=0, seed=0)
        try:
            return await session.prepare()
        except (HttpError, InputError) as error:
            raise InputError(f"{self.name}: {task.origin}: {error}") from None
        finally:
            await session.close()
