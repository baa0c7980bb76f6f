"""The sandbox's suites on `local`, with the privileges and the Landlock ABIs that people have."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project import ROOT
from tests.sandbox.conftest import image  # noqa: F401
from tests.sandbox.restricted import VARIABLE, restricted, run_tests

pytestmark = [pytest.mark.soak, pytest.mark.skipif(os.getuid(), reason="it gives up privileges")]

GUARDS = ("tests/sandbox/test_conformance.py", "tests/sandbox/test_landlock.py")
SUITES = (
    *GUARDS,
    *("tests/sandbox/test_local.py", "tests/sandbox/test_local_workspaces.py"),
    *(
        "tests/sandbox/test_requirements.py",
        "tests/graders/code",
        "tests/environments/test_shell.py",
        "tests/environments/test_pytest_checks.py",
    ),
)
# `[landlock]` would repeat `[local]`, and an ordinary user is one of the profiles.
ON_LOCAL = (
    *("-m", "not soak", "-k"),
    "not (container or collimate or prime or apptainer or subprocess or [landlock or ordinary_user or images)",
)


@pytest.mark.parametrize("profile", ["root-without-sys-admin", "docker-root", "docker-user"])
def test_the_suites_pass(profile):
    print(run_tests(profile, *SUITES, *ON_LOCAL))


@pytest.mark.parametrize(
    ("profile", "abi"),
    [
        *(("docker-root", abi) for abi in (1, 4)),
        *(("docker-user", abi) for abi in (1, 2, 3, 4, 6)),
        ("docker-root-without-capabilities", 4),
    ],
)
def test_the_guards_hold_on_older_kernels(profile, abi):
    """Linux 5.15 has ABI 1, 6.1 has 2, 6.2 has 3, 6.8 has 4 and 6.12 has 6."""
    capped = ("-p", "tests.sandbox.restricted", f"--landlock-abi={abi}")
    suites = (*GUARDS, "tests/graders/code/test_unit_tests.py")
    print(run_tests(profile, *capped, *suites, *ON_LOCAL[:-1], f"{ON_LOCAL[-1]} and not weakest"))


def test_without_namespaces_or_landlock_nothing_runs():
    burst = (sys.executable, "-m", "orchestrator", "burst", "-n", "1")
    command = restricted("docker-root-without-landlock", *burst)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2
    assert "this kernel lacks it" in " ".join(done.stderr.split())


def test_the_guards_hold_in_a_real_container(image):  # noqa: F811
    """With podman's own capabilities, seccomp profile and masked /proc, and this machine's files."""
    folders = {"/usr", "/bin", "/lib", "/lib64", sys.base_prefix, sys.prefix, ROOT}
    mounts = [
        f"--volume={Path(each).resolve()}:{each}:ro" for each in folders if Path(each).exists()
    ]
    podman = ["podman", "run", "--rm", "--network=none", f"--env={VARIABLE}=docker-root"]
    podman += ["--ulimit=nofile=1024", "--ulimit=nproc=4096"]  # its own may be above the host's
    tests = ["-q", "-p", "no:cacheprovider", *GUARDS, "tests/graders/code/test_unit_tests.py"]
    python = [f"--workdir={ROOT}", image, sys.executable, "-m"]
    burst = subprocess.run(
        [*podman, *mounts, *python, "orchestrator", "burst", "-n", "9"],
        capture_output=True,
        text=True,
    )
    assert (burst.returncode, "isolates with Landlock" in burst.stderr) == (0, True), burst.stderr
    done = subprocess.run(
        [*podman, *mounts, *python, "pytest", *tests, *ON_LOCAL], capture_output=True, text=True
    )
    print(burst.stderr, done.stdout[-6000:])
    assert done.returncode == 0, done.stderr
