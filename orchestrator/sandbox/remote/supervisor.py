"""Runs one command in a service's virtual machine, and prints its result as text.

This file is sent as source, after `sandbox/supervision.py` and before a call of `main`. It may use
only the standard library of Python 3.10, on Linux.
"""

# Importing pathlib would slow every command.
# ruff: noqa: PTH103, PTH108, PTH112, PTH116, PTH123, PTH208
import binascii
import ctypes
import os
import pwd
import resource
import signal
import sys
import time
import warnings  # noqa: F401 (execvpe imports it late, when the new user may not be able to)

from orchestrator.sandbox.supervision import (
    CANNOT_EXECUTE,
    NOT_FOUND,
    ChildWatcher,
    CommandPipes,
    set_limits,
    shell_exit_code,
)

STARTED, ENDED, SPILLED = "rlrun-started", "rlrun-ended", "spilled"
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_CAPBSET_DROP = 1, 4, 24
PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 36, 38
CLONE_NEWNS, CLONE_NEWPID, MS_REC, MS_PRIVATE = 0x20000, 0x20000000, 0x4000, 0x40000
# What root has in a Docker container. It cannot trace its supervisor, mount, or halt the machine.
KEPT_CAPABILITIES = {0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 27, 29, 31}


def main(
    *,
    timeout_s: float,
    max_reported_bytes: int,
    limits: dict[str, int],
    own_uid: int | None,
    user: str | None,
    is_writable: bool,
    workdir: str | None,
    folders: list[str],
    variables: dict[str, str],
    programs: str | None,
) -> None:
    """The arguments are `stem` and the command, whose files are `stem` plus a suffix.

    Under root, the command runs as `user`, or else as `own_uid`. `programs` leads its PATH.
    """
    stem, program, *arguments = sys.argv[1:]
    command = [sys.executable if program == "python" else program, *arguments]
    if user or os.getuid():
        own_uid = None
    prctl(PR_SET_DUMPABLE, 0)  # so that the command can't reach the report through /proc
    if own_uid or not enter_pid_namespace():
        prctl(PR_SET_CHILD_SUBREAPER, 1)  # so that orphans stay its descendants
        signal.signal(signal.SIGTERM, stop)

    account = find_account(user or str(own_uid or os.getuid()))
    scratch = f"{stem.rpartition('/')[0]}/scratch"
    if not os.path.isdir(scratch):  # only once, since a command may put links in their place
        for folder in (*folders, scratch):
            make_folder(folder, account, takes_over=not is_writable)
    if workdir:
        make_folder(workdir, account, takes_over=False)
    if workdir or not is_writable:
        os.chdir(workdir or scratch)
    variables = environment(account, None if is_writable else scratch) | variables
    if programs:
        variables["PATH"] = f"{programs}:{variables['PATH']}"

    stdin = os.open(f"{stem}.stdin", os.O_RDONLY | os.O_CREAT, 0o600)
    os.unlink(f"{stem}.stdin")
    (stdout, stdout_end), (stderr, stderr_end) = os.pipe(), os.pipe()
    watcher = ChildWatcher()
    print(STARTED, flush=True)

    streams = (stdin, stdout_end, stderr_end)
    if not (child := os.fork()):
        try:
            confine(streams, account, limits, is_only_user=bool(own_uid))
            os.execvpe(command[0], command, variables)
        except Exception as error:
            os.write(2, f"{command[0]}: {error}\n".encode(errors="replace"))
            os._exit(NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_EXECUTE)
    for stream in streams:
        os.close(stream)

    pipes = CommandPipes(stdout, stderr)
    status = watcher.wait(child, pipes, time.monotonic() + timeout_s)
    kill_descendants()
    pipes.drain()
    report(stem, status, pipes, max_reported_bytes)


def enter_pid_namespace() -> bool:
    """Goes on as the first process of a new namespace, if it may make one.

    A command that is root can then signal neither its supervisor nor the service's agent.
    """
    libc = ctypes.CDLL(None)
    if libc.unshare(CLONE_NEWNS | CLONE_NEWPID):
        return False
    if child := os.fork():
        os._exit(shell_exit_code(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a first process gets only signals it handles
    if not libc.mount(None, b"/", None, ctypes.c_ulong(MS_REC | MS_PRIVATE), None):
        libc.mount(b"proc", b"/proc", b"proc", ctypes.c_ulong(0), None)
    return True


def stop(number: int, _: object) -> None:
    kill_descendants()
    os._exit(shell_exit_code(-number))


def find_account(user: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except KeyError:
        if not user.isdecimal():
            sys.exit(f"the image has no user `{user}`")
        return pwd.struct_passwd(("", "", int(user), int(user), "", "/", ""))


def make_folder(path: str, account: pwd.struct_passwd, takes_over: bool) -> None:
    """With `takes_over`, the account also gets a folder that the image has, unless it is shared."""
    is_new = not os.path.isdir(path)
    os.makedirs(path, exist_ok=True)
    if account.pw_uid != os.getuid() and (is_new or (takes_over and not os.stat(path).st_mode & 2)):
        os.chown(path, account.pw_uid, account.pw_gid)


def environment(account: pwd.struct_passwd, scratch: str | None) -> dict[str, str]:
    """Without a scratch folder, the command gets the image's variables."""
    usual = {"PATH": os.environ.get("PATH", os.defpath), "LANG": "C.UTF-8", "PYTHONHASHSEED": "0"}
    if scratch:
        return usual | {"HOME": scratch, "TMPDIR": scratch}
    variables = usual | {"HOME": account.pw_dir} | dict(os.environ)
    if account.pw_uid != os.getuid():
        variables |= {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}
    return variables


def confine(
    streams: tuple[int, ...], account: pwd.struct_passwd, limits: dict[str, int], is_only_user: bool
) -> None:
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    for changed in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM):
        signal.signal(changed, signal.SIG_DFL)
    if os.getuid() == 0:
        for capability in set(range(64)) - KEPT_CAPABILITIES:
            prctl(PR_CAPBSET_DROP, capability)
    if account.pw_uid != os.getuid():
        uid, gid = account.pw_uid, account.pw_gid
        for stream in streams:  # or /dev/stdout and the like could not be opened
            os.fchown(stream, uid, gid)
        os.setgroups(os.getgrouplist(account.pw_name, gid) if account.pw_name else [])
        os.setgid(gid)
        os.setuid(uid)
    if not is_only_user:  # the limit counts all of a user's threads, so allow for those there
        with open("/proc/loadavg") as load:
            limits["RLIMIT_NPROC"] += int(load.read().split()[3].partition("/")[2])
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    set_limits({getattr(resource, name): value for name, value in limits.items()})


def prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (option, value, 0, 0, 0)))


def kill_descendants() -> None:
    """Reaps none until all are dead, so that a fork bomb cannot reuse their process slots."""
    try:
        while True:
            os.waitpid(-1, os.WNOHANG)  # raises once there are none
            killed: set[int] = set()
            while found := [each for each in descendants() if each not in killed]:
                killed.update(found)
                for process in found:
                    try:
                        os.kill(process, signal.SIGKILL)
                    except ProcessLookupError:
                        continue
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            time.sleep(0.001)
    except ChildProcessError:
        return


def descendants() -> list[int]:
    """Lists parents first. A shell that outlived its child would print "Killed" to stderr."""
    if os.getpid() == 1:
        return [-1]  # all others in its namespace, which /proc may not show
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                parent = int(stat.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        children.setdefault(parent, []).append(int(name))
    tree = [os.getpid()]
    for process in tree:
        tree += children.pop(process, [])
    return tree[1:]


def report(stem: str, status: int | None, pipes: CommandPipes, max_bytes: int) -> None:
    """If both streams together have more than `max_bytes`, stderr goes to a file."""
    stdout, stderr = pipes.stdout.data, pipes.stderr.data
    texts = [binascii.b2a_base64(tail, newline=False).decode() for tail in (stdout, stderr)]
    if len(stdout) + len(stderr) > max_bytes:
        with open(f"{stem}.stderr", "x") as spill:
            spill.write(texts[1])
        texts[1] = SPILLED
    ending = "timeout" if status is None else shell_exit_code(os.waitstatus_to_exitcode(status))
    print(ENDED, ending, int(pipes.is_truncated), *texts, ENDED, sep=",")
