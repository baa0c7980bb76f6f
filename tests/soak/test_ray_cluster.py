"""A real Ray cluster as a `Cluster`: what it gives, what it refuses, and what a kill leaves."""

import asyncio
import logging
import os
import signal
import socket
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest

from orchestrator.cluster.base import DeviceAssignment, Service
from orchestrator.cluster.ray.cluster import RayCluster
from orchestrator.cluster.ray.connection import RayConnection
from orchestrator.cluster.ray.env_vars import SWEEP_VARIABLE
from orchestrator.cluster.ray.sizing import NodeSize, ResourceRequest
from orchestrator.config.compute import ComputeConfig, RayConfig
from orchestrator.config.run import Config
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError, RunError
from orchestrator.sandbox.base import SandboxError
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.stages.devices import open_cluster
from orchestrator.validation.nodes import start_and_check_cluster
from tests.sandbox.driving import Sleeper, eventually, shell, soon
from tests.soak.ray_nodes import bearing, two_nodes

pytestmark = pytest.mark.soak


@pytest.fixture
def nodes():
    with two_nodes(gpus=("4,5", "6,7")) as nodes:
        yield nodes


@asynccontextmanager
async def placed(where, processes=(1, 1), gpus=0, wait_s=60):
    cluster = RayCluster(
        where, ResourceRequest(processes, gpus), ComputeConfig(ray=RayConfig(wait_s=wait_s))
    )
    try:
        await cluster.start()
        yield cluster
    finally:
        await cluster.close()


async def said_by(host, script, folder):
    log = folder / f"{len(os.listdir(folder))}.log"  # noqa: PTH208
    child = await host.start(["sh", "-c", script], {}, log)
    assert await child.ended() == "exited with code 0"
    return log.read_text().strip()


def test_runs_get_gpus_of_their_own_and_wait_for_room(nodes, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("HF_HOME", "/the/cache")
    monkeypatch.setenv("JUDGE_KEY", "secret")

    async def visit(**settings):
        async with placed(nodes.address, **settings):
            pass

    async def scenario():
        with pytest.raises(InputError, match=r"2 nodes with 3 GPUs, .* has 2 nodes with 2 GPUs and 2 CPUs"):  # fmt: skip
            await visit(gpus=3)
        async with placed(nodes.address, gpus=1) as one, placed(nodes.address, gpus=1) as other:
            given = [
                (await said_by(host, "echo $NODE $HF_HOME $JUDGE_KEY $PWD", tmp_path), *host.gpus)
                for host in (*one.hosts, *other.hosts)
            ]
            head, second = (f"{name} /the/cache {Path.cwd()}" for name in ("head", "second"))
            assert sorted(given) == [(head, "4"), (head, "5"), (second, "6"), (second, "7")]
            with pytest.raises(RunError, match=r"no room .* within 1 s"):
                await visit(wait_s=1)
        assert "the Ray cluster is busy" in caplog.text

        monkeypatch.setenv(SWEEP_VARIABLE, "one-sweep")
        async with placed(nodes.address, gpus=2):
            caplog.clear()
            sibling = asyncio.create_task(visit(wait_s=0))
            await soon(lambda: "busy" in caplog.text or sibling.done())
        await sibling

    asyncio.run(scenario())
    assert nodes.groups_held() == 0
    assert "ray" not in sys.modules


@pytest.mark.parametrize("victim", ["raylet", "actor", "frozen actor"])
def test_a_lost_node_is_named_and_takes_its_processes_along(nodes, tmp_path, victim):
    served, graded = Sleeper(), Sleeper()

    async def scenario():
        async with placed(nodes.address) as cluster:
            (host,) = [h for h in cluster.hosts if await said_by(h, "echo $NODE", tmp_path) == "second"]  # fmt: skip
            detaching = ["sh", "-c", f"trap '' TERM; setsid {served.command} & wait"]
            service = await Service.start("rank", DeviceAssignment(host), detaching, {}, tmp_path)
            pool = SandboxPool(SandboxConfig(), nodes=cluster)
            async with pool.fresh() as one, pool.fresh() as other:
                runs = [asyncio.create_task(shell(s, graded.command, timeout_s=600)) for s in (one, other)]  # fmt: skip
                await soon(lambda: (served.count(), graded.count()) == (1, 2))
                process = nodes.raylet("second") if victim == "raylet" else nodes.actor("second")
                process.send_signal(signal.SIGSTOP if "frozen" in victim else signal.SIGKILL)
                with pytest.raises(
                    RunError, match=r"rank on .* ended when Ray node \d .* was lost"
                ):
                    await service.while_alive(asyncio.sleep(90 if "frozen" in victim else 30))
                (lost,), (spared,) = await asyncio.wait(runs, return_when=asyncio.FIRST_COMPLETED)
                assert isinstance(lost.exception(), SandboxError)
                await soon(lambda: (served.count(), graded.count()) == (0, 1))
                spared.cancel()
            with pytest.raises(RunError, match="was lost"):
                await host.free_port()
            await service.stop()
            for _ in range(2):
                async with pool.fresh() as sandbox:
                    assert (await shell(sandbox, "echo on")).stdout == b"on\n"
            await pool.close()

    asyncio.run(scenario())
    assert not graded.count()


def test_preflight_says_what_each_node_lacks(nodes, tmp_path, monkeypatch):
    """Each process has its own `/proc/self`, so what lies there is not shared."""
    monkeypatch.setenv("RAY_ADDRESS", nodes.address)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "loss.py").write_text("")
    private = f"/proc/self/task/{os.getpid()}/cwd"
    config = Config.model_validate({
        "model": {"base": "org/model"},
        "environment": {"kind": "arithmetic"},
        "compute": {"executor": "slurm", "nodes": 2, "gpu_count": 1, "gpu_type": "Z9000"},
        "topology": {"type": "multi_node", "gpus_for_inference": 1, "gpus_for_training": 1},
    })  # fmt: skip
    config.model.base, config.algorithm.loss = private, f"{private}/loss.py:loss"

    async def scenario():
        cluster = open_cluster(config.views)
        try:
            await start_and_check_cluster(cluster, config.views, Path(private))
        finally:
            await cluster.close()

    with pytest.raises(InputError) as refusal:
        asyncio.run(scenario())
    for fault in ("lacks model.base", "lacks the plug-in", "asks for Z9000", "does not share"):
        assert str(refusal.value).count(fault) == 2
    assert not list(tmp_path.glob(".*"))


def test_a_node_without_rlrun_is_named(nodes, tmp_path, monkeypatch):
    """The agent has already imported rlrun when it is hidden from the nodes."""
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")
    ask = RayConnection.ask

    async def hide_rlrun(connection, request, *arguments):
        if request == "reserve":
            (tmp_path / "orchestrator.py").write_text("raise ImportError('not installed')")
        return await ask(connection, request, *arguments)

    async def scenario():
        async with placed(nodes.address):
            pass

    monkeypatch.setattr(RayConnection, "ask", hide_rlrun)
    with pytest.raises(InputError, match=r"Ray node \d .* cannot run rlrun .*not installed"):
        asyncio.run(scenario())
    eventually(lambda: nodes.groups_held() == 0)


def test_a_closed_port_is_refused():
    async def scenario(address):
        async with placed(address):
            pass

    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"compute\.ray\.address: .*Nothing answers"):
            asyncio.run(scenario(f"127.0.0.1:{unheard.getsockname()[1]}"))


def test_a_private_cluster_goes_even_if_its_agent_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST", str(tmp_path))

    async def scenario():
        async with placed(NodeSize(1, 0), processes=(3,)) as cluster:
            (host,) = cluster.hosts
            homes = (await said_by(host, "echo $HOME $RAY_TMPDIR", tmp_path)).split()
            child = await host.start(["sleep", "600"], {}, tmp_path / "log")
            children = psutil.Process().children()
            (agent,) = (each for each in children if "ray.agent" in " ".join(each.cmdline()))
            agent.kill()
            assert "the connection to Ray ended" in await child.ended()
            return map(Path, homes)

    home, scratch = asyncio.run(scenario())
    assert (home, scratch.exists()) == (Path.home(), False)
    eventually(lambda: not bearing("TEST", str(tmp_path)))
