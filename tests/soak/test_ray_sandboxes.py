"""The conformance suite, on sandboxes that are spread over two Ray nodes."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial

import pytest

from orchestrator.cluster.ray.cluster import RayCluster
from orchestrator.cluster.ray.sizing import ResourceRequest
from orchestrator.config.compute import ComputeConfig
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.sandbox.pool import SandboxPool
from tests.sandbox import driving
from tests.sandbox.test_conformance import *  # noqa: F403
from tests.sandbox.wheels import make_wheel
from tests.soak.ray_nodes import two_nodes

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def placed(sandbox_cache):
    """A cluster, and the event loop that it belongs to."""
    with two_nodes() as nodes, asyncio.Runner() as runner:
        cluster = RayCluster(nodes.address, ResourceRequest((1, 2), 0), ComputeConfig())
        try:
            runner.run(cluster.start())
            yield cluster, runner
        finally:
            runner.run(cluster.close())


@pytest.fixture(params=["local", "subprocess"])
def backend(request, placed, monkeypatch):
    cluster, runner = placed
    monkeypatch.setattr(asyncio, "run", runner.run)
    monkeypatch.setattr(driving, "SandboxPool", partial(SandboxPool, nodes=cluster))
    return SandboxConfig(backend=request.param)


def test_nodes_are_loaded_by_their_cores(backend):
    async def scenario(pool):
        assert pool.concurrency == {"local": 7, "subprocess": 3}[backend.backend]
        async with AsyncExitStack() as stack:
            held = [await stack.enter_async_context(pool.lasting()) for _ in range(6)]
            return sorted(each._sandbox._sandbox_host.host.cores for each in held)

    assert driving.with_pool(backend, scenario) == [1, 1, 2, 2, 2, 2]


def test_every_node_has_the_requirements(backend, tmp_path, sandbox_cache):
    (file := tmp_path / "requirements.txt").write_text(str(make_wheel(tmp_path, "dep")))

    async def scenario(pool):
        async with AsyncExitStack() as stack:
            held = [await stack.enter_async_context(pool.lasting()) for _ in range(3)]
            return [
                (await each.exec(["sh", "-c", "dep; command -v dep"], 30)).stdout for each in held
            ]

    [output] = set(driving.with_pool(backend, scenario, requirements=str(file)))
    assert output.decode().startswith(f"dep 1.0\n{sandbox_cache}")


def test_a_back_end_that_cannot_start_names_its_node(backend):
    broken = SandboxConfig(preload=["no_such_module"])
    with pytest.raises(InputError, match=r"on Ray node \d .*sandbox\.preload"):
        driving.with_pool(broken, lambda pool: pool.start())
