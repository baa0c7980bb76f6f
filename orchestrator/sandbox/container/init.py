"""A container's first process, which runs its commands.

It is sent as source, after that of the modules that it imports, and it may run on the image's
Python. So it may use only the standard library of Python 3.10.

As process 1 it ignores the commands' signals, and everything in the container ends with it. It
ends when its input does, which is also what happens when rlrun is killed.

In:  a frame with the settings. Then RUN and three frames: the timeout, the command as JSON, its
     stdin. Or KILL.
Out: a frame with the limits that are enforced. For each RUN: an empty frame at once, then the
     result as JSON, stdout and stderr.
"""

import json
import os
import resource
import signal
import sys
import time
from contextlib import suppress

from orchestrator.sandbox.container.privileges import (
    User,
    become,
    finish_isolation,
    hide_memory,
    read_text,
)
from orchestrator.sandbox.supervision import (
    CANNOT_EXECUTE,
    CHUNK_BYTES,
    KILLED,
    NOT_FOUND,
    ChildWatcher,
    CommandPipes,
    set_limits,
    shell_exit_code,
)

TYPE_CHECKING = False  # spares importing `typing`
if TYPE_CHECKING:
    from typing import Any, NoReturn

RUN, KILL = b"R", b"K"
LENGTH_BYTES = 8
RESOURCES = range(16)
LAST_DESCRIPTOR = 2**15
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
RUNTIME_VARIABLES = ("APPTAINER_", "SINGULARITY_", "PROMPT_COMMAND=PS1", "PS1=Apptainer", "PWD=")
OWN_VARIABLES = ("LD_PRELOAD=", "LC_ALL=POSIX")
# Their libraries load whatever a file of the image names, such as /etc/nsswitch.conf.
CONFIGURABLE_MODULES = ("pwd", "grp", "_hashlib", "_ssl")


def main() -> None:
    if os.getpid() != 1:
        sys.exit("this must be the first process of its own pid namespace")
    os.closerange(3, LAST_DESCRIPTOR)  # Apptainer leaves some open
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # only a handled signal reaches process 1
    settings = json.loads(receive())
    try:
        commands = Commands(settings)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    own_limits = list(map(resource.getrlimit, RESOURCES))
    send(json.dumps(commands.enforced).encode())
    while True:
        if read(1) == RUN:  # a KILL may arrive after its command has ended
            send(b"")
            timeout_s, (source, words, user) = float(receive()), json.loads(receive())
            reply = commands.run(source, words, user, timeout_s, receive())
            # Exit now, so that the failure counts against this command and not the next.
            if list(map(resource.getrlimit, RESOURCES)) != own_limits:
                sys.exit("a command changed the limits of the container's first process")
            while reply:
                send(reply.pop(0))


class Commands:
    """Prepares the container, and then runs one command at a time."""

    def __init__(self, settings: "dict[str, Any]") -> None:
        inherited = read_text("/proc/self/environ").split("\0")
        if "isolation" in settings:
            finish_isolation(**settings["isolation"])
        hide_memory()
        self._user = None
        if settings["owner_of"]:  # so that what it writes there belongs to the host's user
            status = os.stat(settings["owner_of"])
            self._user = User(f"{status.st_uid}:{status.st_gid}")
        elif "user" in settings:
            self._user = User(settings["user"])
        if self._user:
            make_folders([*settings["folders"], settings["workdir"]], self._user)
        self._workdir = settings["workdir"]
        os.chdir(self._workdir)
        set_variables(inherited, settings, self._user)
        self._set_up_limits(settings)
        self._watcher = ChildWatcher()
        # From now on this process imports nothing, since a command may have changed the files.
        self._finders, sys.meta_path = sys.meta_path, []

    def _set_up_limits(self, settings: "dict[str, Any]") -> None:
        memory, processes = settings["memory_bytes"], settings["processes"]
        self.enforced = {
            "memory": is_limited(memory, "memory.max", "memory/memory.limit_in_bytes"),
            "processes": is_limited(processes, "pids.max", "pids/pids.max"),
            "cpus": not settings["cpus"] or has_cpu_limit(),
        }
        self._limits = {resource.RLIMIT_FSIZE: settings["file_bytes"], resource.RLIMIT_CORE: 0}
        if not self.enforced["memory"]:
            self._limits[resource.RLIMIT_AS] = memory
        if settings.get("has_own_process_count"):
            self._limits[resource.RLIMIT_NPROC], self.enforced["processes"] = processes, True

    def run(
        self,
        source: str | None,
        words: list[str],
        user: str | None,
        timeout_s: float,
        stdin: bytearray,
    ) -> list[bytes | bytearray]:
        """Returns the three frames of the reply. Afterwards no other process is left."""
        kills = memory_kills()
        (child_in, to_child), (stdout, child_out), (stderr, child_error) = (
            os.pipe() for _ in range(3)
        )
        if not (pid := os.fork()):
            self._become_command(source, words, user, (child_in, child_out, child_error))
        for descriptor in (child_in, child_out, child_error):
            os.close(descriptor)
        with open(to_child, "wb", 0) as writer, open(stdout, "rb", 0), open(stderr, "rb", 0):
            pipes = CommandPipes(stdout, stderr)
            pipes.feed(writer, stdin)
            deadline = time.monotonic() + timeout_s
            status = self._watcher.wait(pid, pipes, deadline, 0)
            is_late = status is None and time.monotonic() >= deadline
            if status is None and not is_late:
                read(1)  # a KILL, or the end of the input
            statuses = kill_all()
            pipes.drain()
        returncode = os.waitstatus_to_exitcode(statuses[pid] if status is None else status)
        code, exceeded = shell_exit_code(returncode), None
        if returncode == -signal.SIGKILL and is_late:
            exceeded = "time"
        elif code == KILLED and memory_kills() > kills:
            exceeded = "memory"
        result = json.dumps([code, pipes.is_truncated, exceeded]).encode()
        return [result, pipes.stdout.data, pipes.stderr.data]

    def _become_command(
        self, source: str | None, words: list[str], user: str | None, streams: tuple[int, ...]
    ) -> "NoReturn":
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        os.closerange(3, max(streams) + 1)
        sys.meta_path = self._finders
        try:
            os.setsid()
            with suppress(OSError):  # a command may have removed it, or made it anew
                os.chdir(self._workdir)
            if user is not None:
                earlier, self._user = self._user, User(user)
                if earlier and os.environ["HOME"] == earlier.home:
                    os.environ["HOME"] = self._user.home
            if self._user:
                become(self._user, streams=range(3))
            set_limits(self._limits)
            if source is None:
                execute(words)
        except (OSError, ValueError) as error:
            reason = f"{words[0]}: {getattr(error, 'strerror', error)}\n"
            os.write(2, reason.encode(errors="replace"))
            os._exit(NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_EXECUTE)
        run_source(source, words)


def execute(words: list[str]) -> "NoReturn":
    """Like `os.execvp`, which imports a module."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them
        signal.signal(number, signal.SIG_DFL)
    folders = [""] if "/" in words[0] else os.environ["PATH"].split(":")
    failure: OSError = FileNotFoundError(0, "No such file or directory")
    for path in (os.path.join(folder, words[0]) for folder in folders):
        try:
            os.execv(path, words)
        except OSError as error:
            failure = error if os.path.exists(path) else failure
    raise failure


def run_source(source: str, arguments: list[str]) -> "NoReturn":
    """Like `python -c`, but a new process would read files that commands can change."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules.update(dict.fromkeys(CONFIGURABLE_MODULES))  # type: ignore[arg-type]
    sys.modules["init"], sys.argv = sys.modules["__main__"], arguments
    module = sys.modules["__main__"] = type(sys)("__main__")
    exec(compile(source, "<string>", "exec", dont_inherit=True), vars(module))
    sys.exit()


def make_folders(folders: list[str], user: User) -> None:
    """The last is the working folder, which keeps its owner if the image has it."""
    if not os.path.exists("/tmp"):
        os.mkdir("/tmp")
        os.chmod("/tmp", 0o1777)
    for folder in folders:
        is_new = not os.path.isdir(folder)
        os.makedirs(folder, exist_ok=True)
        is_shared = os.stat(folder).st_mode & 0o002
        if user.uid and not is_shared and (is_new or folder in folders[:-1]):
            os.chown(folder, user.uid, user.gid)


def set_variables(inherited: list[str], settings: "dict[str, Any]", user: User | None) -> None:
    kept = (each for each in inherited if not each.startswith(RUNTIME_VARIABLES))
    pairs = (each.partition("=") for each in kept if each not in OWN_VARIABLES)
    # Docker adds the host's proxies.
    own = {key: value for key, _, value in pairs if key and not key.lower().endswith("_proxy")}
    home = {"HOME": user.home} if user else {}
    variables = {"PATH": DEFAULT_PATH} | settings["defaults"] | own | home | settings["variables"]
    variables["PATH"] = ":".join([*settings["first_on_path"], variables["PATH"]])
    os.environ.clear()
    os.environ.update(variables)


def kill_all() -> dict[int, int]:
    """Kills and reaps every other process. Returns the wait status of each."""
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
    statuses = {}
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            statuses[pid] = status
    return statuses


def frame(content: bytes) -> bytes:
    return len(content).to_bytes(LENGTH_BYTES, "big") + content


def send(content: bytes | bytearray) -> None:
    sys.stdout.buffer.write(len(content).to_bytes(LENGTH_BYTES, "big"))
    sys.stdout.buffer.write(content)
    sys.stdout.buffer.flush()


def read(count: int) -> bytearray:
    data = bytearray()
    while len(data) < count:
        # At the end of the input, raising would wait for the running command.
        data += os.read(0, min(count - len(data), CHUNK_BYTES)) or os._exit(0)
    return data


def receive() -> bytearray:
    return read(int.from_bytes(read(LENGTH_BYTES), "big"))


def cgroup_words(*names: str) -> list[str]:
    """Reads the first of these files that exists, since cgroups v1 and v2 name them differently."""
    for name in names:
        with suppress(OSError):
            return read_text(f"/sys/fs/cgroup/{name}").split()
    return []


def is_limited(most: int, *names: str) -> bool:
    return any(word.isdigit() and int(word) <= most for word in cgroup_words(*names))


def has_cpu_limit() -> bool:
    quota = cgroup_words("cpu.max", "cpu/cpu.cfs_quota_us")
    return bool(quota) and quota[0].isdigit()


def memory_kills() -> int:
    words = cgroup_words("memory.events", "memory/memory.oom_control")
    return int(words[words.index("oom_kill") + 1]) if "oom_kill" in words else 0


if __name__ == "__main__":
    main()
