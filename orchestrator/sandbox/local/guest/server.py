"""The fork server, which imports once, then forks a sandbox for each socket that it is sent.

No command or input passes through the server, so no sandbox inherits another's in its memory.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import gc
import os
import resource
import sys

from orchestrator.sandbox.local.guest import kernel
from orchestrator.sandbox.local.guest.command import define
from orchestrator.sandbox.local.guest.settings import (
    DEFINE,
    FORK,
    PACKED_VARIABLES,
    PRELOAD_FAILED,
    READY,
    Settings,
)
from orchestrator.sandbox.local.guest.supervisor import Supervisor

START_UP_VARIABLES = ("PYTHON", "LD_", "LANG", "LC_", "TZ")
"""The beginnings of the variables that a Python which is already running has missed."""


def serve(supervisor: Supervisor) -> None:
    settings = supervisor.settings
    # The host's number for it may be beyond the limit on open files.
    control = _socket.socket(fileno=os.dup(settings.control_fd))
    os.close(settings.control_fd)
    del os.environ["LD_BIND_NOW"]
    variables = eval(os.environ.pop(PACKED_VARIABLES))
    os.environ.update(variables)
    supervisor.is_warm = not any(name.startswith(START_UP_VARIABLES) for name in variables)
    if settings.environment:
        _enter_environment(settings.environment)
    for module in settings.preload:
        try:
            __import__(module)
        except Exception as error:
            sys.exit(f"{PRELOAD_FAILED}{error}")
    compile("", "", "exec")  # the first call builds a hundred classes
    _set_shared_limits(settings)
    supervisor.reap_supervisors()
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # process 1 receives only handled signals
    _reopen_streams()
    gc.freeze()  # or a collection in a child would copy every page
    control.send(READY)
    # When rlrun ends, however it does, so does this process, and with it every sandbox.
    while (request := kernel.receive(control))[1]:
        message, descriptors = request
        if message == DEFINE:
            define(descriptors[0])
            gc.freeze()
        try:
            if message == FORK and supervisor.fork() == 0:
                os.dup2(descriptors[0], control.fileno())  # `control` is now the sandbox's own
                os.close(descriptors[0])
                supervisor.serve(control)
        except OSError as error:
            _report_error(descriptors[0], error)
        os.close(descriptors[0])


def _enter_environment(folder: str) -> None:
    """Does what the environment's own Python does when it starts."""
    import site

    sys.executable = f"{folder}/bin/python"
    sys.prefix = sys.exec_prefix = folder
    site.main()


def _report_error(channel: int, error: OSError) -> None:
    try:
        os.write(channel, str(error).encode())
    except OSError:  # the host no longer waits for this sandbox
        return


def _set_shared_limits(settings: Settings) -> None:
    """Sets the limits that every sandbox can simply inherit."""
    kernel.write("/proc/self/oom_score_adj", b"1000")
    for name, value in (
        (resource.RLIMIT_DATA, settings.memory_bytes),
        (resource.RLIMIT_FSIZE, settings.disk_bytes),
        (resource.RLIMIT_NOFILE, settings.open_files),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(name, kernel.allowed(name, value))


def _reopen_streams() -> None:
    """Python remembers what kind of file a stream is, and a command's outputs are pipes."""
    sys.stdout.flush()
    _, writer = descriptors = os.pipe()
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(writer, number)
        errors = "strict" if number == 1 else "backslashreplace"
        stream = open(number, "w", encoding="utf-8", errors=errors, closefd=False)  # noqa: SIM115
        stream.reconfigure(line_buffering=number == 2)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    for descriptor in descriptors:
        os.close(descriptor)
