"""What a spec asks of the backends whose sandboxes are virtual machines, on stand-ins."""

import socket
from pathlib import Path

import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.sandbox.base import CommandResult, StdlibSource
from orchestrator.sandbox.remote.sandbox import SAME_USER
from orchestrator.sandbox.spec import SandboxSpec
from tests.integrations.collimate import server as collimate
from tests.integrations.prime import server as prime
from tests.loopback import Loopback, Reply
from tests.sandbox.driving import Sleeper, python, shell, with_pool
from tests.sandbox.machine import IS_ROOT
from tests.sandbox.wheels import make_wheel

pytestmark = pytest.mark.soak
needs_root = pytest.mark.skipif(not IS_ROOT, reason="the stand-in's machines are the test's user")
PRIME = SandboxConfig(backend="prime")


@pytest.fixture
def server():
    with prime.running() as server:
        yield server


@pytest.fixture(params=["prime", "collimate"])
def service(request):
    with prime.serving() if request.param == "prime" else collimate.serving(True) as config:
        yield config


def within(config, scenario, **spec):
    async def in_one(pool):
        async with pool.fresh(SandboxSpec(**spec)) as sandbox:
            return await scenario(sandbox)

    return with_pool(config, in_one)


async def reaches(sandbox, listener):
    code = f"import socket; socket.create_connection({listener.getsockname()}, 5)"
    return (await python(sandbox, code)).exit_code == 0


def test_folders_variables_and_the_working_folder(service):
    script = 'touch made /logs/verifier/made; echo "$PWD|$NOTE|$IMAGE_VARIABLE"'
    spec = {"folders": ("/app", "/logs/verifier"), "variables": (("NOTE", "é '$(x)"),)}
    result = within(service, lambda sandbox: shell(sandbox, script), workdir="/app", **spec)
    assert result == CommandResult(0, "/app|é '$(x)|\n".encode())


@pytest.mark.parametrize("has_network", [False, True])
def test_there_is_no_network_unless_the_spec_has_one(service, has_network):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reached = within(service, lambda box: reaches(box, listener), has_network=has_network)
    assert reached == has_network


@needs_root
def test_a_writable_sandbox_is_the_image_as_it_is(service):
    script = "touch /etc/made && chown ann /etc/made && echo $PWD $HOME $IMAGE_VARIABLE $(id -u)"
    result = within(service, lambda sandbox: shell(sandbox, script), is_writable=True)
    assert result == CommandResult(0, b"/srv /root 1 0\n")


@needs_root
def test_root_can_neither_end_its_supervisor_nor_leave_a_process(server):
    sleeper = Sleeper()
    script = f"""
setsid {sleeper.command} &
for name in INT TERM KILL STOP; do kill -$name $PPID; done
{{ echo forged > /proc/$PPID/fd/1; }} 2> /dev/null || echo refused
"""

    async def scenario(sandbox):
        assert await shell(sandbox, script) == CommandResult(0, b"refused\n")
        assert not sleeper.count()

    within(PRIME, scenario, is_writable=True)


def test_without_a_namespace_killing_the_supervisor_ends_a_writable_sandbox(server, caplog):
    server.images[prime.IMAGE] = {
        "options": ["/usr/bin/setpriv", "--bounding-set=-sys_admin", "--inh-caps=-all"] * IS_ROOT
    }

    async def scenario(sandbox):
        return [(await shell(sandbox, script)).exit_code for script in ("kill -9 $PPID", "true")]

    assert within(PRIME, scenario, is_writable=True) == [137, 137]
    assert SAME_USER in caplog.text


@needs_root
def test_a_python_that_only_root_can_read_runs_as_root_with_a_warning(server, caplog):
    options = ["--ro-bind", str(Path("/usr/bin/python3").resolve()), "/root/python3"]
    server.images[prime.IMAGE] = {"options": options, "path": "/root:/usr/bin"}
    result = within(PRIME, lambda sandbox: python(sandbox, "import os; print(os.getuid())"))
    assert (result.stdout, SAME_USER in caplog.text) == (b"0\n", True)


@needs_root
def test_prime_switches_the_user_and_the_network(server):
    async def scenario(sandbox):
        await shell(sandbox, "echo kept > /etc/note")
        await sandbox.switch(user="ann", has_network=True)
        result = await shell(sandbox, "echo $(id -u) $(id -g) $HOME $(cat /etc/note)")
        assert (result.stdout, await reaches(sandbox, listener)) == (
            b"1234 1235 /home/ann kept\n",
            True,
        )
        await sandbox.switch(user=None, has_network=False)
        assert not await reaches(sandbox, listener)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        within(PRIME, scenario, is_writable=True)


def test_rlruns_own_programs_import_nothing_that_code_has_planted(server):
    async def scenario(sandbox):
        await shell(sandbox, "echo 'raise SystemExit(3)' > json.py")
        return [
            (await python(sandbox, kind("import json"))).exit_code for kind in (str, StdlibSource)
        ]

    assert within(PRIME, scenario) == [3, 0]


def test_collimate_refuses_to_switch_the_network():
    with collimate.serving(False) as config, pytest.raises(InputError, match="cannot change"):
        within(config, lambda sandbox: sandbox.switch(user=None, has_network=True))


def test_prime_installs_python_once_in_an_image_without_it(server, tmp_path):
    for name in ("sh", "head", "ln", "mkdir", "rm", "sync"):
        (tmp_path / name).symlink_to(f"/bin/{name}")
    (tmp_path / "apt-get").write_text(
        "#!/bin/sh\n[ $1 = update ] || ln -s /usr/bin/python3 /opt/bin\n"
    )
    (tmp_path / "apt-get").chmod(0o755)
    tmp_path.chmod(0o755)
    options = ["--ro-bind", tmp_path, "/opt/tools"]
    server.images["bare:1"] = {"options": options, "path": "/opt/tools:/opt/bin"}

    def run():
        return within(PRIME, lambda sandbox: python(sandbox, "print(1)"), image="bare:1").stdout

    assert run() == run() == b"1\n"
    assert [each.ttl_s for each in server.checkpoints.values()] == [30 * 86_400]
    assert [box.machine.has_network for box in server.created].count(True) == 1
    server.checkpoints.popitem()[1].delete()
    assert (run(), len(server.checkpoints), server.boxes) == (b"1\n", 1, {})


def test_requirements_are_installed_once_and_cannot_be_changed(service, tmp_path):
    wheels = {f"/{w.name}": w for w in (make_wheel(tmp_path, name) for name in ("dep", "pytest"))}
    script = "dep; python -c 'import pytest'; touch $VIRTUAL_ENV/bin/dep 2> /dev/null || echo kept"

    async def scenario(sandbox):
        assert (await python(sandbox, "import dep; print(dep.VERSION)")).stdout == b"1.0\n"
        assert await shell(sandbox, script) == CommandResult(0, b"dep 1.0\n" + b"kept\n" * IS_ROOT)
        assert not await reaches(sandbox, listener)

    with (
        Loopback(lambda request: Reply(200, wheels[request.path].read_bytes())) as index,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        lock = "".join(f"{index.url}{path}\n" for path in wheels)
        for _ in range(2):
            within(service, scenario, requirements=lock)
    assert sorted(request.path for request in index.requests) == sorted(wheels)


def test_a_failed_installation_gives_pips_reason(service):
    with pytest.raises(InputError, match="No matching distribution found for absent==1"):
        within(service, None, requirements="--no-index\nabsent==1\n")
