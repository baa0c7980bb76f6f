"""What the Ray executor decides without Ray."""

import asyncio
import os
import pickle
import sys

import pytest

from orchestrator.cluster.ray import env_vars, installation
from orchestrator.cluster.ray.cluster import RayCluster
from orchestrator.cluster.ray.connection import RayConnection
from orchestrator.cluster.ray.node import NodeActor
from orchestrator.cluster.ray.sizing import NodeSize, ResourceRequest, runs_at_once
from orchestrator.config.compute import ComputeConfig, RayConfig
from orchestrator.config.run import Config
from orchestrator.errors import InputError, RunError
from orchestrator.planning.inputs import Device
from orchestrator.planning.placement import resource_request
from orchestrator.stages.devices import open_cluster
from orchestrator.sweeps import slots
from orchestrator.validation import nodes as node_checks
from orchestrator.validation.runner import plan_or_raise, validate_config
from tests.configs import MINIMAL, flags, model_folder, only_fault, write
from tests.project import rlrun

RAY = "compute.executor=ray"
AT = (RAY, "compute.ray.address=127.0.0.1:1")
SPLIT = "topology.type=single_node_split"
TWO_NODES = ("topology.type=multi_node", "compute.nodes=2")
WIDE_STAGE = "stages=[{kind='rl'}, {kind='rl', compute.nodes=2, topology.type='multi_node'}]"
BOX = NodeSize(64, 8)


@pytest.fixture
def path(tmp_path):
    model_folder(tmp_path / "model", hidden_size=56, vocab_size=100, intermediate_size=8)
    return write(tmp_path / "c.toml", MINIMAL.replace("org/model", "./model"))


def planned(path, *overrides):
    return plan_or_raise(validate_config(path, overrides, "plan"))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], ResourceRequest((1,), 0, True)),
        (["compute.gpu_type=H100"], ResourceRequest((1,), 1, True)),
        ([SPLIT, "topology.cpu_trainers=3"], ResourceRequest((4,), 0)),
        ([*TWO_NODES, "topology.cpu_trainers=2"], ResourceRequest((2, 1), 0)),
        (
            [
                *TWO_NODES,
                "compute.gpu_count=2",
                "topology.gpus_for_inference=1",
                "topology.gpus_for_training=3",
            ],
            ResourceRequest((2, 2), 2),
        ),
        (
            ["compute.gpu_count=1", "stages=[{kind='rl'}, {kind='rl', compute={gpu_count=4}}]"],
            ResourceRequest((4,), 4),
        ),
        ([WIDE_STAGE], ResourceRequest((1, 1), 0, True)),
        ([*TWO_NODES, "stages=[{kind='rl', compute.nodes=3}]"], ResourceRequest((1, 1, 1), 0)),
    ],
)
def test_a_run_asks_for_what_its_largest_stage_needs(path, overrides, expected):
    assert resource_request(planned(path, RAY, *overrides)[0].views) == expected


@pytest.mark.parametrize(
    ("asked", "nodes", "expected"),
    [
        (ResourceRequest((1,), 0, True), [NodeSize(4, 0), BOX], [NodeSize(1, 1)]),
        (ResourceRequest((1,), 0, True), [NodeSize(4, 0)], [NodeSize(1, 0)]),
        (
            ResourceRequest((9, 1), 0),
            [NodeSize(0, 0), NodeSize(2, 0), BOX],
            [NodeSize(2, 0), NodeSize(1, 0)],
        ),
    ],
)
def test_bundles_fit_the_nodes(asked, nodes, expected):
    assert asked.bundles(nodes) == expected


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        (ResourceRequest((1, 1, 1), 0), "compute.nodes: the run needs 3 nodes, and"),
        (ResourceRequest((1, 1), 8), "compute.gpu_count: the run needs 2 nodes with 8 GPUs, and"),
    ],
)
def test_too_small_a_cluster_is_described(asked, said):
    with pytest.raises(
        InputError, match=f"{said} .* 1 node with 8 GPUs and 64 CPUs, 1 node with 4"
    ):
        asked.bundles([BOX, NodeSize(8, 4)])


@pytest.mark.parametrize(
    ("bundles", "nodes", "runs"),
    [
        ([NodeSize(3, 3)], [BOX] * 2, 4),
        ([NodeSize(4, 4)] * 2, [BOX] * 3, 3),
        ([NodeSize(1, 1)] * 2, [BOX, NodeSize(64, 1)], 1),
        ([NodeSize(2, 0), NodeSize(1, 0)], [NodeSize(4, 0)] * 2, 2),
    ],
)
def test_runs_at_once(bundles, nodes, runs):
    assert runs_at_once(bundles, nodes) == runs


@pytest.mark.parametrize(
    ("overrides", "gpus", "expected"),
    [
        (["compute.gpu_count=2"], "01234", ["0,1", "2,3"]),
        ([RAY, "compute.gpu_count=2"], "0123", ["0,1", "2,3"]),
        (["compute.gpu_count=4"], "01", ["0,1"]),
        ([SPLIT, "topology.cpu_trainers=3"], "01", [None] * 2),
        ([*AT, "compute.gpu_count=4"], "0", [None] * 6),
    ],
)
def test_a_slot_holds_a_whole_trial(path, monkeypatch, overrides, gpus, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, value in (("thread_budget", 8), ("gpu_ids", list(gpus)), ("memory_bytes", 10**12)):
        monkeypatch.setattr(slots, name, lambda value=value: value)
    found = slots.trial_slots([planned(path, *overrides)], 20, None, lambda address: [BOX] * 3)
    assert [slot.gpus for slot in found] == expected


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["stages=[{kind='rl', compute={executor='ray'}}]"], "stages.0.compute.executor"),
        (
            [*AT, "stages=[{kind='rl', compute={ray={address='auto'}}}]"],
            "stages.0.compute.ray.address",
        ),
        ([RAY, "compute.ray.address=ray://127.0.0.1:1"], "compute.ray.address"),
    ],
)
def test_a_launch_needs_one_cluster_that_it_can_join(path, overrides, key):
    assert only_fault(path, *overrides).startswith(f"warning: {key}: ")
    result = rlrun("launch", path, "--run-dir", path.parent / "run", *flags(overrides))
    assert (result.exit_code, key in result.stderr) == (2, True)


@pytest.mark.parametrize("executor", ["ray", "slurm"])
def test_stages_may_differ_in_nodes(path, executor):
    assert plan_or_raise(
        validate_config(path, [f"compute.executor={executor}", WIDE_STAGE], "launch")
    )


def test_a_missing_ray_names_the_extra(path, monkeypatch):
    monkeypatch.setattr("orchestrator.cluster.ray.installation.find_spec", lambda name: None)
    with pytest.raises(InputError, match="its `ray` extra"):
        asyncio.run(open_cluster(planned(path, RAY)[0].views).start())


def test_slurm_on_several_nodes_needs_the_batch_scripts_ray(path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(InputError, match="RAY_ADDRESS is not set"):
        open_cluster(planned(path, "compute.executor=slurm", *TWO_NODES)[0].views)


def test_a_node_gets_the_runs_settings_but_keeps_its_own_interfaces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    here = {
        "HF_HOME": "a",
        "NCCL_SOCKET_IFNAME": "eth0",
        "VLLM_HOST_IP": "b",
        "JUDGE_KEY": "c",
        "PYTHONPATH": "src",
    }
    monkeypatch.setattr(os, "environ", here)
    sent = env_vars.forwarded_env()
    monkeypatch.setattr(os, "environ", there := {"HF_HOME": "z", "NCCL_SOCKET_IFNAME": "ib0"})
    env_vars.apply_forwarded_env(sent)
    del there["PATH"]
    assert there == {"HF_HOME": "a", "NCCL_SOCKET_IFNAME": "ib0", "PYTHONPATH": f"{tmp_path}/src"}


def test_other_software_is_named():
    ours = installation.installed_software()
    assert not list(installation.software_differences(ours, ours))
    assert list(installation.software_differences(ours | {"source": "", "torch": "1.0"}, ours)) == [
        f"torch is 1.0 there and {ours['torch']} here",
        "rlrun's source differs from that here",
    ]


def test_the_nodes_that_run_vllm_are_checked_for_it(tmp_path, monkeypatch):
    program = write(tmp_path / "vllm", "#!/bin/sh")
    program.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    split = {"type": "multi_node", "gpus_for_inference": 2, "gpus_for_training": 2}
    stages = Config(
        model={"base": "a/b"},
        environment={"kind": "arithmetic"},
        compute={"executor": "ray", "nodes": 2, "gpu_count": 2},
        topology=split | {"engine": "vllm"},
    ).views
    sampling, training = (node_checks.programs_on(node, stages) for node in (0, 1))
    assert (sampling, training) == ((str(program),), ())
    needs = node_checks.NodeRequirements("a/b", None, {}, set(), set(), sampling)
    assert not list(node_checks.problems_here(needs))
    program.unlink()
    assert next(node_checks.problems_here(needs)).startswith(f"lacks {program}")


def test_a_node_is_checked_for_packages_and_the_kind_of_its_gpus(monkeypatch):
    monkeypatch.setattr(
        node_checks, "visible_gpus", lambda: [Device("NVIDIA A100", True, 40 * 2**30)]
    )
    needs = node_checks.NodeRequirements(
        "org/model", None, {}, {"json", "no_such"}, {"A100 40GB", "H100"}
    )
    assert list(node_checks.problems_here(needs)) == [
        "can't import the plug-in `no_such`; install it on every node",
        "has NVIDIA A100, and compute.gpu_type asks for H100",
    ]


async def _forever(node):
    await asyncio.Event().wait()


def test_a_cancellation_may_come_before_its_call_or_after():
    async def scenario():
        actor, request = NodeActor(), pickle.dumps((_forever, ()))
        await actor.cancel(0)
        calls = asyncio.gather(actor.call(0, request), actor.call(1, request))
        await asyncio.sleep(0)
        await actor.cancel(1)
        return await asyncio.wait_for(calls, 10)

    assert asyncio.run(scenario()) == [b"", b""]


@pytest.mark.parametrize(("wait_s", "looks"), [(0, 1), (9, 5)])
def test_a_busy_ray_cluster_is_waited_for_only_so_long(monkeypatch, wait_s, looks):
    asked = []

    class Busy:
        async def ask_within(self, seconds, question, *_):
            asked.append(question)
            return {"nodes": [NodeSize(4, 0)], "reservation_state": "busy"}.get(question)

    monkeypatch.setattr(RayConnection, "open", lambda _: asyncio.sleep(0, Busy()))
    cluster = RayCluster(
        "auto", ResourceRequest((1,), 0), ComputeConfig(ray=RayConfig(wait_s=wait_s))
    )
    with pytest.raises(RunError, match=f"no room .* within {wait_s} s"):
        asyncio.run(cluster.start())
    assert asked.count("reservation_state") == looks
