"""Retrying, draining, starting and closing."""

import asyncio
import threading
from contextlib import closing

import pytest

from orchestrator.errors import InputError
from orchestrator.integrations.collimate.backend import CollimateBackend
from orchestrator.integrations.collimate.client import DAEMON, GATEWAY, CollimateNode
from orchestrator.sandbox.base import SandboxError
from tests.integrations.collimate.server import (
    KEY,
    KEY_VARIABLE,
    TEMPLATE,
    CollimateServer,
    running,
)
from tests.loopback import HANG_UP, Reply


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr("orchestrator.runtime.retries.random.uniform", lambda *_: 0)


def started(config, work=None):
    async def main():
        backend = CollimateBackend(config)
        try:
            await backend.build()
            await backend.start()
            return work and await work(backend)
        finally:
            await backend.close()

    return asyncio.run(main())


def tries(server, operation, fault):
    """How often it is sent while it keeps failing."""

    async def main():
        node = CollimateNode(server.url, GATEWAY if server.gateway else DAEMON, KEY)
        send = {
            "health": node.health,
            "create": lambda: node.create(TEMPLATE),
            "exec": lambda: node.run("s", "true", 1),
            "delete": lambda: node.delete("s"),
        }[operation]
        await asyncio.gather(send(), return_exceptions=True)
        await node.close()

    server.faults[operation] = [fault] * 9
    asyncio.run(main())
    return server.operations.count(operation)


# Tries for create and exec, then for health and delete.
@pytest.mark.parametrize(
    ("gateway", "fault", "changing", "harmless"),
    [
        (False, (503, "at_capacity"), 4, 4),
        (False, (429, "at_capacity"), 4, 4),
        (False, (500, "session_bringup_failed"), 4, 4),
        (False, (503, "draining"), 4, 4),
        (False, (500, "internal"), 1, 4),
        (False, (502, ""), 1, 4),
        (False, (429, ""), 1, 4),
        (False, (410, "session_gone"), 1, 1),
        (False, (400, "at_capacity"), 1, 1),
        (False, HANG_UP, 1, 4),
        (False, Reply(200, b"<html>"), 1, 4),
        (True, (503, "at_capacity"), 4, 4),
        (True, (503, "draining"), 1, 4),
        (True, (500, "session_bringup_failed"), 1, 4),
        (True, (502, "upstream_error"), 1, 4),
        (True, (429, "rate_limited"), 1, 1),
        (True, (429, "at_capacity"), 1, 1),
        (True, (503, "quota_exceeded"), 1, 1),
        (True, (403, "demo_tier_limit"), 1, 1),
        (True, (401, "unauthorized"), 1, 1),
        (True, HANG_UP, 1, 4),
    ],
)
def test_nothing_that_may_have_run_is_repeated(gateway, fault, changing, harmless):
    with running(gateway) as server:
        reply = fault if isinstance(fault, Reply) else server.error(*fault)
        counts = [tries(server, name, reply) for name in ("create", "exec", "health", "delete")]
    assert counts == [changing, changing, harmless, harmless]


def test_a_refused_connection_is_retried(monkeypatch):
    async def main(node):
        session = await node.create(TEMPLATE)
        await node.close()
        return session

    with closing(CollimateServer()) as server:
        monkeypatch.setattr(
            "orchestrator.runtime.retries.random.uniform", lambda *_: server.listen() or 0
        )
        assert [asyncio.run(main(CollimateNode(server.url, DAEMON)))] == list(server.sessions)


def test_a_command_that_was_turned_away_runs_once():
    async def work(backend):
        sandbox = await backend.open()
        server.faults["exec"] = [server.error(503, "draining")] * 3
        return await sandbox.exec(["sh", "-c", "echo x >> log; cat log"], 10)

    with running() as server:
        assert started(server.config(), work).stdout == b"x\n"


def test_nodes_take_turns_and_a_draining_one_is_left_for_a_while(monkeypatch):
    async def work(backend):
        async def sessions_after(count):
            for _ in range(count):
                await backend.open()
            return len(first.sessions), len(second.sessions)

        assert await sessions_after(4) == (2, 2)
        first.is_draining = True
        first.operations.clear()
        assert await sessions_after(4) == (2, 6)
        assert first.operations == ["create"] * 4
        first.is_draining, second.is_draining = False, True
        assert await sessions_after(1) == (3, 6)
        first.is_draining = True
        with pytest.raises(SandboxError) as caught:
            await backend.open()
        assert caught.value.kind == "draining"

    with running() as first, running() as second:
        started(first.config(urls=[first.url, second.url]), work)
        assert first.sessions == second.sessions == {}


def test_a_creation_in_doubt_is_not_sent_to_another_node():
    async def work(backend):
        for server in (first, second):
            server.operations.clear()
            server.faults["create"] = [HANG_UP]
        with pytest.raises(SandboxError, match="broke off"):
            await backend.open()
        assert first.operations + second.operations == ["create"]

    with running() as first, running() as second:
        started(first.config(urls=[first.url, second.url]), work)


def test_one_working_node_is_enough_to_start(caplog):
    with closing(CollimateServer()) as deaf, running() as draining, running() as well:
        draining.is_draining = True
        started(well.config(urls=[deaf.url, draining.url, well.url]))
    assert draining.operations == ["health"]
    assert f"{draining.url} is draining" in caplog.text
    assert f"{deaf.url}/v1/health cannot be reached" in caplog.text


@pytest.mark.parametrize(
    ("gateway", "settings", "remedy"),
    [
        (False, {"template": "pyy"}, "no template `pyy`; did you mean `py`"),
        (False, {"python": "/no/python"}, "not found.*`sandbox.python`"),
        (False, {"urls": []}, "`sandbox.urls`"),
        (True, {"template": "pyy"}, "404.*`sandbox.template`"),
        (True, {"gateway": False}, "404.*`sandbox.gateway`"),
        (True, {"api_key_env": None}, "`sandbox.api_key_env`"),
        (True, {"api_key_env": "RLRUN_UNSET"}, "RLRUN_UNSET is not set"),
        (True, {"api_key_env": "RLRUN_WRONG"}, "401.*check the key in RLRUN_WRONG"),
    ],
)
def test_start_names_the_remedy(gateway, settings, remedy, monkeypatch):
    monkeypatch.setenv("RLRUN_WRONG", "wrong")
    with running(gateway) as server:
        with pytest.raises(InputError, match=remedy) as caught:
            started(server.config(**settings))
        assert not server.sessions
    assert KEY not in str(caught.value)


def test_start_needs_a_node():
    with closing(CollimateServer()) as deaf, pytest.raises(InputError, match="start Collimate"):
        started(deaf.config())


def test_a_daemon_is_never_sent_the_key():
    with running() as server:
        started(server.config(api_key_env=KEY_VARIABLE))
    assert {request.authorization for request in server.requests} == {None}


@pytest.mark.parametrize("gateway", [False, True])
def test_close_deletes_what_is_left(gateway):
    async def work(backend):
        _, twice, stuck = [await backend.open() for _ in range(3)]
        server.operations.clear()
        await twice.close()
        await twice.close()
        assert server.operations == ["delete"]
        server.faults["delete"] = [server.error(500, "internal")] * 4
        with pytest.raises(SandboxError):
            await stuck.close()
        assert len(server.sessions) == 2

    with running(gateway) as server:
        started(server.config(), work)
        assert not server.sessions


def test_close_deletes_a_session_whose_caller_gave_up(monkeypatch):
    async def work(backend):
        create, go_on = server.create_session, threading.Event()
        monkeypatch.setattr(server, "create_session", lambda body: go_on.wait(5) and create(body))
        server.operations.clear()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(backend.open(), 0.1)
        go_on.set()

    with running() as server:
        started(server.config(), work)
        assert (server.operations, server.sessions) == (["create", "delete"], {})


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (Reply(410, {"error_code": "session_gone"}), "session_gone"),
        (Reply(502, b""), "http_502"),
        (Reply(200, {"stdout": None}), "malformed"),
        (Reply(200, {"stdout": "no shell", "exit_code": 1}), "guest"),
    ],
)
def test_a_fault_of_the_service_is_not_blamed_on_the_code(fault, kind):
    async def work(backend):
        server.faults["exec"] = [fault]
        await (await backend.open()).exec(["true"], 10)

    with running() as server, pytest.raises(SandboxError) as caught:
        started(server.config(), work)
    assert caught.value.kind == kind
