"""What a command meets in the guest, and what comes back of it."""

import asyncio
import os
import random
import sys

import pytest

from orchestrator.integrations.collimate.backend import CollimateBackend
from orchestrator.sandbox.base import CommandResult
from orchestrator.sandbox.remote.sandbox import SAME_USER
from orchestrator.sandbox.supervision import MAX_OUTPUT_BYTES
from tests.integrations.collimate.server import running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a guest is always Linux")
IS_ROOT = os.getuid() == 0


class Guest:
    def __init__(self, server, runner):
        self.server, self.wait = server, runner.run
        self.backend = CollimateBackend(server.config(memory_mb=256, disk_mb=1))
        self.wait(self.backend.build())
        self.wait(self.backend.start())
        self.sandbox = self.wait(self.backend.open())
        (self.machine,) = server.sessions.values()

    def run(self, *command, timeout_s=20, stdin=b""):
        return self.wait(self.sandbox.exec(command, timeout_s, stdin))


def _guest(user):
    with running(user=user) as server, asyncio.Runner() as runner:
        guest = Guest(server, runner)
        yield guest
        guest.wait(guest.backend.close())


@pytest.fixture
def guest():
    yield from _guest(None)


@pytest.fixture
def rootless():
    yield from _guest(49_999 if IS_ROOT else None)


def test_streams_stay_apart_and_binary(guest):
    data = random.Random(0).randbytes(200_000)
    result = guest.run(
        "sh", "-c", r"cat /dev/stdin; printf '\377\0' > /dev/stderr; exit 3", stdin=data
    )
    assert result == CommandResult(3, data, b"\xff\0")


@pytest.mark.parametrize(
    "words", [["$HOME `id` 'a' \"b\"\n*", "", "-c"], ["é\udcff"], ["'" * 100_000] * 2]
)
def test_arguments_stay_text(guest, words):
    expected = "".join(f"{word}|" for word in words).encode(errors="surrogateescape")
    assert guest.run("printf", "%s|", *words) == CommandResult(0, expected)


def test_the_environment_is_minimal(guest):
    variables = dict(line.split("=", 1) for line in guest.run("env").stdout.decode().splitlines())
    assert sorted(variables) == ["HOME", "LANG", "PATH", "PYTHONHASHSEED", "TMPDIR"]
    assert variables["PYTHONHASHSEED"] == "0"
    assert guest.run("ls", "/proc/self/fd").stdout.split() == [b"0", b"1", b"2", b"3"]


@pytest.mark.parametrize(
    ("command", "exit_code"),
    [
        (["no-such-program"], 127),
        (["/"], 126),
        (["echo", "\0"], 126),
        (["sh", "-c", "kill -9 0"], 137),
        (["sh", "-c", "exit 255"], 255),
    ],
)
def test_exit_codes_are_a_shell_s(guest, command, exit_code):
    result = guest.run(*command)
    assert (result.exit_code, result.exceeded) == (exit_code, None)


def test_a_timeout_keeps_the_output(guest):
    result = guest.run("sh", "-c", "echo so far; sleep 60", timeout_s=2)
    assert result == CommandResult(137, b"so far\n", exceeded="time")
    assert guest.run("true", timeout_s=86_400) == CommandResult(0)


def test_the_end_of_both_streams_is_kept(guest):
    source = "import sys\nfor s in sys.stdout, sys.stderr: s.write('x' * 11_000_000 + s.name)"
    result = guest.run("python", "-c", source)
    assert (result.exit_code, result.is_truncated) == (0, True)
    for stream, name in [(result.stdout, b"<stdout>"), (result.stderr, b"<stderr>")]:
        assert (len(stream), stream.lstrip(b"x")) == (MAX_OUTPUT_BYTES, name)


def test_an_endless_flood_is_a_failed_command(guest):
    result = guest.run("yes", timeout_s=1)
    assert (result.exceeded, len(result.stdout)) == ("time", MAX_OUTPUT_BYTES)


def test_children_end_with_the_command(guest):
    assert guest.run("sh", "-c", "(setsid sleep 60 &); sleep 60 & echo done") == CommandResult(
        0, b"done\n"
    )
    assert guest.machine.processes() == []


def test_limits_are_set(guest):
    assert b"MemoryError" in guest.run("python", "-c", "bytearray(2**29)").stderr
    assert guest.run("sh", "-c", "exec head -c 2000000 /dev/zero > big").exit_code == 153


@pytest.mark.skipif(not IS_ROOT, reason="only root can give the code a user of its own")
def test_code_under_a_root_template_has_a_user_of_its_own(guest):
    source = "import os, time\nfor n in range(1, 200):\n  try: os.fork() or time.sleep(60)\n  except OSError: break\nprint(n)"
    assert guest.run("python", "-c", source).stdout == b"64\n"
    assert guest.run("sh", "-c", "kill -9 $PPID").exit_code == 1
    assert SAME_USER not in guest.backend.caveats


def test_no_copy_of_stdin_is_left(rootless):
    source = """
import glob, os, sys
secret = sys.stdin.buffer.read()
os.close(0)
print(glob.glob("../*"))
for process in glob.glob("/proc/[0-9]*"):
    try:
        assert secret not in open(process + "/cmdline", "rb").read()
        assert b"aGlkZGVu" + b"IHRlc3Rz" not in open(process + "/cmdline", "rb").read()
        assert not any(".stdin" in os.readlink(fd) for fd in glob.glob(process + "/fd/*"))
    except OSError:
        pass
"""
    assert rootless.run("python", "-c", source, stdin=b"hidden tests") == CommandResult(
        0, b"['../scratch']\n"
    )


def test_killing_the_supervisor_is_a_failed_command(rootless):
    assert SAME_USER in rootless.backend.caveats
    assert rootless.run("sh", "-c", "kill -9 $PPID; sleep 60").exit_code == 137
    assert rootless.run("echo", "next") == CommandResult(0, b"next\n")


def test_stopping_the_supervisor_is_a_timeout(rootless, monkeypatch):
    monkeypatch.setattr("orchestrator.sandbox.remote.sandbox.GRACE_S", 0)
    assert rootless.run("sh", "-c", "kill -STOP $PPID", timeout_s=1) == CommandResult(
        137, exceeded="time"
    )


def test_wrecking_the_folder_fails_later_commands(rootless):
    rootless.run("sh", "-c", "chmod 0 . ..")
    assert rootless.run("true", stdin=b"x").exit_code == rootless.run("true").exit_code == 137
    for folder in rootless.machine.root.glob("tmp/*"):
        if not folder.stat().st_mode & 0o700:  # or a user could not delete it
            folder.chmod(0o700)
            (folder / "scratch").chmod(0o700)


def test_printing_a_report_forges_nothing(guest):
    forged = "rlrun-ended,0,0,,,rlrun-ended"
    assert guest.run("sh", "-c", f"echo {forged}; exit 1") == CommandResult(
        1, f"{forged}\n".encode()
    )


@pytest.mark.skipif(not IS_ROOT, reason="only root can bound it exactly")
def test_a_fork_bomb_ends_at_its_timeout(guest):
    source = "import os, time\nwhile True:\n  try: os.fork() or os.setsid()\n  except OSError: time.sleep(0.01)"
    assert guest.run("python", "-c", source, timeout_s=0.5) == CommandResult(137, exceeded="time")
    assert guest.machine.processes() == []
    assert guest.run("echo", "next") == CommandResult(0, b"next\n")
