"""`rlrun grade` and small programs as real processes, watched from outside."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.project import ROOT, write_lines
from tests.sandbox.driving import PATIENCE_S, eventually

# As `rlrun launch` is put together, without a model.
PROGRAM = """
import asyncio, ctypes, logging, os, pathlib, re, signal, subprocess, sys, threading, time
from orchestrator.config.compute import ComputeConfig
from orchestrator.errors import RunError
from orchestrator.heartbeat import beat
from orchestrator.runtime.shutdown import bounded_exit
from orchestrator.runtime.signals import Interrupted, interruptible, run_async, uninterrupted
from orchestrator.runtime.watchdog import supervised
from orchestrator.progress import Progress

def say(word):
    print(word, flush=True)

def on_abort(reason):
    say(f"on_abort: {{reason!r}}")
    time.sleep(600 * hasattr(progress, "hang"))

def work():
{body}

logging.basicConfig(filename="log", level="INFO")
progress = Progress("rl", "sampling")
with bounded_exit():
    try:
        with interruptible(), supervised(ComputeConfig(**{compute}), progress, on_abort):
            work()
    except (Interrupted, RunError) as reason:
        say(f"unwound: {{reason}}")
        sys.exit(getattr(reason, "exit_code", 1))
"""


class Running(subprocess.Popen):
    def await_line(self, word):
        assert self.stdout.readline() == f"{word}\n"

    def finish(self):
        self.out, self.err = self.communicate(timeout=PATIENCE_S)
        return self.returncode


@contextmanager
def python(folder, *arguments, **options):
    with Running(
        [sys.executable, *arguments],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def program(folder, body, compute=None, **options):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    (folder / "program.py").write_text(PROGRAM.format(body=body, compute=compute or {}))
    return python(folder, "program.py", **options)


def grading_arguments(folder, source, *overrides, rows=1):
    (folder / "rewards.py").write_text(textwrap.dedent(source))
    (folder / "config.toml").write_text(
        "[environment]\nkind = 'dataset'\ngraders = [{kind = 'python', function = './rewards.py:score'}]"
    )
    write_lines(folder / "rows.jsonl", [{"completion": "x"}] * rows)
    flags = [word for override in overrides for word in ("--set", override)]
    return ["grade", str(folder / "config.toml"), str(folder / "rows.jsonl"), *flags]


def grading(folder, source, *overrides, rows=1):
    arguments = grading_arguments(folder, source, *overrides, rows=rows)
    return python(folder, "-m", "orchestrator", *arguments)


def rewards(output):
    return [json.loads(line)["reward"] for line in output.splitlines()]


def open_files():
    """A set and not a count, since what an earlier test has left may close at any moment."""
    found = set()
    for descriptor in list(Path("/proc/self/fd").iterdir()):
        with suppress(FileNotFoundError):
            found.add((descriptor.name, descriptor.readlink()))
    return found


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def await_end(processes):
    try:
        eventually(lambda: not any(map(is_alive, processes)))
    finally:
        for process in filter(is_alive, processes):
            process.send_signal(signal.SIGKILL)
