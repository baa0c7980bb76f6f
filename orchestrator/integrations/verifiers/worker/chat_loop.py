"""verifiers' plain chat loop with MCP tools, run in the worker.

Its own `null` harness runs the same loop in a new process for each user's turn, and first has uv
download that process's libraries.
"""

from contextlib import AsyncExitStack
from functools import cache
from types import SimpleNamespace
from typing import Any

import httpx
import openai
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.null import NullHarness
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import ProgramResult

__all__ = ["ChatLoop"]


class ChatLoop(NullHarness):  # type: ignore[misc]
    async def setup(self, runtime: Any) -> None:
        pass

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> Any:
        program, (system, prompt) = _program(), self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        if isinstance(prompt, str):
            messages.append({"role": "user", "content": prompt})
        else:
            messages += map(message_to_wire, prompt or ())
        client = openai.AsyncOpenAI(
            base_url=endpoint, api_key=secret, max_retries=0, timeout=None, http_client=_http()
        )
        flags = SimpleNamespace(api_key=secret, tool_interception_url=tool_interception_url)
        flags.bash = flags.edit = flags.search = False
        timeout = self.config.tool_timeout
        wanted = {name: {"url": url, "timeout": timeout} for name, url in mcp_urls.items()}
        async with AsyncExitStack() as stack:
            tools, dispatch, servers = await program.connect_mcp({"mcpServers": wanted}, stack)
            model = program.Compactor(client, ctx.model, tools, enabled=False, threshold=None)
            try:
                await program.run_chat_loop(flags, model, messages, dispatch, servers, _http())
            except SystemExit as stop:  # its way to say that a connection broke
                raise ConnectionError("the connection to the model broke") from stop
        return ProgramResult(exit_code=0, stdout="", stderr="")


@cache
def _program() -> SimpleNamespace:
    """Its modules find each other's names only when they are joined into one script."""
    names: dict[str, Any] = {"__name__": "chat_program"}
    exec(CHAT_PROGRAM_SOURCE, names)
    return SimpleNamespace(**names)


@cache
def _http() -> Any:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.AsyncClient(timeout=None, limits=limits)
