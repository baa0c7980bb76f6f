"""The process that talks to Ray for a run. It exits when the driver closes the connection."""

import asyncio
import itertools
import json
import os
import shlex
import socket
import subprocess
import sys
import uuid
from functools import cache
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.cluster.ray import installation
from orchestrator.cluster.ray.connection import (
    CallResult,
    NodeLostError,
    receive_message,
    send_message,
)
from orchestrator.cluster.ray.env_vars import SWEEP_VARIABLE, python_path_env
from orchestrator.cluster.ray.node import NodeActor
from orchestrator.cluster.ray.sizing import NodeSize, PlacedNode
from orchestrator.errors import InputError, RunError
from orchestrator.runtime.child_processes import python_module
from orchestrator.sandbox.base import last_line

PING_INTERVAL_S = 1.0
PING_DEADLINE_S = 60.0
INSTALLATION_CHECK_DEADLINE_S = 120.0
MAX_CALLS = 100_000
SAME_SOFTWARE = f"every node needs the same software at {sys.executable}"

_our_installation = cache(installation.installed_software)

PORT_CHECK_DEADLINE_S = 20.0
OBJECT_STORE_BYTES = 512 * 2**20  # only sandboxes' input and output pass through it


class RayAgent:
    """Its methods are the requests that a `RayConnection` can make."""

    def __init__(self) -> None:
        self._reservation: _Reservation | None = None
        self._actors: list[_ActorClient] = []

    async def join(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        if port.isdecimal():  # Ray would keep trying a closed port for minutes
            try:
                socket.create_connection(
                    (host.strip("[]"), int(port)), PORT_CHECK_DEADLINE_S
                ).close()
            except OSError as error:
                raise RunError(f"Nothing answers there: {error.strerror or error}") from None
        ray.init(address, log_to_driver=False)

    async def start_cluster(self, size: NodeSize) -> None:
        ray.init(
            "local",
            num_cpus=size.cpus,
            num_gpus=size.gpus,
            resources={"TPU": 0},  # or it would ask Google's metadata server about any that it saw
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
        )

    async def nodes(self) -> list[NodeSize]:
        return [_size(node) for node in ray.nodes() if node["Alive"]]

    async def reserve(self, bundles: list[NodeSize]) -> None:
        self._reservation = _Reservation(bundles)

    async def reservation_state(self, seconds: float) -> str:
        assert self._reservation
        return await self._reservation.state(seconds)

    async def start_actors(self) -> list[PlacedNode]:
        assert self._reservation
        group, nodes = self._reservation.group, {node["NodeID"]: node for node in ray.nodes()}
        own = ray.get_runtime_context().get_node_id()
        placed = [
            PlacedNode(
                f"Ray node {number + 1} ({nodes[node]['NodeManagerHostname']})",
                nodes[node]["NodeManagerAddress"],
                _size(nodes[node]),
                has_driver=node == own,
            )
            for number, node in enumerate(self._reservation.node_ids())
        ]
        starts = (_start_actor(group, number, each.name) for number, each in enumerate(placed))
        self._actors = await asyncio.gather(*starts)
        return placed

    async def call(self, node: int, request: bytes) -> bytes:
        return await self._actors[node].call(request)

    def leave(self) -> None:
        if self._reservation:
            self._reservation.release()


def _size(node: dict[str, Any]) -> NodeSize:
    return NodeSize(int(node["Resources"].get("CPU", 0)), int(node["Resources"].get("GPU", 0)))


class _Reservation:
    """The run's placement group. Ray frees it when the agent dies."""

    def __init__(self, bundles: list[NodeSize]) -> None:
        self._name_prefix = f"rlrun-{os.environ.get(SWEEP_VARIABLE) or uuid.uuid4().hex}-"
        self.group = placement_group(
            [{"CPU": cpus} | ({"GPU": gpus} if gpus else {}) for cpus, gpus in bundles],
            strategy="STRICT_SPREAD",
            name=self._name_prefix + uuid.uuid4().hex[:8],
        )

    async def state(self, seconds: float) -> str:
        """Returns `granted` as soon as the group is placed. If `seconds` pass first, it returns
        `queued` if other trials of the same sweep hold resources, and otherwise `busy`."""
        if await asyncio.to_thread(self.group.wait, seconds):
            return "granted"
        held = (each for each in placement_group_table().values() if each["state"] == "CREATED")
        return (
            "queued" if any(each["name"].startswith(self._name_prefix) for each in held) else "busy"
        )

    def node_ids(self) -> list[str]:
        nodes = placement_group_table(self.group)["bundles_to_node_id"]
        return [nodes[number] for number in sorted(nodes)]

    def release(self) -> None:
        remove_placement_group(self.group)


class _ActorClient:
    """Calls the actor of one node, and notices when it is lost."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._numbers = itertools.count()
        self._pinging = asyncio.create_task(self._ping())

    async def call(self, request: bytes) -> bytes:
        if self._pinging.done():
            raise NodeLostError(self._pinging.result())
        number = next(self._numbers)
        reply = asyncio.ensure_future(self._handle.call.remote(number, request))
        try:
            await asyncio.wait([reply, self._pinging], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._handle.cancel.remote(number)
            raise
        if not reply.done():
            raise NodeLostError(self._pinging.result())
        try:
            return bytes(reply.result())
        except RayError as error:
            ray.kill(self._handle)  # an actor that was only unreachable must not keep running
            raise NodeLostError(_cause(error)) from None

    async def _ping(self) -> str:
        """Returns why the actor was lost. Ray notices a dead node, but not a frozen actor."""
        try:
            while True:
                await asyncio.wait_for(self._handle.ping.remote(), PING_DEADLINE_S)
                await asyncio.sleep(PING_INTERVAL_S)
        except (TimeoutError, RayError) as error:
            ray.kill(self._handle)
            return _cause(error)


async def _start_actor(group: Any, number: int, name: str) -> _ActorClient:
    """Starts it under the run's own interpreter, which need not be the one that started Ray."""
    strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=number)
    await _check_installation(strategy, name)
    actor_class: Any = ray.remote(NodeActor)
    handle = actor_class.options(
        num_cpus=0,
        num_gpus=group.bundle_specs[number].get("GPU", 0),
        max_concurrency=MAX_CALLS,
        scheduling_strategy=strategy,
        runtime_env={"py_executable": shlex.quote(sys.executable), "env_vars": python_path_env()},
    ).remote()
    try:
        await handle.ping.remote()
    except RayError as error:
        raise InputError(f"{name} could not start rlrun's actor: {_cause(error)}") from None
    return _ActorClient(handle)


async def _check_installation(strategy: PlacementGroupSchedulingStrategy, name: str) -> None:
    command, variables = python_module(installation.__name__), python_path_env()

    def report_software() -> tuple[int, bytes]:
        """It is nested so that Ray pickles its code, since the node may lack rlrun."""
        try:
            done = subprocess.run(
                command,
                env=os.environ | variables,
                capture_output=True,
                timeout=INSTALLATION_CHECK_DEADLINE_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return 1, str(error).encode()
        return done.returncode, done.stderr if done.returncode else done.stdout

    task: Any = ray.remote(report_software)
    try:
        code, output = await task.options(num_cpus=0, scheduling_strategy=strategy).remote()
    except RayError as error:
        raise NodeLostError(f"{name} was lost: {_cause(error)}") from None
    if code:
        raise InputError(f"{name} cannot run rlrun ({last_line(output)}); {SAME_SOFTWARE}")
    theirs = json.loads(output.splitlines()[-1])
    if differences := ", ".join(installation.software_differences(theirs, _our_installation())):
        raise InputError(f"on {name}, {differences}; {SAME_SOFTWARE}")


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"it did not answer for {PING_DEADLINE_S:g} s"
    if isinstance(error, ActorUnavailableError):
        return "the connection to its actor broke"
    return last_line(str(error).encode()).strip()[:300]


async def _serve(channel: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)
    agent, tasks = RayAgent(), dict[int, asyncio.Task[None]]()

    async def answer(number: int, request: str, arguments: tuple[object, ...]) -> None:
        send_message(writer, (number, await CallResult.of(getattr(agent, request)(*arguments))))

    while message := await receive_message(reader):
        number, request, _ = message
        if request:
            tasks[number] = asyncio.create_task(answer(*message), name=str(number))
            tasks[number].add_done_callback(lambda task: tasks.pop(int(task.get_name())))
        elif number in tasks:
            tasks[number].cancel()
    agent.leave()
    os._exit(0)  # Ray's own shutdown takes seconds, and the reaper ends a private cluster


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    asyncio.run(_serve(socket.socket(fileno=descriptor)))
