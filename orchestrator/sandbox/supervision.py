"""Sees a process group through, in threads: the event loop may stand still for seconds, and a
command must neither wait for it nor be charged for the time."""

import asyncio
import os
import selectors
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from subprocess import Popen

from orchestrator.sandbox.janitor import kill_group
from orchestrator.sandbox.protocol import Execution
from orchestrator.sandbox.tail import Tail

CHUNK_BYTES = 2**16
LARGEST_PIPE_BYTES = 2**20
LONGEST_WAIT_S = 3600.0


def supervise(process: Popen[bytes], stdin: bytes, timeout_s: float) -> asyncio.Future[Execution]:
    """For a group's leader with three pipes. To end it early, kill the group."""
    threads = ThreadPoolExecutor(2)  # a shared pool would make commands queue
    ended, ending = os.pipe()
    threads.submit(_await_exit, process, ending)
    result = threads.submit(_collect, process, ended, stdin, timeout_s)
    threads.shutdown(wait=False)
    return asyncio.wrap_future(result)


def _await_exit(process: Popen[bytes], ending: int) -> None:
    process.wait()
    kill_group(process.pid)
    os.close(ending)


def _collect(process: Popen[bytes], ended: int, stdin: bytes, timeout_s: float) -> Execution:
    assert process.stdin
    assert process.stdout
    assert process.stderr
    deadline, unsent, is_late = time.monotonic() + timeout_s, memoryview(stdin), False
    feed, stdout, stderr = process.stdin.fileno(), Tail(), Tail()
    tails = {process.stdout.fileno(): stdout, process.stderr.fileno(): stderr}
    with process, open(ended, "rb", buffering=0), selectors.PollSelector() as selector:
        os.set_blocking(feed, False)
        selector.register(feed, selectors.EVENT_WRITE)
        for descriptor in (*tails, ended):
            selector.register(descriptor, selectors.EVENT_READ)
        ready: set[int] = set()
        # The streams' ends can't be awaited, since a process that left the group may hold them.
        while ended not in ready:
            left = deadline - time.monotonic()
            if left <= 0 and not is_late:
                is_late = True
                kill_group(process.pid)
            wait_s = None if is_late else min(left, LONGEST_WAIT_S)
            ready = {key.fd for key, _ in selector.select(wait_s)}
            if ended in ready:  # output may have arrived in the course of that very poll
                ready |= {key.fd for key, _ in selector.select(0)}
            for descriptor in ready & tails.keys():
                if chunk := os.read(
                    descriptor, LARGEST_PIPE_BYTES if ended in ready else CHUNK_BYTES
                ):
                    tails[descriptor].add(chunk)
                else:
                    selector.unregister(descriptor)
            if feed in ready and not (unsent := _send(feed, unsent)):
                selector.unregister(feed)
                process.stdin.close()
    code = process.returncode
    return Execution(
        code if code >= 0 else 128 - code,
        bytes(stdout),
        bytes(stderr),
        stdout.is_truncated or stderr.is_truncated,
        "time" if is_late and code == -signal.SIGKILL else None,
    )


def _send(descriptor: int, data: memoryview) -> memoryview:
    """Returns what is still to be sent."""
    try:
        return data[os.write(descriptor, data[:CHUNK_BYTES]) :]
    except BlockingIOError:
        return data
    except BrokenPipeError:
        return data[:0]
