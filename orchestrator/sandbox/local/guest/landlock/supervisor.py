"""The fork server's entry, and a supervisor that does the work of a sandbox's namespaces."""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import resource
import select
import site
import sys
import time

from orchestrator.sandbox.local.guest import kernel
from orchestrator.sandbox.local.guest.landlock import calls, family
from orchestrator.sandbox.local.guest.landlock.broker import Broker
from orchestrator.sandbox.local.guest.landlock.rulesets import Rulesets
from orchestrator.sandbox.local.guest.landlock.scratch import Scratch, remove
from orchestrator.sandbox.local.guest.landlock.settings import ABI_WITH_MOVES, LandlockSettings
from orchestrator.sandbox.local.guest.server import serve
from orchestrator.sandbox.local.guest.settings import READY, SCRATCH
from orchestrator.sandbox.local.guest.supervisor import TICK_MS, Supervisor, UsageMeter

SPARE_TASKS = 2048
"""How far a fork bomb can get before it is counted, if it shares its uid with others."""


def main(**given: object) -> None:
    settings = LandlockSettings(**given)
    calls.prctl(calls.SET_NO_NEW_PRIVILEGES, 1)
    calls.prctl(calls.SET_SUBREAPER, 1)
    calls.install_filter(settings.seccomp_number, settings.server_filter)
    if folder := settings.late_environment:
        sys.executable = f"{folder}/bin/python"
        sys.prefix = sys.exec_prefix = folder
    serve(LandlockSupervisor(settings))


class LandlockSupervisor(Supervisor):
    settings: LandlockSettings

    def __init__(self, settings: LandlockSettings) -> None:
        super().__init__(settings)
        self._rulesets = Rulesets(settings)
        self._server = os.getpid()
        self._listener = -1
        self._left_behind = 0
        # Before this a signal could interrupt a call that the broker had already carried out.
        waiting = calls.WAIT_KILLABLY * (settings.abi >= ABI_WITH_MOVES)
        self._filter_flags = calls.NEW_LISTENER | waiting

    # In the server

    def reap_supervisors(self) -> None:
        _signal.signal(_signal.SIGCHLD, self._reap)

    def fork(self) -> int:
        return os.fork()

    def _reap(self, *_: object) -> None:
        """Also cleans up after a supervisor that was killed, as when memory runs out."""
        before = _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGCHLD])
        while ended := _ended_child():
            if ended[1]:
                for orphan in family.kill_other_groups():
                    os.waitpid(orphan, 0)
                remove(f"{self.settings.folder}/{ended[0]}")
        _signal.pthread_sigmask(_signal.SIG_SETMASK, before)

    # In a sandbox's supervisor

    def isolate(self) -> None:
        if self.settings.uids:
            self._take_own_uid(*self.settings.uids)
        else:
            kernel.drop_capabilities()
        kernel.set_inspectable(False)
        calls.prctl(calls.SET_SUBREAPER, 1)
        _signal.signal(_signal.SIGTERM, _leave)
        calls.prctl(calls.SET_DEATH_SIGNAL, _signal.SIGTERM)
        if os.getppid() != self._server:
            sys.exit()
        self._scratch = Scratch(self._folder, self.settings)
        self._broker = Broker(self.settings, self._scratch)
        self._rulesets.add_scratch(self._scratch.descriptor)
        os.mkdir(work := f"{self._folder}/work")
        os.chdir(work)
        os.environ.update({name: work for name in ("HOME", "TMPDIR") if os.getenv(name) == SCRATCH})
        if tempfile := sys.modules.get("tempfile"):  # a preloaded module may have made it choose
            vars(tempfile)["tempdir"] = None

    def run(self, channel: _socket.socket, descriptors: list[int], timeout_s: float) -> bytes:
        self._from_command, self._to_supervisor = _socket.socketpair()
        reply = super().run(channel, descriptors, timeout_s)
        self._from_command.close()
        self._to_supervisor.close()
        if self._listener >= 0:
            os.close(self._listener)
            self._listener = -1
        # A command that is quicker than the meter must not get past a limit.
        exceeded = b"disk" if self._scratch.was_overfilled() else b""
        if self._left_behind >= self.settings.processes:
            exceeded = b"processes"
        exceeded = reply.partition(b" ")[2] or exceeded
        return b"%d %s" % (128 + _signal.SIGKILL, exceeded) if exceeded else reply

    def has_ended(self, events: "select.poll") -> bool:
        """Meanwhile it answers the command's calls."""
        deadline = time.monotonic() + TICK_MS / 1000
        if self._listener < 0:
            events.register(self._from_command, select.POLLIN)
        while (left_s := deadline - time.monotonic()) > 0:
            ready = dict(events.poll(1000 * left_s))
            if ready.pop(self._from_command.fileno(), 0):
                events.unregister(self._from_command)
                self._listener = self._receive_listener()
                events.register(self._listener, select.POLLIN)
            elif (event := ready.pop(self._listener, 0)) & select.POLLIN:
                self._broker.answer(self._listener)
            elif event:  # no process uses the filter any more
                events.unregister(self._listener)
            if ready:
                return True
        return False

    def exceeded(self, meter: UsageMeter) -> str:
        pids = self.command_pids()
        return meter.exceeded(pids) or "disk" * self._scratch.is_overfilled_by(pids)

    def command_pids(self) -> list[str]:
        return [str(pid) for pid in family.descendants(self.settings.processes)]

    def kill_commands(self) -> None:
        children = family.own_children()
        self._left_behind = len(self.command_pids()) if len(children) > 1 else 0
        if children:  # the first may not have left this process's group yet
            os.kill(children[0], _signal.SIGKILL)
            family.wait_for_death(children[0])
            family.kill_other_groups()

    def clean_up(self) -> None:
        _signal.signal(_signal.SIGTERM, _signal.SIG_IGN)
        self.kill_commands()
        remove(self._folder)

    @property
    def _folder(self) -> str:
        return f"{self.settings.folder}/{os.getpid()}"

    def _take_own_uid(self, first: int, count: int) -> None:
        """The kernel then limits the sandbox's processes, and guards other users' files."""
        uid = first + os.getpid() % count
        calls.prctl(calls.SET_SECURE_BITS, calls.KEEP_CAPABILITIES)
        os.setgroups([])
        os.setresgid(uid, uid, uid)
        os.setresuid(uid, uid, uid)
        calls.keep_only(calls.DAC_OVERRIDE)  # to make and remove its folder
        calls.prctl(calls.AMBIENT, calls.RAISE, calls.DAC_OVERRIDE)  # it then survives an exec

    def _receive_listener(self) -> int:
        message, descriptors = kernel.receive(self._from_command)
        if message != READY:
            raise OSError(f"a command could not be isolated: {message.decode(errors='replace')}")
        return descriptors[0]

    # In a command's process

    def isolate_command(self) -> None:
        try:
            _signal.signal(_signal.SIGTERM, _signal.SIG_DFL)
            self._set_limits()
            if not self.settings.overrides_permissions:
                kernel.drop_capabilities()
            self._rulesets.enforce()
            listener = calls.install_filter(
                self.settings.seccomp_number, self.settings.command_filter, self._filter_flags
            )
            rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.to_bytes(4, sys.byteorder))
            self._to_supervisor.sendmsg([READY], [rights])
            os.close(listener)
        except OSError as error:
            self._to_supervisor.send(str(error).encode())
            raise
        # A collection would otherwise close their numbers, which the command uses for other files.
        self._from_command.close()
        self._to_supervisor.close()

    def start_python(self) -> None:
        if self.settings.late_environment:
            site.main()

    def _set_limits(self) -> None:
        tasks = self.settings.processes + 1
        if not self.settings.uids:  # the kernel then counts all of this user's
            with open("/proc/loadavg", "rb", buffering=0) as load:
                tasks += SPARE_TASKS + int(load.read(256).split()[3].partition(b"/")[2])
        resource.setrlimit(resource.RLIMIT_NPROC, kernel.allowed(resource.RLIMIT_NPROC, tasks))
        if self._scratch.is_full:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


def _ended_child() -> tuple[int, int] | None:
    try:
        pid, status = os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return None
    return (pid, status) if pid else None


def _leave(*_: object) -> None:
    _signal.signal(_signal.SIGTERM, _signal.SIG_IGN)
    sys.exit()
