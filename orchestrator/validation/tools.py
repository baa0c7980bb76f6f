"""Checks the tools and MCP servers of environments and evaluation sets. It starts none of them."""

import os
from collections.abc import Iterator

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.environment import PromptedConfig
from orchestrator.config.issues import Issue
from orchestrator.config.tools import McpCommand, ToolKeys, ToolTable, is_function
from orchestrator.errors import InputError


def _tables(context: CheckContext) -> Iterator[tuple[str, ToolKeys]]:
    for number, environment in enumerate(context.settings.environment):
        if isinstance(environment, PromptedConfig):
            yield f"environment.{number}", environment
    for number, named in enumerate(context.settings.evaluation.sets):
        yield f"evaluation.sets.{number}", named


def check_repeats(context: CheckContext) -> Iterator[Issue]:
    for key, table in _tables(context):
        for name, listed in (("tools", table.tools or []), ("mcp", table.mcp or [])):
            for index in (index for index, each in enumerate(listed) if each in listed[:index]):
                message = "is listed twice; remove one"
                yield context.warning(f"{key}.{name}.{index}", message, blocks_launch=True)


@requires(Access.FILES)
def check_schemas(context: CheckContext) -> Iterator[Issue]:
    for key, table in _tables(context):
        names: list[str] = []
        for index, source in enumerate(sources := table.tools or []):
            if is_function(source) or source in sources[:index]:
                continue
            # A missing file is reported along with the run's other inputs.
            if isinstance(source, ToolTable) or os.path.isfile(source):  # noqa: PTH113
                from orchestrator.data.tools import configured_schemas, require_distinct, tool_name

                try:
                    own = list(map(tool_name, configured_schemas(source)))
                    require_distinct(names + own)
                    names += own
                except InputError as error:
                    yield context.error(f"{key}.tools.{index}", str(error))


@requires(Access.FILES)
def check_server_files(context: CheckContext) -> Iterator[Issue]:
    for key, table in _tables(context):
        for index, server in enumerate(table.mcp or ()):
            for own, message in server.command_issues() if isinstance(server, McpCommand) else ():
                yield context.error(f"{key}.mcp.{index}{own}", message, f"{key}.mcp.{index}.cwd")


STAGE_CHECKS = (check_repeats, check_schemas, check_server_files)
