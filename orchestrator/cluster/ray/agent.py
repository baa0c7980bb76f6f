"""The process that talks to Ray on a run's behalf. It ends when the run hangs up."""

import asyncio
import os
import socket
from typing import Any

import ray

from orchestrator.cluster.ray.actors import Actor, start_actor
from orchestrator.cluster.ray.fitting import Seated, Size
from orchestrator.cluster.ray.frames import Outcome, receive, send
from orchestrator.cluster.ray.reservation import Reservation
from orchestrator.errors import RunError

KNOCK_DEADLINE_S = 20.0
OBJECT_STORE_BYTES = 512 * 2**20  # only sandboxes' input and output pass through it


class Agent:
    """Its methods are the requests that a `Link` may make."""

    def __init__(self) -> None:
        self._reservation: Reservation | None = None
        self._actors: list[Actor] = []

    async def join(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        if port.isdecimal():  # Ray would try a closed port for minutes
            try:
                socket.create_connection((host.strip("[]"), int(port)), KNOCK_DEADLINE_S).close()
            except OSError as error:
                raise RunError(f"Nothing answers there: {error.strerror or error}") from None
        ray.init(address, log_to_driver=False)

    async def found(self, size: Size) -> None:
        ray.init(
            "local",
            num_cpus=size.cpus,
            num_gpus=size.gpus,
            resources={"TPU": 0},  # or it would ask Google's metadata server about any that it saw
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
        )

    async def nodes(self) -> list[Size]:
        return [_size(node) for node in ray.nodes() if node["Alive"]]

    async def reserve(self, bundles: list[Size]) -> None:
        self._reservation = Reservation(bundles)

    async def standing(self, seconds: float) -> str:
        assert self._reservation
        return await self._reservation.standing(seconds)

    async def seat(self) -> list[Seated]:
        assert self._reservation
        group, nodes = self._reservation.group, {node["NodeID"]: node for node in ray.nodes()}
        own = ray.get_runtime_context().get_node_id()
        seated = [
            Seated(
                f"Ray node {number + 1} ({nodes[node]['NodeManagerHostname']})",
                nodes[node]["NodeManagerAddress"],
                _size(nodes[node]),
                is_beside_driver=node == own,
            )
            for number, node in enumerate(self._reservation.node_ids())
        ]
        starts = (start_actor(group, number, each.name) for number, each in enumerate(seated))
        self._actors = await asyncio.gather(*starts)
        return seated

    async def call(self, node: int, request: bytes) -> bytes:
        return await self._actors[node].call(request)

    def leave(self) -> None:
        if self._reservation:
            self._reservation.release()


def _size(node: dict[str, Any]) -> Size:
    return Size(int(node["Resources"].get("CPU", 0)), int(node["Resources"].get("GPU", 0)))


async def _serve(channel: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)
    agent, tasks = Agent(), dict[int, asyncio.Task[None]]()

    async def answer(number: int, request: str, arguments: tuple[object, ...]) -> None:
        send(writer, (number, await Outcome.of(getattr(agent, request)(*arguments))))

    while message := await receive(reader):
        number, request, _ = message
        if request:
            tasks[number] = asyncio.create_task(answer(*message), name=str(number))
            tasks[number].add_done_callback(lambda task: tasks.pop(int(task.get_name())))
        elif number in tasks:
            tasks[number].cancel()
    agent.leave()
    os._exit(0)  # Ray's own shutdown takes seconds, and the undertaker ends a private cluster


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    asyncio.run(_serve(socket.socket(fileno=descriptor)))
