"""A run's share of a Ray cluster, as the driver sees it: its hosts and their sandboxes."""

import asyncio
import itertools
import logging
import pickle
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from orchestrator.cluster.ray.connection import NodeLostError, RayConnection
from orchestrator.cluster.ray.env_vars import forwarded_env
from orchestrator.cluster.ray.node import Node
from orchestrator.cluster.ray.sizing import NodeSize, PlacedNode, ResourceRequest, usable_cores
from orchestrator.config.compute import ComputeConfig, RayConfig
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError, RunError
from orchestrator.heartbeat import expected_wait
from orchestrator.runtime.concurrency import clean_up, map_concurrently
from orchestrator.runtime.signals import run_async
from orchestrator.sandbox.base import CommandResult, Sandbox, SandboxBackend, SandboxError
from orchestrator.sandbox.local.guest.settings import MAX_STRETCH
from orchestrator.sandbox.pool import build_sandbox_backend

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_keys = itertools.count()
"""For what a `Node` keeps."""


class RayHost:
    def __init__(
        self, link: RayConnection, number: int, name: str, address: str, cores: int
    ) -> None:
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
            except NodeLostError as error:
                self.loss = self.loss or str(error)
            else:
                result: Result = pickle.loads(reply).result()
                return result
        raise NodeLostError(f"{self.name} was lost: {self.loss}")

    async def free_port(self) -> int:
        return await self.call(Node.free_port)

    async def start(
        self, command: Sequence[str], variables: Mapping[str, str], log: Path
    ) -> "RayProcess":
        key = next(_keys)
        await self.call(Node.start_child, key, list(command), dict(variables), log)
        return RayProcess(self, key)

    async def close(self) -> None:
        self._listening.cancel()
        with suppress(NodeLostError):
            await self.call(Node.close)

    async def _pass_on_warnings(self) -> None:
        try:
            while True:
                log.warning("%s: %s", self.name, await self.call(Node.next_warning))
        except NodeLostError as error:
            log.warning("%s", error)


class RayProcess:
    def __init__(self, host: RayHost, key: int) -> None:
        self._host, self._key = host, key

    async def ended(self) -> str:
        try:
            return await self._host.call(Node.child_ended, self._key)
        except NodeLostError:
            return f"ended when {self._host.name} was lost ({self._host.loss})"

    async def cpu_seconds(self) -> float:
        try:
            return await self._host.call(Node.child_cpu_seconds, self._key)
        except NodeLostError:
            return 0

    async def stop(self) -> None:
        await clean_up(self._stop(), f"a process on {self._host.name}")

    async def _stop(self) -> None:
        with suppress(NodeLostError):
            await self._host.call(Node.stop_child, self._key)


# The node's back end keeps the command's deadline, and may stretch it on a busy machine.
EXEC_GRACE_S = 60.0


@dataclass
class SandboxHost:
    host: RayHost
    open_now: int = 0
    opened: int = 0

    @property
    def load(self) -> tuple[float, int]:
        return self.open_now / self.host.cores, self.opened


class RaySandboxBackend:
    def __init__(
        self, workers: Sequence[SandboxHost], config: SandboxConfig, hidden: Sequence[Path]
    ) -> None:
        self._workers, self._config, self._hidden = workers, config, list(hidden)
        self._key = next(_keys)
        self.caveats: list[str] = []

    async def start(self) -> None:
        await map_concurrently(self._start_on, self._hosts_left(), len(self._workers))

    async def open(self) -> Sandbox:
        if not self._hosts_left():
            host = self._workers[0].host
            raise RunError(f"no node is left for sandboxes; {host.name} was lost: {host.loss}")
        worker = min(self._workers, key=lambda each: (bool(each.host.loss), each.load))
        sandbox = RaySandbox(worker)
        try:
            await worker.host.call(Node.open_sandbox, sandbox.key, self._key)
        except BaseException as error:
            sandbox.release()
            if isinstance(error, NodeLostError):
                raise SandboxError("lost", str(error)) from None
            raise
        return sandbox

    async def close(self) -> None:
        await asyncio.gather(*map(self._close_on, self._hosts_left()))

    def _hosts_left(self) -> list[RayHost]:
        return [worker.host for worker in self._workers if not worker.host.loss]

    async def _start_on(self, host: RayHost) -> None:
        try:
            caveats = await host.call(Node.start_backend, self._key, self._config, self._hidden)
        except InputError as error:
            raise InputError(f"on {host.name}, {error}") from None
        self.caveats += caveats

    async def _close_on(self, host: RayHost) -> None:
        with suppress(NodeLostError):
            await host.call(Node.close_backend, self._key)


class RaySandbox(Sandbox):
    def __init__(self, worker: SandboxHost) -> None:
        self.key, self._worker, self._is_open = next(_keys), worker, True
        worker.open_now += 1
        worker.opened += 1

    async def exec(
        self, command: Sequence[str], timeout_s: float, stdin: bytes = b""
    ) -> CommandResult:
        try:
            with expected_wait(MAX_STRETCH * timeout_s + EXEC_GRACE_S):
                return await self._worker.host.call(Node.exec, self.key, command, timeout_s, stdin)
        except NodeLostError as error:
            raise SandboxError("lost", str(error)) from None

    async def close(self) -> None:
        try:
            with suppress(NodeLostError):
                await self._worker.host.call(Node.close_sandbox, self.key)
        finally:
            self.release()

    def release(self) -> None:
        self._worker.open_now -= self._is_open
        self._is_open = False


ANSWER_DEADLINE_S = 60.0
ACTOR_START_DEADLINE_S = 300.0
RESERVATION_POLL_S = 2.0


class RayCluster:
    """At an address, or else private, on this machine and of that size."""

    def __init__(
        self, where: str | NodeSize, demand: ResourceRequest, compute: ComputeConfig
    ) -> None:
        self._where, self._demand, self._compute = where, demand, compute
        self._is_our_own = isinstance(where, NodeSize) or compute.executor == "slurm"
        self._link: RayConnection | None = None
        self._workers: list[SandboxHost] = []
        self.hosts: Sequence[RayHost] = []

    async def start(self) -> None:
        link = self._link = await RayConnection.open(self._where)
        bundles = self._demand.bundles(await link.ask_within(ANSWER_DEADLINE_S, "nodes"))
        await link.ask_within(ANSWER_DEADLINE_S, "reserve", bundles)
        await self._wait_for_room(link, bundles)
        seated: list[PlacedNode] = await link.ask_within(ACTOR_START_DEADLINE_S, "seat")
        is_one_machine = all(each.is_beside_driver for each in seated)
        self.hosts = [
            RayHost(
                link,
                number,
                each.name,
                "127.0.0.1" if is_one_machine else each.address,
                each.size.cpus if self._is_our_own else usable_cores(bundles[number], each.size),
            )
            for number, each in enumerate(seated)
        ]
        self._workers = [SandboxHost(host) for host in self.hosts]
        await map_concurrently(self._set_up, self.hosts, len(self.hosts))
        log.info("placed on %s", ", ".join(host.name for host in self.hosts))

    @property
    def sandbox_cores(self) -> list[int]:
        return [host.cores for host in self.hosts]

    def sandbox_backend(self, config: SandboxConfig, hidden: Sequence[Path]) -> SandboxBackend:
        if config.backend == "collimate":  # which has nodes of its own
            return build_sandbox_backend(config, hidden)
        return RaySandboxBackend(self._workers, config, hidden)

    async def close(self) -> None:
        link, self._link = self._link, None
        if link:
            try:
                await clean_up(self._close_hosts(), "a Ray node")
            finally:
                await clean_up(link.close(), "the connection to Ray")

    async def _close_hosts(self) -> None:
        await asyncio.gather(*(host.close() for host in self.hosts))

    async def _set_up(self, host: RayHost) -> None:
        home = {"HOME": str(Path.home())} if self._is_our_own else {}
        host.gpus = await host.call(
            Node.set_up,
            host.address,
            forwarded_env() | home,
            Path.cwd(),
            self._compute.max_restarts,
        )

    async def _wait_for_room(self, link: RayConnection, bundles: list[NodeSize]) -> None:
        """Time behind other trials of the run's own sweep does not count."""
        patience_s, waited_s, has_said = (self._compute.ray or RayConfig()).wait_s, 0.0, False
        wanted = f"{len(bundles)} x {max(bundles)}"
        while (
            now := await link.ask_within(ANSWER_DEADLINE_S, "standing", RESERVATION_POLL_S)
        ) != "granted":
            # A node may have gone meanwhile.
            self._demand.bundles(await link.ask_within(ANSWER_DEADLINE_S, "nodes"))
            waited_s = 0 if now == "queued" else waited_s + RESERVATION_POLL_S
            if not has_said:
                log.info("the Ray cluster is busy; waiting up to %g s for %s", patience_s, wanted)
                has_said = True
            if waited_s > patience_s:
                raise RunError(
                    f"the Ray cluster had no room for {wanted} within {patience_s:g} s; see what "
                    "holds it with `ray status`, or raise compute.ray.wait_s"
                )


def list_ray_nodes(address: str) -> list[NodeSize]:
    """The nodes of the cluster there. Raises `InputError` if it can't be reached."""

    async def look() -> list[NodeSize]:
        link = await RayConnection.open(address)
        try:
            return list(await link.ask_within(ANSWER_DEADLINE_S, "nodes"))
        finally:
            await clean_up(link.close(), "the connection to Ray")

    return run_async(look())
