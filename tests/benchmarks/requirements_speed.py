"""Shell episodes that share a lock file, against episodes in a bare sandbox:

python -m tests.benchmarks.requirements_speed [requirements.txt]

Without a file it installs 20 tiny wheels, and needs no index. It exits with 1 if the environment is
built more than once, or if the episodes take more than twice as long to start.
"""

import asyncio
import logging
import os
import statistics
import sys
import tempfile
import time
from logging.handlers import BufferingHandler
from pathlib import Path

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.environments.shell.config import ShellConfig
from orchestrator.sandbox.pool import SandboxPool
from tests.project import write_lines
from tests.sandbox.wheels import make_wheel

EPISODES, ROUNDS, WHEELS = 64, 5, 20
MOST_RATIO = 2


async def seconds_to_start(rows, command, requirements=None):
    """From a new pool until every episode has had the result of its first command."""
    started = time.perf_counter()
    pool = SandboxPool(SandboxConfig(requirements=requirements))
    environment = ShellConfig(kind="shell", train=str(rows), verify="true").build(pool)
    sessions = [environment.open(environment.train_tasks[0], 0, n) for n in range(EPISODES)]

    async def start(session):
        await session.prepare()
        result = await session.run(command)
        assert result.exit_code == 0, result

    try:
        await asyncio.gather(*map(start, sessions))
        return time.perf_counter() - started
    finally:
        await asyncio.gather(*(each.close() for each in sessions))
        await pool.close()


def tiny_lock(folder):
    names = [make_wheel(folder, f"dep{n}").name.partition("-")[0] for n in range(WHEELS)]
    lines = ["--no-index", "--find-links .", *(f"{name}==1.0" for name in names)]
    (folder / "requirements.txt").write_text("\n".join(lines))
    return str(folder / "requirements.txt")


def main(folder, lock):
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    builds = BufferingHandler(EPISODES * ROUNDS * 4)
    log = logging.getLogger("orchestrator.sandbox.requirements")
    log.setLevel(logging.INFO)
    log.addHandler(builds)
    rows = write_lines(folder / "rows.jsonl", [{"prompt": f"Task {n}"} for n in range(20)])
    first = asyncio.run(seconds_to_start(rows, "true", lock))
    print(f"{EPISODES} episodes with an empty cache: {first:.2f} s")
    medians = []
    for command in ("true", "python -c pass"):
        rounds = [
            [asyncio.run(seconds_to_start(rows, command, each)) for each in (lock, None)]
            for _ in range(ROUNDS)
        ]
        own, bare = map(statistics.median, zip(*rounds, strict=True))
        ratios = sorted(first / second for first, second in rounds)
        medians.append(statistics.median(ratios))
        print(
            f"then, up to the end of `{command}`: {own:.2f} s, and {bare:.2f} s in a bare sandbox: "
            f"{medians[-1]:.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )
    print(f"builds: {len(builds.buffer)}")
    return len(builds.buffer) != 1 or max(medians) > MOST_RATIO


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        given = sys.argv[1] if sys.argv[1:] else tiny_lock(Path(scratch))
        sys.exit(int(main(Path(scratch), given)))
