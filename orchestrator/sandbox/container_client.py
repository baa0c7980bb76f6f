"""Runs the `podman` or `docker` program."""

import asyncio
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Sequence

from orchestrator.processes.clock import finishes
from orchestrator.processes.descendants import spare
from orchestrator.sandbox.protocol import SandboxError

# When memory runs out, podman's monitor leaves a file `oom` in its folder, if it can write there.
CLIENT_FOLDER = "/proc" if sys.platform == "linux" else None
ONCE_TOLD = ("/bin/sh", "-c", 'read -r _ && exec "$@"', "sh")
ANSWER_DEADLINE_S = 60.0


async def spawn(command: Sequence[str], stdout: int) -> Process:
    """In a session of its own, where Ctrl-C can't interrupt it halfway. It is spared when rlrun
    ends, since it and the runtime's helpers are what removes a container then."""
    try:
        process = await asyncio.create_subprocess_exec(
            *ONCE_TOLD,
            *command,
            stdin=PIPE,
            stdout=stdout,
            stderr=PIPE,
            cwd=CLIENT_FOLDER,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise SandboxError("runtime", f"{command[0]} could not be started: {error}") from None
    spare(process.pid)
    assert process.stdin
    process.stdin.write(b"\n")
    return process


async def fault_of(command: Sequence[str]) -> str | None:
    try:
        process = await spawn(command, DEVNULL)
    except SandboxError as error:
        return str(error)
    ended = asyncio.create_task(process.communicate())
    try:
        if not await finishes(ended, ANSWER_DEADLINE_S):
            return f"no answer within {ANSWER_DEADLINE_S:g} s"
    finally:
        if process.returncode is None:
            process.kill()
    code = process.returncode
    return (excerpt(ended.result()[1]) or f"exit code {code}") if code else None


def excerpt(stderr: bytes) -> str:
    return stderr.decode(errors="replace").strip()[-500:]
