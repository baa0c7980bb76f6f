"""Runs a check so that each Python in it loads the plugin, and prints a signed report at its end.

In:  the command as arguments; on stdin, a line of JSON and then the command's own input.
Out: the command's output, and then a line with the report. The key of its signature is only in
     this process, whose memory the command cannot read.
"""

import json
import os
import shlex
import shutil
import signal
import sys
from contextlib import suppress
from hashlib import blake2b

from orchestrator.environments.shell.checks.guest.files import read_regular, read_reward
from orchestrator.environments.shell.checks.guest.named_tests import judge
from orchestrator.environments.shell.checks.guest.processes import (
    PR_SET_DUMPABLE,
    Children,
    prctl,
    read_available,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

REPORT_MARK = b"\nrlrun report "
MAX_FAILURES, MAX_ID_CHARACTERS = 50, 200
# Python 2 reads this too.
SITECUSTOMIZE = """import sys
if sys.version_info >= (3, 6):
    with open({folder!a} + "/startup", "rb") as file:
        exec(compile(file.read(), file.name, "exec"))
    start({folder!a})
"""
# A check often sets PYTHONPATH, which would drop the plugin. So the programs that lead to pytest
# are wrapped to put it back, and bash does so before each command.
PYTHONS = ("python", "python3")
LAUNCHERS = (*PYTHONS, "pytest", "py.test", "uv", "uvx", "coverage", "poetry")
PUT_BACK = """case ${{PYTHONPATH-}}: in
    {folder}:*) ;;
    *) export PYTHONPATH={folder}"${{PYTHONPATH:+:$PYTHONPATH}}";;
esac"""
LAUNCHER = """#!/bin/sh
{put_back}
PATH=:$PATH
while [ "${{PATH#*:{bin}:}}" != "$PATH" ]; do
    PATH=${{PATH%%:{bin}:*}}:${{PATH#*:{bin}:}}
done
PATH=${{PATH#:}}
exec {name} "$@"
"""


def main() -> None:
    header, _, stdin = sys.stdin.buffer.read().partition(b"\n")
    request, start = json.loads(header), os.getcwd()
    name = f".rlrun-{os.urandom(6).hex()}"
    folder = os.path.join(_temporary_folder(for_programs=False), name)
    programs = os.path.join(_temporary_folder(for_programs=True), f"{name}-bin")
    try:
        mask = os.umask(0)  # the check may run its tests as another user
        files = _install(folder, request)
        _install_launchers(programs, folder)
        os.umask(mask)
        prctl(PR_SET_DUMPABLE, 0)
        exit_code, messages = _run(sys.argv[1:], _variables(folder, programs), stdin, folder)
        is_intact = all(read_regular(path) == content for path, content in files.items())
    finally:
        for each in (folder, programs):
            shutil.rmtree(each, ignore_errors=True)
    report = _report(request, messages, start)
    if not is_intact:
        report["fault"] = "the files of rlrun's pytest plugin were changed"
    elif exit_code < 0:
        report["fault"] = f"it was killed by signal {-exit_code}"
    content = json.dumps(report).encode()
    os.set_blocking(1, True)
    with open(1, "wb", closefd=False) as stdout:
        stdout.write(REPORT_MARK + signature(content, request["key"]) + b" " + content + b"\n")
    os._exit(exit_code if exit_code >= 0 else 128 - exit_code)


def signature(content: bytes, key: str) -> bytes:
    return blake2b(content, key=key.encode(), digest_size=16).hexdigest().encode()


def _temporary_folder(for_programs: bool) -> str:
    """Best is one outside the working folder, which the check may list or clean."""
    usual = os.path.realpath(os.environ.get("TMPDIR") or "/tmp")
    folders = [usual, os.path.dirname(usual).rstrip("/"), "/tmp", "/dev/shm", os.getcwd()]
    for folder in sorted(filter(os.path.isdir, folders), key=_is_in_working_folder):
        if not (for_programs and os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0)):
            with suppress(OSError):  # `access` knows nothing of Landlock
                os.mkdir(probe := os.path.join(folder, f".{os.urandom(6).hex()}"))
                os.rmdir(probe)
                return folder
    sys.exit("the sandbox has no room for rlrun's pytest plugin")


def _is_in_working_folder(path: str) -> bool:
    return f"{path}/".startswith(os.getcwd().rstrip("/") + "/")


def _install(folder: str, request: "dict[str, Any]") -> dict[str, bytes]:
    changed = request["changed_files"]
    own = list(map(os.path.realpath, request["own_files"]))
    settings = {
        "own_files": own,
        "guarded_files": list(filter(_is_guarded, _files_in(own))),
        "changed_files": None if changed is None else list(map(os.path.realpath, changed)),
        "reward_files": list(map(os.path.abspath, request["reward_files"])),
        "selected_tests": request["selected_tests"],
    }
    put_back = PUT_BACK.format(folder=shlex.quote(folder))
    bash_env = f"trap {shlex.quote(f'{{ {put_back}; }} 2>/dev/null')} DEBUG\n"
    if earlier := os.environ.get("BASH_ENV"):
        bash_env += f". {shlex.quote(earlier)}\n"
    texts = {
        "sitecustomize.py": SITECUSTOMIZE.format(folder=folder),
        "__pycache__": "",  # as a file, it keeps compiled code from being planted
        "settings": json.dumps(settings),
        "bash_env": bash_env,
        **request["sources"],
    }
    files = {f"{folder}/{name}": os.fsencode(text) for name, text in texts.items()}
    os.mkdir(folder, 0o755)
    os.mkdir(f"{folder}/pipes", 0o777)
    os.mkfifo(f"{folder}/requests", 0o666)
    for path, content in files.items():
        _write(path, content)
    return files


def _install_launchers(programs: str, folder: str) -> None:
    """A read-only container runs programs only from its working folder. Nothing is put there for a
    check that has no pytest to run."""
    names = list(filter(shutil.which, LAUNCHERS))
    if _is_in_working_folder(programs) and os.getcwd() != "/" and set(names) <= set(PYTHONS):
        return
    os.mkdir(programs, 0o755)
    _write(f"{programs}/.gitignore", b"*\n")
    put_back = PUT_BACK.format(folder=shlex.quote(folder))
    for name in names:
        text = LAUNCHER.format(put_back=put_back, bin=shlex.quote(programs), name=name)
        _write(f"{programs}/{name}", os.fsencode(text))


def _write(path: str, content: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o755), "wb") as file:
        file.write(content)


def _files_in(paths: list[str]) -> "Iterator[str]":
    for path in paths:
        yield path
        for folder, _, names in os.walk(path):
            yield from (os.path.join(folder, name) for name in names)


def _is_guarded(path: str) -> bool:
    """Scripts and test modules, which may be read after the code under test has begun to run."""
    name = os.path.basename(path)
    is_test = name.startswith("test_") and name.endswith(".py")
    return is_test or name == "conftest.py" or name.endswith(("_test.py", ".sh"))


def _variables(folder: str, programs: str) -> dict[str, str]:
    return os.environ | {
        "PATH": f"{programs}:{os.environ.get('PATH', os.defpath)}",
        "PYTHONPATH": ":".join(filter(None, [folder, os.environ.get("PYTHONPATH")])),
        "BASH_ENV": f"{folder}/bash_env",
    }


def _run(
    words: list[str], variables: dict[str, str], stdin: bytes, folder: str
) -> tuple[int, list[bytearray]]:
    """Returns the command's exit code, and what each monitor wrote."""
    children, (reader, writer) = Children(), os.pipe()
    requests, names = os.open(f"{folder}/requests", os.O_RDWR | os.O_NONBLOCK), bytearray()
    if (child := os.fork()) == 0:
        _become(words, variables, reader)
    os.close(reader)
    os.set_blocking(writer, False)
    writers, unsent = [writer], memoryview(stdin)
    monitors: dict[int, bytearray] = {}
    messages = []
    while (exit_code := children.exit_code(child)) is None:
        for pipe in children.wait([requests, *monitors], writers):
            if pipe in writers:
                try:
                    unsent = unsent[os.write(pipe, unsent) :]
                except BrokenPipeError:
                    unsent = unsent[:0]
                if not unsent:
                    os.close(writers.pop())
            elif pipe == requests:
                read_available(requests, names)
                *lines, names = names.split(b"\n")
                for name in filter(bytearray.isalnum, lines):
                    with suppress(OSError):
                        path = f"{folder}/pipes/{name.decode()}"
                        opened = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
                        messages.append(monitors.setdefault(opened, bytearray()))
            elif not read_available(pipe, monitors[pipe]):
                del monitors[pipe]
                os.close(pipe)
    children.kill_all()
    for pipe, message in monitors.items():
        read_available(pipe, message)
    return exit_code, messages


def _become(words: list[str], variables: dict[str, str], stdin: int) -> None:
    try:
        os.dup2(stdin, 0)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(words[0], words, variables)
    except OSError as error:
        os.write(2, os.fsencode(f"{words[0]}: {error.strerror}\n"))
    finally:
        os._exit(127)


def _report(request: "dict[str, Any]", messages: list[bytearray], start: str) -> "dict[str, Any]":
    faults, sessions = [], []
    for message in filter(None, messages):
        try:
            read = json.loads(message)
        except ValueError:
            # Otherwise the exit code tells, and a verifier may kill tests that are meant to hang.
            if request["reward_files"] or request["named_tests"]:
                faults.append("pytest was killed, or was still running at the end")
        else:
            faults.append(read["fault"])
            sessions += read["sessions"]
    failures = [
        [node_id, outcome, message]
        for session in sessions
        for node_id, (outcome, message) in (session["uncollected"] | session["results"]).items()
        if outcome in ("failed", "error")
    ]
    named = judge(request["named_tests"], sessions, start)
    if named:
        failures = list({each[0]: each for each in named if each[1] != "passed"}.values())
    rewards = {path: read_reward(path) for path in request["reward_files"]}
    return {
        "fault": next(filter(None, faults), ""),
        "sessions": sum(map(bool, messages)),
        "failure_count": len(failures),
        "failures": [[name[:MAX_ID_CHARACTERS], *rest] for name, *rest in failures[:MAX_FAILURES]],
        "outcomes": [outcome for _, outcome, _ in named],
        "rewards": {path: data.hex() for path, data in rewards.items() if data is not None},
    }


if __name__ == "__main__":
    main()
