"""A rank's first call: it selects its device and joins the process group."""

import gc
import os
import socket
import sys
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

# One rank may download or write for hours. Whether it is stuck, the driver tells by its beats.
COLLECTIVE_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class Rendezvous:
    compute: ComputeConfig
    addresses: list[str]
    """Of each rank's node."""
    port: int
    """Of the first rank's store."""
    import_path: list[str]
    """The driver's, on which users' modules are found."""


def join_ranks(meeting: Rendezvous, make: Callable[[torch.device], State]) -> State:
    set_up_libraries()
    sys.path += [folder for folder in meeting.import_path if folder not in sys.path]
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    device = choose_device(meeting.compute)
    beat()
    if len(meeting.addresses) > 1:
        _form_group(meeting, int(os.environ["RANK"]), device)
    gc.freeze()  # or each collection would go through all that has been imported
    return make(device)


def _form_group(meeting: Rendezvous, rank: int, device: torch.device) -> None:
    # Left alone, gloo takes whatever the host's name resolves to, which may be out of the other
    # nodes' reach, or within everybody's.
    if interface := _interface_of(meeting.addresses[rank]):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    first, size = (meeting.addresses[0], meeting.port), len(meeting.addresses)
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
