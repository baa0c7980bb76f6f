"""The values that give a model tools: functions, JSON schemas and MCP servers."""

import re
from typing import Annotated, Any, Literal, Protocol

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    Tag,
)

from orchestrator.config.command import CommandSettings
from orchestrator.config.kind import Needs
from orchestrator.config.section import (
    Deferred,
    InputType,
    Name,
    Section,
    Text,
    Url,
    VariableName,
    resolve_import_path,
    resolve_path,
)
from orchestrator.config.traits import Trait
from orchestrator.redaction import looks_secret, mark_secret

DEFAULT_MAX_SERVERS = 16
"""A server in Python or Node takes about 100 MB."""


class ToolTable(BaseModel):
    """A tool's JSON schema, in the form of OpenAI, Anthropic or MCP."""

    model_config = ConfigDict(extra="allow", defer_build=True)
    __pydantic_extra__: dict[str, JsonValue]


def is_schema_file(source: object) -> bool:
    return isinstance(source, str) and source.lower().endswith(".json")


def is_function(source: object) -> bool:
    return isinstance(source, str) and not is_schema_file(source)


def _function_or_file(value: object) -> object:
    if not isinstance(value, str):
        return value
    if is_schema_file(value):
        return resolve_path(value, value)
    try:
        return resolve_import_path(value)
    except ValueError as error:
        raise ValueError(f"{error}, or name a .json file of schemas") from None


ToolSource = Annotated[
    Annotated[str, BeforeValidator(_function_or_file), Tag("<path>")]
    | Annotated[Deferred[ToolTable], Tag("<table>")],
    Discriminator(lambda value: "<table>" if isinstance(value, dict | ToolTable) else "<path>"),
    InputType.CODE,
]


class McpSettings(Section):
    """The keys that every MCP server has."""

    scope: Literal["run", "episode"] = "run"
    """With `run`, all episodes share one server, which should keep no state between calls. With
    `episode`, each has a process or a session of its own."""
    tools: Annotated[list[Text], Field(min_length=1)] | None = None
    """The names of the tools to offer the model. Default: all of the server's."""
    prefix: Name | None = None
    """It is put before the name of each tool, to tell those of two servers apart."""
    max_episodes: PositiveInt | None = None
    """The most concurrent episodes. Default: 16 if each starts a process, and otherwise only
    `rollout.concurrency` limits them."""
    start_timeout_s: Annotated[PositiveFloat, Trait.OPERATIONAL] = 30.0
    """How long the server may take to come up and list its tools."""

    @property
    def capacity(self) -> int | None:
        return self.max_episodes


class McpCommand(McpSettings, CommandSettings):
    """An MCP server that rlrun starts, outside any sandbox, and talks to over stdio."""

    @property
    def label(self) -> str:
        return f"the MCP server `{' '.join(self.command)}`"

    @property
    def capacity(self) -> int | None:
        return self.max_episodes or (DEFAULT_MAX_SERVERS if self.scope == "episode" else None)


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
        raise ValueError("is not the name of a header")
    return name


def _plain_headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if looks_secret(name):
            raise ValueError(
                f"`{name}` would be saved in the run folder; put it in a variable, and name that "
                "in `header_env` or `api_key_env`"
            )
        if not (value.isascii() and value.isprintable()) or value != value.strip():
            raise ValueError(f"`{name}` must be printable ASCII, with no space at either end")
    return headers


def _secret_variable(variable: str) -> str:
    mark_secret(variable)
    return variable


_HeaderName = Annotated[str, AfterValidator(_header_name)]


class McpUrl(McpSettings):
    """An MCP server that is reached over HTTP."""

    url: Url
    """Its endpoint, such as `http://localhost:8000/mcp`. One that ends in `/sse` is reached by the
    older transport of that name."""
    api_key_env: VariableName | None = None
    """The environment variable that holds its bearer token."""
    headers: Annotated[dict[_HeaderName, str], AfterValidator(_plain_headers)] = {}
    """Headers to send. They are saved with the config, so put no keys here."""
    header_env: dict[_HeaderName, Annotated[VariableName, AfterValidator(_secret_variable)]] = {}
    """Secret headers to send, each with the environment variable that holds its value."""

    @property
    def label(self) -> str:
        """It leaves out the user name and the query, which may be secret."""
        return "the MCP server at " + re.sub(r"(?<=//)[^/?#]*@|[?#].*", "", self.url)


def _with_one_transport(table: Any) -> Any:
    if isinstance(table, McpSettings):
        return table
    if not isinstance(table, dict):
        raise ValueError('must be a table, as in { command = ["python", "server.py"] }')
    if "command" in table and "url" in table:
        raise ValueError("has both `command` and `url`; remove one of them")
    if "args" in table:
        raise ValueError('has `args`; put them in `command`, as in ["python", "server.py"]')
    if "command" not in table and "url" not in table:
        raise ValueError("needs a `command` that starts the server, or its `url`")
    return table


def _transport_of(table: Any) -> str:
    has_url = "url" in table if isinstance(table, dict) else isinstance(table, McpUrl)
    return "<url>" if has_url else "<command>"


McpServer = Annotated[
    Annotated[Deferred[McpCommand], Tag("<command>")] | Annotated[Deferred[McpUrl], Tag("<url>")],
    Discriminator(_transport_of),
    BeforeValidator(_with_one_transport),
]


class ToolKeys(Protocol):
    """An environment or an evaluation set that may have tools."""

    @property
    def tools(self) -> list[ToolSource] | None: ...

    @property
    def call_tool(self) -> str | None: ...

    @property
    def mcp(self) -> list[McpServer] | None: ...


def runs_tools(table: ToolKeys) -> bool:
    """Whether the model may get a result of a call, and so another turn."""
    return bool(table.call_tool or table.mcp) or any(map(is_function, table.tools or ()))


def tool_needs(table: ToolKeys) -> Needs:
    """The inputs that `Needs.of` does not find: files of schemas, and those of servers."""
    sources = enumerate(table.tools or ())
    parts = [Needs(files={f"tools.{n}": str(each) for n, each in sources if is_schema_file(each)})]
    for number, server in enumerate(table.mcp or ()):
        if isinstance(server, McpCommand):
            parts += [Needs.of(server).under(f"mcp.{number}"), Needs(scripts=tuple(server.scripts))]
    return Needs.union(parts)
