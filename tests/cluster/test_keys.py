"""Settings of the placement that otherwise only a real cluster, or a real harness, would show."""

import asyncio
import sys

import pytest

from orchestrator.cluster.ray.cluster import RayCluster
from orchestrator.cluster.ray.connection import RayConnection
from orchestrator.cluster.ray.sizing import NodeSize, ResourceRequest
from orchestrator.config.compute import ComputeConfig, RayConfig
from orchestrator.config.rollout import EndpointConfig
from orchestrator.config.run import Config
from orchestrator.errors import RunError
from orchestrator.planning.placement import place_processes
from orchestrator.serving.recording_proxy import RecordingProxy
from tests.configs import MINIMAL, model_folder, write
from tests.project import rlrun


def test_a_batch_script_has_every_key_of_slurm(tmp_path):
    slurm = """
        [compute]
        executor = "slurm"
        slurm = { partition = "p", account = "a", time = "9", notice_s = 7, setup = "module load x", directives = ["--qos=low"] }
    """
    model = MINIMAL.replace("org/model", str(model_folder(tmp_path / "model")))
    script = rlrun("plan", write(tmp_path / "c.toml", model, slurm), "--script").stdout
    for option in ("partition=p", "account=a", "time=9", "signal=B:USR1@7", "qos=low"):
        assert f"#SBATCH --{option}\n" in script
    assert "module load x" in script


@pytest.mark.parametrize(("wait_s", "looks"), [(0, 1), (9, 5)])
def test_a_busy_ray_cluster_is_waited_for_only_so_long(monkeypatch, wait_s, looks):
    asked = []

    class Busy:
        async def ask_within(self, seconds, question, *_):
            asked.append(question)
            return {"nodes": [NodeSize(4, 0)], "standing": "busy"}.get(question)

    monkeypatch.setattr(RayConnection, "open", lambda _: asyncio.sleep(0, Busy()))
    cluster = RayCluster(
        "auto", ResourceRequest((1,), 0), ComputeConfig(ray=RayConfig(wait_s=wait_s))
    )
    with pytest.raises(RunError, match=f"no room .* within {wait_s} s"):
        asyncio.run(cluster.start())
    assert asked.count("standing") == looks


@pytest.mark.parametrize(
    ("settings", "processes"),
    [({}, [1, 1, 0]), ({"cpu_replicas": 2}, [2, 1, 0]), ({"cpu_trainers": 3}, [1, 3, 0]), ({"cpu_reference": True}, [1, 1, 1])],
)  # fmt: skip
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


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a second loopback address")
def test_harnesses_are_served_at_the_host_named():
    async def url():
        endpoint = RecordingProxy(EndpointConfig(host="127.0.0.2"), "m")
        try:
            async with endpoint.record(None) as given:
                return given
        finally:
            await endpoint.close()

    assert asyncio.run(url()).startswith("http://127.0.0.2:")
