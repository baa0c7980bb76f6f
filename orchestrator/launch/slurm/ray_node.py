"""A program that a batch script runs to start Ray on its nodes. Its subcommands are `address`,
`start` and `wait`."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from orchestrator.cluster.ray.cluster import list_ray_nodes
from orchestrator.cluster.ray.env_vars import ON_LOOPBACK, env_for_joining, env_for_starting
from orchestrator.cluster.ray.installation import require_ray
from orchestrator.errors import InputError, RunError
from orchestrator.runtime.child_processes import python_module
from orchestrator.runtime.hardware import usable_cpu_count
from orchestrator.runtime.reaper import fresh_marks, is_running, kill_marked, mark_process
from orchestrator.slurm_client import run_slurm_command

START_DEADLINE_S = 180.0
POLL_S = 0.2
OPTIONS = (
    "--block", "--disable-usage-stats", '--resources={"TPU": 0}', f"--object-store-memory={2**28}",
    "--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0",
)  # fmt: skip
HEAD_OPTIONS = ("--head", "--include-dashboard=false")


def print_address() -> None:
    require_ray()
    print(f"{_own_address()}:{_free_port()}")


def wait_for_nodes(srun: str) -> None:
    """Waits until every node has joined Ray. It fails early if the process `srun` exits, which that
    does as soon as one node fails."""
    wanted = int(os.environ["SLURM_JOB_NUM_NODES"])

    def end_with_srun() -> None:
        while is_running(int(srun)):
            time.sleep(POLL_S)
        os._exit(1)  # an attempt to join would wait for minutes

    def have_joined() -> bool:
        with suppress(InputError, RunError):
            return _head_answers() and len(list_ray_nodes(os.environ["RAY_ADDRESS"])) >= wanted
        return False

    threading.Thread(target=end_with_srun, daemon=True).start()
    _wait_until(have_joined, "not all nodes have joined Ray")


def start(head: str) -> None:
    """Runs Ray on this node until the job ends. It picks free ports, since other jobs may share the
    node."""
    address = os.environ["RAY_ADDRESS"]
    port = address.rpartition(":")[2]
    # The path must be short, since it holds sockets, and Ray needs it to be the same on all nodes.
    scratch = Path(f"/tmp/rlrun-{os.environ['SLURM_JOB_ID']}-{port}")
    cpus = min(usable_cpu_count(), int(os.environ.get("SLURM_CPUS_ON_NODE") or usable_cpu_count()))
    options = [*OPTIONS, f"--node-ip-address={_own_address()}", f"--num-cpus={cpus}"]
    if os.environ["SLURMD_NODENAME"] == head:
        options += [*HEAD_OPTIONS, f"--port={port}", f"--temp-dir={scratch}"]
        if find_spec("grpc"):  # Ray then starts a client server, by default on a fixed port
            options.append(f"--ray-client-server-port={_free_port()}")
    else:
        _wait_until(_head_answers, f"Ray's head has not answered at {address}")
        options.append(f"--address={address}")
    claim_folder(scratch)
    own = {
        name: value for name, value in env_for_starting(scratch).items() if name not in ON_LOOPBACK
    }
    del os.environ["RAY_ADDRESS"]
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    mark_process(marks := fresh_marks())
    try:
        ray = python_module("ray.scripts.scripts", "start", *options)
        sys.exit(subprocess.run(ray, env=os.environ | own | env_for_joining(address)).returncode)
    finally:
        kill_marked(marks)  # Ray would take longer to end than SLURM waits
        shutil.rmtree(scratch, ignore_errors=True)


def claim_folder(folder: Path) -> None:
    """Creates the folder that Ray uses as its home, and checks its owner, since its name can be
    guessed. Several nodes may share it."""
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise RunError(f"{folder} is another user's; submit the run again with `rlrun resume`")


def _head_answers() -> bool:
    host, _, port = os.environ["RAY_ADDRESS"].rpartition(":")
    with suppress(OSError), socket.create_connection((host, int(port)), timeout=5):
        return True
    return False


def _wait_until(condition: Callable[[], bool], otherwise: str) -> None:
    deadline = time.monotonic() + START_DEADLINE_S
    while not condition():
        if time.monotonic() > deadline:
            raise RunError(f"{otherwise} within {START_DEADLINE_S:g} s")
        time.sleep(POLL_S)


def _free_port() -> int:
    with socket.create_server((_own_address(), 0)) as probe:
        return int(probe.getsockname()[1])


def _own_address() -> str:
    """The address at which SLURM reaches this node."""
    node = os.environ["SLURMD_NODENAME"]
    names = run_slurm_command(
        "sinfo", "--noheader", "--all", "--Node", f"--nodes={node}", "--format=%o"
    )
    return socket.gethostbyname([*names.split(), node][0])


if __name__ == "__main__":
    step, *arguments = sys.argv[1:]
    try:
        if step == "address":
            print_address()
        else:
            (start if step == "start" else wait_for_nodes)(arguments[0])
    except (InputError, RunError, OSError) as error:
        sys.exit(f"error: {error}")
