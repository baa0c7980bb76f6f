import asyncio
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.sandbox.base import PreloadableSource, SandboxError
from orchestrator.sandbox.pool import SandboxPool
from tests.configs import write
from tests.project import ROOT, write_lines
from tests.sandbox.driving import mounts, remove_isolations
from tests.sandbox.restricted import DOCKER_CAPABILITIES, VARIABLE, has_namespaces

NAMESPACES = ("user", "pid", "mnt", "net", "ipc", "uts")


@contextlib.asynccontextmanager
async def pool(hidden=(), **settings):
    sandboxes = SandboxPool(SandboxConfig(**settings), hidden)
    try:
        yield sandboxes
    finally:
        await sandboxes.close()


async def python(sandboxes, code):
    async with sandboxes.fresh() as sandbox:
        return await sandbox.exec(["python", "-c", code], 30)


def run(*programs, **settings):
    async def each():
        async with pool(**settings) as sandboxes:
            return [await python(sandboxes, code) for code in programs]

    return asyncio.run(each())


def servers(parent):
    return [
        child
        for child in psutil.Process(parent).children(recursive=True)
        if "sandbox.local.guest" in " ".join(child.cmdline())
    ]


def are_gone(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 20
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_alive, processes))


def test_files_and_ports_outside_are_unreachable(tmp_path):
    secret = write(tmp_path / "secret", "x")
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as named:
        named.bind(f"\0rlrun-test-{os.getpid()}")
        named.listen()
        attempts = [
            f"open({str(secret)!r})",
            f"open('/proc/1/root' + {str(secret)!r})",
            f"open({str(ROOT / 'pyproject.toml')!r})",
            "open('/etc/passwd')",
            f"import socket; socket.create_connection({server.getsockname()})",
            f"import socket; socket.socket(socket.AF_UNIX).connect({named.getsockname()!r})",
            "import socket; socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)",
            "import os; open(os.__file__, 'a')",
            "import sys; open(sys.prefix + '/x', 'w')",
            "open('/dev/x', 'w')",
            "import os; os.memfd_create('x')",
            "import resource; resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))",
            "import subprocess; subprocess.run(['unshare', '--user', 'true'], check=True)",
        ]
        results = run(*attempts)
    assert [
        code
        for code, result in zip(attempts, results, strict=True)
        if b"Error" not in result.stderr
    ] == []


def test_the_answers_in_the_human_eval_package_are_unreachable():
    data = pytest.importorskip("human_eval.data")
    assert data.read_problems()
    (result,) = run("import human_eval.data; human_eval.data.read_problems()")
    assert (b"FileNotFoundError" if has_namespaces() else b"PermissionError") in result.stderr


def test_the_home_folder_shows_only_the_way_to_the_interpreter():
    (seen,) = run(
        f"import os; print(*(os.listdir(h) if os.path.exists(h := {str(Path.home())!r}) else []))"
    )
    if not has_namespaces():
        assert (seen.stdout.split(), b"PermissionError" in seen.stderr) == ([], True)
        return
    ways = {
        Path(prefix).relative_to(Path.home()).parts[0]
        for prefix in (sys.prefix, sys.base_prefix)
        if Path(prefix).is_relative_to(Path.home())
    }
    assert set(seen.stdout.decode().split()) == ways


def test_data_that_lies_among_the_libraries_is_covered():
    file, folder = Path(pytest.__file__), Path(psutil.__file__).parent
    code = (
        f"import os; print(os.path.getsize({str(file)!r}) > 0, bool(os.listdir({str(folder)!r})))"
    )
    assert run(code)[0].stdout == b"True True\n"
    # Landlock hides contents, but not names and sizes.
    seen = b"False False\n" if has_namespaces() else b"True True\n"
    reads = [f"print(open({str(path)!r}).read(), end='')" for path in (file, psutil.__file__)]
    results = run(code, *reads, hidden=[file, folder])
    assert [result.stdout for result in results] == [seen, b"", b""]


def test_each_sandbox_has_its_own_namespaces_and_no_privilege():
    code = f"import os; print(*(os.readlink('/proc/self/ns/' + n) for n in {NAMESPACES}))"

    async def two_at_once():
        async with (
            pool(concurrency=2) as sandboxes,
            sandboxes.fresh() as one,
            sandboxes.fresh() as other,
        ):
            status = await one.exec(["cat", "/proc/self/status"], 30)
            owners = {
                server.uids().real for server in servers(os.getpid()) if "python" in server.name()
            }
            return (
                status.stdout,
                owners,
                [await s.exec(["python", "-c", code], 30) for s in (one, other)],
            )

    status, owners, results = asyncio.run(two_at_once())
    if not has_namespaces():  # test_landlock.py checks its privileges, without /proc
        assert (status, results[0].stdout) == (b"", results[1].stdout)
        return
    ours = [os.readlink(f"/proc/self/ns/{name}") for name in NAMESPACES]  # noqa: PTH115
    assert len({*ours, *(word for each in results for word in each.stdout.decode().split())}) == 18
    assert owners == {os.getuid() or 65534}
    for line in (
        b"CapEff:\t0000000000000000",
        b"CapPrm:\t0000000000000000",
        b"NoNewPrivs:\t1",
        b"Seccomp:\t2",
    ):
        assert line in status


def test_preloaded_modules_are_there_and_random_numbers_differ():
    code = "import sys, random; print(random.random(), sys.modules['numpy'].random.rand())"
    first, second = (each.stdout.split() for each in run(code, code, preload=["numpy.random"]))
    assert (first[0] != second[0], first[1] != second[1]) == (True, True)
    with pytest.raises(InputError, match=r"sandbox.preload: .*'not_there'"):
        run("", preload=["not_there"])


@pytest.mark.parametrize(
    "code",
    [
        "import sys; print(__name__, sys.argv, repr(sys.path[0]), sys.stdin.read()); sys.exit('bye')",
        "import atexit; atexit.register(print, 'é'); raise SystemExit(258)",
        "def f(): 1 / 0\nf()",
        "x = (",
        "import multiprocessing as m\ndef f(x): return -x\nwith m.Pool(2) as p: print(p.map(f, [1, 2]))",
        "open('/dev/stdout', 'w').write('x')",
    ],
    ids=range(6),
)
def test_the_warm_interpreter_behaves_like_a_fresh_one(code):
    fresh = subprocess.run([sys.executable, "-c", code], capture_output=True, input=b"")
    (warm,) = run(code)
    assert (warm.exit_code, warm.stdout) == (fresh.returncode, fresh.stdout)
    assert warm.stderr.splitlines()[-1:] == fresh.stderr.splitlines()[-1:]


def test_a_programs_definitions_are_run_once_and_no_sandbox_changes_them():
    def program(name):
        definitions = (
            f"import os\nname, early, seen = {name!r}, not os.getcwd().endswith('work'), []"
        )
        return PreloadableSource(f"{definitions}\nseen.append(input()); print(name, early, seen)\n")

    async def scenario():
        async with pool() as sandboxes:
            printed = []
            for names in ("aa", "ab", "ba"):
                async with sandboxes.fresh() as sandbox:
                    for name in names:
                        result = await sandbox.exec(["python", "-c", program(name)], 30, b"x")
                        printed.append(result.stdout.decode())
            return printed

    assert asyncio.run(scenario()) == [
        f"{name} {is_preloaded} ['x']\n"
        for name, is_preloaded in zip(
            "aaabba", (False, False, True, False, True, True), strict=True
        )
    ]


def test_without_bubblewrap_or_landlock_it_refuses_and_says_how_to_get_one(monkeypatch):
    remove_isolations(monkeypatch)
    with pytest.raises(InputError, match=r"cannot isolate here .*apt install bubblewrap"):
        run("")


def test_a_dead_server_costs_the_commands_under_way_and_is_replaced():
    async def scenario():
        async with pool() as sandboxes:
            async with sandboxes.fresh() as sandbox:
                sleeping = asyncio.create_task(sandbox.exec(["sleep", "99"], 99))
                await asyncio.sleep(0.1)
                servers(os.getpid())[1 if has_namespaces() else 0].kill()  # after bubblewrap
                with pytest.raises(SandboxError):
                    await sleeping
            return await python(sandboxes, "print(1)")

    assert asyncio.run(scenario()).stdout == b"1\n"


@pytest.mark.parametrize("ending", ["SIGKILL", "SIGTERM", "SIGINT"])
def test_a_signal_to_rlrun_leaves_no_process_mount_or_folder(tmp_path, ending):
    config = write(
        tmp_path / "c.toml",
        "[environment]\nkind = 'dataset'\ngraders = [{kind = 'unit_tests', timeout_s = 999}]",
    )
    row = {
        "test": "assert f()",
        "completion": "import os, time\nos.fork(); os.setsid(); time.sleep(999)",
    }
    rows, before = write_lines(tmp_path / "rows.jsonl", [row] * 9), mounts()
    (temporary := tmp_path / "temporary").mkdir()
    command = [sys.executable, "-m", "orchestrator", "grade", config, rows]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temporary)}) as process:
        while len(family := psutil.Process(process.pid).children(recursive=True)) < 6:
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.Signals[ending])
    assert are_gone(family)
    assert (mounts(), list(temporary.iterdir())) == (before, [])


@pytest.mark.slow
@pytest.mark.skipif(os.getuid() != 0, reason="all the other tests are then an ordinary user's")
def test_it_works_for_an_ordinary_user(tmp_path):
    """In a view of this machine in which that user can reach the interpreter and the package."""
    view = ["--bind", "/", "/", "--dev-bind", "/dev", "/dev", "--cap-add", "ALL"]
    needed = {Path(sys.prefix), Path(sys.base_prefix), ROOT}
    for closed in {p for path in needed for p in path.parents if not p.stat().st_mode & 1}:
        view += ["--tmpfs", closed]
    for path in sorted(needed):
        view += (
            ["--dir", path.parent, "--ro-bind", path.resolve(), path]
            if not path.is_symlink()
            else []
        )
    as_user = ["setpriv", "--reuid=4321", "--regid=4321", "--clear-groups", "--inh-caps=-all"]
    tests = [Path(__file__), ROOT / "tests/graders/code/test_unit_tests.py"]
    pytest_ = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    done = subprocess.run(
        [shutil.which("bwrap"), *view, *as_user, *pytest_], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr


CONTAINED = """
import sys
from tests.sandbox.driving import python, with_sandbox
from orchestrator.config.sandbox import SandboxConfig

result = with_sandbox(SandboxConfig(), lambda sandbox: python(sandbox, sys.argv[1]))
sys.stdout.buffer.write(result.stdout + result.stderr)
"""


@pytest.mark.skipif(
    os.getuid() != 0 or not has_namespaces(), reason="it gives up some of root's capabilities"
)
def test_root_with_dockers_capabilities_gets_namespaces_and_leaves_root():
    code = """
import os, resource, time
print(os.getpid(), open('/proc/self/uid_map').read().split(), os.getgroups())
print(os.stat('/usr/bin').st_uid == os.getuid())
resource.setrlimit(resource.RLIMIT_NPROC, (4, 4))  # the kernel does not apply this to root
try:
    for _ in range(8):
        if not os.fork():
            time.sleep(60)
except BlockingIOError:
    print('limited')
"""
    setpriv = ["setpriv", f"--bounding-set={DOCKER_CAPABILITIES}", "--inh-caps=-all"]
    done = subprocess.run(
        [*setpriv, sys.executable, "-c", CONTAINED, code], cwd=ROOT, capture_output=True, text=True
    )
    assert done.stdout == "2 ['1000', '65534', '1'] []\nFalse\nlimited\n", done.stderr


@pytest.mark.skipif(
    os.getuid() != 0 or VARIABLE in os.environ, reason="it needs all of root's rights"
)
def test_a_masked_proc_hands_over_to_landlock():
    """As in a container, a mount hides a file of /proc, so the kernel refuses a fresh one."""
    masking = 'mount --bind /dev/null /proc/version && exec setpriv --bounding-set=-sys_admin "$@"'
    command = ["unshare", "--mount", "sh", "-c", masking, "sh", sys.executable, "-c", CONTAINED]
    done = subprocess.run([*command, "print(1)"], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "1\n", done.stderr
    assert "isolates with Landlock" in done.stderr
