"""A container image made of this machine's own files, so that no registry is needed."""

import os
import re
import shutil
import subprocess
import tarfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

PYTHON = "/usr/bin/python3"
PROGRAMS = "sh bash cat chmod chown env head id ln ls mkdir mv printf rm sleep true yes"
NO_DOCKER_HUB = '[[registry]]\nlocation = "docker.io"\nblocked = true\n'
LEFT_OUT = re.compile(r"/(test|idlelib|tkinter|lib2to3|ensurepip|config-[^/]*)$")


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def write_root_file_system(archive, has_python=True):
    library = Path(output(PYTHON, "-c", "import os; print(os.path.dirname(os.__file__))").strip())
    programs = {f"/usr/bin/{name}": shutil.which(name) for name in PROGRAMS.split()}
    programs |= {PYTHON: PYTHON} if has_python else {}
    linked = output("ldd", *programs.values(), *[*library.glob("lib-dynload/*.so")] * has_python)
    libraries = {path: path for path in re.findall(r"(/\S+) \(0x", linked)}
    with tarfile.open(archive, "w") as tar:
        for name, source in (
            programs | libraries | {"/bin/sh": "/bin/sh", "/bin/bash": "/bin/bash"}
        ).items():
            with Path(source).open("rb") as file:
                entry = tarfile.TarInfo(name.lstrip("/"))
                entry.size, entry.mode = os.fstat(file.fileno()).st_size, 0o755
                tar.addfile(entry, file)
        if has_python:
            tar.add(library, filter=lambda entry: None if LEFT_OUT.search(entry.name) else entry)


@contextmanager
def imported_image(folder, has_python=True):
    if not shutil.which("podman"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("podman is not installed")
    name, archive = f"localhost/rlrun-test-{uuid.uuid4().hex}", folder / "root.tar"
    write_root_file_system(archive, has_python)
    output("podman", "import", "--change", "ENV PATH=/usr/bin:/bin", archive, name)
    archive.unlink()
    (registries := folder / "registries.conf").write_text(NO_DOCKER_HUB)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CONTAINERS_REGISTRIES_CONF", str(registries))
            yield name
    finally:
        output("podman", "rmi", "--force", name)


def containers_of(image):
    return output(
        "podman", "ps", "--all", "--filter", f"ancestor={image}", "--format", "{{.ID}}"
    ).split()
