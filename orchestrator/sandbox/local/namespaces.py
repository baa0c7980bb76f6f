"""Isolation by namespaces: the fork server runs in bubblewrap's read-only view of the system."""

import os
import platform
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.sandbox.local import guest
from orchestrator.sandbox.local.isolation import (
    DEVICES,
    EQUAL,
    GREATER,
    SHARED_RULES,
    Comparison,
    Rule,
    secrets,
    server_environment,
    shared_settings,
    syscall_number,
    visible_paths,
    write_seccomp_filter,
)

GUEST_ROOT = "/opt/rlrun"
ISOLATION = (
    "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try",
    "--hostname", "sandbox", "--as-pid-1", "--new-session", "--chdir", "/",
)  # fmt: skip
ROOT_CAPABILITIES = ("CAP_SYS_ADMIN", "CAP_SETUID", "CAP_SETGID", "CAP_DAC_READ_SEARCH")
BOOT = (
    f"import sys; sys.path[0] = {GUEST_ROOT!r}; "
    "from orchestrator.sandbox.local.guest.namespaces import main; main(**eval(sys.argv[1]))"
)
LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/shm": "/tmp",
}

# A network namespace does not isolate other families, such as a virtual machine's vsock.
SOCKET_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)


class Namespaces:
    name = "namespaces"

    def __init__(self, config: SandboxConfig, hidden: Sequence[Path]) -> None:
        self._config, self._hidden = config, hidden

    @property
    def caveats(self) -> Sequence[str]:
        release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
        shared = "before Linux 5.14, sandbox.processes counts all processes of the same user"
        return [shared] * (release < (5, 14))

    def spawn(self, control_fd: int, log_fd: int) -> subprocess.Popen[bytes]:
        if (bubblewrap := shutil.which("bwrap")) is None:
            raise OSError("bubblewrap is not installed")
        settings = shared_settings(self._config, control_fd) | {
            "clone_number": syscall_number("clone"),
            "under_tmp": under_tmp(),
        }
        privileges = ["--unshare-user"]
        if os.geteuid() == 0:  # the server gives these up, with the uid, before it forks
            privileges = [word for name in ROOT_CAPABILITIES for word in ("--cap-add", name)]
        with os.fdopen(os.memfd_create("seccomp"), "rb") as rules:
            write_seccomp_filter(rules.fileno(), [*SHARED_RULES, *_socket_rules()])
            os.lseek(rules.fileno(), 0, os.SEEK_SET)
            options = [*ISOLATION, *privileges, "--seccomp", str(rules.fileno())]
            python = [sys.executable, "-s", "-c", BOOT, repr(settings)]
            return subprocess.Popen(
                [bubblewrap, *options, *mount_options(self._hidden), *python],
                stdin=subprocess.DEVNULL,
                stdout=log_fd,
                stderr=log_fd,
                env=server_environment(),
                pass_fds=(control_fd, rules.fileno()),
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )


def mount_options(hidden: Sequence[Path]) -> Iterator[str]:
    """Bubblewrap's options for a read-only view of the system and this Python, without `hidden`."""
    yield from ("--dir", "/tmp", "--dir", "/dev", "--proc", "/proc")
    paths = visible_paths()
    for path in paths:
        if path.parent == Path("/") and path.is_symlink():
            yield from ("--symlink", str(path.readlink()), str(path))
        else:
            # Parent folders that bubblewrap makes by itself are closed to other users.
            yield from ("--dir", str(path.parent))
            yield from ("--ro-bind", str(path), str(path))
    for secret in secrets(hidden):
        for path in paths:
            if secret.is_relative_to(path.resolve()) and secret != path.resolve():
                place = str(path / secret.relative_to(path.resolve()))
                if secret.is_dir():
                    yield from ("--tmpfs", place, "--remount-ro", place)
                elif secret.exists():
                    yield from ("--ro-bind", "/dev/null", place)
                break
    inside = f"{GUEST_ROOT}/{guest.__name__.replace('.', '/')}"
    yield from ("--ro-bind", str(Path(guest.__file__).parent), inside)
    for device in DEVICES:
        yield from ("--dev-bind", f"/dev/{device}", f"/dev/{device}")
    for link, target in LINKS.items():
        yield from ("--symlink", target, link)
    yield from ("--remount-ro", "/")


def under_tmp() -> list[str]:
    """The visible folders in the host's /tmp, which a sandbox's own /tmp would cover."""
    return sorted({path.parts[2] for path in visible_paths() if path.is_relative_to("/tmp")})


def _socket_rules() -> Iterator[Rule]:
    for family in range(max(SOCKET_FAMILIES)):
        if family not in SOCKET_FAMILIES:
            yield "socket", Comparison(0, EQUAL, family)
    yield "socket", Comparison(0, GREATER, max(SOCKET_FAMILIES))
