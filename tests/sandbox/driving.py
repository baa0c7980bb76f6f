"""Runs scenarios in sandboxes, and watches their processes from outside."""

import asyncio
import errno
import re
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

from orchestrator.sandbox.pool import SandboxPool

PATIENCE_S = 60


def hide_bubblewrap(monkeypatch):
    """`local` then isolates with Landlock."""
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda n, **k: None if n == "bwrap" else which(n, **k))


def remove_isolations(monkeypatch):
    """`local` then finds neither bubblewrap nor Landlock."""

    def disabled():
        raise OSError(errno.EOPNOTSUPP, "")

    hide_bubblewrap(monkeypatch)
    monkeypatch.setattr("orchestrator.sandbox.local.guest.landlock.calls.abi_version", disabled)


def with_pool(config, scenario, **settings):
    async def main():
        pool = SandboxPool(config.model_copy(update=settings))
        try:
            async with asyncio.timeout(3 * PATIENCE_S):
                return await scenario(pool)
        finally:
            await pool.close()

    return asyncio.run(main())


def with_sandbox(config, scenario, **settings):
    async def in_one(pool):
        async with pool.fresh() as sandbox:
            return await scenario(sandbox)

    return with_pool(config, in_one, **settings)


async def python(sandbox, code, *arguments, stdin=b"", timeout_s=PATIENCE_S):
    return await sandbox.exec(["python", "-c", code, *arguments], timeout_s, stdin)


async def shell(sandbox, script, stdin=b"", timeout_s=PATIENCE_S):
    return await sandbox.exec(["sh", "-c", script], timeout_s, stdin)


class Sleeper:
    """A `sleep` that its duration tells from every other on the machine."""

    def __init__(self):
        self.command = f"sleep 600.{uuid.uuid4().int % 10**12}"

    def count(self):
        listing = subprocess.run(
            ["ps", "-A", "-ww", "-o", "args="], capture_output=True, check=True
        )
        return listing.stdout.splitlines().count(self.command.encode())


def mounts():
    """All but podman's, which other workers' tests make and remove."""
    lines = Path("/proc/mounts").read_text().splitlines()
    return {line for line in lines if not re.search("/containers|/libpod|/netns|/runc", line)}


def eventually(condition, patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


async def soon(condition):
    await asyncio.to_thread(eventually, condition)


@contextmanager
def bursting(*arguments, **options):
    command = [sys.executable, "-m", "orchestrator", "burst", *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()
