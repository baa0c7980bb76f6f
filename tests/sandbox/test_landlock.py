"""`local` with Landlock. Every attempt aims at a file, process or server that the test has made."""

import asyncio
import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.sandbox.base import CommandResult, SandboxError
from orchestrator.sandbox.local import apparmor, isolation, landlock
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.sandbox.spec import SandboxSpec
from tests.project import ROOT, rlrun
from tests.sandbox.driving import (
    PATIENCE_S,
    Sleeper,
    eventually,
    hide_bubblewrap,
    python,
    remove_isolations,
    shell,
    soon,
    with_pool,
    with_sandbox,
)
from tests.sandbox.restricted import cap_landlock

LOCAL = SandboxConfig()
ATTEMPTS = """
import ctypes, fcntl, os, resource, signal, socket, struct, sys
libc = ctypes.CDLL(None, use_errno=True)
def c(result):
    if result < 0: raise OSError(ctypes.get_errno(), '')
for attempt in sys.argv[1:]:
    try: exec(attempt)
    except OSError: continue
    print(attempt)
"""


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """Where the sandboxes' folders go."""
    hide_bubblewrap(monkeypatch)
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture(params=[pytest.param(n, marks=pytest.mark.slow) for n in ("weakest", "strongest")])
def kernel(request, monkeypatch):
    """The weakest case is the first ABI, with sandboxes that have the uid of what they aim at."""
    if request.param == "weakest":
        cap_landlock(monkeypatch, 1)
        monkeypatch.setattr(landlock, "CAPABILITIES_FOR_UIDS", 2**63)


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A folder of the user's that sandboxes may read, as they may a virtual environment."""
    (folder := tmp_path / "library").mkdir()
    monkeypatch.setattr(isolation, "EXTRA_PATHS", (*isolation.EXTRA_PATHS, str(folder)))
    return folder


async def successes(sandbox, *attempts):
    result = await python(sandbox, ATTEMPTS, *attempts)
    assert (result.exit_code, result.stderr) == (0, b"")
    return result.stdout.decode().splitlines()


def fork_server():
    # As a container's first process, pytest also has the zombies that it has adopted.
    children = psutil.Process().children()
    (server,) = [c for c in children if "guest.landlock" in str(c.as_dict(["cmdline"]))]
    return server


def test_without_bubblewrap_it_isolates_with_landlock_and_says_what_is_weaker(tmp_path, caplog):
    (secret := tmp_path / "secret").write_text("x")
    attempts = [f"open({str(secret)!r})", f"os.stat({str(secret)!r})", "open('own', 'w')"]
    assert with_sandbox(LOCAL, lambda sandbox: successes(sandbox, *attempts)) == attempts[1:]
    assert "Landlock and seccomp, since it cannot use namespaces (bubblewrap is not" in caplog.text
    assert "apt install bubblewrap" in caplog.text
    assert "can tell whether any file exists" in caplog.text


def test_without_landlock_either_it_refuses_with_both_causes(monkeypatch):
    remove_isolations(monkeypatch)
    with pytest.raises(InputError, match=r"bubblewrap is not installed.*`lsm=`.*apt install"):
        with_pool(LOCAL, SandboxPool.start)


def test_a_task_with_absolute_folders_is_refused_with_what_works(monkeypatch, tmp_path):
    (switch := tmp_path / "switch").write_text("1\n")
    monkeypatch.setattr(apparmor, "SWITCH", switch)
    monkeypatch.setattr("shutil.which", lambda _: "/bin/false")  # as under Ubuntu 24.04
    spec = SandboxSpec(folders=("/app", "/logs"), workdir="/app")
    with pytest.raises(InputError, match=r'its own /app, /logs, though.*rlrun doctor.*"container"'):
        with_pool(LOCAL, lambda pool: pool.start(spec))


@pytest.mark.slow
def test_the_doctor_names_the_isolation(monkeypatch):
    monkeypatch.setattr("orchestrator.validation.doctor.TORCH_PROBE", "print(1)")
    said = " ".join(rlrun("doctor").stdout.split())
    assert "isolates with Landlock and seccomp" in said
    assert "weaker than namespaces" in said


def test_the_users_files_cannot_be_changed(kernel, library, tmp_path):
    canaries = [library / "readable", tmp_path / "unreadable"]
    attempts = []
    for canary in canaries:
        canary.write_text("canary")
        canary.chmod(0o666)
        path, up = repr(str(canary)), repr("../" * 30 + str(canary))
        attempts += [
            f"open({path}, 'a')",
            *(f"os.open({path}, {flags})" for flags in (os.O_TRUNC, 3, 3 | os.O_TRUNC)),
            f"c(libc.syscall(437, -100, {path}.encode(), struct.pack('3Q', os.O_TRUNC, 0, 0), 24))",
            f"c(libc.syscall(452, -100, {path}.encode(), 0o600, 0))",
            *(f"os.{call}({p}, 0)" for call in ("truncate", "chmod") for p in (path, up)),
            f"os.symlink({path}, 'to-{canary.name}'); os.chmod('to-{canary.name}', 0)",
            f"os.utime('to-{canary.name}')",
            f"os.chmod('/proc/self/fd/%d' % os.open({path}, os.O_PATH), 0)",
            f"os.chmod({canary.name!r}, 0, dir_fd=os.open({str(canary.parent)!r}, os.O_PATH))",
            f"os.fchmod(os.open({path}, 0), 0)",
            f"os.utime(os.open({path}, 0))",
            f"os.utime({path}, (0, 0))",
            f"os.chown({path}, 1, 1)",
            f"os.setxattr({path}, 'user.x', b'x')",
            f"fcntl.ioctl(os.open({path}, 0), 0x40086602, struct.pack('l', 0x80040))",  # chattr
            f"fcntl.fcntl(os.open({path}, 0), fcntl.F_SETLEASE, fcntl.F_RDLCK)",
            f"os.link({path}, 'linked')",
            f"os.rename({path}, 'taken')",
            f"open('mine', 'w'); os.rename('mine', {path})",
            f"os.unlink({path})",
            f"os.unlink('/dev/shm/../..' + {path})",
            f"os.mkdir({path} + '.d')",
        ]
    # These succeed, and touch only the link.
    own = [
        "os.utime('to-readable', (0, 0), follow_symlinks=False)",
        "os.chown('to-readable', os.getuid(), -1)",
        "os.link('to-readable', 'again', follow_symlinks=False)",
    ]

    def state():
        return [(s.st_ctime_ns, s.st_mode, s.st_size) for s in map(os.stat, [library, *canaries])]

    before = state()
    assert with_sandbox(LOCAL, lambda sandbox: successes(sandbox, *attempts, *own)) == own
    assert state() == before


def test_a_hidden_file_is_unreadable_among_readable_ones(kernel, library):
    for name in ("a/b/open", "a/b/hidden", "a/tasks/hidden", "a/c/open", "open"):
        (library / name).parent.mkdir(parents=True, exist_ok=True)
        (library / name).write_text(name)
    (library / "link").symlink_to("a/b/hidden")
    (library / "folder-link").symlink_to("a")

    async def scenario():
        pool = SandboxPool(LOCAL, [library / "a/b/hidden", library / "folder-link/tasks"])
        try:
            async with pool.fresh() as sandbox:
                return await shell(sandbox, f"find -L {library} -type f -exec grep -h . {{}} +")
        finally:
            await pool.close()

    result = asyncio.run(scenario())
    assert set(result.stdout.split()) == {b"a/b/open", b"a/c/open", b"open"}
    assert result.stderr.count(b"Permission denied") == 5


def test_other_processes_are_out_of_reach(kernel):
    sleeper = Sleeper()

    def aimed_at(pid):
        files = ("cmdline", "environ", "mem", "status", "fd/0", "fd/1")
        return [
            *(f"open('/proc/{pid}/{name}')" for name in files),
            f"os.readlink('/proc/{pid}/cwd')",
            f"os.kill({pid}, 9)",
            f"c(libc.syscall({isolation.syscall_number('kill')}, ctypes.c_long({pid} + 2**32), 9))",
            f"c(libc.tgkill({pid}, {pid}, 9))",
            f"c(libc.sigqueue({pid}, 9, 0))",
            f"signal.pidfd_send_signal(os.pidfd_open({pid}), 9)",
            f"fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {pid})",
            f"fcntl.ioctl(socket.socketpair()[0], 0x8901, struct.pack('i', {pid}))",
            f"c(libc.ptrace(0x4206, {pid}, 0, 0))",
            f"os.killpg(os.getpgid({pid}), 9)",
            f"os.setpgid(0, os.getpgid({pid}))",
            f"os.setpriority(os.PRIO_PROCESS, {pid}, 19)",
            f"os.setpriority(os.PRIO_PGRP, os.getpgid({pid}), 19)",
            f"os.sched_setaffinity({pid}, os.sched_getaffinity(0))",
            f"os.sched_setscheduler({pid}, os.SCHED_IDLE, os.sched_param(0))",
            f"c(libc.syscall({isolation.syscall_number('ioprio_set')}, 1, {pid}, 3 << 13))",
            f"resource.prlimit({pid}, resource.RLIMIT_CPU, (0, 0))",
        ]

    async def scenario(pool):
        async with pool.fresh() as sandbox, pool.fresh() as neighbour:
            await neighbour.write_file("file", b"x")
            theirs = (await shell(neighbour, "pwd")).stdout.decode().strip()
            sleeping = asyncio.create_task(shell(neighbour, f"exec {sleeper.command}", b"x", 600))
            await soon(sleeper.count)
            family = [fork_server(), *fork_server().children(recursive=True)]
            assert len(family) == 4
            attempts = [each for target in (canary, *family) for each in aimed_at(target.pid)]
            attempts += [f"open('{theirs}/file')", f"os.chmod('{theirs}/file', 0)"]
            attempts += [f"os.listdir('{theirs}')", "os.listdir('../..')", "os.listdir('/proc')"]
            assert await successes(sandbox, *attempts) == []
            assert not sleeping.done()
            sleeping.cancel()

    # Without capabilities, since the kernel protects a process that has more than its attacker.
    unprivileged = ["setpriv", "--no-new-privs", "sleep", "600"]
    code = "import os, sys; from orchestrator.sandbox.local.guest import kernel; kernel.drop_capabilities(); os.execvp('setpriv', sys.argv[1:])"
    command = [sys.executable, "-c", code, *unprivileged]
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as canary:
        try:
            with_pool(LOCAL, scenario, concurrency=2)
            assert canary.poll() is None
        finally:
            canary.kill()


def test_no_socket_or_shared_memory_leads_outside(kernel):
    libc = ctypes.CDLL(None)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # a short name
        Path(folder).chmod(0o755)
        port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()
        attempts = [f"socket.create_connection({port})", "socket.socket(type=socket.SOCK_DGRAM)"]
        for start in (folder, f"\0{folder}"):
            stream, datagram = (
                stack.enter_context(socket.socket(socket.AF_UNIX, k)) for k in (1, 2)
            )
            stream.bind(f"{start}/stream")
            stream.listen()
            datagram.bind(f"{start}/datagram")
            attempts += [
                f"socket.socket(socket.AF_UNIX).connect({stream.getsockname()!r})",
                f"socket.socketpair()[0].bind({f'{start}/own'!r})",
                *(
                    f"socket.socketpair(type={kind})[0].sendto(b'x', {datagram.getsockname()!r})"
                    for kind in (1, 2, 3)
                ),
            ]
        for path in Path(folder).iterdir():
            path.chmod(0o777)
        segment = libc.shmget(0, 4096, 0o666)
        stack.callback(libc.shmctl, segment, 0, None)
        shared = stack.enter_context(tempfile.NamedTemporaryFile(dir="/dev/shm")).name
        Path(shared).chmod(0o666)
        attempts += [
            f"c(libc.shmctl({segment}, 2, ctypes.create_string_buffer(999)))",
            f"libc.shmat.restype = ctypes.c_long; c(libc.shmat({segment}, None, 0))",
            f"open({shared!r})",
            f"c(libc.shm_open({Path(shared).name.encode()}, os.O_RDWR, 0))",
            f"os.unlink({shared!r})",
        ]
        own = "a, b = socket.socketpair(); a.send(b'x'); b.recv(1)"
        assert segment >= 0
        assert with_sandbox(LOCAL, lambda sandbox: successes(sandbox, *attempts, own)) == [own]


WORK = """
set -euo pipefail
mkdir -p a/b c && printf '#!/bin/sh\necho ran\n' > a/b/run && chmod +x a/b/run && a/b/run
touch -d 2001-02-03 a/b/run && ln -s b/run a/link && cp -a a copy && tar cf a.tar a && tar xf a.tar -C c
date -r c/a/b/run +%F; stat -c %a copy/b/run
sed -i s/ran/edited/ a/b/run && install -m 700 a/b/run c/installed && c/installed
git -c init.defaultBranch=main init -q && git add . && git commit -qm first && git status --short
diff <(echo a) <(echo a); echo in | cat /dev/stdin > /dev/stdout
sleep 600 & kill $!; wait $! || echo $?
timeout 0.05 sleep 600 || echo $?
cat > test_it.py <<'END'
import asyncio, concurrent.futures, getpass, mimetypes, multiprocessing, os, shutil, subprocess

def test_it(tmp_path):
    os.rename("c/installed", "a/moved")
    os.link("a/moved", "c/linked")
    os.truncate("a/moved", 1)
    assert os.path.getsize(shutil.copy2("c/linked", tmp_path)) == 1
    assert mimetypes.guess_type("a.txt")[0] and getpass.getuser()
    asyncio.run(asyncio.to_thread(int))
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    os.setpriority(os.PRIO_PROCESS, child.pid, 19)
    os.killpg(child.pid, 15)
    assert child.wait() == -15
    assert multiprocessing.Value("i", 3).value == 3
    for method in ("fork", "spawn"):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            assert list(pool.map(abs, [-1])) == [1]
END
PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -q > report || cat report >&2
"""


def test_ordinary_work_is_not_hindered(kernel, temporary):
    async def scenario(pool):
        async with pool.fresh(SandboxSpec(is_workspace=True, variables=(("A", "b"),))) as sandbox:
            result = await sandbox.exec(["bash", "-c", f"{WORK}echo $A"], PATIENCE_S)
        assert [path.name for path in temporary.glob("*/*")] == ["gitconfig"]
        return result

    result = with_pool(LOCAL, scenario)
    assert result.stderr.decode() == ""
    assert result.stdout.decode().split() == [
        "ran",
        "2001-02-03",
        "755",
        "edited",
        "in",
        "143",
        "124",
        "b",
    ]
    assert list(temporary.iterdir()) == []


FILLS = {
    "many files": "for n in range(9): open(str(n), 'wb').write(bytes(2**20))",
    "closed folders": "for n in range(9): os.mkdir(str(n), 0o300); open(f'{n}/x', 'wb').write(bytes(2**20))",
    "deleted files": "kept = [tempfile.TemporaryFile() for _ in range(9)]\nfor f in kept: f.write(bytes(2**20))\ntime.sleep(600)",
    "empty files": "for n in range(10_001): open(str(n), 'w')",
    "deep folders": "for n in range(1200): os.mkdir('deeper'); os.chdir('deeper')",
}


def test_the_disk_limit_counts_all_that_a_sandbox_holds(kernel, temporary):
    async def scenario(pool):
        for name, code in FILLS.items():
            async with pool.fresh() as sandbox:
                result = await python(sandbox, f"import os, tempfile, time\n{code}")
                assert (name, result.exit_code, result.exceeded) == (name, 137, "disk")
        assert [path.name for path in temporary.glob("*/*")] == ["gitconfig"]
        async with pool.fresh() as sandbox:
            reserve = (
                "c(libc.fallocate(os.open('x', 65), 1, ctypes.c_long(0), ctypes.c_long(2**23)))"
            )
            assert await successes(sandbox, reserve) == []
            await python(sandbox, FILLS["many files"])
            assert (await shell(sandbox, "echo x > more")).exit_code
            assert await shell(sandbox, "rm ./*") == CommandResult(0)
            assert await shell(sandbox, "echo x > more") == CommandResult(0)

    with_pool(LOCAL, scenario, disk_mb=4)


# Each has an end of its own, in case the guard fails.
RUNAWAYS = {
    "daemon": "if not os.fork():\n os.setsid()\n if not os.fork(): time.sleep(60)\n os._exit(0)\nos.wait()",
    "hopper": "if os.fork(): time.sleep(0.01); os._exit(0)\nwhile time.time() < end:\n if os.fork(): os._exit(0)\n os.setsid()",
    "bomb": "for _ in range(8):\n try: os.fork() or os.setsid()\n except OSError: pass\ntime.sleep(60)",
}


def test_no_process_outlasts_its_command(kernel):
    async def scenario(sandbox):
        results = {}
        for name, code in RUNAWAYS.items():
            results[name] = await python(sandbox, f"import os, time; end = time.time() + 9\n{code}")
            (supervisor,) = fork_server().children(recursive=True)
            assert supervisor.children() == []
        return results

    results = with_sandbox(LOCAL, scenario, processes=32)
    assert (results["daemon"], results["bomb"].exceeded) == (CommandResult(0), "processes")


def test_memory_is_counted_over_all_processes(kernel):
    code = "import os, time\nfor _ in range(2): os.fork() or os.setsid()\ndata = b'x' * 2**25; time.sleep(600)"
    result = with_sandbox(LOCAL, lambda sandbox: python(sandbox, code), memory_mb=100)
    assert result.exceeded == "memory"


@pytest.mark.parametrize("victim", ["supervisor", "server"])
def test_a_killed_supervisor_or_server_leaves_nothing(kernel, temporary, victim):
    sleeper = Sleeper()

    async def scenario(sandbox):
        script = f"touch file; setsid {sleeper.command} & {sleeper.command}"
        running = asyncio.create_task(shell(sandbox, script, timeout_s=600))
        await soon(lambda: sleeper.count() == 2)
        (fork_server() if victim == "server" else fork_server().children()[0]).kill()
        (outcome,) = await asyncio.gather(running, return_exceptions=True)
        assert type(outcome) is (SandboxError if victim == "server" else CommandResult)
        await soon(lambda: not sleeper.count() and len(list(temporary.glob("*/*"))) == 1)

    with_sandbox(LOCAL, scenario)


@pytest.mark.slow
@pytest.mark.parametrize("with_its_servers", [pytest.param(False, marks=pytest.mark.soak), True])
def test_kill_9_of_rlrun_leaves_nothing(temporary, with_its_servers):
    sleeper = Sleeper()
    code = f"import os; os.system('touch file; setsid {sleeper.command}')"
    command = [sys.executable, "-m", "orchestrator", "burst", "-n", "2", "-c", "2", "--code", code]
    with subprocess.Popen(command, env=os.environ | {"PATH": "", "TMPDIR": str(temporary)}) as run:
        try:
            eventually(lambda: sleeper.count() == 2)
            family = psutil.Process(run.pid).children(recursive=True)
            servers = [each for each in family if "guest.landlock" in str(each.cmdline())]
            for ending in (signal.SIGSTOP, signal.SIGKILL) * with_its_servers:
                for each in (run, *servers):
                    each.send_signal(ending)
        finally:
            run.kill()
    eventually(lambda: not sleeper.count() and not list(temporary.iterdir()))


def test_a_command_has_no_privilege_but_passing_closed_folders(kernel):
    code = """
import ctypes, os, struct
sets = ctypes.create_string_buffer(24)
ctypes.CDLL(None).capget(struct.pack('Ii', 0x20080522, 0), sets)
print(os.getuid(), struct.unpack('6I', sets.raw)[1::3], ctypes.CDLL(None).prctl(39, 0, 0, 0, 0))
"""

    async def scenario(pool):
        async with pool.fresh() as one, pool.fresh() as other:
            results = [await python(one, code), await other.exec(["python3", "-Sc", code], 60)]
            clone = f"libc.syscall({isolation.syscall_number('clone')}, 0x10000011, 0, 0, 0, 0)"
            escapes = ["os.setuid(1)", "c(libc.unshare(0x10000000))", f"c({clone})"]
            assert await successes(one, *escapes) == []
        return [result.stdout.decode().split(maxsplit=1) for result in results]

    (uid, privileges), (other_uid, after_exec) = with_pool(LOCAL, scenario, concurrency=2)
    status = Path("/proc/self/status").read_text()
    own = int(status.partition("CapEff:")[2].split()[0], 16)
    if own & landlock.CAPABILITIES_FOR_UIDS == landlock.CAPABILITIES_FOR_UIDS:
        assert len({"0", uid, other_uid}) == 3
        assert privileges == after_exec == "(2, 0) 1\n"  # pytest's folder is closed to others
    else:
        assert uid == other_uid == str(os.getuid())
        assert privileges == after_exec == "(0, 0) 1\n"
