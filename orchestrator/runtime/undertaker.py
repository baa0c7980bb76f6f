"""Ends a family of processes once its owner is gone, where the guard can't.

It is no child of its owner, since a Ray worker kills its children as it dies, and it bears no
mark, so that no guard ends it before it has done its work.
"""

import os
import select
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import orchestrator
from orchestrator.runtime.reaper import fresh_marks, kill_marked, unmark_process

BOOT = (
    "import sys; sys.path.append({root!r}); from orchestrator.runtime.undertaker import main; "
    "main({marks!r}, sys.argv[1:])"
)
DEADLINE_S = 10.0


class Undertaker:
    """For the processes that bear its `marks`, and then for `folders`."""

    def __init__(self, *folders: Path) -> None:
        self.marks = fresh_marks()
        boot = BOOT.format(root=str(Path(orchestrator.__file__).parent.parent), marks=self.marks)
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", boot, *folders],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        # Until it has forked, it is still a child and bears its owner's mark.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(DEADLINE_S)

    def finish(self) -> None:
        """Has it do its work now, and waits for that."""
        assert self._process.stdin
        assert self._process.stdout
        with self._process, suppress(BrokenPipeError):
            self._process.stdin.write(b"!")  # a fork of the owner may hold the pipe open
            events = select.poll()
            events.register(self._process.stdout, select.POLLIN)
            events.poll(1000 * DEADLINE_S)


def main(marks: range, folders: list[str]) -> None:
    unmark_process(os.getpid())
    if os.fork():
        return
    os.read(0, 1)
    kill_marked(marks)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
