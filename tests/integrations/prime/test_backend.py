"""The real `prime-sandboxes` client against the stand-in: what it costs, and what a failure does."""

import asyncio
import importlib
import logging
import sys
import traceback

import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.sandbox.base import CommandResult, SandboxError
from orchestrator.sandbox.spec import SandboxSpec
from tests.integrations.prime.server import IMAGE, KEY, LOSE_REPLY, running
from tests.sandbox.driving import Sleeper, shell, soon, with_pool

pytestmark = pytest.mark.slow
PRIME = SandboxConfig(backend="prime")
MACHINE = "orchestrator.integrations.prime.machine"


@pytest.fixture(autouse=True)
def server(monkeypatch, caplog):
    """Every test also shows that no sandbox is left, and that the key is in no log."""
    monkeypatch.setattr(f"{MACHINE}.POLL_S", 0)
    monkeypatch.setattr("orchestrator.integrations.prime.backend.RETRY_DELAYS_S", (0, 0))
    caplog.set_level(logging.DEBUG)
    with running() as server:
        yield server
        assert not server.boxes
    assert KEY not in "".join(record.getMessage() for record in caplog.get_records("call"))


def start(spec=None, **settings):
    with_pool(PRIME, lambda pool: pool.start(spec or SandboxSpec()), **settings)


def test_the_request_has_the_limits_a_lifetime_and_no_network(server):
    server.images["mine:1"] = {}
    start()
    spec = SandboxSpec("mine:1", cpus=1.5, memory_mb=3000, disk_mb=10_240, has_network=True)
    start(spec, lifetime_minutes=7)
    keys = "docker_image cpu_cores memory_gb disk_size_gb timeout_minutes network_allowlist"
    assert [[box.request.get(key) for key in keys.split()] for box in server.created] == [
        [IMAGE, 1, 1, 5, 120, []],
        ["mine:1", 2, 3, 15, 7, None],
    ]


def test_all_specs_share_one_client(monkeypatch):
    from orchestrator.integrations.prime import service

    made, client = [], service.AsyncSandboxClient
    monkeypatch.setattr(
        service, "AsyncSandboxClient", lambda **key: made.append(client(**key)) or made[-1]
    )
    specs = SandboxSpec(), SandboxSpec(cpus=2)
    with_pool(PRIME, lambda pool: asyncio.gather(*map(pool.start, specs)))
    assert [each.client.client.is_closed for each in made] == [True]


@pytest.mark.parametrize(
    ("spec", "settings", "status", "remedy"),
    [
        ({}, {"api_key_env": "RLRUN_UNSET"}, None, "RLRUN_UNSET is not set"),
        ({}, {"api_key_env": "RLRUN_WRONG"}, None, "check the key in RLRUN_WRONG"),
        ({}, {}, 402, "add credit"),
        ({}, {}, 422, r"422: no luck with \[key\]"),
        ({}, {}, 500, "500.*PRIME_API_BASE_URL"),
        ({"image": "no:such"}, {}, None, "no:such.*IMAGE_PULL_FAILED.*check the image"),
        ({}, {"python": "/no/python"}, None, "No such file.*`sandbox.python`"),
        ({"build_context": "."}, {}, None, "`prime` sandbox cannot give .*`build_context`"),
    ],
)
def test_start_names_the_remedy(server, spec, settings, status, remedy, monkeypatch):
    monkeypatch.setenv("RLRUN_WRONG", "wrong")
    server.faults["create"] = [server.error(status)] * 3 if status else []
    with pytest.raises(InputError, match=remedy) as caught:
        start(SandboxSpec(**spec), **settings)
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_a_missing_key_or_package_is_named_before_any_request(server, monkeypatch):
    monkeypatch.delenv("PRIME_API_KEY")
    with pytest.raises(InputError, match="PRIME_API_KEY is not set"):
        start()
    for name in [
        name for name in sys.modules if name.startswith("orchestrator.integrations.prime.")
    ]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "prime_sandboxes", None)
    with pytest.raises(InputError, match="its `prime` extra"):
        importlib.import_module("orchestrator.integrations.prime.backend")
    assert not server.requests


def test_a_failed_creation_costs_one_sandbox(server):
    async def use(pool):
        async with pool.fresh() as sandbox:
            return await shell(sandbox, "echo well")

    async def scenario(pool):
        server.faults["create"] = [server.error(500)]
        await pool.start()
        server.faults["create"] = [server.error(500)]
        return await asyncio.gather(*(use(pool) for _ in range(3)), return_exceptions=True)

    results = with_pool(PRIME, scenario)
    assert results.count(CommandResult(0, b"well\n")) == 2
    assert [each.kind for each in results if isinstance(each, SandboxError)] == ["http_500"]


def test_a_sandbox_whose_id_never_arrived_is_deleted_and_no_other(server):
    async def scenario(pool):
        async with pool.fresh():
            kept, server.faults["create"] = list(server.boxes), [LOSE_REPLY] * 3
            with pytest.raises(SandboxError):
                async with pool.fresh():
                    pass
            assert len(server.created) == 3  # the probe's, and one for each `fresh`
            await soon(lambda: list(server.boxes) == kept)

    with_pool(PRIME, scenario)


@pytest.mark.parametrize("is_answered", [True, False])
def test_cancelling_a_start_deletes_the_sandbox_being_made(server, is_answered, monkeypatch):
    async def scenario(pool):
        server.may_answer_create.clear()
        starting = asyncio.create_task(pool.start())
        await soon(lambda: server.boxes)
        starting.cancel()
        if is_answered:
            asyncio.get_running_loop().call_later(0.1, server.may_answer_create.set)
        else:
            monkeypatch.setattr(f"{MACHINE}.LATE_REPLY_S", 0)

    with_pool(PRIME, scenario)
    assert server.operations == ["create", "delete" if is_answered else "bulk_delete"]


@pytest.mark.parametrize("failures", [1, 2])
def test_a_failed_deletion_is_tried_again_and_then_reported(server, failures, caplog):
    async def scenario(pool):
        async with pool.fresh():
            server.faults["delete"] = [server.error(500)] * failures

    with_pool(PRIME, scenario)
    name = server.created[-1].request["name"]
    assert (f"lifetime ends: {name}" in caplog.text) == bool(server.boxes) == (failures == 2)
    server.boxes.clear()


def test_a_process_that_a_failing_machine_kills_is_not_the_codes_fault(server):
    sleeper = Sleeper()

    async def scenario(pool):
        async with pool.fresh() as sandbox:
            command = asyncio.create_task(shell(sandbox, sleeper.command))
            await soon(sleeper.count)
            box = server.created[-1]
            box.status, box.error_type = "ERROR", "NODE_FAILURE"
            box.machine.processes()[0].kill()
            await command

    with pytest.raises(SandboxError, match="NODE_FAILURE"):
        with_pool(PRIME, scenario)


def test_a_broken_stream_neither_repeats_a_command_nor_loses_its_output(server):
    async def scenario(pool):
        async with pool.fresh() as sandbox:
            server.faults["start"], server.cuts = [LOSE_REPLY], 1
            return await shell(sandbox, "echo x >> log; sleep 0.1; cat log")

    assert with_pool(PRIME, scenario) == CommandResult(0, b"x\n")
    assert "connect" in server.operations


@pytest.mark.parametrize(
    ("error_type", "is_writable", "outcome"),
    [
        ("NODE_FAILURE", True, "NODE_FAILURE"),
        ("TIMEOUT", False, "raise `sandbox.lifetime_minutes`"),
        ("SANDBOX_UNRESPONSIVE", False, "SANDBOX_UNRESPONSIVE"),
        (
            "SANDBOX_UNRESPONSIVE",
            True,
            CommandResult(137, stderr=b"the sandbox stopped responding\n"),
        ),
        (
            "OOM_KILLED",
            False,
            CommandResult(137, stderr=b"the sandbox ran out of memory\n", exceeded="memory"),
        ),
    ],
)
def test_a_lost_machine_is_an_outage_unless_code_can_cause_it(
    server, error_type, is_writable, outcome
):
    sleeper = Sleeper()

    async def scenario(pool):
        async with pool.fresh(SandboxSpec(is_writable=is_writable)) as sandbox:
            command = asyncio.create_task(shell(sandbox, sleeper.command))
            await soon(sleeper.count)
            server.created[-1].fail(error_type)
            return await command, await shell(sandbox, "true")

    if isinstance(outcome, CommandResult):
        assert with_pool(PRIME, scenario) == (outcome, outcome)
    else:
        with pytest.raises(SandboxError, match=outcome):
            with_pool(PRIME, scenario)
