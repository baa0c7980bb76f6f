"""Containers as a task's spec asks for them."""

import asyncio
import json
import re
import shlex
import shutil

import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.sandbox.base import PYTHON, CommandResult, StdlibSource
from orchestrator.sandbox.container.build_context import context_hash
from orchestrator.sandbox.container.docker import BUILT
from orchestrator.sandbox.spec import SandboxSpec
from tests.configs import write
from tests.sandbox.driving import PATIENCE_S, Sleeper, python, shell, soon, with_pool
from tests.sandbox.image import containers_of, imported_image, output
from tests.sandbox.wheels import make_wheel

pytestmark = pytest.mark.slow
WRITABLE = SandboxSpec(is_writable=True)


@pytest.fixture
def config(image):
    yield SandboxConfig(backend="container", runtime="podman", image=image)
    assert containers_of(image) == []


def with_spec(config, spec, scenario, **settings):
    async def in_one(pool):
        async with pool.fresh(spec) as sandbox:
            return await scenario(sandbox)

    return with_pool(config, in_one, **settings)


async def trusted(sandbox, code, *arguments, stdin=b""):
    command = [PYTHON, "-I", "-c", StdlibSource(code), *arguments]
    return await sandbox.exec(command, PATIENCE_S, stdin)


def test_root_can_write_anywhere_in_its_own_sandbox_and_do_little_else(config, caplog):
    spec = SandboxSpec(is_writable=True, workdir="/app", folders=("/logs/verifier",))
    sleeper = Sleeper()
    code = f"""
import os, socket, subprocess
os.chown('/usr/bin/new', 7, 7)
server = socket.create_server(('127.0.0.1', 80))
socket.create_connection(server.getsockname())
subprocess.Popen({sleeper.command.split()}, user=7)
status = dict(line.split(':', 1) for line in open('/proc/self/status'))
print(os.getuid(), os.getcwd(), int(status['CapBnd'], 16), *socket.if_nameindex())
"""

    async def scenario(pool):
        async with pool.fresh(spec) as sandbox:
            assert await shell(
                sandbox, "> /usr/bin/new > /tmp/a > /logs/verifier/a"
            ) == CommandResult(0)
            assert await python(sandbox, code) == CommandResult(0, b"0 /app 251 (1, 'lo')\n")
            assert not sleeper.count()
            await shell(sandbox, "rm -r /app; mkdir /app; > /app/anew")
            assert (await shell(sandbox, "ls")).stdout == b"anew\n"
            assert (await shell(sandbox, "head -c 5000000 /dev/zero > big")).exit_code
        async with pool.fresh(spec) as sandbox:
            assert (await shell(sandbox, "ls /usr/bin/new")).exit_code

    with_pool(config, scenario, disk_mb=4)
    assert "limits each file but not their sum" in caplog.text


@pytest.mark.soak
def test_the_images_user_folder_and_variables_hold(config, tmp_path):
    lines = [
        f"FROM {config.image}",
        "RUN echo ann:x:70:71::/home/ann:/bin/sh > /etc/passwd; echo staff:x:50:ann > /etc/group; mkdir /tests; > /tests/kept",
        'ENV OWN="a $ b" CHANGED=image OMP_NUM_THREADS=4 LD_PRELOAD=libc.so.6',
        "WORKDIR /work",
        "USER ann",
        'ENTRYPOINT ["/absent"]',
    ]
    write(tmp_path / "Dockerfile", "\n".join(lines))
    spec = SandboxSpec(
        build_context=str(tmp_path),
        is_writable=True,
        folders=("/tests", "/logs"),
        variables=(("CHANGED", "é\n$OWN"),),
    )
    code = "import json, os; print(json.dumps([os.getuid(), os.getgid(), os.getgroups(), os.getcwd(), *map(os.getenv, ('HOME', 'OWN', 'CHANGED', 'OMP_NUM_THREADS', 'LD_PRELOAD'))]))"
    expected = [70, 71, [50], "/work", "/home/ann", "a $ b", "é\n$OWN", "4", "libc.so.6"]

    async def scenario(sandbox):
        for run in (python, trusted):
            assert json.loads((await run(sandbox, code)).stdout) == expected
        script = "> /tests/new > /logs/new; ls /tests > /dev/stdout; echo > /usr/new"
        result = await shell(sandbox, script)
        assert (result.stdout, b"Permission denied" in result.stderr) == (b"kept\nnew\n", True)

    try:
        with_spec(config, spec, scenario)
    finally:
        output("podman", "rmi", "--force", "--ignore", f"{BUILT}:{context_hash(tmp_path)}")


def test_the_first_process_is_out_of_roots_reach(config):
    attempts = """
import os
for attempt in (
    "open('/proc/1/mem', 'rb')", "open('/proc/1/environ').read()", "open('/proc/1/fd/0', 'rb')", "open('/proc/1/fd/1', 'wb')",
    "open('/proc/1/exe', 'rb')", "open('/.rlrun/lib/libc.so.6', 'ab')", "open('/.rlrun/new', 'w')", "os.rename('/.rlrun', '/moved')",
):
    try:
        eval(attempt)
        print(attempt)
    except OSError:
        pass
for number in range(1, 32):
    os.kill(1, number)
"""
    loaded = """
import glob, hashlib, json, os, tarfile, zlib
mounted = {os.stat(path).st_ino for path in glob.glob('/.rlrun/**/*.so*', recursive=True)}
print({int(line.split()[4]) in mounted for line in open('/proc/self/maps') if '.so' in line})
"""

    async def scenario(sandbox):
        assert await python(sandbox, attempts) == CommandResult(0)
        await shell(
            sandbox,
            "echo /canary.so > /etc/ld.so.preload; echo 'exit()' > json.py; rm -r /usr/lib/python3*",
        )
        assert b"canary" in (await shell(sandbox, "true")).stderr
        assert await trusted(sandbox, loaded) == CommandResult(0, b"{True}\n")

    with_spec(config, WRITABLE, scenario)


def test_what_root_left_behind_does_not_reach_the_next_first_process(config, tmp_path, monkeypatch):
    # A real network would have podman change this machine's firewall.
    offline = 'case "$*" in *--network=none*) ;; run*) shift; set -- run --network=none "$@";; esac'
    script = f'#!/bin/sh\n{offline}\nexec {shlex.quote(shutil.which("podman"))} "$@"'
    write(tmp_path / "podman", script).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    spec = SandboxSpec(is_writable=True, workdir="/app", has_network=True)
    is_loaded = "import locale; print('canary' in open('/proc/self/maps').read(), locale.setlocale(locale.LC_CTYPE))"

    async def scenario(sandbox):
        script = "cat /.rlrun/lib/libm.so.6 > /canary.so; echo /canary.so > /etc/ld.so.preload; cat /proc/self/maps"
        assert b"canary" in (await shell(sandbox, script)).stdout
        await sandbox.switch(None, has_network=False)
        assert await trusted(sandbox, is_loaded) == CommandResult(0, b"False C\n")
        await trusted(sandbox, "import os; os.rmdir('/app'); open('/app', 'w')")
        await sandbox.switch(None, has_network=True)
        assert (await trusted(sandbox, "")).exit_code == 137

    with_spec(config, spec, scenario)


@pytest.mark.soak
def test_an_image_needs_no_python(config, tmp_path, caplog):
    async def scenario(sandbox):
        assert (await shell(sandbox, "python3")).exit_code == 127
        code = "import sys; print(__name__, sys.argv, sys.stdin.read()); sys.exit(3)"
        for run in (python, trusted):
            expected = CommandResult(3, b"__main__ ['-c', 'a'] in\n")
            assert await run(sandbox, code, "a", stdin=b"in") == expected
        failure = await trusted(sandbox, "1 / 0")
        assert (failure.exit_code, failure.stderr[-17:]) == (1, b"division by zero\n")

    with imported_image(tmp_path, has_python=False) as bare:
        with_spec(config, WRITABLE, scenario, image=bare)
        assert "only its standard library" not in caplog.text
        with_spec(config, SandboxSpec(), scenario, image=bare)
        assert "only its standard library" in caplog.text


@pytest.mark.soak
def test_the_images_python_serves_where_the_hosts_cannot(config, tmp_path, monkeypatch, caplog):
    refusal = 'for word; do case "$word" in --mount=*) exit 125;; esac; done'
    script = f'#!/bin/sh\n{refusal}\nexec {shlex.quote(shutil.which("podman"))} "$@"'
    write(tmp_path / "podman", script).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    result = with_spec(
        config, WRITABLE, lambda sandbox: trusted(sandbox, "import sys; print(sys.prefix)")
    )
    assert result == CommandResult(0, b"/usr\n")
    assert "its checks run on the image's" in caplog.text


@pytest.mark.soak
def test_a_read_only_root_gets_folders_and_limits(config, caplog):
    spec = SandboxSpec(workdir="/app", folders=("/app", "/app/logs"), cpus=0.5, is_workspace=True)
    script = "> a > logs/a > /tmp/a; pwd; id -u; cd /sys/fs/cgroup; cat cpu.max cpu/cpu.cfs_quota_us; > /usr/a"
    result = with_spec(config, spec, lambda sandbox: shell(sandbox, script))
    assert result.stdout.split()[:2] == [b"/app", b"65534"]
    assert b"/usr/a: Read-only file system" in result.stderr
    assert (b"50000" in result.stdout.split()) != ("`cpus` is not enforced" in caplog.text)


def test_requirements_are_installed_for_the_images_python(config, tmp_path, sandbox_cache):
    wheel = make_wheel(tmp_path, "tiny", "2.0")
    spec = SandboxSpec(requirements=f"--find-links {tmp_path}\ntiny==2.0", is_writable=True)

    async def scenario(sandbox):
        assert await shell(sandbox, "tiny") == CommandResult(0, b"tiny 2.0\n")
        code = "import sys, tiny; print(sys.base_prefix); open(tiny.__file__, 'w')"
        result = await python(sandbox, code)
        assert (result.stdout, b"Read-only file system" in result.stderr) == (b"/usr\n", True)
        assert (await shell(sandbox, f"ls {wheel}")).exit_code

    with_spec(config, spec, scenario)


@pytest.mark.soak
def test_requirements_need_the_images_python(config, sandbox_cache):
    with pytest.raises(InputError, match=r"cannot be installed: .*`sandbox\.python`.*python9"):
        with_pool(config, lambda pool: pool.start(SandboxSpec(requirements="a")), python="python9")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"workdir": "app"}, "must be an absolute path"),
        ({"folders": ("/app/../proc/1",)}, "as a folder of its own"),
        ({"folders": ("/a:ro",)}, "as a writable folder"),
        ({"variables": (("A=B", ""),)}, "cannot be set"),
        pytest.param(
            {"workdir": "/absent"}, "No such file or directory: '/absent'", marks=pytest.mark.soak
        ),
    ],
)
def test_a_spec_that_cannot_be_met_is_refused(config, fields, reason):
    with pytest.raises(InputError, match=reason):
        with_pool(config, lambda pool: pool.start(SandboxSpec(**fields)))


def test_a_sandbox_keeps_its_files_when_it_changes_its_user(config):
    async def scenario(sandbox):
        said = [await shell(sandbox, "id -u; echo kept > /tmp/file")]
        for user in ("8", None):
            await sandbox.switch(user, has_network=False)
            said.append(await shell(sandbox, "id -u; cat /tmp/file"))
        return [each.stdout for each in said]

    spec = SandboxSpec(is_writable=True, user="7")
    assert with_spec(config, spec, scenario) == [b"7\n", b"8\nkept\n", b"0\nkept\n"]


def test_a_container_that_a_command_killed_is_no_outage_when_its_network_changes(config):
    sleeper = Sleeper()

    async def scenario(sandbox):
        running = asyncio.create_task(shell(sandbox, sleeper.command))
        await soon(sleeper.count)
        output("podman", "kill", *containers_of(config.image))  # as the kernel does for memory
        assert (await running).exit_code == 137
        await sandbox.switch(None, has_network=True)
        assert (await shell(sandbox, "true")).exit_code == 137

    with_spec(config, WRITABLE, scenario)


@pytest.mark.skipif(not shutil.which("slirp4netns"), reason="a bridge would change the firewall")
@pytest.mark.soak
def test_a_sandbox_keeps_its_files_when_it_gets_a_network(config, tmp_path, monkeypatch):
    settings = write(tmp_path / "containers.conf", '[containers]\nnetns = "slirp4netns"\n')
    monkeypatch.setenv("CONTAINERS_CONF", str(settings))
    saved = []

    async def scenario(sandbox):
        before = await shell(sandbox, "ls /sys/class/net; echo kept > /usr/file")
        await sandbox.switch(None, has_network=True)
        ask = "podman", "ps", "--format", "{{.Image}}"
        saved.extend(re.findall(r"localhost/rlrun-[0-9a-f]{32}", output(*ask)))
        return before.stdout, (await shell(sandbox, "ls /sys/class/net; cat /usr/file")).stdout

    before, after = with_spec(config, WRITABLE, scenario)
    assert b"tap0" not in before
    assert after.endswith(b"tap0\nkept\n")
    assert saved[0] not in output("podman", "images")
