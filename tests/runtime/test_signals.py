import asyncio
import os
import pty
import signal
import time

import pytest

from orchestrator.runtime.signals import (
    DUPLICATE_WINDOW_S,
    Interrupted,
    SignalCounter,
    interruptible,
    run_async,
    uninterrupted,
)
from tests.runtime.running import program
from tests.sandbox.driving import eventually

ANNOUNCEMENT = "a second signal exits at once"
# A mutex that is locked twice: no signal ends that wait. `PyDLL` keeps the interpreter's lock.
WEDGE = """
mutex, lock = ctypes.create_string_buffer(64), ctypes.{}(None).pthread_mutex_lock
lock(mutex); say("ready"); lock(mutex)
"""
HANGS = {
    "clean-up": "try:\n    say('ready'); time.sleep(600)\nfinally:\n    time.sleep(600)",
    "checkpoint": "with uninterrupted():\n    say('ready'); time.sleep(600)",
    "native": WEDGE.format("CDLL"),
}


def signal_twice(process, folder, number):
    process.await_line("ready")
    time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    eventually(lambda: ANNOUNCEMENT in (folder / "log").read_text())
    assert process.poll() is None
    time.sleep(4 * DUPLICATE_WINDOW_S)
    process.send_signal(number)


def test_a_first_signal_says_so_once_and_unwinds(tmp_path):
    body = "async def wait():\n    say('ready'); await asyncio.sleep(600)\nrun_async(wait())"
    with program(tmp_path, body) as process:
        process.await_line("ready")
        process.terminate()
        assert process.finish() == 143
    assert (process.out, process.err) == ("unwound: stopped by SIGTERM\n", "")
    assert (tmp_path / "log").read_text().count(ANNOUNCEMENT) == 1


@pytest.mark.parametrize("hang", HANGS)
def test_a_second_signal_exits_at_once(tmp_path, hang):
    with program(tmp_path, HANGS[hang]) as process:
        signal_twice(process, tmp_path, signal.SIGTERM)
        assert process.finish() == 143
    assert process.out == "on_abort: Interrupted('stopped by SIGTERM')\n"
    assert process.err == "error: stopped by SIGTERM\n"


def test_an_abort_handler_that_hangs_does_not_hold_the_exit_and_the_cursor_is_restored(tmp_path):
    ours, theirs = pty.openpty()
    body = f"progress.hang = True\n{HANGS['checkpoint']}"
    with program(tmp_path, body, stderr=theirs) as process:
        signal_twice(process, tmp_path, signal.SIGINT)
        assert process.finish() == 130
    assert b"\x1b[?25herror: stopped by SIGINT" in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)


def test_a_frozen_interpreter_is_killed_at_the_second_signal(tmp_path):
    with program(tmp_path, WEDGE.format("PyDLL")) as process:
        process.await_line("ready")
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        process.terminate()
        assert process.finish() == -signal.SIGKILL
    assert "killed at the second signal" in process.err


def test_a_quick_repeat_or_a_hangup_is_no_second_signal(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("orchestrator.runtime.signals.time.monotonic", lambda: now[0])
    counter = SignalCounter()
    assert [counter.count(signal.SIGTERM), counter.count(signal.SIGTERM)] == ["first", None]
    now[0] += 1
    assert [counter.count(signal.SIGHUP), counter.count(signal.SIGTERM)] == [None, "second"]


def test_nested_blocks_finish_and_clean_up_may_use_them():
    done = []

    def work():
        try:
            with uninterrupted():
                with uninterrupted():
                    signal.raise_signal(signal.SIGTERM)
                done.append("outer")
            done.append("too much")
        finally:
            with uninterrupted():
                done.append("checkpoint")
            done.append("report")

    with pytest.raises(Interrupted), interruptible():
        work()
    assert done == ["outer", "checkpoint", "report"]


def test_a_block_that_begins_before_the_cancellation_arrives_is_finished():
    done = []

    async def work():
        loop, turn = asyncio.get_running_loop(), asyncio.Event()
        loop.call_soon(lambda: (turn.set(), signal.raise_signal(signal.SIGTERM)))
        await turn.wait()
        with uninterrupted():
            await asyncio.sleep(0.01)
            done.append("step")
        done.append("too much")

    with pytest.raises(Interrupted), interruptible():
        run_async(work())
    assert done == ["step"]
