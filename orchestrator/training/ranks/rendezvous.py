"""A rank's first call: it selects its device and joins the process group."""

import gc
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import psutil
import torch
from torch import distributed

from orchestrator.config.compute import ComputeConfig
from orchestrator.heartbeat import beat
from orchestrator.models.device import choose_device, set_up_libraries

State = TypeVar("State")

# One rank may download or write for hours. The driver detects a stall from its heartbeats.
COLLECTIVE_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class Rendezvous:
    compute: ComputeConfig
    addresses: list[str]
    """The address of each rank's node."""
    port: int
    """The port of the TCP store on rank 0."""


def join_ranks(rendezvous: Rendezvous, build: Callable[[torch.device], State]) -> State:
    set_up_libraries()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    device = choose_device(rendezvous.compute)
    beat()
    if len(rendezvous.addresses) > 1:
        _form_group(rendezvous, int(os.environ["RANK"]), device)
    gc.freeze()  # or each garbage collection would scan everything that has been imported
    return build(device)


def _form_group(rendezvous: Rendezvous, rank: int, device: torch.device) -> None:
    # By default gloo listens on whatever the host's name resolves to. That address may be
    # unreachable for the other nodes, or reachable for anyone.
    if interface := _interface_of(rendezvous.addresses[rank]):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    first, size = (rendezvous.addresses[0], rendezvous.port), len(rendezvous.addresses)
    listener = socket.create_server(first).detach() if rank == 0 else None
    store = distributed.TCPStore(  # type: ignore[attr-defined]
        *first, size, rank == 0, COLLECTIVE_TIMEOUT, master_listen_fd=listener
    )
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(
        backend, timeout=COLLECTIVE_TIMEOUT, world_size=size, rank=rank, store=store
    )


def _interface_of(address: str) -> str | None:
    number, interfaces = socket.gethostbyname(address), psutil.net_if_addrs()
    if number.startswith("127."):
        number = "127.0.0.1"
    return next(
        (name for name, own in interfaces.items() if number in [a.address for a in own]), None
    )
