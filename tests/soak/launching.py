import os
import sys
import time

from tests.project import Run


def measured_launch(config, run_dir, *arguments):
    """The run, and its peak resident memory in bytes."""
    command = [sys.executable, "-m", "orchestrator", "launch", config, "--run-dir", run_dir]
    started = time.monotonic()
    _, status, usage = os.wait4(
        os.posix_spawn(sys.executable, [*command, *arguments], os.environ), 0
    )
    peak = usage.ru_maxrss * 1024
    print(f"{time.monotonic() - started:.0f} s, peak memory {peak / 1e9:.2f} GB")
    assert os.waitstatus_to_exitcode(status) == 0
    return Run(run_dir), peak
