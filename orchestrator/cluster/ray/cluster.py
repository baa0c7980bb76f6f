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
from orchestrator.sandbox.spec import SandboxSpec

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_keys = itertools.count()
"""The ids under which a `Node` keeps its processes, backends and sandboxes."""

# The node's backend enforces the command's timeout, and may stretch it on a busy machine.
EXEC_GRACE_S = 60.0

ANSWER_DEADLINE_S = 60.0
ACTOR_START_DEADLINE_S = 300.0
RESERVATION_POLL_S = 2.0


class RayHost:
    """A node of the cluster. Its methods run in that node's actor."""

    def __init__(
        self, connection: RayConnection, number: int, name: str, address: str, cores: int
    ) -> None:
        self.name, self.address, self.cores = name, address, cores
        self.gpus: list[str] = []
        self.lost_because = ""
        """Why the node was lost. It is empty until then."""
        self._connection, self._number = connection, number
        self._warnings_task = asyncio.create_task(self._forward_warnings())

    async def call(
        self,
        function: Callable[Concatenate[Node, Arguments], Awaitable[Result]],
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> Result:
        """Runs a method of `Node` in the node's actor, which imports it by name."""
        if not self.lost_because:
            try:
                request = pickle.dumps((function, arguments))
                reply = await self._connection.ask("call", self._number, request)
            except NodeLostError as error:
                self.lost_because = self.lost_because or str(error)
            else:
                result: Result = pickle.loads(reply).result()
                return result
        raise NodeLostError(f"{self.name} was lost: {self.lost_because}")

    async def free_port(self) -> int:
        return await self.call(Node.free_port)

    async def start(
        self, command: Sequence[str], variables: Mapping[str, str], log: Path
    ) -> "RayProcess":
        key = next(_keys)
        await self.call(Node.start_child, key, list(command), dict(variables), log)
        return RayProcess(self, key)

    async def close(self) -> None:
        self._warnings_task.cancel()
        with suppress(NodeLostError):
            await self.call(Node.close)

    async def _forward_warnings(self) -> None:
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
            return f"ended when {self._host.name} was lost ({self._host.lost_because})"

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


@dataclass
class SandboxHost:
    host: RayHost
    open_now: int = 0
    opened: int = 0

    @property
    def load(self) -> tuple[float, int]:
        return self.open_now / self.host.cores, self.opened


class RaySandboxBackend:
    """Spreads sandboxes over the run's nodes, each of which has a backend of its own."""

    def __init__(
        self,
        sandbox_hosts: Sequence[SandboxHost],
        config: SandboxConfig,
        hidden: Sequence[Path],
        spec: SandboxSpec,
    ) -> None:
        self._sandbox_hosts, self._config, self._hidden = sandbox_hosts, config, list(hidden)
        self._spec, self._key = spec, next(_keys)
        self.caveats: list[str] = []

    async def build(self) -> None:
        await map_concurrently(self._build_on, self._hosts_left(), len(self._sandbox_hosts))

    async def start(self) -> None:
        await map_concurrently(self._start_on, self._hosts_left(), len(self._sandbox_hosts))

    async def open(self) -> Sandbox:
        if not self._hosts_left():
            host = self._sandbox_hosts[0].host
            raise RunError(
                f"no node is left for sandboxes; {host.name} was lost: {host.lost_because}"
            )
        sandbox_host = min(
            self._sandbox_hosts, key=lambda each: (bool(each.host.lost_because), each.load)
        )
        sandbox = RaySandbox(sandbox_host)
        try:
            await sandbox_host.host.call(Node.open_sandbox, sandbox.key, self._key)
        except BaseException as error:
            sandbox.release()
            if isinstance(error, NodeLostError):
                raise SandboxError("lost", str(error)) from None
            raise
        return sandbox

    async def close(self) -> None:
        await asyncio.gather(*map(self._close_on, self._hosts_left()))

    def _hosts_left(self) -> list[RayHost]:
        return [
            sandbox_host.host
            for sandbox_host in self._sandbox_hosts
            if not sandbox_host.host.lost_because
        ]

    async def _build_on(self, host: RayHost) -> None:
        try:
            await host.call(Node.build_backend, self._key, self._config, self._hidden, self._spec)
        except InputError as error:
            raise InputError(f"on {host.name}, {error}") from None

    async def _start_on(self, host: RayHost) -> None:
        try:
            caveats = await host.call(Node.start_backend, self._key)
        except InputError as error:
            raise InputError(f"on {host.name}, {error}") from None
        self.caveats += caveats

    async def _close_on(self, host: RayHost) -> None:
        with suppress(NodeLostError):
            await host.call(Node.close_backend, self._key)


class RaySandbox(Sandbox):
    def __init__(self, sandbox_host: SandboxHost) -> None:
        self.key, self._sandbox_host, self._is_open = next(_keys), sandbox_host, True
        sandbox_host.open_now += 1
        sandbox_host.opened += 1

    async def exec(
        self, command: Sequence[str], timeout_s: float, stdin: bytes = b""
    ) -> CommandResult:
        try:
            with expected_wait(MAX_STRETCH * timeout_s + EXEC_GRACE_S):
                return await self._sandbox_host.host.call(
                    Node.exec, self.key, command, timeout_s, stdin
                )
        except NodeLostError as error:
            raise SandboxError("lost", str(error)) from None

    async def switch(self, user: str | None, has_network: bool) -> None:
        try:
            await self._sandbox_host.host.call(Node.switch, self.key, user, has_network)
        except NodeLostError as error:
            raise SandboxError("lost", str(error)) from None

    async def close(self) -> None:
        try:
            with suppress(NodeLostError):
                await self._sandbox_host.host.call(Node.close_sandbox, self.key)
        finally:
            self.release()

    def release(self) -> None:
        self._sandbox_host.open_now -= self._is_open
        self._is_open = False


class RayCluster:
    """A bundle and an actor on each of the run's nodes. `where` is the address of a cluster to
    join, or the size of a private one to start on this machine."""

    def __init__(
        self, where: str | NodeSize, request: ResourceRequest, compute: ComputeConfig
    ) -> None:
        self._where, self._request, self._compute = where, request, compute
        self._is_dedicated = isinstance(where, NodeSize) or compute.executor == "slurm"
        self._connection: RayConnection | None = None
        self._sandbox_hosts: list[SandboxHost] = []
        self.hosts: Sequence[RayHost] = []

    async def start(self) -> None:
        connection = self._connection = await RayConnection.open(self._where)
        bundles = self._request.bundles(await connection.ask_within(ANSWER_DEADLINE_S, "nodes"))
        await connection.ask_within(ANSWER_DEADLINE_S, "reserve", bundles)
        await self._wait_for_reservation(connection, bundles)
        placed: list[PlacedNode] = await connection.ask_within(
            ACTOR_START_DEADLINE_S, "start_actors"
        )
        is_one_machine = all(each.has_driver for each in placed)
        self.hosts = [
            RayHost(
                connection,
                number,
                each.name,
                "127.0.0.1" if is_one_machine else each.address,
                each.size.cpus if self._is_dedicated else usable_cores(bundles[number], each.size),
            )
            for number, each in enumerate(placed)
        ]
        self._sandbox_hosts = [SandboxHost(host) for host in self.hosts]
        await map_concurrently(self._set_up, self.hosts, len(self.hosts))
        log.info("placed on %s", ", ".join(host.name for host in self.hosts))

    @property
    def sandbox_cores(self) -> list[int]:
        return [host.cores for host in self.hosts]

    def sandbox_backend(
        self, config: SandboxConfig, hidden: Sequence[Path], spec: SandboxSpec
    ) -> SandboxBackend:
        if config.backend in ("collimate", "prime"):  # its sandboxes run elsewhere
            return build_sandbox_backend(config, hidden, spec)
        return RaySandboxBackend(self._sandbox_hosts, config, hidden, spec)

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            try:
                await clean_up(self._close_hosts(), "a Ray node")
            finally:
                await clean_up(connection.close(), "the connection to Ray")

    async def _close_hosts(self) -> None:
        await asyncio.gather(*(host.close() for host in self.hosts))

    async def _set_up(self, host: RayHost) -> None:
        home = {"HOME": str(Path.home())} if self._is_dedicated else {}
        host.gpus = await host.call(
            Node.set_up,
            host.address,
            forwarded_env() | home,
            Path.cwd(),
            self._compute.max_restarts,
        )

    async def _wait_for_reservation(
        self, connection: RayConnection, bundles: list[NodeSize]
    ) -> None:
        """Time spent behind other trials of the same sweep does not count against the limit."""
        wait_s, waited_s, has_logged = (self._compute.ray or RayConfig()).wait_s, 0.0, False
        wanted = f"{len(bundles)} x {max(bundles)}"
        while (
            now := await connection.ask_within(
                ANSWER_DEADLINE_S, "reservation_state", RESERVATION_POLL_S
            )
        ) != "granted":
            # A node may have gone meanwhile.
            self._request.bundles(await connection.ask_within(ANSWER_DEADLINE_S, "nodes"))
            waited_s = 0 if now == "queued" else waited_s + RESERVATION_POLL_S
            if not has_logged:
                log.info("the Ray cluster is busy; waiting up to %g s for %s", wait_s, wanted)
                has_logged = True
            if waited_s > wait_s:
                raise RunError(
                    f"the Ray cluster had no room for {wanted} within {wait_s:g} s; see what "
                    "holds it with `ray status`, or raise compute.ray.wait_s"
                )


def list_ray_nodes(address: str) -> list[NodeSize]:
    """The nodes of the cluster at `address`. Raises `InputError` if it cannot be reached."""

    async def ask() -> list[NodeSize]:
        connection = await RayConnection.open(address)
        try:
            return list(await connection.ask_within(ANSWER_DEADLINE_S, "nodes"))
        finally:
            await clean_up(connection.close(), "the connection to Ray")

    return run_async(ask())
