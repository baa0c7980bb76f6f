"""torchrun's command line, and what its output says of a rank's end."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from orchestrator.cluster.protocol import Station
from orchestrator.cluster.service import Service, python_module
from orchestrator.processes.restarts import how_it_ended

VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    # The ranks have a store of their own, since torchrun's would listen on every interface.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    # After a SIGTERM they go on until the driver has saved through them.
    "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(24 * 3600),
}
FAILED_RANK = re.compile(r"rank +: (\d+) \(local_rank: \d+\)\s+exitcode +: (-?\d+)")
REPORT_BYTES = 2**16


def command(stations: Sequence[Station], node: int, port: int, *arguments: str) -> list[str]:
    """`port` is where the nodes meet, on the first."""
    address = stations[0].host.address
    meeting = (
        ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--local-addr={address}"]
        if len(stations) == 1
        else [f"--node-rank={node}", f"--master-addr={address}", f"--master-port={port}"]
    )
    return python_module(
        "torch.distributed.run",
        f"--nnodes={len(stations)}",
        f"--nproc-per-node={stations[node].processes}",
        *meeting,
        "--max-restarts=0",
        f"--log-dir={os.devnull}",
        "--no-python",
        *python_module("orchestrator.training.ranks.main", *arguments),
    )


def endings(service: Service) -> dict[int, str]:
    """Of the ranks in the report that torchrun has ended with, if it has."""
    if service.ending.cancelled() or service.ending.result() != how_it_ended(1):
        return {}  # any report in its log is an earlier launch's
    with suppress(OSError), service.log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - REPORT_BYTES))
        report = file.read().decode(errors="replace").rpartition("ChildFailedError")[2]
        return {int(rank): how_it_ended(int(code)) for rank, code in FAILED_RANK.findall(report)}
    return {}
