import random

import pytest

from orchestrator.cluster.local import LocalCluster, LocalHost
from orchestrator.config.run import Config
from orchestrator.planning.placement import (
    Slot,
    place_processes,
    samples_in_driver,
    trains_in_driver,
)
from orchestrator.stages.devices import assign_devices
from tests import tiny
from tests.configs import plan


def only_stage(**sections):
    (stage,) = tiny.config(**sections).resolved_stages
    return stage


def split(gpus, nodes, inference, training, reference=0, tensor_parallel=1, **sections):
    topology = {
        "type": "multi_node" if nodes > 1 else "single_node_split",
        "engine": "vllm",
        "gpus_for_inference": inference,
        "gpus_for_training": training,
        "gpus_for_reference": reference,
        "tensor_parallel": tensor_parallel,
    }
    compute = {"gpu_count": gpus, "nodes": nodes, "executor": "ray" if nodes > 1 else "local"}
    return only_stage(compute=compute, topology=topology, algorithm={"kl_coef": 0.1}, **sections)


def test_replicas_come_first_and_ranks_are_grouped_by_node():
    placement = place_processes(
        split(4, 2, inference=2, training=5, reference=1, tensor_parallel=2), 4
    )
    assert placement.replicas == [Slot(0, (0, 1))]
    assert placement.trainers == [Slot(0, (2, 3), 2), Slot(1, (0, 1, 2), 3)]
    assert placement.reference == [Slot(1, (3,))]


def test_every_gpu_of_a_split_has_one_role_and_no_replica_spans_nodes():
    rng = random.Random(0)
    for _ in range(200):
        gpus, nodes = rng.choice([4, 6, 8]), rng.randint(2, 5)
        size = rng.choice([1, 2, 4])
        inference = size * rng.randint(1, gpus // size * (nodes - 1))
        reference = rng.randint(0, 2)
        training = gpus * nodes - inference - reference
        placement = place_processes(split(gpus, nodes, inference, training, reference, size), gpus)
        roles = [
            [(s.node, gpu) for s in role for gpu in s.gpus]
            for role in (placement.replicas, placement.trainers, placement.reference)
        ]
        assert list(map(len, roles)) == [inference, training, reference]
        assert len({gpu for role in roles for gpu in role}) == gpus * nodes
        assert {len(slot.gpus) for slot in placement.replicas} == {size}


def test_colocated_roles_have_the_same_gpus():
    placement = place_processes(only_stage(compute={"gpu_count": 2}), 2)
    assert (placement.replicas, placement.trainers) == (
        [Slot(0, (0,)), Slot(0, (1,))],
        [Slot(0, (0, 1), 2)],
    )


@pytest.mark.parametrize(
    ("sections", "trains", "samples"),
    [
        ({}, True, True),
        ({"compute": {"executor": "slurm", "gpu_count": 1}}, True, True),
        ({"topology": {"engine": "vllm"}}, True, False),
        ({"compute": {"gpu_count": 2}}, False, False),
        ({"compute": {"executor": "ray"}}, False, False),
        ({"topology": {"type": "single_node_split"}}, False, False),
    ],
)
def test_only_one_device_on_this_machine_is_used_by_the_run_itself(sections, trains, samples):
    config = tiny.config(**sections)
    assert (trains_in_driver(config), samples_in_driver(config)) == (trains, samples)


def test_processes_get_the_gpus_that_the_run_inherited():
    assigned = assign_devices(
        split(3, 1, inference=1, training=2), LocalCluster(["5", "GPU-ab", "2", "7"])
    )
    shown = [
        each.variables["CUDA_VISIBLE_DEVICES"] for each in assigned.replicas + assigned.trainers
    ]
    assert shown == ["5", "GPU-ab,2"]


@pytest.mark.parametrize(("staleness", "threads"), [(0, [12, 6]), (1, [4, 4])])
def test_roles_divide_the_cores_only_if_they_work_at_once(staleness, threads):
    topology = {"type": "single_node_split", "cpu_trainers": 2}
    stage = only_stage(topology=topology, rollout={"max_staleness": staleness})
    cluster = LocalCluster([])
    cluster.hosts = [LocalHost(["0"], cores=12)]
    assigned = assign_devices(stage, cluster)
    assert [each.threads for each in assigned.replicas + assigned.trainers] == threads
    assert assigned.trainers[0].variables["CUDA_VISIBLE_DEVICES"] == ""


def test_a_split_plans_for_its_processes_and_for_the_weights_that_it_publishes(project):
    alone = plan(project.config)
    divided = plan(
        project.config, "topology={type='single_node_split', cpu_replicas=2, cpu_trainers=3}"
    )
    more_disk = divided["disk"]["checkpoint_bytes"] - alone["disk"]["checkpoint_bytes"]
    assert more_disk == 2 * alone["disk"]["model_bytes"]
    more_memory = divided["peak_memory_bytes"] - alone["peak_memory_bytes"]
    assert more_memory == pytest.approx((2 + 3 + 1) * 0.5e9, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "processes"),
    [
        ({}, [1, 1, 0]),
        ({"cpu_replicas": 2}, [2, 1, 0]),
        ({"cpu_trainers": 3}, [1, 3, 0]),
        ({"cpu_reference": True}, [1, 1, 1]),
    ],
)
def test_each_role_of_a_split_without_gpus_has_its_processes(settings, processes):
    topology = {"type": "single_node_split", **settings}
    seats = place_processes(
        Config(model={"base": "m"}, algorithm={"kl_coef": 0.1}, topology=topology).resolved_stages[
            0
        ],
        0,
    )
    roles = seats.replicas, seats.trainers, seats.reference
    assert [sum(seat.processes for seat in role) for role in roles] == processes
