"""What `local`, with namespaces, gives a task that has a `SandboxSpec`."""

import asyncio
import os
import resource
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.sandbox.base import CommandResult
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.sandbox.spec import DEFAULT_SPEC, SandboxSpec
from tests.sandbox.driving import python, shell, soon, with_pool
from tests.sandbox.restricted import has_namespaces

pytestmark = pytest.mark.skipif(not has_namespaces(), reason="Landlock cannot give these")

WORKSPACE = SandboxSpec(is_workspace=True)


def run(spec, *scripts, runner=shell, **settings):
    async def scenario(pool):
        async with pool.fresh(spec) as sandbox:
            return [await runner(sandbox, script) for script in scripts]

    return with_pool(SandboxConfig(), scenario, **settings)


def test_folders_are_writable_and_private_wherever_they_lie():
    library = Path(os.__file__).parent
    folders = (
        *("/app", "/logs", "/logs/verifier", "/home/user/x", "/usr/src/app", "/tmp/a/b", "/é x"),
        *("/opt", "/etc", "/var", "/usr/local", "/lib/rlrun-test/x", f"{library}/json/new"),
        # Read-only folders lie in these, and must stay.
        *(str(Path(sys.base_prefix).parent), str(Path(sys.prefix).parent)),
    )
    folders = tuple(folder for folder in folders if folder != "/")
    spec = SandboxSpec(folders=folders, workdir="/workspace")
    files = [f"{folder}/rlrun-canary" for folder in (*folders, "/workspace")]
    count = f"import os; print(sum(map(os.path.exists, {files})))"

    async def scenario(pool):
        async with pool.fresh(spec) as sandbox, pool.fresh(spec) as neighbour:
            written = await python(sandbox, f"for file in {files}: open(file, 'w')")
            assert written == CommandResult(0)
            assert (await python(sandbox, count)).stdout == b"%d\n" % len(files)
            assert (await python(neighbour, count)).stdout == b"0\n"
            started = await shell(sandbox, "pwd; whoami; python3 -c 'import json, pytest'")
            assert started == CommandResult(0, b"/workspace\nuser\n")
            for folder in ("/", "/usr/lib", library, library / "json", "/opt/rlrun", "/home"):
                if str(folder) not in folders:
                    assert b"Read-only" in (await shell(sandbox, f"touch {folder}/x")).stderr

    with_pool(SandboxConfig(), scenario, concurrency=2)
    assert not any(Path(file).exists() for file in files if os.access(Path(file).parent, os.X_OK))


def test_folders_share_the_specs_disk_limit():
    spec = SandboxSpec(folders=("/app", "/logs"), disk_mb=8)
    *within, beyond = run(
        spec, *(f"head -c 3M /dev/zero > {folder}/file" for folder in ("/app", "/logs", "/tmp"))
    )
    assert within == [CommandResult(0)] * 2
    assert b"No space left" in beyond.stderr


def test_the_spec_sets_the_memory_limit():
    code = "data = b'x' * (100 * 2**20)"
    assert run(SandboxSpec(memory_mb=256), code, runner=python, memory_mb=64) == [CommandResult(0)]
    assert run(SandboxSpec(memory_mb=64), code, runner=python)[0].exit_code


def test_variables_reach_commands_and_not_the_server():
    variables = {"A": "two 'words'\né", "PYTHONPATH": "/app", "PATH": "/app:/usr/bin:/bin"}
    spec = SandboxSpec(workdir="/", folders=("/app",), variables=tuple(variables.items()))

    async def scenario(pool):
        async with pool.fresh(spec) as sandbox:
            await sandbox.write_file("/app/mine.py", b"import os; print(os.environ['A'])")
            expected = CommandResult(0, f"{variables['A']}\n".encode())
            assert await python(sandbox, "import mine") == expected
            assert await shell(sandbox, "python3 -c 'import mine, pytest'") == expected
        # The server itself would not start with this one.
        async with pool.fresh(SandboxSpec(variables=(("PYTHONHOME", "/absent"),))) as sandbox:
            assert await shell(sandbox, "echo $PYTHONHOME") == CommandResult(0, b"/absent\n")

    with_pool(SandboxConfig(), scenario)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"image": "python:3.12"}, "image.*container"),
        ({"is_writable": True}, "writable.*container"),
        ({"has_network": True}, "network.*container"),
        ({"folders": ("/",)}, "cannot make `/` writable"),
        ({"folders": ("/bin",)}, "cannot make `/bin` writable"),
        ({"workdir": "/proc/x"}, "cannot make `/proc/x` writable"),
        ({"folders": ("app",)}, "must be an absolute path"),
        ({"variables": (("A=B", "c"),)}, "'A=B' cannot be an environment variable"),
    ],
)
def test_what_it_cannot_give_is_refused(asked, message):
    with pytest.raises(InputError, match=message):
        run(SandboxSpec(**asked))


def test_a_repository_can_be_worked_on_as_scripts_expect():
    test = """
import getpass, os, pty, socket

def test_it():
    assert getpass.getuser() == "user"
    leader, follower = pty.openpty()
    os.write(follower, b"x")
    assert os.read(leader, 1) == b"x"
    with socket.create_server(("localhost", 80)):
        socket.create_connection((socket.gethostname(), 80)).close()
    for file in [open(f"/var/tmp/{number}", "w") for number in range(900)]:
        file.close()
"""
    script = f"""
set -euo pipefail
cat > test_it.py <<'END'{test}END
git -c init.defaultBranch=main init -q && git add . && git commit -qm first
diff <(git ls-files) <(echo test_it.py)
mkdir /tmp/many && (cd /tmp/many && seq 12000 | xargs touch)
PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest -q >&2
"""

    async def bash(sandbox, script):
        return await sandbox.exec(["bash", "-c", script], 60)

    (result,) = run(SandboxSpec(workdir="/app"), script, runner=bash)
    assert result.exit_code == 0, result.stderr.decode()
    assert b"1 passed" in result.stderr
    assert b"warning" not in result.stderr


def test_its_loopback_and_terminals_are_its_own():
    connect = "import socket; socket.create_connection(('127.0.0.1', {}))"
    listen = """
import pty, socket, time
kept = socket.create_server(('127.0.0.1', 4000)), pty.openpty()
with open('/proc/self/comm', 'w') as name: name.write('ready')
time.sleep(600)
"""

    async def scenario(pool):
        host = await asyncio.start_server(lambda *_: None, "127.0.0.1", 0)
        async with host, pool.fresh(WORKSPACE) as sandbox, pool.fresh(WORKSPACE) as neighbour:
            listening = asyncio.create_task(python(neighbour, listen, timeout_s=600))
            await soon(lambda: any(map(_is_ready, psutil.Process().children(recursive=True))))
            for port in (4000, host.sockets[0].getsockname()[1]):
                refused = await python(sandbox, connect.format(port))
                assert b"ConnectionRefusedError" in refused.stderr
            assert await shell(sandbox, "ls /dev/pts") == CommandResult(0, b"ptmx\n")
            assert not listening.done()
            listening.cancel()

    with_pool(SandboxConfig(), scenario, concurrency=2)


def _is_ready(process):
    with suppress(psutil.Error):
        return process.name() == "ready"


@pytest.mark.parametrize("spec", [DEFAULT_SPEC, WORKSPACE], ids=["grader", "workspace"])
def test_a_hidden_folder_is_hidden_under_every_name(spec):
    """A virtual environment's lib64 links to its lib."""
    folder = Path(psutil.__file__).parent.resolve()
    names = [folder, *Path(sys.prefix).glob("lib*/python*/site-packages/psutil")]

    async def scenario():
        pool = SandboxPool(SandboxConfig(), [folder, folder / "__init__.py"])
        try:
            async with pool.fresh(spec) as sandbox:
                return await shell(sandbox, f"find {' '.join(map(str, names))} -type f")
        finally:
            await pool.close()

    assert asyncio.run(scenario()).stdout == b""


def test_it_starts_while_rlrun_has_many_files_open():
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 400:
        pytest.skip("this process may not have that many")
    with ExitStack() as files:
        for _ in range(300):
            files.enter_context(Path(os.devnull).open())
        assert run(DEFAULT_SPEC, "ls /proc/self/fd") == [CommandResult(0, b"0\n1\n2\n3\n")]
