"""Against the `collimate-rl` package: its clients, and its stand-in for the daemon."""

import asyncio
import os
import sys
import tempfile
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.integrations.collimate.backend import CollimateBackend
from orchestrator.integrations.collimate.client import DAEMON, GATEWAY, CollimateNode
from orchestrator.integrations.collimate.templates import bake
from orchestrator.runtime.http import HttpError
from orchestrator.sandbox.base import CommandResult
from tests.integrations.collimate.server import IMAGE, KEY, TEMPLATE, running
from tests.loopback import HANG_UP, Reply

pytestmark = pytest.mark.slow
either_service = pytest.mark.parametrize("gateway", [False, True], ids=["daemon", "gateway"])
# Their stand-in runs commands on the host, where another user may not see a Python in root's home.
PYTHON = "/usr/bin/python3" if os.getuid() == 0 else sys.executable
CODES = [
    "",
    "at_capacity",
    "draining",
    "session_bringup_failed",
    "quota_exceeded",
    "demo_tier_limit",
]


def their_client(server):
    from collimate_rl import CollimateClient, GatewayClient

    if server.gateway:
        return GatewayClient(KEY, server.url, backoff=0)
    if server.url.startswith("unix:"):
        return CollimateClient(unix_socket=server.url.removeprefix("unix://"), backoff=0)
    return CollimateClient(server.url, backoff=0)


def our_node(server):
    return (
        CollimateNode(server.url, GATEWAY, KEY)
        if server.gateway
        else CollimateNode(server.url, DAEMON)
    )


def sent(server, session="s"):
    requests = [replace(r, path=r.path.replace(f"/{session}", "/s")) for r in server.requests]
    server.requests.clear()
    return requests


@pytest.mark.parametrize("egress", [None, {"mode": "none"}], ids=["open", "blocked"])
@pytest.mark.parametrize("service", ["daemon", "socket", "gateway"])
def test_a_lifecycle_sends_the_same_requests(service, egress, socket_path):
    path = socket_path if service == "socket" else None
    with running(service == "gateway", socket_path=path) as server, asyncio.Runner() as runner:
        client, node = their_client(server), our_node(server)
        health = client.health()
        session = client.create_session(TEMPLATE, egress=egress)["session_id"]
        result = client.session_exec(session, command="echo é; exit 3", timeout_seconds=7)
        client.delete_session(session)
        theirs = sent(server, session)

        assert runner.run(node.health()) == health
        session = runner.run(node.create(TEMPLATE, blocks_network=bool(egress)))
        ours = runner.run(node.run(session, "echo é; exit 3", 7))
        assert ours == (result["exit_code"], result["stdout"]) == (3, "é\n")
        runner.run(node.delete(session))
        runner.run(node.close())
        assert sent(server, session) == theirs
        assert len(theirs) == 4


@either_service
def test_every_fault_is_retried_as_often(gateway, monkeypatch):
    from collimate_rl import CollimateError, GatewayError

    monkeypatch.setattr("orchestrator.runtime.retries.random.uniform", lambda *_: 0)
    with running(gateway) as server, asyncio.Runner() as runner:
        client, node = their_client(server), our_node(server)
        operations = {
            "health": (client.health, node.health),
            "create": (lambda: client.create_session(TEMPLATE), lambda: node.create(TEMPLATE)),
            "exec": (
                lambda: client.session_exec("s", command="true"),
                lambda: node.run("s", "true", 30),
            ),
            "delete": (lambda: client.delete_session("s"), lambda: node.delete("s")),
        }
        if gateway:
            operations["poll"] = (lambda: client.get_template("t"), lambda: node.template("t"))
            operations["bake"] = (
                lambda: client.create_template(name="t", image=IMAGE, width=1),
                lambda: node.bake("t", IMAGE, {}),
            )
        statuses = [400, 401, 404, 410, 429, 500, 501, 502, 503, 504]
        faults = [server.error(status, code) for status in statuses for code in CODES]
        for fault in [*faults, HANG_UP, Reply(200, b"<html>")]:
            for operation, (their_call, our_call) in operations.items():
                server.faults[operation] = [fault] * 20
                with suppress(CollimateError, GatewayError):
                    their_call()
                theirs = sent(server)
                with suppress(HttpError):
                    runner.run(our_call())
                assert sent(server) == theirs != [], (operation, fault)
        runner.run(node.close())


@pytest.mark.parametrize(
    ("image", "script", "failure"),
    [
        (IMAGE, None, None),
        (IMAGE, "true", None),
        (IMAGE, "echo no pip; false", "no pip"),
        ("no:such", None, "manifest unknown"),
    ],
)
def test_a_bake_sends_the_same_requests(image, script, failure, monkeypatch):
    from collimate_rl import template as theirs

    if (script or failure) and not hasattr(theirs, "TemplateBakeFailed"):
        pytest.skip("release 0.3.0 knows neither a bake's network nor its failure")

    def outcome(error):
        return pytest.raises(error, match=failure) if failure else nullcontext()

    monkeypatch.setattr("orchestrator.integrations.collimate.templates.POLL_S", 0)
    with (
        running(gateway=True) as first,
        running(gateway=True) as second,
        asyncio.Runner() as runner,
    ):
        node = our_node(first)
        with outcome(InputError):
            runner.run(bake(node, image, script, has_network=False, timeout_s=60))
        runner.run(node.close())
        name, ready = (
            first.requests[0].body["name"],
            script and theirs.Ready(cmd=script, network=True),
        )
        handle = theirs.Template.bake(
            their_client(second), name=name, image=image, ready=ready, width=1
        )
        with outcome(failure and theirs.TemplateBakeFailed):
            handle.wait(poll_interval=0)
        assert first.requests == second.requests
        assert first.operations == ["bake", *["poll"] * 4]


def test_their_stand_in_runs_our_sandboxes(monkeypatch):
    from collimate_rl import CollimateClient
    from collimate_rl.local_backend import LocalCollimateBackend

    async def main(url):
        config = SandboxConfig(backend="collimate", urls=[url], template="py", python=PYTHON)
        backend, data = CollimateBackend(config), os.urandom(200_000)
        await backend.build()
        await backend.start()
        sandbox = await backend.open()
        await sandbox.write_file("a/b", data)
        assert await sandbox.read_file("a/b") == data
        source = "import sys; print(input()); sys.exit('bad')"
        assert await sandbox.exec(["python", "-c", source], 20, b"hi") == CommandResult(
            1, b"hi\n", b"bad\n"
        )
        assert (await sandbox.exec(["sleep", "60"], 0.2)).exceeded == "time"
        assert len(CollimateClient(url).list_sessions()) == 1
        await backend.close()

    with tempfile.TemporaryDirectory() as folder, LocalCollimateBackend() as server:
        Path(folder).chmod(0o755)
        monkeypatch.setenv("TMPDIR", folder)
        asyncio.run(main(server.base_url))
        assert CollimateClient(server.base_url).list_sessions() == []
