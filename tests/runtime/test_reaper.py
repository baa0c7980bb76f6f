import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from orchestrator.config.compute import ComputeConfig
from orchestrator.progress import Progress
from orchestrator.runtime import reaper
from orchestrator.runtime.reaper import Reaper, mark_process, unmark_process
from orchestrator.runtime.watchdog import supervised
from tests.project import rlrun
from tests.runtime.running import (
    await_end,
    grading,
    grading_arguments,
    is_alive,
    open_files,
    program,
    python,
    rewards,
)
from tests.sandbox.driving import Sleeper, eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

SPAWNER = """
import multiprocessing, os, pathlib, subprocess, time

def score():
    shell = lambda script: int(subprocess.check_output(script + " >&- & echo $!", shell=True))
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600], daemon=True)
    child.start()
    if not (fork := os.fork()):
        os.setsid()
        time.sleep(600)
    pids = [
        subprocess.Popen(["sleep", "600"]).pid,
        subprocess.Popen(["/bin/sleep", "600"], env={}, start_new_session=True).pid,
        shell("trap '' TERM; sleep 600"),
        shell("env -i setsid sleep 600"),
        child.pid,
        fork,
    ]
    pathlib.Path("draft").write_text(" ".join(map(str, pids)))
    os.rename("draft", "pids")
    while not os.path.exists("go"):
        time.sleep(0.01)
    if os.path.exists("crash"):
        os._exit(70)
    return 1
"""
ENDINGS = {
    "normal": (lambda process, folder: (folder / "go").touch(), 0),
    "crash": (lambda process, folder: [(folder / name).touch() for name in ("crash", "go")], 70),
    "ctrl-c": (lambda process, folder: os.killpg(process.pid, signal.SIGINT), 130),
    "sigterm": (lambda process, folder: process.terminate(), 143),
    "kill-9": (lambda process, folder: process.kill(), -9),
    "kill-9-group": (lambda process, folder: os.killpg(process.pid, signal.SIGKILL), -9),
}


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process
        process.kill()


@pytest.mark.parametrize("ending", ENDINGS)
def test_nothing_that_a_grader_starts_outlives_rlrun(tmp_path, bystander, ending):
    end, code = ENDINGS[ending]
    with grading(tmp_path, SPAWNER) as process:
        eventually((tmp_path / "pids").exists)
        started = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]
        family = psutil.Process(process.pid).children(recursive=True)  # the reaper too
        end(process, tmp_path)
        assert process.wait(60) == code
        if code in (0, 130, 143):
            assert not any(map(is_alive, started))
        await_end([*started, *family])
        assert "Traceback" not in process.stderr.read()
    assert bystander.poll() is None


def test_in_process_it_ends_only_what_the_run_started_and_leaves_no_trace(tmp_path, bystander):
    def state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        return Path("/proc/self/limits").read_text(), handlers

    sleeper, children = Sleeper(), set(psutil.Process().children())
    source = f"import os\ndef score():\n    return os.system('{sleeper.command} &')"
    arguments = grading_arguments(tmp_path, source)
    rlrun(*arguments)
    before, descriptors = state(), open_files()
    assert rewards(rlrun(*arguments).stdout) == [0]
    assert sleeper.count() == 0
    assert bystander.poll() is None
    assert set(psutil.Process().children()) <= children
    assert state() == before
    assert open_files() <= descriptors


def test_a_failed_run_ends_its_children_but_not_those_of_another_run(tmp_path):
    with program(tmp_path, "say(subprocess.Popen(['sleep', '600']).pid); time.sleep(600)") as other:
        others = psutil.Process(int(other.stdout.readline()))
        with pytest.raises(ZeroDivisionError), supervised(ComputeConfig(), Progress()):  # noqa: PT012
            ours = subprocess.Popen(["sleep", "600"])
            _ = 1 / 0
        assert ours.poll() == -signal.SIGTERM
        assert is_alive(others)
    await_end([others])


def test_a_run_inside_a_run_belongs_to_it(tmp_path):
    body = """
    if "inner" not in sys.argv:
        subprocess.run([sys.executable, __file__, "inner"], start_new_session=True)
    subprocess.Popen(["sleep", "600"])
    say("ready")
    time.sleep(600)
    """
    with program(tmp_path, body) as process:
        process.await_line("ready")
        family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) == 4
    await_end(family)


def test_a_sandboxs_folder_is_removed_after_kill_9_though_a_fork_holds_its_pipe(tmp_path):
    sleeper = Sleeper()
    body = f"""
    from orchestrator.config.sandbox import SandboxConfig
    from orchestrator.sandbox.pool import SandboxPool
    os.environ["TMPDIR"] = os.getcwd()
    async def use():
        async with SandboxPool(SandboxConfig(backend="subprocess")).fresh() as sandbox:
            if not os.fork():
                time.sleep(600)
            await sandbox.exec(["sh", "-c", "touch file; setsid {sleeper.command}"], 600)
    run_async(use())
    """
    with program(tmp_path, body) as process:
        eventually(sleeper.count)
        family = psutil.Process(process.pid).children(recursive=True)
        assert list(tmp_path.glob("rlrun-sandboxes-*/*/file"))
    await_end(family)
    assert not list(tmp_path.glob("rlrun-sandboxes-*"))


def test_a_users_pool_is_shut_down_by_its_own_exit_handler(tmp_path):
    source = """
    import multiprocessing
    pool = multiprocessing.get_context("fork").Pool(2)
    def score():
        for _ in range(3):  # each SIGTERM is a fork's own, and no signal to rlrun
            with multiprocessing.get_context("fork").Pool(2):
                pass
        return pool.apply(abs, [-1])
    """
    with grading(tmp_path, source) as process:
        assert process.finish() == 0
    assert rewards(process.out) == [1]
    assert "unfinished" not in process.err


def test_a_users_threads_do_not_keep_rlrun_alive(tmp_path):
    body = """
    from orchestrator.runtime import shutdown
    shutdown.EXIT_DEADLINE_S = 0.2
    threading.Thread(target=time.sleep, args=[600], name="uploader").start()
    async def leave_one_behind():
        asyncio.get_running_loop().run_in_executor(None, time.sleep, 600)
    run_async(leave_one_behind())
    raise RunError("its own end")
    """
    with program(tmp_path, body) as process:
        assert process.finish() == 1
    assert process.out == "unwound: its own end\n"
    assert "left threads (uploader" in process.err


@pytest.mark.parametrize("is_detached", [False, True])
def test_a_reaper_ends_only_the_processes_that_have_its_mark(tmp_path, bystander, is_detached):
    own = Reaper(tmp_path, is_detached=is_detached)
    with subprocess.Popen(["sleep", "60"]) as marked:
        mark_process(own.marks, marked.pid)
        mark_process(own.marks, bystander.pid)
        unmark_process(bystander.pid)
        own.close()
        assert (marked.wait(10), bystander.poll(), tmp_path.exists()) == (-15, None, False)


@pytest.mark.parametrize("is_detached", [False, True])
def test_an_owner_may_die_before_its_reaper_has_read_anything(tmp_path, is_detached):
    source = f"""if True:
    import os, pathlib, subprocess
    from orchestrator.runtime.reaper import Reaper
    (folder := pathlib.Path("scratch")).mkdir()
    quiet = dict(start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    pids = [subprocess.Popen(["sleep", "60"], **quiet).pid for _ in range(2)]
    own = Reaper(folder, is_detached={is_detached})
    for pid in pids:
        own.add_group(pid)
    own.forget_group(pids[1])
    print(*pids, flush=True)
    os.kill(os.getpid(), 9)
    """
    with python(tmp_path, "-c", source) as process:
        process.finish()  # the reaper shares stderr, so this waits for it too
    added, forgotten = map(int, process.out.split())
    assert reaper.is_running(forgotten)
    os.kill(forgotten, signal.SIGKILL)
    eventually(lambda: not reaper.is_running(added))
    assert (process.err, (tmp_path / "scratch").exists()) == ("", False)


def test_without_proc_a_run_works_and_finds_no_children(tmp_path, monkeypatch):
    monkeypatch.setattr(reaper, "PROC", tmp_path / "absent")
    with supervised(ComputeConfig(), Progress()):
        child = subprocess.Popen(["sleep", "600"])
    child.kill()
    assert child.wait() == -signal.SIGKILL
