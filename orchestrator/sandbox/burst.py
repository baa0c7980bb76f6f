"""`rlrun burst`: measures how fast a backend creates a sandbox, runs a command and closes it."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import describe_error
from orchestrator.sandbox.base import PYTHON, CommandResult, SandboxError, last_line
from orchestrator.sandbox.pool import SandboxPool

DEFAULT_CODE, DEFAULT_OUTPUT = "print(1)", b"1\n"
TIMEOUT_S = 30.0
EXAMPLE_LENGTH = 300


class Lifecycle(NamedTuple):
    """Seconds in each phase."""

    create: float
    exec: float
    close: float


@dataclass
class FailureCount:
    example: str
    count: int = 0


@dataclass
class BurstResult:
    backend: str
    n: int
    concurrency: int
    startup_s: float = 0.0
    elapsed_s: float = 0.0
    successes: list[Lifecycle] = field(default_factory=list)
    errors: dict[str, FailureCount] = field(default_factory=dict)

    @property
    def failed(self) -> int:
        return sum(each.count for each in self.errors.values())

    @property
    def lifecycles_per_s(self) -> float:
        """Counts only successes, since failing is often quicker."""
        return len(self.successes) / self.elapsed_s

    def count_failure(self, kind: str, example: str) -> None:
        self.errors.setdefault(kind, FailureCount(example[:EXAMPLE_LENGTH])).count += 1


async def run_burst(
    config: SandboxConfig, n: int, code: str | None, on_progress: Callable[[BurstResult], None]
) -> BurstResult:
    """Raises `InputError` if the backend cannot work here."""
    began, sandboxes = time.perf_counter(), SandboxPool(config)
    burst, remaining = BurstResult(config.backend, n, min(n, sandboxes.concurrency)), iter(range(n))

    async def work() -> None:
        for _ in remaining:
            await _run_lifecycle(sandboxes, code, burst)
            on_progress(burst)
            await asyncio.sleep(0)  # a backend that fails at once must not block Ctrl-C

    try:
        await sandboxes.start()
        started = time.perf_counter()
        async with asyncio.TaskGroup() as workers:
            for _ in range(burst.concurrency):
                workers.create_task(work())
        burst.startup_s, burst.elapsed_s = started - began, time.perf_counter() - started
    finally:
        await sandboxes.close()
    return burst


async def _run_lifecycle(sandboxes: SandboxPool, code: str | None, burst: BurstResult) -> None:
    command = [PYTHON, "-c", DEFAULT_CODE if code is None else code]
    began = time.perf_counter()
    try:
        async with sandboxes.fresh() as sandbox:
            created = time.perf_counter()
            result = await sandbox.exec(command, TIMEOUT_S)
            ran = time.perf_counter()
    except SandboxError as error:
        burst.count_failure(error.kind, str(error))
    except Exception as error:
        burst.count_failure("internal", describe_error(error))
    else:
        if failure := _failure_of(result, DEFAULT_OUTPUT if code is None else None):
            burst.count_failure(*failure)
        else:
            closed = time.perf_counter()
            burst.successes.append(Lifecycle(created - began, ran - created, closed - ran))


def _failure_of(result: CommandResult, expected: bytes | None) -> tuple[str, str] | None:
    if result.exceeded:
        return f"{result.exceeded}_limit", f"killed at the limit on {result.exceeded}"
    if result.exit_code:
        reason = f"exit code {result.exit_code}: {last_line(result.stderr)}"
        return "exit_code", reason.removesuffix(": ")
    if expected is not None and result.stdout != expected:
        return "wrong_output", f"printed {result.stdout[:EXAMPLE_LENGTH]!r}, not {expected!r}"
    return None


def percentile(ordered: Sequence[float], percent: int) -> float:
    """The nearest-rank percentile, which is always a measured value."""
    return ordered[max(0, -(-len(ordered) * percent // 100) - 1)]


def histogram(ordered: Sequence[float], buckets: int) -> list[tuple[float, float, int]]:
    """The bounds and count of equally wide buckets, from the minimum to the maximum."""
    least, width = ordered[0], (ordered[-1] - ordered[0]) / buckets
    if not width:
        return [(least, least, len(ordered))]
    counts = [0] * buckets
    for value in ordered:
        counts[min(int((value - least) / width), buckets - 1)] += 1
    return [(least + i * width, least + (i + 1) * width, count) for i, count in enumerate(counts)]
