"""Builds torchrun's command line, and reads from its output how the ranks exited."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.cluster.base import DeviceAssignment, Service
from orchestrator.runtime.child_processes import describe_exit, python_module

TORCHRUN_VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    # The ranks have a store of their own, since torchrun's would listen on every interface.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    # After a SIGTERM the ranks keep running until the driver has saved a checkpoint.
    "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(24 * 3600),
}
FAILED_RANK = re.compile(r"rank +: (\d+) \(local_rank: \d+\)\s+exitcode +: (-?\d+)")
REPORT_BYTES = 2**16


def torchrun_command(
    nodes: Sequence[DeviceAssignment], node: int, port: int, file: Path, *arguments: str
) -> list[str]:
    """Several nodes rendezvous at `port` on the first node. A single node uses `file` instead, and
    so opens no port."""
    address = nodes[0].host.address
    options = [f"--node-rank={node}", f"--master-addr={address}", f"--master-port={port}"]
    if len(nodes) == 1:
        options = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={file}"]
        options.append(f"--local-addr={address}")
    return python_module(
        "torch.distributed.run",
        f"--nnodes={len(nodes)}",
        f"--nproc-per-node={nodes[node].processes}",
        *options,
        "--max-restarts=0",
        f"--log-dir={os.devnull}",
        "--no-python",
        *python_module("orchestrator.training.ranks.main", *arguments),
    )


def rank_exits(service: Service) -> dict[int, str]:
    """Returns how each rank in torchrun's failure report exited, starting with the rank that failed
    first. It is empty if torchrun did not end with such a report."""
    if service.ending.cancelled() or service.ending.result() != describe_exit(1):
        return {}  # any report in the log is from an earlier launch
    with suppress(OSError), service.log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - REPORT_BYTES))
        report = file.read().decode(errors="replace").rpartition("ChildFailedError")[2]
        found = reversed(FAILED_RANK.findall(report))
        return {int(rank): describe_exit(int(code)) for rank, code in found}
    return {}
