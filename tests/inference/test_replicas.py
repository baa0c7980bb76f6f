import asyncio
import os
import signal
import socket
import sys
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import psutil
import pytest

from orchestrator.cluster import local
from orchestrator.cluster.base import DeviceAssignment
from orchestrator.errors import RunError
from orchestrator.heartbeat import beat_count
from orchestrator.inference import connection
from orchestrator.inference import replicas as replica
from orchestrator.inference.builtin.kind import BuiltinEngineKind
from orchestrator.inference.engine import SamplingParams
from orchestrator.inference.replicas import ReplicaSet, Router
from orchestrator.inference.server import ClientOptions
from orchestrator.records import ModelInput
from orchestrator.runtime.child_processes import restarts_limited
from tests.project import ROOT

NEVER = 10**6
BUSY, BREAKING = 99, 98


def stub(address, port, key):
    command = [sys.executable, "-m", "tests.inference.stub_server", str(port)]
    return command, {"KEY": key, "PYTHONPATH": str(ROOT)}


@pytest.fixture
def host():
    return local.LocalHost([])


@pytest.fixture
def launch(tmp_path, host, monkeypatch):
    monkeypatch.setattr(local, "STOP_GRACE_S", 0.2)
    monkeypatch.setattr(replica, "EXIT_WAIT_S", 0.5)

    @asynccontextmanager
    async def launched(count=1, stall_timeout_s=60, command=stub, **options):
        own = [
            connection.LaunchedServer(
                BuiltinEngineKind(), f"replica {n}", DeviceAssignment(host), command, tmp_path
            )
            for n in range(count)
        ]
        before = psutil.Process().children()
        replicas = ReplicaSet(own, ClientOptions(8, stall_timeout_s), **options)
        try:
            async with asyncio.timeout(60):
                await replicas.clients()
                yield replicas
        finally:
            await replicas.close()
            assert psutil.Process().children() == before

    return launched


async def ask(replicas, affinity="", slowness=0):
    """The weights' number, their version, and the server's pid."""
    sample = await replicas.sample(ModelInput.from_tokens([slowness]), SamplingParams(2), affinity)
    return sample.token_ids[0], sample.weights_version, sample.token_ids[1]


async def until_said(log, word, times=1):
    while log.read_text().count(word) < times:  # noqa: ASYNC110
        await asyncio.sleep(0.01)


def test_the_least_loaded_gets_a_newcomer_and_an_affinity_stays():
    router = Router(3, max_affinities=4)
    with ExitStack() as load:

        def route(affinity, avoided=()):
            return load.enter_context(router.route(affinity, avoided))

        assert [route(each) for each in ("a", "a", "a", "b", "c", "b", "", "")] == [
            0,
            0,
            0,
            1,
            2,
            1,
            2,
            1,
        ]
        assert [route("a", {0, 1, 2}), route("a", {0}), route("a")] == [0, 2, 2]
    for other in "defg":
        with router.route(other):
            pass
    with router.route("a") as number:
        assert number == 0  # it was forgotten


def test_a_killed_replicas_requests_are_sent_again_and_its_successor_is_current(launch, tmp_path):
    async def scenario():
        async with launch(2) as replicas:
            await replicas.update_weights(Path("/7"), 3)
            first, second = await asyncio.gather(ask(replicas, "a"), ask(replicas, "b"))
            assert first[:2] == second[:2] == (7, 3)
            asking = asyncio.ensure_future(ask(replicas, "a", slowness=30))
            await until_said(tmp_path / "replica-0.log", "sampling", 2)
            os.kill(first[2], signal.SIGKILL)
            assert await asking == second
            await replicas.clients()
            *weights, pid = await ask(replicas)
            assert (weights, pid in (first[2], second[2])) == ([7, 3], False)

    asyncio.run(scenario())


def test_a_run_that_is_stopping_waits_for_no_successor(launch, monkeypatch):
    async def scenario():
        async with launch() as replicas:
            *_, pid = await ask(replicas)
            monkeypatch.setattr(replica, "is_stopping", lambda: True)
            os.kill(pid, signal.SIGKILL)
            await replicas.update_weights(Path("/7"), 1)

    with restarts_limited(0):
        asyncio.run(scenario())


def test_a_stalled_replica_is_replaced_but_not_a_slow_one(launch, caplog):
    async def scenario():
        async with launch(stall_timeout_s=1.5) as replicas:
            before = beat_count()
            slow = await replicas.sample(ModelInput.from_tokens([5]), SamplingParams(50))
            assert (beat_count() > before + 2, caplog.text) == (True, "")
            os.kill(pid := slow.token_ids[1], signal.SIGSTOP)
            assert (await ask(replicas))[2] != pid
            assert "made no progress for 1.5 s" in caplog.text

    asyncio.run(scenario())


def test_a_freeze_is_noticed_long_before_a_stall_and_mute_work_is_none(launch, caplog, monkeypatch):
    monkeypatch.setattr(connection, "FROZEN_S", 1.0)

    async def scenario():
        async with launch(stall_timeout_s=NEVER) as replicas:
            pid = (await ask(replicas, slowness=BUSY))[2]
            assert not caplog.text
            os.kill(pid, signal.SIGSTOP)
            assert (await ask(replicas))[2] != pid
            assert "is frozen" in caplog.text

    asyncio.run(scenario())


def test_a_server_that_is_down_but_leaves_a_call_open_is_lost(launch, monkeypatch):
    monkeypatch.setattr(connection, "FROZEN_S", 1.0)

    async def scenario():
        async with launch(stall_timeout_s=NEVER) as replicas:
            await ask(replicas, slowness=BREAKING)

    with restarts_limited(0), pytest.raises(RunError, match="left a call unanswered"):
        asyncio.run(scenario())


def test_a_replica_that_answers_but_samples_nothing_fails_the_run(launch):
    async def scenario():
        async with launch(stall_timeout_s=0.4) as replicas:
            await ask(replicas, slowness=NEVER)

    words = r"(?s)replica 0 on .* made no progress.*max_restarts \(1\) is used up.*sampling"
    with restarts_limited(1), pytest.raises(RunError, match=words):
        asyncio.run(scenario())


def test_one_that_dies_asleep_is_replaced_only_when_it_may_wake(launch, tmp_path):
    async def scenario():
        async with launch(shares_devices=True) as replicas:
            server = psutil.Process((await ask(replicas))[2])
            await replicas.sleep()
            assert "asleep" in (tmp_path / "replica-0.log").read_text()
            server.kill()
            while server.is_running():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            others, asking = psutil.Process().children(), asyncio.ensure_future(ask(replicas))
            await replicas.update_weights(Path("/5"), 1)
            assert psutil.Process().children() == others
            await replicas.wake()
            assert (await asking)[:2] == (5, 1)

    asyncio.run(scenario())


def test_on_devices_of_its_own_it_samples_on_until_its_host_is_lost(launch, host):
    async def lost():
        raise RunError("the node is gone")

    async def scenario():
        async with launch() as replicas:
            await replicas.sleep()
            os.kill((await ask(replicas))[2], signal.SIGKILL)
            host.free_port = lost
            await ask(replicas)

    with pytest.raises(RunError, match=r"(?s)signal 9.*sampling.*the node is gone"):
        asyncio.run(scenario())


def test_a_taken_port_and_a_proxy_are_passed_by(launch, host, monkeypatch):
    async def scenario(taken):
        ports = [await host.free_port(), taken]

        async def next_port():
            return ports.pop()

        host.free_port = next_port
        async with launch() as replicas:
            await ask(replicas)
        assert not ports

    with socket.create_server(("127.0.0.1", 0)) as silent:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{silent.getsockname()[1]}")
        asyncio.run(scenario(silent.getsockname()[1]))


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo no memory; exit 3", "(?s)code 3.*no memory"),
        ("exec sleep 600", "did not answer within"),
    ],
)
def test_a_failed_start_is_explained(launch, monkeypatch, script, words):
    monkeypatch.setattr(connection, "MIN_START_S", 0)

    async def scenario():
        async with launch(2, stall_timeout_s=1, command=lambda *_: (["sh", "-c", script], {})):
            pass

    with pytest.raises(RunError, match=words):
        asyncio.run(scenario())
