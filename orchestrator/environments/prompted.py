"""Runs the environments that send a row's prompt and call any tools. Only graders reward them."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from orchestrator.config.environment import PromptedConfig
from orchestrator.config.tools import McpServer, is_function
from orchestrator.data.prompts import (
    PromptBuilder,
    RowError,
)
from orchestrator.data.rows import normalize_column
from orchestrator.data.tools import configured_schemas, row_schemas, tool_name
from orchestrator.environments.base import (
    Environment,
    InitialObservation,
    Session,
    StepResult,
)
from orchestrator.environments.tools import Toolbox, check_call_tool, merged_schemas
from orchestrator.errors import InputError, require_extra
from orchestrator.plugins import load_function
from orchestrator.records import Task, Turn
from orchestrator.runtime.user_calls import FunctionCaller

if TYPE_CHECKING:
    from orchestrator.environments.mcp.tools import EpisodeTools, McpServers

log = logging.getLogger(__name__)


class PromptedEnvironment(Environment):
    has_hidden_state = False

    def __init__(
        self,
        config: PromptedConfig,
        train_tasks: Sequence[Task],
        eval_tasks: Sequence[Task],
    ) -> None:
        self.name, self.train_tasks, self.eval_tasks = config.label, train_tasks, eval_tasks
        self.prompt_builder = PromptBuilder(
            config.prompt, config.system, config.may_continue_replies
        )
        call_tool = load_function(config.call_tool) if config.call_tool else None
        if call_tool:
            check_call_tool(call_tool)
        self.toolbox = Toolbox(_configured_tools(config), call_tool)
        self._config = config
        self.capacity = min(filter(None, (each.capacity for each in config.mcp)), default=None)
        self.servers: McpServers | None = None
        self._starting, self._is_started = asyncio.Lock(), False

    async def start(self) -> None:
        if self._is_started:
            return
        async with self._starting:
            if not self._is_started:
                self._require_row_schemas()
                self._warn_of_unused_schemas()
                if self._config.mcp:
                    self.servers = self.servers or mcp_servers(self._config.mcp)
                    await self.servers.start(list(map(tool_name, self.toolbox.schemas)))
                self._is_started = True

    def row_tools(self, task: Task) -> list[dict[str, Any]]:
        return row_schemas(task) if self._config.offers_row_tools else []

    def initial_observation(self, task: Task) -> InitialObservation:
        """It has the tools of MCP servers only after `start`."""
        schemas = [*self.toolbox.schemas, *(self.servers.schemas if self.servers else ())]
        if of_row := self.row_tools(task):
            schemas = merged_schemas(schemas, of_row)
        return InitialObservation.continuing(self.prompt_builder.messages(task), schemas)

    def check_task(self, task: Task) -> InitialObservation:
        if self._config.call_tool:  # then the row's schemas must be fit to check calls against
            of_row = self.row_tools(task)
            try:
                self.toolbox.extended([], of_row)
            except InputError as error:
                raise RowError(task, str(error)) from None
        return self.initial_observation(task)

    def open(self, task: Task, group_seed: int, seed: int) -> Session:
        return PromptedSession(self, task)

    async def close(self) -> None:
        if self.servers:
            await self.servers.close()

    def _require_row_schemas(self) -> None:
        """An evaluation set inherits `call_tool` and `row_tools`, and need not use them."""
        config, tasks = self._config, self.train_tasks
        if config.call_tool:
            is_needed = all(map(is_function, config.tools))
            fault = "has a `call_tool`, but no JSON schema for it to run; put some in `tools` or"
        else:
            is_needed = bool(config.offers_row_tools)
            fault = "sets `row_tools`, but no row has a JSON schema; put some"
        if is_needed and tasks and not any(map(self.row_tools, tasks)):
            raise InputError(f"`{self.name}` {fault} in the rows' `tools`, or remove it")

    def _warn_of_unused_schemas(self) -> None:
        """Offering them unasked would break a config whose own prompt describes the tools, and
        whose reward looks for the call in the reply's text."""
        columns = map(normalize_column, self.prompt_builder.columns)
        if self._config.offers_row_tools is not None or "tools" in columns:
            return
        with suppress(InputError):  # the column may hold anything
            if any(map(row_schemas, (self.train_tasks or self.eval_tasks)[:1])):
                log.warning(
                    "the rows of `%s` have `tools`, which the model is not offered; set "
                    "`row_tools = true` to offer them, or false if that is intended",
                    self.name,
                )


def _configured_tools(config: PromptedConfig) -> Iterator[object]:
    for source in config.tools:
        if is_function(source):
            yield load_function(str(source))
        else:
            yield from configured_schemas(source)


def mcp_servers(servers: Sequence[McpServer]) -> "McpServers":
    """Raises `InputError` if the package is missing."""
    require_extra("mcp", "mcp")
    try:
        from orchestrator.environments.mcp.tools import McpServers
    except ImportError as error:
        raise InputError(f"the package `mcp` is too old or broken ({error}); upgrade it") from None
    return McpServers(servers)


class PromptedSession(Session):
    def __init__(self, environment: PromptedEnvironment, task: Task) -> None:
        self._environment, self._task, self._caller = environment, task, FunctionCaller()
        self._mcp: EpisodeTools | None = None

    async def prepare(self) -> InitialObservation:
        environment, task = self._environment, self._task
        await environment.start()
        if environment.servers:
            self._mcp = await environment.servers.open()
        served = self._mcp.tools if self._mcp else []
        self._toolbox = environment.toolbox.extended(served, environment.row_tools(task))
        messages = environment.prompt_builder.messages(task)
        return InitialObservation.continuing(messages, self._toolbox.schemas)

    async def advance(self, turn: Turn) -> StepResult:
        try:
            return await self._toolbox.answer(
                turn.tool_calls, self._task, self._caller, self.tool_timeout_s, self.sees_images
            )
        finally:
            self.stderr = self._mcp.stderr if self._mcp else ""

    async def close(self) -> None:
        self._caller.close()
        if self._mcp:
            await self._mcp.close()
