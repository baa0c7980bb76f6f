"""Other people's packages, each in a virtual environment of its own, and their servers."""

import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

PEERS = Path(os.environ.get("RLRUN_PEERS") or Path(__file__).parents[2] / ".peers").absolute()
INSTALL_S, START_S, STOP_S = 1800, 180, 10


def peer_python(name, *pip_commands):
    """Each command is pip's arguments, such as `["install", "openai"]`. The environment is made
    anew only when they change."""
    folder, recipe = PEERS / name, json.dumps(pip_commands)
    python, made_by = folder / "bin" / "python", folder / "recipe.json"
    PEERS.mkdir(parents=True, exist_ok=True)
    variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    with (PEERS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not made_by.exists() or made_by.read_text() != recipe:
            commands = [[python, "-m", "pip", *arguments] for arguments in pip_commands]
            for command in [[sys.executable, "-m", "venv", "--clear", folder], *commands]:
                done = subprocess.run(
                    command, capture_output=True, text=True, timeout=INSTALL_S, env=variables
                )
                assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
            made_by.write_text(recipe)
    return python


def peer_programs(package, release):
    """The `bin` folder of a package from conda-forge."""
    folder = PEERS / package
    PEERS.mkdir(parents=True, exist_ok=True)
    with (PEERS / f"{package}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not list(folder.glob(f"conda-meta/{package}-{release}*.json")):
            installer = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
            assert installer, f"{package} comes from conda-forge, so install micromamba"
            command = [installer, "create", "--yes", "--prefix", folder, "--override-channels"]
            command += ["--channel", "conda-forge", f"{package}={release}"]
            done = subprocess.run(command, capture_output=True, text=True, timeout=INSTALL_S)
            assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return folder / "bin"


def peer_source(package, release):
    """The folder with the Python files of its wheel, of which nothing is installed."""
    folder = PEERS / f"{package}-{release}-source"
    if not folder.exists():
        PEERS.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=PEERS) as scratch:
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
            command = [*pip, "--dest", scratch, f"{package}=={release}"]
            done = subprocess.run(command, capture_output=True, text=True, timeout=INSTALL_S)
            assert done.returncode == 0, done.stderr[-2000:]
            with ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                names = [name for name in wheel.namelist() if name.endswith((".py", "METADATA"))]
                wheel.extractall(Path(scratch, "source"), names)
            Path(scratch, "source").rename(folder)
    return folder


@contextmanager
def peer_server(command, folder, variables=None):
    """Gives its URL once it listens. `{port}` in an argument stands for a free loopback port.

    It runs in `folder`, which is also its home, and inherits no variable that may hold a key."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = folder / f"server-{port}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [str(argument).replace("{port}", str(port)) for argument in command],
            cwd=folder,
            env={"PATH": os.defpath, "HOME": str(folder), "LANG": "C.UTF-8", **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + START_S
        while not _listens(port):
            is_starting = process.poll() is None and time.monotonic() < deadline
            assert is_starting, f"the server did not start:\n{log.read_text()[-3000:]}"
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, ending)
                process.wait(STOP_S)


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
