import asyncio
import json
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.sandbox.base import CommandResult, SandboxError
from orchestrator.sandbox.container import backend
from tests.configs import write
from tests.sandbox.driving import (
    Sleeper,
    bursting,
    eventually,
    python,
    shell,
    soon,
    with_pool,
    with_sandbox,
)
from tests.sandbox.image import containers_of, output

slow = pytest.mark.slow


@pytest.fixture
def config(image):
    yield SandboxConfig(backend="container", runtime="podman", image=image)
    assert containers_of(image) == []


def start(config, **settings):
    with_pool(config, lambda pool: pool.start(), **settings)


def put_on_path(folder, name, script, monkeypatch):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")


def test_a_missing_runtime_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="needs podman or docker; install it"):
        start(SandboxConfig(backend="container", image="any"))


def test_a_broken_runtime_is_not_taken_for_a_missing_image(tmp_path, monkeypatch):
    put_on_path(tmp_path, "docker", "echo no daemon >&2; exit 1", monkeypatch)
    with pytest.raises(InputError, match=r"docker does not work.*no daemon"):
        start(SandboxConfig(backend="container", runtime="docker", image="any"))


@slow
def test_a_missing_image_or_interpreter_is_refused(config):
    with pytest.raises(InputError, match=r"no image `localhost/rlrun-absent`.* in no registry"):
        start(config, image="localhost/rlrun-absent")
    with pytest.raises(InputError, match=r"`sandbox\.python`.*python9"):
        start(config, python="python9")


@slow
def test_limits_that_the_runtime_refuses_become_caveats(config, tmp_path, monkeypatch, caplog):
    refusal = 'for word; do case "$word" in --memory=*|--pids-limit=*) exit 125;; esac; done'
    put_on_path(
        tmp_path,
        "podman",
        f'{refusal}\nexec {shlex.quote(shutil.which("podman"))} "$@"',
        monkeypatch,
    )
    result = with_sandbox(config, lambda sandbox: python(sandbox, "b'x' * 2**29"), memory_mb=256)
    assert result.stderr.endswith(b"MemoryError\n")
    assert "`memory_mb` limits each process but not their sum" in caplog.text
    assert "`processes` is not enforced" in caplog.text


@slow
def test_a_command_has_no_privileges(config):
    code = """
import json, os
status = dict(line.split(':', 1) for line in open('/proc/self/status'))
writable = [path for path in ('/', '/usr/bin', '/tmp', '/run', '/dev', '/scratch') if os.access(path, os.W_OK)]
print(json.dumps([os.getuid(), os.getgid(), int(status['CapBnd'], 16), int(status['NoNewPrivs']),
                  bool(os.statvfs('/').f_flag & os.ST_RDONLY), writable, os.getcwd(), os.environ['HOME']]))
"""
    result = with_sandbox(config, lambda sandbox: python(sandbox, code))
    assert json.loads(result.stdout) == [
        65534,
        65534,
        0,
        1,
        True,
        ["/scratch"],
        "/scratch",
        "/scratch",
    ]


@slow
def test_a_file_and_a_port_outside_are_unreachable(config, tmp_path):
    (tmp_path / "answers").write_text("42")

    async def scenario(sandbox):
        assert (
            b"FileNotFoundError"
            in (await python(sandbox, f"open({str(tmp_path / 'answers')!r})")).stderr
        )
        with socket.create_server(("127.0.0.1", 0)) as server:
            code = f"import socket; socket.socket().connect({server.getsockname()})"
            assert b"ConnectionRefusedError" in (await python(sandbox, code)).stderr

    with_sandbox(config, scenario)


@slow
def test_the_first_process_is_out_of_reach(config):
    async def scenario(sandbox):
        for path in ("/proc/1/mem", "/proc/1/fd/0", "/proc/1/fd/1"):
            assert b"PermissionError" in (await python(sandbox, f"open({path!r}, 'rb')")).stderr
        code = "import os\nassert os.getppid() == 1\nfor number in range(1, 32): os.kill(1, number)\nos.kill(0, 9)"
        assert await python(sandbox, code) == CommandResult(137)
        assert await shell(sandbox, "sleep 600 & kill -9 -1; exit 7") == CommandResult(7)

    with_sandbox(config, scenario)


@slow
def test_a_command_that_ends_the_container_has_failed(config):
    async def scenario(sandbox):
        result = await python(
            sandbox, "import resource; resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))"
        )
        assert result.exit_code == 137
        assert await shell(sandbox, "true") == result

    with_sandbox(config, scenario)


@slow
def test_a_process_that_left_its_session_still_ends(config):
    sleeper = Sleeper()

    async def scenario(sandbox):
        code = f"import subprocess; subprocess.Popen({sleeper.command.split()}, start_new_session=True)"
        assert await python(sandbox, code) == CommandResult(0)
        assert not sleeper.count()

    with_sandbox(config, scenario)


@slow
def test_hogs_fail_and_the_next_command_runs(config, caplog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bomb = "import os, time\nwhile True:\n try: os.fork()\n except OSError: time.sleep(0.05)"

    async def scenario(sandbox):
        if "cgroup" in caplog.text:
            pytest.skip("without cgroups, these would hit the machine")
        assert (await python(sandbox, bomb, timeout_s=2)).exceeded == "time"
        assert await python(sandbox, "b'x' * 2**29") == CommandResult(137, exceeded="memory")
        assert await shell(sandbox, "echo next") == CommandResult(0, b"next\n")

    with_sandbox(config, scenario, processes=16, memory_mb=128)
    assert not list(tmp_path.iterdir())


@slow
def test_memory_used_up_through_files_is_no_sandbox_error(config):
    async def scenario(sandbox):
        for _ in range(3):
            assert (await shell(sandbox, "head -c 200000000 /dev/zero >> file")).exit_code != 0

    with_sandbox(config, scenario, memory_mb=64, disk_mb=128)


@slow
def test_a_container_that_was_removed_is_a_sandbox_error(config):
    async def scenario(sandbox):
        await shell(sandbox, "true")
        await asyncio.to_thread(output, "podman", "kill", *containers_of(config.image))
        with pytest.raises(SandboxError, match="the container ended"):
            await shell(sandbox, "true")

    with_sandbox(config, scenario)


@slow
def test_a_client_that_dies_is_a_sandbox_error(config):
    sleeper = Sleeper()

    async def scenario(sandbox):
        task = asyncio.create_task(shell(sandbox, sleeper.command))
        await soon(sleeper.count)
        (client,) = (each for each in psutil.Process().children() if "run" in each.cmdline())
        client.kill()
        with pytest.raises(SandboxError, match="code -9"):
            await task

    with_sandbox(config, scenario)
    assert not sleeper.count()


@slow
def test_a_container_that_never_starts_is_removed(config, monkeypatch):
    async def scenario(pool):
        await pool.start()
        monkeypatch.setattr(backend, "START_DEADLINE_S", 0.01)
        with pytest.raises(SandboxError, match="no container within"):
            async with pool.fresh():
                pass

    with_pool(config, scenario)


@slow
@pytest.mark.parametrize("foreground", ["yes", "wait"])
def test_nothing_is_left_after_kill_9(config, foreground):
    sleeper = Sleeper()
    code = f"import os; os.system('{sleeper.command} & {foreground}')"
    with bursting(
        "--backend",
        "container",
        "--set",
        f"sandbox.image={config.image}",
        "-c",
        "2",
        "--code",
        code,
    ) as process:
        eventually(lambda: sleeper.count() == 2)
        ids = containers_of(config.image)
        folders = [
            Path(each)
            for each in output("podman", "inspect", "--format", "{{.StaticDir}}", *ids).split()
        ]
        process.kill()
    assert len(ids) == len(folders) == 2

    def traces():
        listing = subprocess.run(
            ["ps", "-A", "-ww", "-o", "args="], capture_output=True, text=True
        ).stdout
        seen = listing + Path("/proc/mounts").read_text()
        return [each for each in (*ids, config.image) if each in seen] + list(
            filter(Path.exists, folders)
        )

    eventually(lambda: not (sleeper.count() or containers_of(config.image) or traces()))


@pytest.mark.parametrize("runtime", ["podman", "docker"])
def test_the_runtime_that_is_named_is_asked_for_the_image(tmp_path, monkeypatch, runtime):
    for name in ("podman", "docker"):
        script = f'#!/bin/sh\n[ "$1" = image ] || exit 0\necho "{name} lacks $4" >&2; exit 1'
        write(tmp_path / name, script).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    config = SandboxConfig(backend="container", runtime=runtime, image="mine")
    with pytest.raises(InputError, match=f"{runtime} lacks mine"):
        with_pool(config, lambda pool: pool.start())


# As Docker does, it adds the client's proxies to a container's environment, and gives it a writable
# folder for each volume of the image that has no other mount.
DOCKER = """
case "$1" in
image) echo '[{{"Config": {{"Volumes": {{"/data/": {{}}, "/scratch": {{}}}}}}}}]'; exit;;
run) shift;;
*) exec podman "$@";;
esac
volume=--volume={folder}:/data
for word; do case "$word" in --tmpfs=/data:*) volume=--quiet;; esac; done
exec podman run "$volume" --env=HTTP_PROXY=hidden --env=all_proxy=hidden "$@"
"""


@slow
def test_dockers_volumes_and_proxies_do_not_reach_a_command(config, tmp_path, monkeypatch):
    (volume := tmp_path / "volume").mkdir()
    volume.chmod(0o777)
    put_on_path(tmp_path, "docker", DOCKER.format(folder=shlex.quote(str(volume))), monkeypatch)

    async def scenario(sandbox):
        assert b"Read-only file system" in (await shell(sandbox, "echo > /data/file")).stderr
        assert await shell(sandbox, "echo > /scratch/file") == CommandResult(0)
        seen = (await shell(sandbox, "env; cat /proc/1/environ")).stdout
        assert b"PATH" in seen
        assert b"hidden" not in seen

    with_sandbox(config, scenario, runtime="docker")
