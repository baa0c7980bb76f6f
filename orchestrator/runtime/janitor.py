"""A program that outlives rlrun just long enough to clean up after the `subprocess` back end.

It makes a folder and prints its path. Each line of its input is a process group that began or,
negated, one that ended. When the input ends or says 0, so do those groups and the folder.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

REMOVAL_DEADLINE_S = 60


def kill_group(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
        os.killpg(group, signal.SIGKILL)


def remove_folder(folder: Path) -> None:
    with suppress(OSError, RecursionError):
        shutil.rmtree(folder)
    if folder.is_dir() and not folder.is_symlink():  # it has locked or very deep folders
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, folder], capture_output=True, timeout=REMOVAL_DEADLINE_S)


def main() -> None:
    folder = Path(tempfile.mkdtemp(prefix="rlrun-sandboxes-")).resolve()
    groups: set[int] = set()
    try:
        os.write(1, bytes(folder) + b"\n")
        for group in map(int, sys.stdin):
            if group == 0:  # a fork of rlrun may hold the input open
                break
            if group > 0:
                groups.add(group)
            else:
                groups.discard(-group)
    finally:
        signal.alarm(3 * REMOVAL_DEADLINE_S)  # nothing else would end it on a hung disk
        for group in groups:
            kill_group(group)
        remove_folder(folder)


if __name__ == "__main__":
    main()
