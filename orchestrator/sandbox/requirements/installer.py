"""Makes a virtual environment for the Python that runs this file, and has pip fill it.

That may be an image's Python, so this uses only the standard library of 3.10. The argument is a
folder that holds `job.json`, and the result is the folder `environment` in it.

Nothing runs on the new environment once it has packages, since a `.pth` file in a wheel would then
run outside the sandbox.
"""

import compileall
import importlib.util
import json
import os
import re
import runpy
import site
import subprocess
import sys
import venv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

SOURCE_BUILD = "only wheels are installed"
SHEBANG = re.compile(rb"#!(/bin/sh\n'''exec' .*\n' '''|.*)\n")
# Both sh and Python can read this. It finds the interpreter wherever the folder is mounted.
RELOCATABLE = b"""#!/bin/sh\n'''exec' "${0%/*}/python" "$0" "$@"\n' '''\n"""
PYTEST = b"import runpy\nrunpy.run_module('pytest', run_name='__main__')\n"
WRITING = os.O_WRONLY | os.O_RDWR
STARTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork")
CHANGES = {"os.remove": 0, "os.mkdir": 0, "os.chmod": 0, "os.rename": 1}
"""The audit events that change a file, and which of their arguments names it."""


def install(scratch: Path, job: dict[str, Any]) -> None:
    os.umask(0o022)  # a sandbox may run as another user
    folder = scratch / "environment"
    venv.create(folder, symlinks=True)
    for script in (folder / "bin").glob("[aA]ctivate*"):  # they name this temporary path
        script.unlink()
    packages = next(folder.glob("lib/*/site-packages"))
    if job["arguments"]:
        pip = [str(folder / "bin/python"), "-I", __file__, str(scratch), "pip"]
        if subprocess.run(pip, cwd=scratch / "tmp").returncode:
            sys.exit(1)
    for script in (folder / "bin").iterdir():
        if script.is_file() and not script.is_symlink():
            make_relocatable(script, folder)

    behind = []
    if job["keeps_own_packages"]:
        own = filter(os.path.isdir, site.getsitepackages())
        behind += [f"import site; site.addsitedir({each!a})" for each in own]
    has_pytest = (packages / "pytest").is_dir() or (
        job["keeps_own_packages"] and importlib.util.find_spec("pytest")
    )
    if not has_pytest and sys.version_info >= tuple(job["pytest_needs"]):
        has_pytest = (scratch / "pytest").rename(folder / "pytest")
        behind.append(os.path.relpath(folder / "pytest", packages))
        # Python cannot write its bytecode later, and would compile pytest at each start.
        compileall.compile_dir(folder / "pytest", quiet=2, rx=re.compile("/lexers/[a-z]"))
    (packages / "zz-rlrun.pth").write_text("".join(f"{line}\n" for line in behind))
    if has_pytest and not os.path.lexists(script := folder / "bin/pytest"):
        script.write_bytes(RELOCATABLE + PYTEST)
        script.chmod(0o755)


def make_relocatable(script: Path, folder: Path) -> None:
    content = script.read_bytes()
    if (found := SHEBANG.match(content)) and os.fsencode(folder) in found[0]:
        # Only one string may come before such an import, and the script may have a docstring.
        start = b"#!/usr/bin/env python3\n" if b"from __future__" in content else RELOCATABLE
        script.write_bytes(start + content[found.end() :])


def run_pip(scratch: Path, job: dict[str, Any]) -> None:
    os.environ["TMPDIR"] = str(scratch / "tmp")
    if not job["is_trusted"]:
        confine([sys.prefix, scratch / "tmp", os.devnull, *job["caches"]])
    sys.argv = ["pip", *job["arguments"]]
    runpy.run_path(job["pip"], run_name="__main__")


def confine(writable: Sequence[str | Path]) -> None:
    """Keeps pip from running a package's code, or writing where a package tells it to.

    `--only-binary` is not enough: pip still builds what a requirement or a wheel names by URL. And
    it writes a wheel's scripts wherever their names lead.
    """
    folders = [Path(each).resolve() for each in writable]
    sys.dont_write_bytecode = True

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in STARTS:
            raise PermissionError(SOURCE_BUILD)
        place = 0 if event == "open" and arguments[2] & WRITING else CHANGES.get(event)
        if place is not None and not isinstance(arguments[place], int):
            path = Path(os.fsdecode(arguments[place])).resolve()
            if not any(map(path.is_relative_to, folders)):
                raise PermissionError(f"a package may not write to {path}")

    sys.addaudithook(audit)


if __name__ == "__main__":
    step = run_pip if sys.argv[2:] else install
    step(Path(sys.argv[1]), json.loads(Path(sys.argv[1], "job.json").read_bytes()))
