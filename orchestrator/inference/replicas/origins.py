"""Where a replica's server comes from: the run starts it, or attaches to it."""

import asyncio
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.cluster.protocol import Station
from orchestrator.cluster.service import Service, ServiceEndedError
from orchestrator.errors import RunError
from orchestrator.inference.replicas.connection import Connection, Terms
from orchestrator.inference.vllm.client import VllmClient
from orchestrator.processes.clock import finishes
from orchestrator.processes.restarts import quoted_lines

POLL_S = 0.1
MIN_START_S = 600.0
PORT_TRIES = 3

MakeCommand = Callable[[str, int, str], tuple[Sequence[str], Mapping[str, str]]]
"""From an address, a port and a key, to a command line and its variables."""


@dataclass(frozen=True)
class Attached:
    url: str
    key: str = field(repr=False)
    title = "the sampling server"
    takes_hints = True
    """It may be `rlrun serve`, and vLLM passes over fields that it doesn't know."""

    async def connect(self, terms: Terms) -> Connection:
        client = terms.client(self.url, self.key, is_direct=False)
        try:
            await client.start()
        except BaseException:
            await client.close()
            raise
        return Connection(client, self.key, terms.patience_s)


@dataclass(frozen=True)
class Launched:
    name: str
    station: Station
    command: MakeCommand
    logs: Path
    takes_hints: bool = True

    @property
    def title(self) -> str:
        return f"{self.name} on {self.station.host.name}"

    async def connect(self, terms: Terms) -> Connection:
        for _ in range(PORT_TRIES - 1):
            try:
                return await self._launch(terms)
            except ServiceEndedError as error:
                if "address already in use" not in str(error).lower():
                    raise
        return await self._launch(terms)

    async def _launch(self, terms: Terms) -> Connection:
        address, key = self.station.host.address, secrets.token_hex(24)
        port = await self.station.host.free_port()
        command, variables = self.command(address, port, key)
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        async with AsyncExitStack() as undoing:
            service = await Service.start(self.name, self.station, command, variables, self.logs)
            undoing.push_async_callback(service.stop)
            client = terms.client(url, key, is_direct=True)
            undoing.push_async_callback(client.close)
            starting = asyncio.ensure_future(service.while_alive(_until_it_answers(client)))
            undoing.callback(starting.cancel)
            if not await finishes(starting, deadline_s := max(terms.patience_s, MIN_START_S)):
                raise RunError(
                    f"{service.name} did not answer within {deadline_s:g} s of its start. If that "
                    f"is only slow, raise compute.stall_timeout_s; see {service.log}. "
                    + quoted_lines(service.last_lines())
                )
            starting.result()
            undoing.pop_all()
        return Connection(client, key, terms.patience_s, service)


async def _until_it_answers(client: VllmClient) -> None:
    """With our key, which a server that has taken the port meanwhile refuses."""
    while True:
        with suppress(RunError):
            if await client.is_alive():
                return await client.start()
        await asyncio.sleep(POLL_S)
