"""Forks a test runner, and stays behind as its parent to keep the results and see how it ends.

Only a parent can tell an exit with 0 halfway from a crash, which a verifier may expect.
"""

import atexit
import io
import json
import os
import signal
import sys
from contextlib import suppress

from orchestrator.environments.shell.checks.guest.files import RewardFile, file_version
from orchestrator.environments.shell.checks.guest.processes import (
    PR_SET_DUMPABLE,
    PR_SET_PDEATHSIG,
    Children,
    prctl,
    read_available,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FORWARDED_SIGNALS = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
FAILURES = ("failed", "error")


class Session:
    """One run of pytest or unittest. Each `on_` method takes an event from the plugin."""

    def __init__(self, program: str, is_main: bool) -> None:
        self.program, self.is_main = program, is_main
        self.root = self.fault = self.running = ""
        self.collected: list[str] | None = None
        self.status: int | None = None
        self.is_excused = False
        self.results: dict[str, list[str]] = {}
        self.uncollected: dict[str, list[str]] = {}
        self.rewards: set[str] = set()
        self._finished: set[str] = set()

    def on_root(self, folder: str) -> None:
        self.root = folder

    def on_collected(self, node_ids: "list[str]") -> None:
        self.collected = node_ids

    def on_deselected(self, node_ids: "list[str]") -> None:
        for node_id in node_ids:
            self.results.setdefault(node_id, ["deselected", ""])

    def on_uncollected(self, node_id: str, outcome: str, message: str) -> None:
        self.uncollected[node_id] = [outcome, message]

    def on_running(self, node_id: str) -> None:
        self.running = node_id

    def on_result(self, node_id: str, outcome: str, message: str) -> None:
        if self.results.get(node_id, ["passed"])[0] in ("passed", "deselected"):
            self.results[node_id] = [outcome, message]

    def on_finished(self, node_id: str) -> None:
        self._finished.add(node_id)
        self.running = ""

    def on_excused(self) -> None:
        """It was not meant to run tests, or their own authors ended it."""
        self.is_excused = True

    def on_rewards(self, paths: "list[str]") -> None:
        self.rewards.update(paths)

    def on_fault(self, fault: str) -> None:
        self.fault = self.fault or fault

    def on_status(self, status: int) -> None:
        self.status = status

    @property
    def is_complete(self) -> bool:
        return self.collected is not None and self._finished.issuperset(self.collected)

    def find_fault(self, exit_code: int, has_exited_normally: bool) -> str:
        outcomes = [*self.results.values(), *self.uncollected.values()]
        has_failures = any(outcome in FAILURES for outcome, _ in outcomes)
        claims_success = exit_code == 0 if self.status is None else self.status == 0
        is_stopped_by_failure = has_failures and self.status is not None
        if self.fault or self.is_excused:
            return self.fault
        if claims_success and not self.is_complete and not is_stopped_by_failure:
            place = f"in {self.running}" if self.running else "before its tests had run"
            return f"{self.program} was ended with exit code 0 {place}"
        # A script that calls pytest may have its reasons to exit with 0 after a failure.
        is_final = self.is_main or not has_exited_normally
        if exit_code == 0 and is_final and (has_failures if self.status is None else self.status):
            return f"{self.program} failed, but its exit code was changed to 0"
        return ""

    def summary(self, exit_code: int) -> "dict[str, Any]":
        results, uncollected = dict(self.results), dict(self.uncollected)
        ending = f"{self.program} ended with exit code {exit_code}"
        for node_id in self.collected or ():
            outcome = results.get(node_id, ["deselected"])[0]
            if outcome == "deselected" or (outcome == "passed" and node_id not in self._finished):
                is_running = node_id == self.running
                results[node_id] = ["error", ending] if is_running else ["did not run", ""]
        if self.collected is None and not self.is_excused:
            uncollected.setdefault("", ["did not run", ending])
        return {
            "program": self.program,
            "root": self.root,
            "results": results,
            "uncollected": uncollected,
        }


class Monitor:
    def __init__(self, settings: "dict[str, Any]", key: bytes) -> None:
        self._key = key
        self._rewards = [RewardFile(path) for path in settings["reward_files"]]
        self._versions = {path: file_version(path) for path in settings["guarded_files"]}
        self._sessions: list[Session] = []
        self._has_exited_normally = False

    def watch(self, child: int, events: int, runner: int) -> None:
        """Never returns. It ends as the child did, or with 1 if that would mislead."""
        children, data, pipes = Children(), bytearray(), [events]
        for name in FORWARDED_SIGNALS:
            signal.signal(getattr(signal, name), lambda number, _: _signal(child, number))
        os.set_blocking(events, False)
        code = children.exit_code(child)
        while code is None:
            if children.wait(pipes, []) and not read_available(events, data):
                pipes = []
            code = children.exit_code(child)
        read_available(events, data)
        self._replay(data)
        if self._sessions:
            fault = self._find_fault(code) or ""
            if self._rewards:
                children.kill_all()
                fault = self._restore_rewards() or fault
            code = code or int(bool(fault))
            report = {"fault": fault, "sessions": [each.summary(code) for each in self._sessions]}
            with open(runner, "wb") as file:
                file.write(json.dumps(report).encode())
        if code < 0:
            with suppress(OSError):  # SIGKILL has no handler to reset
                signal.signal(-code, signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        os._exit(code & 0xFF)

    def _replay(self, data: bytearray) -> None:
        """Lines without the key were written by code that came across the pipe."""
        for line in data.split(b"\n")[:-1]:
            if line.startswith(self._key):
                with suppress(ValueError):
                    event, *values = json.loads(line[len(self._key) :].decode())
                    if event == "start":
                        self._sessions.append(Session(*values))
                    elif event == "exit":
                        self._has_exited_normally = True
                    else:
                        getattr(self._sessions[-1], "on_" + event)(*values)

    def _find_fault(self, code: int) -> "str | None":
        faults = [each.find_fault(code, self._has_exited_normally) for each in self._sessions]
        for path, version in self._versions.items():
            if file_version(path) != version:
                faults.append(f"{os.path.basename(path)} was changed while the tests ran")
        return next(filter(None, faults), None)

    def _restore_rewards(self) -> str:
        finished = [each for each in self._sessions if each.is_complete or each.status is not None]
        try:
            for file in self._rewards:
                file.restore(any(file.path in each.rewards for each in finished))
        except OSError as error:
            return f"the reward's files were tampered with while the tests ran: {error}"
        return ""


def _signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


class Reporter:
    """The test runner's end of the pipe to its monitor."""

    def __init__(self, events: int, runner: int, key: bytes) -> None:
        # Tests mock `os` and `json`, so all that an event needs is looked up now.
        self._write, self._encode = io.FileIO(events, "w", False).write, json.JSONEncoder().encode
        self._get_pid, self._pid, self._key = os.getpid, os.getpid(), key
        self._runner: int | None = runner
        atexit.register(self.send, "exit")

    def start(self, program: str, is_main: bool) -> None:
        if self._runner is not None:
            # From here on the runner expects the monitor's report, even if both are killed.
            os.write(self._runner, b"\n")
            os.close(self._runner)
            self._runner = None
        self.send("start", program, is_main)

    def send(self, *event: object) -> None:
        if self._get_pid() == self._pid:
            line = b"\n" + self._key + self._encode(event).encode() + b"\n"
            with suppress(OSError):  # a missing event passes no test
                while line:
                    line = line[self._write(line) :]


def fork_from_monitor(folder: str, settings: "dict[str, Any]") -> "Reporter | None":
    """Returns in a child of this process, which becomes its monitor. Returns None without a fork
    if this process has threads or children, which would not come along."""
    threading = sys.modules.get("threading")
    if (threading and threading.active_count() > 1) or _has_children():
        return None
    runner, key = _connect(folder), os.urandom(16).hex().encode()
    monitor, (events, writer) = Monitor(settings, key), os.pipe()
    prctl(PR_SET_DUMPABLE, 0)
    child = os.fork()
    if child:
        try:
            os.close(writer)
            monitor.watch(child, events, runner)
        finally:
            os._exit(1)
    prctl(PR_SET_DUMPABLE, 1)
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.close(events)
    return Reporter(writer, runner, key)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except (ChildProcessError, AttributeError):  # macOS lacks `waitid`
        return False
    return True


def _connect(folder: str) -> int:
    """Opens a FIFO to the runner, and removes its name so that nothing else can."""
    name = os.urandom(8).hex()
    path = os.path.join(folder, "pipes", name)
    os.mkfifo(path)
    requests = os.open(os.path.join(folder, "requests"), os.O_WRONLY | os.O_NONBLOCK)
    os.write(requests, f"\n{name}\n".encode())
    os.close(requests)
    runner = os.open(path, os.O_WRONLY)
    os.unlink(path)
    return runner
