"""Isolation by namespaces: the fork server runs in bubblewrap's read-only view of the system."""

import os
import platform
import re
import shutil
import socket
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from orchestrator.runtime.reaper import kill_children
from orchestrator.sandbox.local.fork_server import memory_file
from orchestrator.sandbox.local.guest.settings import GUEST_ROOT, SCRATCH
from orchestrator.sandbox.local.isolation import (
    EQUAL,
    GREATER,
    SHARED_RULES,
    Comparison,
    Rule,
    ServerPlan,
    syscall_number,
    write_seccomp_filter,
)
from orchestrator.sandbox.local.view import View

ISOLATION = (
    "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try",
    "--hostname", "sandbox", "--as-pid-1", "--new-session", "--chdir", "/",
)  # fmt: skip
# The server gives these up, with the uid, before it forks.
AS_ROOT = (
    "--cap-add", "CAP_SYS_ADMIN", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID",
    "--cap-add", "CAP_DAC_READ_SEARCH",
)  # fmt: skip
CHILD_PID = re.compile(rb'"child-pid": (\d+)')
MAPPING_DEADLINE_S = 30.0
BOOT = (
    f"import sys; sys.path[0] = {GUEST_ROOT!r}; "
    "from orchestrator.sandbox.local.guest.namespaces import main; main(**eval(sys.argv[1]))"
)
CAP_SYS_ADMIN = 21
# A network namespace does not isolate other families, such as a virtual machine's vsock.
SOCKET_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)


class Namespaces:
    name = "namespaces"

    def __init__(self, plan: ServerPlan) -> None:
        self._plan = plan

    @property
    def caveats(self) -> Sequence[str]:
        release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
        shared = "before Linux 5.14, sandbox.processes counts all processes of the same user"
        return [shared] * (release < (5, 14))

    def close(self) -> None:
        """The namespaces end with the server."""

    def spawn(self, control_fd: int, log_fd: int) -> subprocess.Popen[bytes]:
        plan, view = self._plan, View(self._plan)
        if (bubblewrap := shutil.which("bwrap")) is None:
            raise OSError("bubblewrap is not installed")
        python = plan.command(
            BOOT,
            control_fd,
            clone_number=syscall_number("clone"),
            is_workspace=plan.is_workspace,
            workdir=plan.spec.workdir or SCRATCH,
            mounts=view.mounts,
            subfolders=view.subfolders,
        )
        with ExitStack() as closing:
            passed = [control_fd]

            def pass_on(descriptor: int) -> str:
                closing.callback(os.close, descriptor)
                passed.append(descriptor)
                return str(descriptor)

            rules = os.memfd_create("seccomp")
            options = [*ISOLATION, "--seccomp", pass_on(rules)]
            write_seccomp_filter(rules, [*SHARED_RULES, *_socket_rules()])
            os.lseek(rules, 0, os.SEEK_SET)
            options += view.options(lambda content: pass_on(memory_file(content)))

            def start(*privileges: str) -> subprocess.Popen[bytes]:
                return subprocess.Popen(
                    [bubblewrap, *privileges, *options, *python],
                    stdin=subprocess.DEVNULL,
                    stdout=log_fd,
                    stderr=log_fd,
                    env=plan.variables(),
                    pass_fds=passed,
                    start_new_session=True,  # out of reach of the terminal's Ctrl-C
                )

            if os.geteuid():
                return start("--unshare-user")
            if _has_capability(CAP_SYS_ADMIN):
                return start(*AS_ROOT)
            return _start_in_user_namespace(start, passed)


def _has_capability(number: int) -> bool:
    effective = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
    return bool(int(effective, 16) >> number & 1)


def _start_in_user_namespace(
    start: Callable[..., subprocess.Popen[bytes]], passed: list[int]
) -> subprocess.Popen[bytes]:
    """For a root that may not mount, as in a container. It may do so in a user namespace.

    Bubblewrap would map root alone, and sandboxes would then own root's files and have no limit on
    processes. So every id is mapped to itself, which lets the server become `nobody`.
    """
    ours, theirs = socket.socketpair()
    with ours:
        # Bubblewrap reports its child on one, closes that, and then waits on the other.
        with theirs, theirs.dup() as waiting:
            passed += (theirs.fileno(), waiting.fileno())
            process = start(
                *("--unshare-user", *AS_ROOT),
                *("--info-fd", str(theirs.fileno()), "--userns-block-fd", str(waiting.fileno())),
            )
        try:
            ours.settimeout(MAPPING_DEADLINE_S)
            report = b""
            while b"}" not in report and (chunk := ours.recv(4096)):
                report += chunk
            if found := CHILD_PID.search(report):  # else it has failed, and its log says why
                _map_every_id(int(found[1]))
                ours.send(b"+")
        except OSError as error:
            kill_children(process.pid)
            process.kill()
            process.wait()
            raise OSError(f"root cannot become another user ({error})") from None
    return process


def _map_every_id(pid: int) -> None:
    for name in ("uid_map", "gid_map"):
        ranges = map(str.split, Path("/proc/self", name).read_text().splitlines())
        same = "".join(f"{first} {first} {count}\n" for first, _, count in ranges)
        Path("/proc", str(pid), name).write_text(same)


def _socket_rules() -> Iterator[Rule]:
    for family in range(max(SOCKET_FAMILIES)):
        if family not in SOCKET_FAMILIES:
            yield Rule("socket", Comparison(0, EQUAL, family))
    yield Rule("socket", Comparison(0, GREATER, max(SOCKET_FAMILIES)))
