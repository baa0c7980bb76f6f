"""A run's share of a Ray cluster: a bundle and an actor on each of its nodes."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

from orchestrator.cluster.ray.fitting import Demand, Seated, Size, usable_cores
from orchestrator.cluster.ray.host import RayHost
from orchestrator.cluster.ray.link import Link
from orchestrator.cluster.ray.node import Node
from orchestrator.cluster.ray.sandboxes import SpreadBackend, Worker
from orchestrator.cluster.ray.variables import forwarded
from orchestrator.config.placement import ComputeConfig, RayConfig
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import RunError
from orchestrator.processes.cleanup import clean_up
from orchestrator.processes.signals import run_async
from orchestrator.processes.tasks import map_concurrently
from orchestrator.sandbox.pool import build_backend
from orchestrator.sandbox.protocol import Backend

log = logging.getLogger(__name__)

ANSWER_DEADLINE_S = 60.0
SEATING_DEADLINE_S = 300.0
LOOK_EVERY_S = 2.0


class RayCluster:
    """At an address, or else private, on this machine and of that size."""

    def __init__(self, where: str | Size, demand: Demand, compute: ComputeConfig) -> None:
        self._where, self._demand, self._compute = where, demand, compute
        self._is_our_own = isinstance(where, Size) or compute.executor == "slurm"
        self._link: Link | None = None
        self._workers: list[Worker] = []
        self.hosts: Sequence[RayHost] = []

    async def start(self) -> None:
        link = self._link = await Link.open(self._where)
        bundles = self._demand.bundles(await link.ask_within(ANSWER_DEADLINE_S, "nodes"))
        await link.ask_within(ANSWER_DEADLINE_S, "reserve", bundles)
        await self._wait_for_room(link, bundles)
        seated: list[Seated] = await link.ask_within(SEATING_DEADLINE_S, "seat")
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
        self._workers = [Worker(host) for host in self.hosts]
        await map_concurrently(self._set_up, self.hosts, len(self.hosts))
        log.info("placed on %s", ", ".join(host.name for host in self.hosts))

    @property
    def sandbox_cores(self) -> list[int]:
        return [host.cores for host in self.hosts]

    def sandbox_backend(self, config: SandboxConfig, hidden: Sequence[Path]) -> Backend:
        if config.backend == "collimate":  # which has nodes of its own
            return build_backend(config, hidden)
        return SpreadBackend(self._workers, config, hidden)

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
            Node.set_up, host.address, forwarded() | home, Path.cwd(), self._compute.max_restarts
        )

    async def _wait_for_room(self, link: Link, bundles: list[Size]) -> None:
        """Time behind other trials of the run's own sweep does not count."""
        patience_s, waited_s, has_said = (self._compute.ray or RayConfig()).wait_s, 0.0, False
        wanted = f"{len(bundles)} x {max(bundles)}"
        while (
            now := await link.ask_within(ANSWER_DEADLINE_S, "standing", LOOK_EVERY_S)
        ) != "granted":
            # A node may have gone meanwhile.
            self._demand.bundles(await link.ask_within(ANSWER_DEADLINE_S, "nodes"))
            waited_s = 0 if now == "queued" else waited_s + LOOK_EVERY_S
            if not has_said:
                log.info("the Ray cluster is busy; waiting up to %g s for %s", patience_s, wanted)
                has_said = True
            if waited_s > patience_s:
                raise RunError(
                    f"the Ray cluster had no room for {wanted} within {patience_s:g} s; see what "
                    "holds it with `ray status`, or raise compute.ray.wait_s"
                )


def survey(address: str) -> list[Size]:
    """The nodes of the cluster there. Raises `InputError` if it can't be reached."""

    async def look() -> list[Size]:
        link = await Link.open(address)
        try:
            return list(await link.ask_within(ANSWER_DEADLINE_S, "nodes"))
        finally:
            await clean_up(link.close(), "the connection to Ray")

    return run_async(look())
