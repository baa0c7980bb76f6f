"""Runs each check in a process of its own, within a time limit, and keeps one JSON file up to date.

It needs only the standard library, so that it can report on a machine where nothing else imports.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[3]
LOG_TAIL = 6000
STACK_DUMP_S = 2
MOST_OVERRUN, RESERVED_SHARE = 2.5, 0.75


@dataclass(frozen=True)
class Check:
    name: str
    function: str
    """`module:function`. It takes a `Context`, and fails by raising or through `require`."""
    seconds: float
    """How long it is expected to take, from which its limit is derived."""
    is_prerequisite: bool = False
    """Whether the later checks are pointless if this one fails."""


def time_limit(remaining, checks):
    """The limit of the first of these checks. It may run well over its share of the remaining
    time, but never so far that a hang would leave the later ones without theirs."""
    own, later = checks[0].seconds, sum(check.seconds for check in checks[1:])
    share = remaining * own / (own + later)
    return max(share, min(MOST_OVERRUN * own, remaining - RESERVED_SHARE * later))


def run_checks(checks, settings, output, header, seconds, environment=os.environ):
    """Returns what it has written to `output`. `settings` are the fields of each `Context`."""
    started = time.monotonic()
    results = {check.name: {"status": "not run"} for check in checks}
    report = header | {"passed": False, "checks": results}
    write_json(output, report)
    with ExitStack() as stack:

        def start(check):
            process = CheckProcess(check, settings, environment)
            stack.callback(process.kill)
            return process

        upcoming = start(checks[0])
        for index, check in enumerate(checks):
            process = upcoming
            # Importing torch takes seconds and no GPU, so the next check does it in the meantime.
            upcoming = start(checks[index + 1]) if checks[index + 1 :] else None
            results[check.name] = {"status": "running"}
            write_json(output, report)
            remaining = max(0, started + seconds - time.monotonic())
            result = results[check.name] = process.run(time_limit(remaining, checks[index:]))
            report["seconds"] = round(time.monotonic() - started, 1)
            report["passed"] = all(each["status"] == "passed" for each in results.values())
            write_json(output, report)
            _print_result(check.name, result)
            if check.is_prerequisite and result["status"] == "failed":
                break
    return report


class CheckProcess:
    """It imports the check's module at once, and calls the check when `run` tells it to."""

    def __init__(self, check, settings, environment):
        folder = Path(settings["workspace"], check.name)
        folder.mkdir()
        self._log, self._result = folder / "log.txt", folder / "result.json"
        fields = json.dumps(settings | {"name": check.name})
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "tests.gpu.check.context", check.function, fields],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._is_killed = False

    def run(self, limit):
        started, timed_out = time.monotonic(), False
        try:
            self._process.communicate(b"\n", timeout=limit)
        except subprocess.TimeoutExpired:
            timed_out = True
            self._process.send_signal(signal.SIGUSR1)  # it prints each thread's stack, and ends
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(STACK_DUMP_S)
        self.kill()
        seconds = round(time.monotonic() - started, 1)
        recorded = json.loads(self._result.read_text()) if self._result.exists() else {}
        failures = recorded.pop("failures", [])
        if timed_out:
            failures.append(f"it was stopped at its limit of {limit:.0f} s")
        elif self._process.returncode:
            failures.append(f"its process ended with {self._process.returncode}")
        if not failures:
            return {"status": "passed", "seconds": seconds, **recorded}
        log = self._log.read_text(errors="replace")[-LOG_TAIL:]
        status = "timed out" if timed_out else "failed"
        return {"status": status, "seconds": seconds, "failures": failures, **recorded, "log": log}

    def kill(self):
        """Also ends what the check started, which would otherwise keep the GPU's memory."""
        if not self._is_killed:
            self._is_killed = True
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            # A process that is stuck in the driver does not end even now.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(STACK_DUMP_S)
            with suppress(OSError):
                self._process.stdin.close()


def write_json(file, value):
    draft = file.with_name(f"{file.name}.partial")
    draft.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n")
    draft.replace(file)


def _print_result(name, result):
    print(f"{name}: {result['status']}, {result['seconds']:.0f} s", flush=True)
    for failure in result.get("failures", []):
        print(f"  {failure}", flush=True)
