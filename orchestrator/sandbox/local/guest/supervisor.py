"""The first process of a sandbox, whichever way it is isolated."""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import select
import time

from orchestrator.sandbox.local.guest import kernel
from orchestrator.sandbox.local.guest.command import become_command
from orchestrator.sandbox.local.guest.settings import MAX_STRETCH, READY, RUN, Settings

TICK_MS = 20
PAGE_BYTES, TICKS_PER_S = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_CLK_TCK")
# Fields of /proc/PID/stat, after the name.
STATE, TIMES, THREADS, RESIDENT_PAGES = 0, slice(11, 15), 17, 21


class Supervisor:
    """Sets a sandbox up, then runs its commands in turn. Each isolation has a subclass."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.is_warm = True
        """Whether a fork of this interpreter can stand for the `python` command."""

    def reap_supervisors(self) -> None:
        """Called once in the server."""
        _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)  # the kernel then reaps

    def fork(self) -> int:
        """Called in the server. The child is the new sandbox's supervisor."""
        raise NotImplementedError

    def isolate(self) -> None:
        """Sets the sandbox up, and enters the folder where commands start."""
        raise NotImplementedError

    def isolate_command(self) -> None:
        """Called in a command's own process, before it reads its request."""

    def start_python(self) -> None:
        """Called in a command's own process, just before the warm interpreter runs its code."""

    def has_ended(self, events: "select.poll") -> bool:
        """Waits one tick for the command to end or be cancelled."""
        return bool(events.poll(TICK_MS))

    def exceeded(self, meter: "UsageMeter") -> str:
        return meter.exceeded(self.command_pids())

    def kill_commands(self) -> None:
        """Kills every process of the sandbox but this one."""
        raise NotImplementedError

    def command_pids(self) -> list[str]:
        raise NotImplementedError

    def clean_up(self) -> None:
        """Removes what would outlast this process."""

    def serve(self, channel: _socket.socket) -> None:
        """Never returns."""
        try:
            _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
            self.isolate()
            channel.send(READY)
            while (request := kernel.receive(channel))[0]:
                message, descriptors = request
                if message.startswith(RUN):  # anything else is a kill that came too late
                    channel.send(self.run(channel, descriptors, float(message[len(RUN) :])))
        except Exception as error:
            channel.send(str(error).encode())
        finally:
            try:
                self.clean_up()
            finally:
                os._exit(0)

    def run(self, channel: _socket.socket, descriptors: list[int], timeout_s: float) -> bytes:
        """Runs a command. Returns its exit code, and the limit that it exceeded, if any."""
        events, started = select.poll(), time.monotonic()
        events.register(channel, select.POLLIN)
        if (pid := os.fork()) == 0:
            try:
                self.isolate_command()
                become_command(self.is_warm, self.start_python, *descriptors)
            finally:
                os._exit(126)
        for descriptor in descriptors:
            os.close(descriptor)
        exceeded, meter, ended = b"", None, os.pidfd_open(pid)
        events.register(ended, select.POLLIN)
        while not exceeded and not self.has_ended(events):
            meter = meter or UsageMeter(started, timeout_s, self.settings)
            exceeded = self.exceeded(meter).encode()
        os.close(ended)
        self.kill_commands()
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        while _reap():
            pass
        return b"%d %s" % (code if code >= 0 else 128 - code, exceeded)


def _reap() -> bool:
    try:
        os.wait()
    except ChildProcessError:
        return False
    return True


class UsageMeter:
    """Adds up what a command's processes use, since an rlimit applies to each one alone.

    Computing and sleeping count as time, but waiting for a core does not, so that a reward does
    not depend on how busy the machine is.
    """

    def __init__(self, started: float, timeout_s: float, settings: Settings) -> None:
        self._timeout_s = timeout_s
        self._settings = settings
        self._started = self._read_at = started
        self._spent_s = self._computed_s = 0.0

    def exceeded(self, pids: list[str]) -> str:
        processes, now = [fields for fields in map(_status, pids) if fields], time.monotonic()
        computed_s = sum(int(ticks) for each in processes for ticks in each[TIMES]) / TICKS_PER_S
        is_asleep = all(each[STATE] != b"R" for each in processes)
        self._spent_s += max(computed_s - self._computed_s, is_asleep * (now - self._read_at))
        self._computed_s, self._read_at = computed_s, now
        if sum(int(each[THREADS]) for each in processes) >= self._settings.processes:
            return "processes"
        resident = PAGE_BYTES * sum(int(each[RESIDENT_PAGES]) for each in processes)
        if resident > self._settings.memory_bytes:
            return "memory"
        spent_s = max(self._spent_s, (now - self._started) / MAX_STRETCH)
        return "time" if spent_s >= self._timeout_s else ""


def _status(pid: str) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read(2048).rpartition(b")")[2].split()
    except OSError:  # it has ended
        return []
