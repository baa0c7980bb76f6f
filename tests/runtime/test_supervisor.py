"""A supervised command leaves nothing running, however it ends."""

import signal
import subprocess
import sys

import pytest

from orchestrator.runtime.child_processes import supervised
from tests.environments.agents import running_in
from tests.killing import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets it adopt orphans")

DAEMONS = "(setsid env -i sh -c 'setsid sleep 600 & echo up; sleep 600' &) | head -n 1"


@pytest.mark.parametrize(
    ("ending", "code"), [("exit 3", 3), ("kill 0", -15), ("kill -SEGV $$", -11)]
)
def test_daemons_end_with_the_command_whose_exit_code_is_kept(tmp_path, ending, code):
    command = supervised(["sh", "-c", f"ulimit -c 0; {DAEMONS}; cat; {ending}"])
    ended = subprocess.run(command, cwd=tmp_path, input=b"in", capture_output=True, timeout=60)
    assert (ended.returncode, ended.stdout, running_in(tmp_path)) == (code, b"up\nin", [])


@pytest.mark.parametrize("is_owner_killed", [False, True])
def test_everything_ends_on_sigterm_or_with_the_owner(tmp_path, is_owner_killed):
    command = supervised(["sh", "-c", f"trap '' TERM; {DAEMONS}; sleep 600"])
    if is_owner_killed:  # a shell stands in for rlrun
        command = [
            "sh",
            "-c",
            'a=$0 b=$1 c=$2 d=$3; shift 4; "$a" "$b" "$c" "$d" $$ "$@"; :',
            *command,
        ]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"up\n"
        assert len(running_in(tmp_path)) >= 4
        process.send_signal(signal.SIGKILL if is_owner_killed else signal.SIGTERM)
    wait_until(lambda: not running_in(tmp_path))
