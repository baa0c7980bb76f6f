"""Runs a container runtime's own program: for a container, a question, or a pull or build."""

import asyncio
import logging
import socket
import sys
from asyncio.subprocess import DEVNULL, PIPE, STDOUT, Process
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from orchestrator.errors import InputError
from orchestrator.runtime.concurrency import clean_up, finishes_within
from orchestrator.runtime.hardware import usable_cpu_count
from orchestrator.runtime.reaper import unmark_process
from orchestrator.sandbox.base import SandboxError
from orchestrator.sandbox.cache import cache_folder, holding_one_of
from orchestrator.sandbox.supervision import CHUNK_BYTES

log = logging.getLogger(__name__)

# When memory runs out, podman's monitor leaves a file `oom` in its folder, if it can write there.
CLIENT_FOLDER = "/proc" if sys.platform == "linux" else None
WAIT_THEN_EXEC = ("/bin/sh", "-c", 'read -r _ && exec "$@"', "sh")
ANSWER_DEADLINE_S = 60.0
STOP_GRACE_S = 10.0
KEPT_BUILD_BYTES = 3000
FEWEST_BUILDS, MOST_BUILDS, CORES_PER_BUILD = 2, 8, 4


async def spawn_client(
    command: Sequence[str], variables: Mapping[str, str] | None = None
) -> Process:
    """Starts the program in its own session, where Ctrl-C cannot interrupt it halfway.

    The reaper leaves it alive when rlrun ends, because it is what then removes the container.
    """
    try:
        process = await asyncio.create_subprocess_exec(
            *WAIT_THEN_EXEC,
            *command,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            cwd=CLIENT_FOLDER,
            env=variables,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise SandboxError("runtime", f"{command[0]} could not be started: {error}") from None
    unmark_process(process.pid)
    assert process.stdin
    process.stdin.write(b"\n")
    return process


async def ask(command: Sequence[str], deadline_s: float | None = None) -> tuple[bytes, str | None]:
    """Runs a short command. Returns its output, and its error if it fails."""
    try:
        process = await spawn_client(command)
    except SandboxError as error:
        return b"", str(error)
    ended, deadline_s = asyncio.create_task(process.communicate()), deadline_s or ANSWER_DEADLINE_S
    try:
        if not await finishes_within(ended, deadline_s):
            return b"", f"no answer within {deadline_s:g} s"
    finally:
        if process.returncode is None:
            process.kill()
    code, (stdout, stderr) = process.returncode, ended.result()
    return stdout, (excerpt(stderr) or f"exit code {code}") if code else None


def excerpt(stderr: bytes) -> str:
    return stderr.decode(errors="replace").strip()[-500:]


def builds_at_once() -> int:
    return min(max(usable_cpu_count() // CORES_PER_BUILD, FEWEST_BUILDS), MOST_BUILDS)


async def run_build(command: Sequence[str], action: str, timeout_s: float) -> None:
    """Runs a pull or a build once one of this machine's slots is free. Only then does its time
    begin to count. `action` completes "podman could not ..."."""
    folder, host = cache_folder("locks"), socket.gethostname()
    async with holding_one_of(*(folder / f"{host}-{slot}" for slot in range(builds_at_once()))):
        log.info("sandbox: asking %s to %s", command[0], action)
        if failure := await _failure_of(command, timeout_s):
            raise InputError(f"{command[0]} could not {action}{failure}")


async def _failure_of(command: Sequence[str], timeout_s: float) -> str | None:
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, start_new_session=True
        )
    except (OSError, ValueError) as error:
        return f": {error}"
    tail = bytearray()

    async def follow() -> None:
        assert process.stdout
        while chunk := await process.stdout.read(CHUNK_BYTES):
            tail.extend(chunk)
            del tail[:-KEPT_BUILD_BYTES]
        await process.wait()

    ended = asyncio.create_task(follow())
    try:
        is_in_time = await finishes_within(ended, timeout_s)
        output = tail.decode(errors="replace").strip()
    finally:
        if not ended.done():
            await clean_up(_stop(process, ended), "a build")
    if is_in_time and not process.returncode:
        return None
    lateness = "" if is_in_time else f" within its time limit of {timeout_s:g} s"
    return lateness + (f". Its output ends:\n{output}" if output else "")


async def _stop(process: Process, ended: asyncio.Task[None]) -> None:
    """Ends the running step first. podman then cleans up, which it does not if it is ended."""
    family: list[psutil.Process] = []
    with suppress(psutil.Error):
        client = psutil.Process(process.pid)
        family = [client, *client.children(recursive=True)]
    for members, end in (
        (family[1:], psutil.Process.terminate),
        (family[:1], psutil.Process.terminate),
        (family, psutil.Process.kill),
    ):
        for member in members:
            with suppress(psutil.Error):
                end(member)
        if members:
            await finishes_within(ended, STOP_GRACE_S / 2)
    ended.cancel()
