"""Runs a command with the privileges that people have on other machines. It needs root.

    python -m tests.sandbox.restricted docker-root python -m pytest tests/sandbox

Only that command and its children are restricted. They find the profile's name in `VARIABLE`.
"""

import ctypes
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

VARIABLE = "RLRUN_TEST_PRIVILEGES"
ROOT = Path(__file__).parents[2]
USER = 4321
DOCKER_CAPABILITIES = (
    "-all,+chown,+dac_override,+fowner,+fsetid,+kill,+setgid,+setuid,+setpcap,"
    "+net_bind_service,+net_raw,+sys_chroot,+mknod,+audit_write,+setfcap"
)
# Among the calls that Docker's default profile refuses without CAP_SYS_ADMIN or CAP_SYS_PTRACE.
DOCKER_REFUSES = """
    unshare setns mount umount2 pivot_root fsopen fsmount move_mount open_tree mount_setattr
    sethostname bpf perf_event_open keyctl add_key request_key userfaultfd kcmp pidfd_getfd
"""
NAMESPACE_FLAGS = (0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)
LANDLOCK_CALLS = ("landlock_create_ruleset", "landlock_add_rule", "landlock_restrict_self")
AS_USER = (f"--reuid={USER}", f"--regid={USER}", "--clear-groups")


class Profile(NamedTuple):
    setpriv: tuple[str, ...]
    has_namespaces: bool
    has_landlock: bool = True


PROFILES = {
    "user": Profile(AS_USER, True),
    "root-without-sys-admin": Profile(("--bounding-set=-sys_admin",), True),
    "docker-root": Profile((f"--bounding-set={DOCKER_CAPABILITIES}",), False),
    "docker-root-without-capabilities": Profile(("--bounding-set=-all",), False),
    "docker-user": Profile(AS_USER, False),
    "docker-root-without-landlock": Profile(
        (f"--bounding-set={DOCKER_CAPABILITIES}",), False, has_landlock=False
    ),
}


def restricted(profile, *command):
    """The words of a command that runs `command` under the profile."""
    return [sys.executable, "-I", "-S", __file__, profile, *map(str, command)]


def run_tests(profile, *arguments):
    """Runs pytest under the profile, and returns its output if it passes."""
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(restricted(profile, *pytest), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
    return done.stdout


def has_namespaces():
    """Whether this process's profile, if it has one, leaves it user namespaces."""
    return VARIABLE not in os.environ or PROFILES[os.environ[VARIABLE]].has_namespaces


def cap_landlock(monkeypatch, abi):
    """Makes `local` use no more of Landlock than a kernel with that ABI has."""
    from orchestrator.sandbox.local.guest.landlock import calls

    capped = min(abi, calls.abi_version())
    monkeypatch.setattr(calls, "abi_version", lambda: capped)


def pytest_addoption(parser):
    """With `-p tests.sandbox.restricted`."""
    parser.addoption("--landlock-abi", type=int)


def pytest_configure(config):
    import pytest

    if abi := config.getoption("landlock_abi"):
        cap_landlock(pytest.MonkeyPatch(), abi)


def _view_for_a_user(python):
    """A view of this machine in which any user can reach the interpreter and the package."""
    view = ["--bind", "/", "/", "--dev-bind", "/dev", "/dev", "--cap-add", "ALL"]
    needed = {python.parents[1], Path(sys.base_prefix), ROOT}
    for closed in {p for path in needed for p in path.parents if not p.stat().st_mode & 1}:
        view += ["--tmpfs", closed]
    for path in sorted(needed):
        if not path.is_symlink():
            view += ["--dir", path.parent, "--ro-bind", path.resolve(), path]
    return [shutil.which("bwrap"), *view]


def _refuse_calls(profile):
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(0x7FFF0000))
    library.seccomp_attr_set(context, 3, 0)  # like Docker, it leaves no_new_privs unset

    def refuse(name, error, flag=None):
        # The first argument, masked with the flag, equals the flag.
        condition = (1, (ctypes.c_uint64 * 3)(7 << 32, flag, flag)) if flag else (0, None)
        number = library.seccomp_syscall_resolve_name(name.encode())
        assert library.seccomp_rule_add_array(context, 0x50000 | error, number, *condition) == 0

    for name in DOCKER_REFUSES.split():
        refuse(name, errno.EPERM)
    for flag in NAMESPACE_FLAGS:
        refuse("clone", errno.EPERM, flag)
    for name in ("clone3", *(() if profile.has_landlock else LANDLOCK_CALLS)):
        refuse(name, errno.ENOSYS)
    assert library.seccomp_load(context) == 0


def main(name, *command):
    profile, environment = PROFILES[name], os.environ | {VARIABLE: name}
    if profile.setpriv == AS_USER and os.environ.get(VARIABLE) != name:
        words = [*_view_for_a_user(Path(sys.executable)), *restricted(name, *command)]
        # pytest refuses the temporary folder of the user whom these name, since that is root's.
        environment |= {"USER": f"user{USER}", "LOGNAME": f"user{USER}"}
    else:
        if not profile.has_namespaces:
            _refuse_calls(profile)
        words = [shutil.which("setpriv"), *profile.setpriv, "--inh-caps=-all", *command]
    os.execve(words[0], words, environment)


if __name__ == "__main__":
    main(*sys.argv[1:])
