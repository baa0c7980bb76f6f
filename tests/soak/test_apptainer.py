"""The conformance suite and more on the real Apptainer, as root and as an ordinary user.

Run as root, the last test runs this file again as `nobody`.
"""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.sandbox.base import CommandResult
from orchestrator.sandbox.container.build_context import context_hash
from orchestrator.sandbox.container.docker import BUILT
from orchestrator.sandbox.spec import SandboxSpec
from tests.configs import write
from tests.sandbox import test_container_tasks as tasks
from tests.sandbox.driving import Sleeper, bursting, eventually, python, shell, with_pool
from tests.sandbox.image import imported_image, output, write_root_file_system
from tests.sandbox.registry import serving_image
from tests.sandbox.test_conformance import *  # noqa: F403
from tests.sandbox.test_container_tasks import WRITABLE, with_spec
from tests.soak.peers import PEERS, peer_programs

pytestmark = [pytest.mark.slow, pytest.mark.soak]
IS_ROOT = os.geteuid() == 0
NOBODY = 65534
BOTH = pytest.mark.parametrize("spec", [SandboxSpec(), WRITABLE], ids=["read-only", "writable"])


@pytest.fixture(scope="module")
def programs():
    return Path(os.environ.get("RLRUN_APPTAINER") or peer_programs("apptainer", "1.4"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, programs):
    """Has the image as `root` and `image.sif`, and the cache."""
    folder = tmp_path_factory.mktemp("apptainer")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(programs), prepend=":")
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        write_root_file_system(folder / "root.tar")
        shutil.unpack_archive(folder / "root.tar", folder / "root", filter="tar")
        for name in ("dev", "etc", "proc", "tmp"):
            (folder / "root" / name).mkdir()
        output("apptainer", "build", folder / "image.sif", folder / "root")
        yield folder


@pytest.fixture
def backend(folder):
    return SandboxConfig(backend="container", runtime="apptainer", image=str(folder / "image.sif"))


def hide_podman(monkeypatch):
    real = shutil.which
    monkeypatch.setattr(
        shutil, "which", lambda name: None if name in ("podman", "docker") else real(name)
    )


def test_roots_reach_and_requirements(backend, tmp_path, sandbox_cache):
    tasks.test_the_first_process_is_out_of_roots_reach(backend)
    tasks.test_requirements_are_installed_for_the_images_python(backend, tmp_path, sandbox_cache)


@BOTH
def test_nothing_of_the_host_is_shared(backend, spec, tmp_path, programs, monkeypatch):
    canary = write(tmp_path / "site/canary", "42")
    in_home = write(tmp_path / "home/canary", "42")
    site = write(
        tmp_path / "apptainer.conf", f"bind path = {canary.parent}:/site\nmount hostfs = yes\n"
    )
    words = shlex.join([str(programs / "apptainer"), f"--config={site}"])
    write(tmp_path / "bin/apptainer", f'#!/bin/sh\nexec {words} "$@"').chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.setenv("HOME", str(in_home.parent))
    monkeypatch.setenv("APPTAINER_BIND", f"{canary.parent}:/site")
    monkeypatch.setenv("APPTAINERENV_SECRET", "not-for-the-sandbox")

    async def scenario(sandbox):
        for path in (canary, in_home, "/site/canary", "/root/canary", "/sys/kernel"):
            assert (await shell(sandbox, f"ls {path}")).exit_code, path
        seen = (await shell(sandbox, "env")).stdout
        assert not [each for each in (b"not-for", b"APPTAINER", b".sif") if each in seen]
        with socket.create_server(("127.0.0.1", 0)) as server:
            code = (
                f"import socket; socket.create_connection(('localhost', {server.getsockname()[1]}))"
            )
            assert b"ConnectionRefusedError" in (await python(sandbox, code)).stderr
        code = "import os; print(len([each for each in os.listdir('/proc') if each.isdigit()]))"
        assert await python(sandbox, code) == CommandResult(0, b"2\n")

    with_spec(backend, spec, scenario)


@BOTH
def test_a_command_has_few_privileges(backend, spec):
    code = """
import ctypes, json, os, resource, threading
threading.Thread(target=int).start()
status = dict(line.split(':', 1) for line in open('/proc/self/status'))
paths = '/', '/usr/bin', '/dev', '/dev/null', '/dev/shm', '/proc/sys/kernel', '/.rlrun'
writable = [path for path in paths if not os.statvfs(path).f_flag & os.ST_RDONLY]
try:
    resource.prlimit(1, resource.RLIMIT_CPU)
except PermissionError:
    print(json.dumps([int(status[name], 16) for name in ('CapEff', 'CapBnd', 'NoNewPrivs')] + [writable, ctypes.CDLL(None).unshare(0x10000000), os.getuid()]))
"""
    result = with_spec(backend, spec, lambda sandbox: python(sandbox, code))
    assert not result.stderr
    assert json.loads(result.stdout) == (
        [251, 251, 1, ["/", "/usr/bin", "/dev/shm"], -1, 0]
        if spec.is_writable
        else [0, 0, 1, ["/dev/shm"], -1, NOBODY * IS_ROOT]
    )


@pytest.mark.parametrize("name", ["image.sif", "root"])
def test_a_writable_root_is_private_and_limited(backend, folder, name, caplog):
    spec = SandboxSpec(is_writable=True, workdir="/app", folders=("/logs",))

    async def scenario(pool):
        async with pool.fresh(spec) as sandbox:
            script = (
                "rm -r /usr/lib/python3*; mkdir /usr/lib/python3; > /logs/a > /usr/bin/new; pwd"
            )
            assert await shell(sandbox, script) == CommandResult(0, b"/app\n")
            assert bool((await shell(sandbox, "chown 7 /logs/a")).exit_code) != IS_ROOT
            result = await shell(sandbox, "for n in 1 2; do head -c 3000000 /dev/zero > $n; done")
            assert b"No space left" in result.stderr
        async with pool.fresh(spec) as sandbox:
            assert (await shell(sandbox, "ls /usr/bin/new")).exit_code
            assert await python(sandbox, "import json") == CommandResult(0)

    with_pool(backend, scenario, disk_mb=4, image=str(folder / name))
    assert ("only user is root" in caplog.text) != IS_ROOT


def test_a_network_is_the_hosts_and_a_caveat_says_so(backend, caplog):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.create_connection({server.getsockname()})"
        result = with_spec(backend, SandboxSpec(has_network=True), lambda each: python(each, code))
    assert result == CommandResult(0)
    assert "shares the host's" in caplog.text


def test_a_name_is_pulled_once(backend, tmp_path, monkeypatch):
    hide_podman(monkeypatch)
    config = {"Env": ["PATH=/usr/bin", "MARK=a $b"], "WorkingDir": "/work"}

    def run(image):
        return with_spec(
            backend, WRITABLE, lambda each: shell(each, 'echo "$MARK"; pwd'), image=image
        )

    with serving_image(tmp_path, ["ann/task"], config) as (address, _):
        assert run(f"{address}/ann/task:1") == CommandResult(0, b"a $b\n/work\n")
        with pytest.raises(InputError, match=r"(?s)could not make an image.*manifest unknown"):
            run(f"{address}/ann/absent")
    assert run(f"{address}/ann/task:1") == CommandResult(0, b"a $b\n/work\n")
    with serving_image(tmp_path, ["ann/task"], config | {"User": "7"}) as (address, _):
        if IS_ROOT:
            result = with_spec(
                backend, WRITABLE, lambda each: shell(each, "id -u"), image=f"{address}/ann/task"
            )
            assert result == CommandResult(0, b"7\n")
        else:
            with pytest.raises(InputError, match="USER is `7`"):
                run(f"{address}/ann/task")


def test_what_cannot_be_had_is_refused(backend, tmp_path, monkeypatch):
    hide_podman(monkeypatch)
    write(tmp_path / "Dockerfile", "FROM scratch")
    for spec, reason in {
        SandboxSpec(
            build_context=str(tmp_path)
        ): "cannot build .*Dockerfile; run once where podman",
        SandboxSpec(image=str(tmp_path / "absent.sif")): "absent.sif cannot be read",
        SandboxSpec(image=str(write(tmp_path / "text.sif", "text"))): "text.sif",
        SandboxSpec(image="localhost/absent"): "in no registry",
    }.items():
        with pytest.raises(InputError, match=reason):
            with_pool(backend, lambda pool, spec=spec: pool.start(spec))


@pytest.mark.skipif(not IS_ROOT, reason="rootless podman needs a range of user ids")
def test_podman_builds_a_dockerfile_once_for_machines_without_it(backend, tmp_path, monkeypatch):
    spec = SandboxSpec(build_context=str(tmp_path / "context"), is_writable=True)
    with imported_image(tmp_path, has_python=False) as base:
        write(tmp_path / "context/Dockerfile", f"FROM {base}\nWORKDIR /app\nRUN echo built > file")
        with_pool(backend, lambda pool: pool.build(spec))
        output("podman", "rmi", f"{BUILT}:{context_hash(tmp_path / 'context')}")
    hide_podman(monkeypatch)
    assert with_spec(backend, spec, lambda each: shell(each, "cat file")) == CommandResult(
        0, b"built\n"
    )


def test_nothing_is_left_after_kill_9(backend, folder):
    sleeper = Sleeper()
    settings = "--set", f"sandbox.image={backend.image}", "--set", "sandbox.runtime=apptainer"
    code = f"import os; os.system('{sleeper.command} & wait')"
    with bursting("--backend", "container", *settings, "-c", "2", "--code", code) as process:
        eventually(lambda: sleeper.count() == 2)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()

    def traces():
        loops = (each.read_text() for each in Path("/sys/block").glob("loop*/loop/backing_file"))
        listing = output("ps", "-A", "-ww", "-o", "args=")
        return str(folder) in "".join([*loops, listing, Path("/proc/mounts").read_text()])

    eventually(lambda: not (sleeper.count() or traces()))
    assert not [each for each in psutil.wait_procs(family, 10)[1] if each.status() != "zombie"]


@pytest.mark.skipif(not IS_ROOT, reason="the tests above have run as an ordinary user")
def test_all_of_this_as_an_ordinary_user(programs):
    """`nobody` may be unable to reach this Python, this checkout or Apptainer, as under /root. So in
    a mount namespace of its own, each closed folder on the way is replaced by one with only them."""
    checkout = Path(__file__).parents[2]
    needed = {Path(each).resolve() for each in (sys.base_prefix, sys.prefix, checkout, PEERS)}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o755)
        (home := Path(scratch, "home")).mkdir()
        os.chown(home, NOBODY, NOBODY)
        closed = {each for path in needed for each in path.parents if not each.stat().st_mode & 1}
        hidden = sorted(path for path in needed if not closed.isdisjoint(path.parents))

        def bind(source, target):
            return [["mkdir", "-p", target], ["mount", "--bind", source, target]]

        steps = [step for n, path in enumerate(hidden) for step in bind(path, f"{scratch}/{n}")]
        steps += [
            ["mount", "-t", "tmpfs", "-o", "mode=755", "none", each]
            for each in closed
            if closed.isdisjoint(each.parents)
        ]
        steps += [step for n, path in enumerate(hidden) for step in bind(f"{scratch}/{n}", path)]
        as_nobody = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        tests = [sys.executable, "-m", "pytest", "-q", "-msoak", "-pno:cacheprovider", __file__]
        steps += [["cd", checkout], ["exec", *as_nobody, *tests, f"--basetemp={home}/tests"]]
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        variables = os.environ | {"HOME": str(home), "RLRUN_APPTAINER": str(programs)}
        assert (
            subprocess.run(["unshare", "--mount", "sh", "-c", script], env=variables).returncode
            == 0
        )
