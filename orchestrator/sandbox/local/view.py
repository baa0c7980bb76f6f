"""What a sandbox can see: the system's programs and this Python, read-only."""

import os
import site
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import orchestrator
from orchestrator.sandbox.environment import command_environment
from orchestrator.sandbox.local import guest
from orchestrator.sandbox.local.guest.settings import SCRATCH

GUEST_ROOT = "/opt/rlrun"
# Not a whole prefix: projects live in /usr/src, or beside their virtual environment's folders.
PARTS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "pyvenv.cfg")
EXTRAS = ("/etc/ld.so.cache", "/etc/alternatives", "/usr/share/zoneinfo", "/usr/share/perl")
# Installed packages that hold the answers to a common benchmark.
ANSWER_KEYS = ("human_eval/data",)
DEVICES = ("null", "zero", "full", "random", "urandom")
LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/shm": "/tmp",
}


def environment() -> dict[str, str]:
    return command_environment(SCRATCH) | {
        "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
        "LD_BIND_NOW": "1",  # or each sandbox would look the same C functions up again
        "LANG": "C.UTF-8",
    }


def shown() -> list[Path]:
    prefixes = ("/usr", "/usr/local", "/", sys.base_prefix, sys.prefix)
    folders = [Path(prefix, part) for prefix in prefixes for part in PARTS]
    folders += map(Path, (*EXTRAS, *site.getsitepackages(), *_links_to(sys.executable)))
    paths: list[Path] = []
    for path in folders:
        if path.exists() and not any(path.is_relative_to(outer) for outer in paths):
            paths.append(path)
    return paths


def under_tmp() -> list[str]:
    return sorted({path.parts[2] for path in shown() if path.is_relative_to("/tmp")})


def mounts(hidden: Sequence[Path]) -> Iterator[str]:
    """As options of bubblewrap."""
    yield from ("--dir", "/tmp", "--dir", "/dev", "--proc", "/proc")
    paths = shown()
    for path in paths:
        if path.parent == Path("/") and path.is_symlink():
            yield from ("--symlink", str(path.readlink()), str(path))
        else:
            # Left to make the folders on the way by itself, bubblewrap keeps others out of them.
            yield from ("--dir", str(path.parent))
            yield from ("--ro-bind", str(path), str(path))
    answers = [Path(folder, key) for folder in site.getsitepackages() for key in ANSWER_KEYS]
    # The package holds the generators of its own tasks.
    for secret in map(Path.resolve, (*hidden, *answers, Path(orchestrator.__file__).parent)):
        for path in paths:
            if secret.is_relative_to(path.resolve()) and secret != path.resolve():
                place = str(path / secret.relative_to(path.resolve()))
                if secret.is_dir():
                    yield from ("--tmpfs", place, "--remount-ro", place)
                elif secret.exists():
                    yield from ("--ro-bind", "/dev/null", place)
                break
    inside = f"{GUEST_ROOT}/{guest.__name__.replace('.', '/')}"
    yield from ("--ro-bind", str(Path(guest.__file__).parent), inside)
    for device in DEVICES:
        yield from ("--dev-bind", f"/dev/{device}", f"/dev/{device}")
    for link, target in LINKS.items():
        yield from ("--symlink", target, link)
    yield from ("--remount-ro", "/")


def _links_to(program: str) -> Iterator[str]:
    """The `bin` and `lib` of each place that the program's links lead through."""
    path = Path(program)
    while True:
        yield from (str(path.parent), str(path.parent.with_name("lib")))
        if not path.is_symlink():
            return
        path = Path(os.path.normpath(path.parent / path.readlink()))
