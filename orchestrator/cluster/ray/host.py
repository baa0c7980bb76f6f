"""A node of the cluster, as the run's own process sees it."""

import asyncio
import itertools
import logging
import pickle
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from orchestrator.cluster.ray.frames import LostError
from orchestrator.cluster.ray.link import Link
from orchestrator.cluster.ray.node import Node
from orchestrator.processes.cleanup import clean_up

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

keys = itertools.count()
"""For what a `Node` keeps."""


class RayHost:
    def __init__(self, link: Link, number: int, name: str, address: str, cores: int) -> None:
        self.name, self.address, self.cores = name, address, cores
        self.gpus: list[str] = []
        self.loss = ""
        """Why it was lost, once it is."""
        self._link, self._number = link, number
        self._listening = asyncio.create_task(self._pass_on_warnings())

    async def call(
        self,
        function: Callable[Concatenate[Node, Arguments], Awaitable[Result]],
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> Result:
        """Runs it in the node's actor, which imports it by name."""
        if not self.loss:
            try:
                request = pickle.dumps((function, arguments))
                reply = await self._link.ask("call", self._number, request)
            except LostError as error:
                self.loss = self.loss or str(error)
            else:
                result: Result = pickle.loads(reply).result()
                return result
        raise LostError(f"{self.name} was lost: {self.loss}")

    async def free_port(self) -> int:
        return await self.call(Node.free_port)

    async def start(
        self, command: Sequence[str], variables: Mapping[str, str], log: Path
    ) -> "RayChild":
        key = next(keys)
        await self.call(Node.start_child, key, list(command), dict(variables), log)
        return RayChild(self, key)

    async def close(self) -> None:
        self._listening.cancel()
        with suppress(LostError):
            await self.call(Node.close)

    async def _pass_on_warnings(self) -> None:
        try:
            while True:
                log.warning("%s: %s", self.name, await self.call(Node.next_warning))
        except LostError as error:
            log.warning("%s", error)


class RayChild:
    def __init__(self, host: RayHost, key: int) -> None:
        self._host, self._key = host, key

    async def ended(self) -> str:
        try:
            return await self._host.call(Node.child_ended, self._key)
        except LostError:
            return f"ended when {self._host.name} was lost ({self._host.loss})"

    async def cpu_ticks(self) -> int:
        try:
            return await self._host.call(Node.child_cpu_ticks, self._key)
        except LostError:
            return 0

    async def stop(self) -> None:
        await clean_up(self._stop(), f"a process on {self._host.name}")

    async def _stop(self) -> None:
        with suppress(LostError):
            await self._host.call(Node.stop_child, self._key)
