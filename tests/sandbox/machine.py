"""What the stand-ins of hosted services have in place of a virtual machine.

It is a bubblewrap sandbox with a disk, processes and a network of its own, and the host's /usr,
read-only. Unlike in a `local` sandbox, processes outlive their command, and root stays root.
"""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import pytest

IS_ROOT = os.getuid() == 0
PATH = "/opt/bin:/usr/bin:/bin"
AGENT = """
import json, os, socket, subprocess, sys, threading

def serve(line, *streams):
    with socket.socket(fileno=line) as line, line.makefile("rb") as reader:
        try:
            process = subprocess.Popen(**json.loads(reader.readline()), stdin=streams[0],
                stdout=streams[1], stderr=streams[2], start_new_session=True)
        finally:
            for stream in streams:
                os.close(stream)
        threading.Thread(target=lambda: line.send(b"%d" % process.wait()), daemon=True).start()
        for number in reader:
            try:
                os.killpg(process.pid, int(number))
            except ProcessLookupError:
                pass

control = socket.socket(fileno=0)
while descriptors := socket.recv_fds(control, 1, 4)[1]:
    threading.Thread(target=serve, args=descriptors, daemon=True).start()
"""


class Machine:
    def __init__(self, disk=None, has_network=False, user=None, path=PATH, options=()):
        """`disk` is a folder to start from, and `options` follow bubblewrap's own.

        With a network, it reaches the test's loopback servers. It boots at its first command."""
        self._home = Path(tempfile.mkdtemp(prefix="rlrun-machine-"))
        self.root = self._home / "root"
        if disk:
            subprocess.run(["cp", "-a", disk, self.root], check=True)
        else:
            _make_disk(self.root)
        self.has_network, self._user, self._path, self._options = has_network, user, path, options
        self._bwrap, self._lock = None, threading.RLock()

    def spawn(self, command, merges_streams=False):
        variables = {"PATH": self._path, "IMAGE_VARIABLE": "1", "PIP_NO_INDEX": "1"}
        settings = {"args": command, "cwd": "/srv", "env": variables, "user": self._user}
        with self._lock:
            self._bwrap = self._bwrap or self._boot()
            return Process(self._control, settings, merges_streams)

    def run(self, script, timeout_s=120):
        """Returns the exit code, which is None after a timeout, and both streams together."""
        # The outer shell stays, with the script in its command line, as a guest's might.
        process = self.spawn(["/bin/sh", "-c", '/bin/sh -c "$0"; exit $?', script], True)
        process.stdin.close()
        is_late = threading.Event()
        timer = threading.Timer(timeout_s, lambda: (is_late.set(), self.halt()))
        timer.start()
        with process.stdout, process.stderr:
            output, exit_code = process.stdout.read(), process.wait()
        timer.cancel()
        return None if is_late.is_set() else exit_code, output

    def processes(self):
        """Those of its commands, so without the first process and the agent."""
        return psutil.Process(self._bwrap.pid).children(recursive=True)[2:] if self._bwrap else []

    def halt(self):
        """Ends every process, and keeps the disk."""
        with self._lock:
            if bwrap := self._bwrap:
                while bwrap.poll() is None:
                    with suppress(psutil.Error, subprocess.TimeoutExpired):
                        for first in psutil.Process(bwrap.pid).children():
                            first.kill()
                        bwrap.wait(0.1)
                self._control.close()
            self._bwrap = None

    def delete(self):
        self.halt()
        shutil.rmtree(self._home, ignore_errors=True)

    def _boot(self):
        options = ["--bind", self.root, "/", "--proc", "/proc", "--dev", "/dev"]
        for name in ("usr", "bin", "sbin", "lib", "lib64", "etc/ld.so.cache", "etc/alternatives"):
            options += ["--ro-bind-try", f"/{name}", f"/{name}"]
        options += ["--unshare-pid", "--unshare-ipc", *["--unshare-net"] * (not self.has_network)]
        options += [*["--cap-add", "ALL"] * IS_ROOT, *self._options]
        self._control, theirs = socket.socketpair()
        with theirs:
            command = [shutil.which("bwrap"), *options, "/usr/bin/python3", "-ISc", AGENT]
            return subprocess.Popen(command, stdin=theirs, env={}, start_new_session=True)


class Process:
    def __init__(self, control, settings, merges_streams):
        self._line, theirs = socket.socketpair()
        (stdin, feed), (stdout, stdout_end), (stderr, stderr_end) = os.pipe(), os.pipe(), os.pipe()
        ends = [stdin, stdout_end, stdout_end if merges_streams else stderr_end]
        with theirs:
            socket.send_fds(control, [b"."], [theirs.fileno(), *ends])
        for descriptor in (stdin, stdout_end, stderr_end):
            os.close(descriptor)
        self._line.sendall(json.dumps(settings).encode() + b"\n")
        self.stdin = os.fdopen(feed, "wb", 0)
        self.stdout, self.stderr = os.fdopen(stdout, "rb", 0), os.fdopen(stderr, "rb", 0)

    def signal(self, number):
        with suppress(OSError):
            self._line.sendall(b"%d\n" % number)

    def wait(self):
        """The exit code, which is negative after a signal. It is None if the machine has halted."""
        with self._line, suppress(OSError, ValueError):
            return int(self._line.recv(16))


def require_machines():
    if not _can_boot():
        reason = "the stand-in needs bubblewrap, namespaces and /usr/bin/python3"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@cache
def _can_boot():
    machine = Machine()
    try:
        return bool(shutil.which("bwrap")) and machine.run("echo up") == (0, b"up\n")
    except OSError:
        return False
    finally:
        machine.delete()


def _make_disk(root):
    for name in ("", "etc", "opt", "opt/bin", "root", "srv", "tmp"):
        (root / name).mkdir()
        (root / name).chmod({"tmp": 0o1777, "root": 0o700}.get(name, 0o755))
    (root / "etc/passwd").write_text(
        "root:x:0:0::/root:/bin/sh\nann:x:1234:1235::/home/ann:/bin/sh\n"
    )
    (root / "etc/passwd").chmod(0o644)
