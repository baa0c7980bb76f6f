"""The programs mostly wait, so all of them run at once."""

import signal
import time
from contextlib import ExitStack

import pytest

from tests.runtime.running import grading, program, rewards

QUICK = {"stall_timeout_s": 1}
PROGRAMS = {
    "asleep": "time.sleep(600)",
    "idle loop": """
        async def forever():
            try:
                await asyncio.Event().wait()
            finally:
                for _ in range(15):  # longer than the grace, but alive
                    time.sleep(0.1); beat()
                say("checkpoint")
        run_async(forever())
    """,
    "regex": "re.match('(a+)+b', 'a' * 99)",
    "native": """
        mutex, lock = ctypes.create_string_buffer(64), ctypes.CDLL(None).pthread_mutex_lock
        lock(mutex); lock(mutex)
    """,
    "frozen": """
        threading.Thread(target=re.match, args=['(a+)+b', 'a' * 99], daemon=True).start()
        time.sleep(600)
    """,
    "mid-step": "with uninterrupted():\n    time.sleep(600)",
    "download": """
        from orchestrator.heartbeat import writing_to
        with writing_to(pathlib.Path.cwd()), open("weights", "wb", buffering=0) as file:
            for _ in range(20):
                file.write(os.urandom(2**16)); time.sleep(0.1)
            say("downloaded")
            time.sleep(600)
    """,
    "timeout": """
        from orchestrator.runtime.concurrency import PausableTimeout
        async def episode():
            async with PausableTimeout(600).running():
                await asyncio.sleep(2)
        run_async(episode())
    """,
    "suspended": "say('ready'); os.kill(os.getpid(), signal.SIGSTOP); time.sleep(0.3)",
}
GRADERS = {
    "blocking": "import time\nasync def score():\n    try:\n        time.sleep(600)\n    except Exception:\n        return 1",
    "import": "import time\ntime.sleep(600)\ndef score(): ...",
    "slow": "import time\ndef score():\n    time.sleep(2)\n    return 1",
}


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    with ExitStack() as stack:
        started = {}
        for name in PROGRAMS | GRADERS:
            folder = tmp_path_factory.mktemp("stall")
            if name in PROGRAMS:
                running = program(folder, PROGRAMS[name], QUICK)
            else:
                rows = 50 if name == "blocking" else 1
                running = grading(folder, GRADERS[name], "compute.stall_timeout_s=1", rows=rows)
            started[name] = stack.enter_context(running)
            started[name].log = folder / "log"
        started["suspended"].await_line("ready")
        time.sleep(3)
        started["suspended"].send_signal(signal.SIGCONT)
        for process in started.values():
            process.finish()
        return started


@pytest.mark.parametrize("name", ["asleep", "regex"])
def test_a_stall_unwinds_and_names_the_job_the_place_and_the_key(ended, name):
    process = ended[name]
    assert (process.returncode, process.err) == (1, "")
    assert process.out.startswith("unwound: no progress in rl (sampling) for 1 s")
    assert "stuck in work (" in process.out
    assert "raise compute.stall_timeout_s" in process.out
    assert "Thread MainThread:" in process.log.read_text()


def test_a_wait_without_end_is_named_and_a_live_checkpoint_gets_its_time(ended):
    process = ended["idle loop"]
    assert process.out.startswith("checkpoint\nunwound: no progress")
    assert "waiting in forever (" in process.out


@pytest.mark.parametrize("name", ["native", "mid-step"])
def test_what_cannot_unwind_exits_after_its_abort_handler(ended, name):
    process = ended[name]
    assert process.returncode == 1
    assert process.out.startswith("on_abort: RunError('no progress in rl (sampling)")
    assert process.err.startswith("error: no progress in rl (sampling)")


def test_a_frozen_interpreter_is_killed_with_its_stacks(ended):
    process = ended["frozen"]
    assert process.returncode == -signal.SIGKILL
    assert " in match" in process.err
    assert "error: no progress for compute.stall_timeout_s (1)" in process.err


@pytest.mark.parametrize(
    ("name", "place"), [("blocking", "rewards.py:4"), ("import", "rewards.py:2")]
)
def test_a_grader_that_blocks_fails_the_run(ended, name, place):
    process = ended[name]
    assert (process.returncode, process.out) == (1, "")
    assert process.err.startswith("error: no progress in grade for 1 s")
    assert place in process.err
    assert len(process.err.splitlines()) == 1


def test_a_download_counts_only_once_it_has_stopped(ended):
    assert ended["download"].out.startswith("downloaded\nunwound: no progress")


@pytest.mark.parametrize("name", ["timeout", "suspended"])
def test_a_wait_within_its_deadline_or_a_suspension_is_no_stall(ended, name):
    assert (ended[name].returncode, ended[name].out) == (0, "")


def test_a_slow_grader_within_its_timeout_is_no_stall(ended):
    assert rewards(ended["slow"].out) == [1]
