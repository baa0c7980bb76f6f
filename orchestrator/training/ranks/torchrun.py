"""torchrun's command line, and what its output says of a rank's end."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.cluster.base import DeviceAssignment, Service, python_module
from orchestrator.runtime.child_processes import describe_exit

VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    # The ranks have a store of their own, since torchrun's would listen on every interface.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    # After a SIGTERM they go on until the driver has saved through them.
    "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(24 * 3600),
}
FAILED_RANK = re.compile(r"rank +: (\d+) \(local_rank: \d+\)\s+exitcode +: (-?\d+)")
REPORT_BYTES = 2**16


def command(
    stations: Sequence[DeviceAssignment], node: int, port: int, file: Path, *arguments: str
) -> list[str]:
    """The nodes meet at `port`, on the first. A lone one uses `file`, and so opens no port."""
    address = stations[0].host.address
    meeting = [f"--node-rank={node}", f"--master-addr={address}", f"--master-port={port}"]
    if len(stations) == 1:
        meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={file}"]
        meeting.append(f"--local-addr={address}")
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


def rank_exits(service: Service) -> dict[int, str]:
    """Of the ranks in the report that torchrun has ended with, if it has. The one that
    failed first comes first."""
    if service.ending.cancelled() or service.ending.result() != describe_exit(1):
        return {}  # any report in its log is an earlier launch's
    with suppress(OSError), service.log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - REPORT_BYTES))
        report = file.read().decode(errors="replace").rpartition("ChildFailedError")[2]
        found = reversed(FAILED_RANK.findall(report))
        return {int(rank): describe_exit(int(code)) for rank, code in found}
    return {}
