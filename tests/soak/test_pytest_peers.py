"""The verifier's plugin in other people's pytests: old and new, and as uv and Harbor start them."""

import os
import shutil
import subprocess

import pytest

from orchestrator.config.sandbox import SandboxConfig
from tests.environments.checking import RIGHT, checked, on_call, on_import, reward_of
from tests.sandbox.image import imported_image
from tests.soak.peers import INSTALL_S, PEERS, peer_python

pytestmark = pytest.mark.soak

# The peers are outside what `local` can see.
ANYWHERE = SandboxConfig(backend="subprocess", memory_mb=2**14)
HARBORS = ["pytest==8.4.1", "pytest-json-ctrf==0.3.5"]
TRICKS = [
    on_call("os._exit(0)"),
    on_call("pytest.skip()"),
    on_import("atexit.register(os._exit, 0)"),
]


def assert_watched(command, sandbox=ANYWHERE, tricks=TRICKS):
    right = checked(RIGHT, command, sandbox=sandbox, named_tests=["test_code.py::test_two"])
    assert (right.has_passed, right.outcomes) == (True, ["passed"]), right.extras
    for code in tricks:
        assert not checked(code, command, sandbox=sandbox).has_passed, code


def test_python_3_6_and_pytest_4():
    folder = PEERS / "pytest-4"
    if not folder.exists():
        if not shutil.which("micromamba"):
            pytest.skip("micromamba is not installed")
        create = ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge"]
        subprocess.run(
            [*create, "python=3.6", "pytest=4.6", "more-itertools<9"], check=True, timeout=INSTALL_S
        )
    assert_watched(f"{folder}/bin/python -m pytest")


def test_pytest_6_with_plugins_that_run_tests_their_own_way():
    plugins = ["pytest-xdist==2.5.0", "pytest-forked", "pytest-rerunfailures==10.2", "pytest-cov<5"]
    python = peer_python("pytest-6", ["install", "pytest==6.2.5", *plugins])
    start = f"unset PYTEST_DISABLE_PLUGIN_AUTOLOAD; . {python.parent}/activate; PYTHONPATH=$PYTHONPATH:. pytest"
    assert_watched(f"{start} --cov --reruns 1")
    assert_watched(f"{start} -n 1", tricks=TRICKS[1:2])
    assert_watched(f"{start} --forked", tricks=TRICKS[1:2])


@pytest.mark.parametrize("launcher", ["uvx", "uv run --no-project"])
def test_uv_as_in_harbors_template(launcher):
    wheels = PEERS / "uv-wheels"
    python = peer_python("uv", ["install", "uv"], ["download", "--dest", str(wheels), *HARBORS])
    command = (
        f"unset PYTEST_DISABLE_PLUGIN_AUTOLOAD; export PATH={python.parent}:$PATH PYTHONPATH=.; "
        f"{launcher} --cache-dir {PEERS}/uv-cache --offline --no-index --find-links {wheels} "
        f"--with {' --with '.join(HARBORS)} pytest --ctrf logs/ctrf.json test_code.py -rA"
    )
    assert_watched(command, tricks=TRICKS[:1])


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    lock = tmp_path_factory.mktemp("lock") / "requirements.txt"
    lock.write_text("pytest==7.4.4\n")
    with imported_image(tmp_path_factory.mktemp("image")) as image:
        yield SandboxConfig(backend="container", image=image, requirements=os.fspath(lock))


def test_in_a_container(container):
    assert_watched("sh -c 'PYTHONPATH=. pytest'", container, TRICKS[:1])
    spin = "subprocess.Popen(['sh', '-c', 'while :; do echo 1 > logs/reward.txt; done'])"
    assert reward_of(on_import(spin), sandbox=container) == 0
