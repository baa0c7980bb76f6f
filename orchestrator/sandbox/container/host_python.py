"""A copy of rlrun's Python, with its loader and libraries, that runs in any Linux image.

A container's first process runs on it. So an image needs no Python, and since the copy is mounted
read-only, a command that is root cannot change what that process loads.
"""

import asyncio
import logging
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.sandbox.cache import cached
from orchestrator.sandbox.container.runtime import Mount

log = logging.getLogger(__name__)

TARGET = "/.rlrun"
"""At the top, since a command could rename a mount's parent and put another in its place."""
PROGRAM, LOADER = "bin/python3", "lib/ld.so"
LEFT_OUT = (
    *("site-packages", "dist-packages", "sitecustomize.py", "config-*", "*.opt-?.pyc"),
    *("test", "_test*", "idlelib", "tkinter", "_tkinter*", "turtle*", "lib2to3", "ensurepip"),
    *("pydoc_data", "_ssl.*", "_hashlib.*"),  # OpenSSL would load what the image's settings name
)
LINKED = re.compile(r"(?m)^\s+(?:(\S+) => )?(/.*) \(0x")
# glibc's loader has no option to ignore that file, so its copy gets another name of equal length.
PRELOAD, NO_PRELOAD = b"/etc/ld.so.preload", f"{TARGET}/no.preload".encode()
LDD_DEADLINE_S = 120.0


@dataclass(frozen=True, slots=True)
class HostPython:
    mount: Mount
    command: tuple[str, ...]


async def host_python() -> HostPython | None:
    """None if there can be no such copy, as on macOS."""
    if sys.platform != "linux":
        return None
    program = await asyncio.to_thread(Path(sys.executable).resolve)
    try:
        key = ascii((program, program.stat().st_mtime_ns, sys.version, LEFT_OUT, NO_PRELOAD))
        folder = await cached(
            "pythons", key, lambda place: asyncio.to_thread(_copy, program, place)
        )
    except (OSError, InputError, subprocess.SubprocessError) as error:
        log.warning("sandbox: rlrun's Python could not be copied for containers: %s", error)
        return None
    return HostPython(Mount(folder, TARGET), _command(folder))


def _command(folder: Path) -> tuple[str, ...]:
    options = ["--library-path", f"{TARGET}/lib"]
    if not any(folder.glob("lib/*musl*")):
        # glibc looks first in the folders that a file names itself, which a command could create.
        # The empty name stands for the program.
        files = (*folder.glob("lib/*.so*"), *folder.glob("*/*/lib-dynload/*.so"))
        names = (f"{TARGET}/{file.relative_to(folder)}" for file in files)
        options += ["--inhibit-rpath", ":".join(["", *names])]
    return (f"{TARGET}/{LOADER}", *options, f"{TARGET}/{PROGRAM}")


def _copy(program: Path, scratch: Path) -> Path:
    copy, stdlib = scratch / "python", Path(sysconfig.get_path("stdlib"))
    shutil.copytree(
        stdlib,
        copy / sys.platlibdir / stdlib.name,
        ignore=shutil.ignore_patterns(*LEFT_OUT),
        ignore_dangling_symlinks=True,
    )
    modules = [stdlib / "lib-dynload" / each.name for each in copy.glob("*/*/lib-dynload/*.so")]
    for name, source in ({PROGRAM: program} | _libraries(program, *modules)).items():
        (copy / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source, copy / name)
    (copy / LOADER).write_bytes((copy / LOADER).read_bytes().replace(PRELOAD, NO_PRELOAD))
    for path in (copy, *copy.rglob("*")):
        path.chmod(0o755)  # the container's user is not this one
    return copy


def _libraries(*files: Path) -> dict[str, Path]:
    """Maps the place in the copy to the file, for the loader and each library that these need."""
    listing = subprocess.run(["ldd", *files], capture_output=True, timeout=LDD_DEADLINE_S)
    found = {}
    for name, path in LINKED.findall(os.fsdecode(listing.stdout)):
        name = Path(name or path).name
        found[LOADER if re.match(r"ld(64)?[-.]", name) else f"lib/{name}"] = Path(path)
    if LOADER not in found:
        raise OSError(f"`ldd` names no loader for {files[0]}")
    return found
