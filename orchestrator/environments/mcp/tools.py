"""Offers the tools of an environment's MCP servers to its episodes."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from orchestrator.config.tools import McpCommand, McpServer
from orchestrator.data.messages import Tool as Schema
from orchestrator.data.tools import tool_name
from orchestrator.environments.base import ToolRun
from orchestrator.environments.mcp.connection import ServerLostError
from orchestrator.environments.mcp.content import (
    Json,
    result_pieces,
    result_text,
    shortened,
    tool_schema,
)
from orchestrator.environments.mcp.servers import EpisodeServer, SharedServer, connect
from orchestrator.environments.mcp.transports import request_headers
from orchestrator.environments.tools import (
    CallContext,
    Tool,
    ToolResult,
    ToolUnavailableError,
    timed_out,
    warn_once,
)
from orchestrator.errors import (
    MAX_TRACEBACK_CHARACTERS,
    InputError,
    OutageError,
    RunError,
    describe_error,
    did_you_mean,
)
from orchestrator.plain_data import to_plain_data
from orchestrator.records import ToolCall
from orchestrator.redaction import redact
from orchestrator.runtime.concurrency import clean_up, timeout_paused
from orchestrator.runtime.open_files import raise_open_file_limit
from orchestrator.runtime.user_calls import CallTimeoutError


@dataclass(frozen=True)
class McpTool(Tool):
    schema: Schema
    own_name: str
    """What the server calls it."""
    server: SharedServer | EpisodeServer
    is_process: bool

    async def run(self, call: ToolCall, context: CallContext) -> ToolResult:
        timeout_s = context.timeout_s
        try:
            result = await self.server.call(self.own_name, to_plain_data(call.arguments), timeout_s)
            if not result.get("isError"):
                return ToolRun(call.name), result_pieces(result, context.sees_images)
        except CallTimeoutError:
            return timed_out(call.name, timeout_s), []
        except ServerLostError as error:
            raise ToolUnavailableError(call.name, self.is_process) from ConnectionError(str(error))
        except RunError:
            raise
        except Exception as error:  # a result breaks the protocol or its schema, or has a bad image
            return self._failed(call, shortened(describe_error(error)), is_returned=False), []
        return self._failed(call, result_text(result) or "the call failed", True), []

    def _failed(self, call: ToolCall, error: str, is_returned: bool) -> ToolRun:
        """A server often keeps the cause from the model, and writes it to its stderr."""
        error, stderr = redact(error), self.server.stderr[-MAX_TRACEBACK_CHARACTERS:]
        warn_once(call.name, "isError", "failed", error)
        return ToolRun(call.name, error, stderr, is_returned=is_returned)


@dataclass
class EpisodeTools:
    """The MCP tools of one episode. It must be closed."""

    tools: list[McpTool] = field(default_factory=list)
    own_servers: list[EpisodeServer] = field(default_factory=list)

    @property
    def stderr(self) -> str:
        return "\n".join(filter(None, (each.stderr for each in self.own_servers)))

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self.own_servers))


class McpServers:
    """The servers of one environment. Their tools are listed once, so that prompts stay alike."""

    def __init__(self, servers: Sequence[McpServer]) -> None:
        self._servers = servers
        self._shared = {
            n: SharedServer.of(each) for n, each in enumerate(servers) if each.scope == "run"
        }
        self._schemas: list[dict[str, Schema]] = []
        """For each server, by the server's own name for the tool."""
        # Processes that all start at once would take the cores from each other, and time out.
        self._starts = asyncio.Semaphore(max(2, os.cpu_count() or 0))

    @property
    def schemas(self) -> list[Schema]:
        return [schema for own in self._schemas for schema in own.values()]

    async def start(self, taken_names: Sequence[str]) -> None:
        """Raises `InputError` unless every server starts, and has tools that can be offered."""
        raise_open_file_limit()
        owners, found = dict.fromkeys(taken_names, "`tools`"), []
        for number, server in enumerate(self._servers):
            _require_program_and_keys(server)
            try:
                found.append(_chosen_schemas(server, await self._list_tools(number)))
            except ServerLostError as error:
                raise InputError(str(error)) from None
            for name in map(tool_name, found[-1].values()):
                if name in owners:
                    raise InputError(
                        f"{server.label} has a tool `{name}`, and so has {owners[name]}; give the "
                        "server a `prefix`, or list the `tools` to take from it"
                    )
                owners[name] = server.label
        self._schemas = found

    async def open(self) -> EpisodeTools:
        """Raises `OutageError` if a server of the episode's own does not start."""
        episode = EpisodeTools()
        try:
            for number, schemas in enumerate(self._schemas):
                server = self._shared.get(number) or await self._start_own(number, episode)
                is_process = isinstance(self._servers[number], McpCommand)
                episode.tools += [
                    McpTool(schema, name, server, is_process) for name, schema in schemas.items()
                ]
        except BaseException:
            await clean_up(episode.close(), "an MCP server")
            raise
        return episode

    async def close(self) -> None:
        shared, self._shared = self._shared, {}
        await asyncio.gather(*(each.close() for each in shared.values()))

    async def _list_tools(self, number: int) -> list[Json]:
        if shared := self._shared.get(number):
            return await shared.start()
        connection = await connect(server := self._servers[number])
        await clean_up(connection.close(), server.label)
        return connection.tools

    async def _start_own(self, number: int, episode: EpisodeTools) -> EpisodeServer:
        server = self._servers[number]
        try:
            with timeout_paused():
                async with self._starts if isinstance(server, McpCommand) else nullcontext():
                    episode.own_servers.append(EpisodeServer(await connect(server)))
        except ServerLostError as error:
            raise OutageError(str(error)) from None
        return episode.own_servers[-1]


def _require_program_and_keys(server: McpServer) -> None:
    if not isinstance(server, McpCommand):
        request_headers(server)
    elif issue := next(server.command_issues(), None) or next(server.launch_issues(), None):
        raise InputError(f"{server.label}: {issue[1]}")


def _chosen_schemas(server: McpServer, listed: list[Json]) -> dict[str, Schema]:
    by_name = {each["name"]: each for each in listed}
    if not by_name:
        raise InputError(f"{server.label} has no tools")
    schemas = {}
    for name in server.tools or by_name:
        if name not in by_name:
            raise InputError(f"{server.label} has no tool `{name}`{did_you_mean(name, by_name)}")
        try:
            schemas[name] = tool_schema(by_name[name], (server.prefix or "") + name)
        except InputError as error:
            raise InputError(f"{server.label}, in its tool `{name}`: {error}") from None
    return schemas
