"""A real Ray cluster whose nodes are all on this machine's loopback.

Run as a program, this file is the nodes' parent. It uses Ray's own tool for such tests, because
`ray start` joins a head only by an address that other machines can reach.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil

from orchestrator.cluster.ray.env_vars import env_for_starting
from orchestrator.runtime.reaper import Reaper, mark_process

KEY = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
"""A run needs these variables to join."""
ANSWER = "answer: "


class RayNodes:
    """What runs on a node has its name in the variable `NODE`, and the cluster's in `NODES`."""

    def __init__(self):
        self.home = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        self._reaper = Reaper(self.home)
        self._parent = subprocess.Popen(
            [sys.executable, "-P", __file__],
            cwd="/",
            env=os.environ | env_for_starting(self.home) | KEY | {"NODES": str(self.home)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        mark_process(self._reaper.marks, self._parent.pid)

    def add(self, name, cpus=2, gpus=""):
        self.address = self._ask(name, cpus, gpus)

    def groups_held(self):
        return self._ask()

    def processes(self, name):
        ours = bearing("NODES", str(self.home))
        return [each for each in ours if each.info["environ"].get("NODE") == name]

    def raylet(self, name):
        (found,) = (each for each in self.processes(name) if each.info["name"] == "raylet")
        return found

    def actor(self, name):
        (found,) = self.actors(name)
        return found

    def actors(self, name):
        """Their titles have overwritten their variables."""
        workers = self.raylet(name).children()
        return [each for each in workers if "NodeActor" in each.as_dict(["name"])["name"]]

    def _ask(self, *request):
        print(json.dumps(request), file=self._parent.stdin, flush=True)
        answer = next(line for line in self._parent.stdout if line.startswith(ANSWER))
        return json.loads(answer.removeprefix(ANSWER))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._parent:
            self._reaper.close()


@contextmanager
def two_nodes(gpus=("", "")):
    with RayNodes() as nodes, patch.dict(os.environ, KEY):
        nodes.add("head", gpus=gpus[0])
        nodes.add("second", gpus=gpus[1])
        yield nodes
    assert not bearing("NODES", str(nodes.home))


def bearing(variable, value):
    """The living processes that have inherited it."""
    found = psutil.process_iter(["environ", "name", "cmdline"])
    return [each for each in found if (each.info["environ"] or {}).get(variable) == value]


def main():
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()

    def add(name, cpus, gpus):
        os.environ.update(NODE=name, CUDA_VISIBLE_DEVICES=gpus)
        cluster.add_node(
            wait=False,
            num_cpus=cpus,
            num_gpus=len(gpus.split(",")) if gpus else 0,
            resources={"TPU": 0},
            object_store_memory=2**28,
            include_dashboard=False,
        )
        if not ray.is_initialized():
            ray.init(cluster.address, log_to_driver=False)
        return cluster.address

    def groups_held():
        return sum(each["state"] != "REMOVED" for each in ray.util.placement_group_table().values())

    for request in map(json.loads, sys.stdin):
        print(ANSWER + json.dumps(add(*request) if request else groups_held()), flush=True)


if __name__ == "__main__":
    main()
