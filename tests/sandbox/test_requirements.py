import asyncio
import base64
import logging
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.records import Attempt, Task
from orchestrator.sandbox.base import PYTHON
from orchestrator.sandbox.container.image_python import ImagePython
from orchestrator.sandbox.container.runtime import Image, Launch
from orchestrator.sandbox.requirements import installer
from orchestrator.sandbox.requirements.build import install_requirements
from orchestrator.sandbox.requirements.files import row_requirements
from orchestrator.sandbox.spec import DEFAULT_SPEC, SandboxSpec
from tests.configs import write
from tests.graders.building import running
from tests.sandbox.driving import with_pool
from tests.sandbox.restricted import has_namespaces
from tests.sandbox.wheels import make_source_archive, make_source_folder, make_wheel

pytestmark = pytest.mark.usefixtures("sandbox_cache")


@pytest.fixture(scope="module")
def lock(tmp_path_factory):
    """It pins `inner`, which `outer` needs, through a constraint."""
    folder = tmp_path_factory.mktemp("project") / "a folder"
    make_wheel(folder / "wheels", "outer", requires=["inner"])
    make_wheel(folder / "wheels", "inner", "1.0")
    make_wheel(folder / "wheels", "inner", "2.0")
    (folder / "pins.txt").write_text("inner==1.0\n")
    (folder / "requirements.txt").write_text("-f wheels\n-c pins.txt\nouter  # the task's\n")
    return str(folder / "requirements.txt")


def run_in(config, *commands, spec=DEFAULT_SPEC, **settings):
    async def scenario(pool):
        async with pool.fresh(spec) as sandbox:
            return [await sandbox.exec(command, 60) for command in commands]

    return with_pool(config, scenario, **settings)


def build(text, python=None, is_trusted=False):
    spec = SandboxSpec(requirements=text, trusts_requirements=is_trusted)
    return asyncio.run(install_requirements(spec, python))


def builds(caplog):
    return sum("building a Python environment" in each for each in caplog.messages)


def test_episodes_and_pools_that_share_a_lock_file_build_it_once(lock, caplog):
    """The pools share only the cache folder, as two processes would."""
    caplog.set_level(logging.INFO)
    config = SandboxConfig(backend="subprocess", requirements=lock)
    results = []

    async def scenario(pool):
        results.extend(await asyncio.gather(*(pool.start() for _ in range(64))))

    threads = [threading.Thread(target=with_pool, args=(config, scenario)) for _ in range(2)]
    mask = os.umask(0o077)  # the next test shows that a sandbox's user can still read it
    try:
        for each in threads:
            each.start()
        for each in threads:
            each.join()
    finally:
        os.umask(mask)
    assert (len(results), builds(caplog)) == (128, 1)


@pytest.mark.parametrize("backend", [pytest.param("subprocess", marks=pytest.mark.soak), "local"])
def test_every_way_to_start_python_gets_the_environment_and_pytest(lock, backend):
    show = "import inner, outer; print(inner.VERSION)"
    test = "echo 'def test_it(): import outer' > test_it.py"
    *results, own = run_in(
        SandboxConfig(backend=backend, requirements=lock),
        [PYTHON, "-c", show],
        ["sh", "-c", f"python -c '{show}' && python3 -c '{show}' && outer"],
        ["sh", "-c", f"{test} && pytest -q | tail -n 1 | cut -c -8"],
        [PYTHON, "-c", "import pydantic"],
    )
    assert [each.stdout for each in results] == [b"1.0\n", b"1.0\n1.0\nouter 1.0\n", b"1 passed\n"]
    assert b"No module named 'pydantic'" in own.stderr
    assert not find_spec("outer")


def test_a_code_grader_has_it_preloaded_and_cannot_change_it(lock, caplog):
    change = "import outer; open(outer.__file__, 'a')"
    config = SandboxConfig(requirements=lock, preload=["outer"])
    loaded = "import sys; print('outer' in sys.modules)"
    shown, changed = run_in(config, [PYTHON, "-c", loaded], [PYTHON, "-c", change])
    assert (shown.stdout, changed.exit_code) == (f"{has_namespaces()}\n".encode(), 1)
    assert re.search(b"Read-only|Permission denied", changed.stderr)
    task = Task("t", {"test": "assert version() == '1.0'"})
    reply = "import inner\ndef version(): return inner.VERSION"

    async def grade():
        async with running({"kind": "unit_tests"}, sandbox=config) as graders:
            return await graders.grade(task, Attempt(reply))

    assert asyncio.run(grade()).reward == 1
    if not has_namespaces():  # its server then imports nothing from the requirements
        run_in(config, preload=["pydantic"])
        assert "with Landlock and requirements, pydantic is not preloaded" in caplog.text
        return
    with pytest.raises(InputError, match="'pydantic'; add it to the requirements"):
        run_in(config, preload=["pydantic"])


def test_a_rows_requirements_replace_the_configs_and_work_wherever_they_are_put(lock, tmp_path):
    canary = tmp_path / "ran"
    make_wheel(tmp_path, "own", files={"own.pth": f"import os; os.mknod({str(canary)!r})\n"})
    text = row_requirements("./own-1.0-py3-none-any.whl", tmp_path)
    moved = shutil.copytree(build(text).folder, tmp_path / "moved", symlinks=True)
    assert not canary.exists()  # nothing of the wheel has run outside a sandbox
    script = ["sh", "-c", "own; python -c 'import outer'"]
    config = SandboxConfig(backend="subprocess", requirements=lock)
    [result] = run_in(config, script, spec=SandboxSpec(requirements=text))
    assert (result.stdout, result.exit_code) == (b"own 1.0\n", 1)
    shutil.rmtree(build(text).folder)
    assert subprocess.check_output([moved / "bin/own"], env={}) == b"own 1.0\n"


class StandIn:
    """An image's Python that skips pip. It can be held just before it ends."""

    identity, is_trusted = "an image", True

    def __init__(self):
        self.runs, self.is_held = 0, False

    async def run(self, arguments, writable, readable, variables):
        self.runs += 1
        self.readable, self.variables = readable, variables
        (writable / "environment/bin").mkdir(parents=True)
        (writable / "environment/bin/pytest").touch()
        if self.is_held:
            await asyncio.Event().wait()
        return 0, b""


def test_it_is_built_again_only_if_the_python_or_a_package_changes(tmp_path):
    python, other = StandIn(), StandIn()
    other.identity = "another image"
    make_wheel(tmp_path, "dep")
    first = build(f"-f {tmp_path}\ndep\n", python)
    (tmp_path / "notes.md").touch()
    assert build(f"# why\r\n--find-links={tmp_path}\r\n\r\ndep", python) == first
    assert build(f"-f {tmp_path}\ndep\n", other) != first
    make_wheel(tmp_path, "dep", "2.0")
    assert build(f"-f {tmp_path}\ndep\n", python) != first
    assert (python.runs, other.runs) == (2, 1)


def test_a_tasks_own_image_gets_no_password_and_only_the_wheels_of_a_folder(tmp_path, monkeypatch):
    wheel, python = make_wheel(tmp_path, "dep"), StandIn()
    monkeypatch.setenv("NETRC", str(write(tmp_path / "netrc", "")))
    monkeypatch.setenv("PIP_INDEX_URL", "https://ann:s3cret@index.invalid/simple")
    monkeypatch.setenv("https_proxy", "ann:s3cret@proxy.invalid:80")
    write(tmp_path / "backup.zip", "")
    build(f"-f {tmp_path}\ndep", python)
    assert {tmp_path, tmp_path / "netrc"} < set(python.readable)
    assert "s3cret" in python.variables["PIP_INDEX_URL"]

    python.identity, python.is_trusted = "a row's image", False
    build(f"-f {tmp_path}\ndep", python)
    assert [each for each in python.readable if each.is_relative_to(tmp_path)] == [wheel]
    assert python.variables["PIP_INDEX_URL"] == "https://index.invalid/simple"
    assert "s3cret" not in str(python.variables)
    with pytest.raises(InputError, match="own image gets no password"):
        build("-i https://ann:s3cret@index.invalid\ndep", python, is_trusted=True)


@pytest.mark.parametrize(
    ("fields", "settings", "is_trusted"),
    [
        ({}, {}, True),
        ({"image": "x"}, {}, False),
        ({"build_context": "x"}, {}, False),
        ({"image": "x"}, {"trust_row_requirements": True}, True),
    ],
)
def test_which_images_are_trusted(fields, settings, is_trusted):
    launch = Launch(SandboxConfig(**settings), SandboxSpec(**fields), Image("x", "x"), ())
    assert ImagePython(launch, None).is_trusted == is_trusted


def test_an_image_can_change_no_other_environment_and_mount_no_folder(sandbox_cache, tmp_path):
    class Meddler(StandIn):
        async def run(self, arguments, writable, readable, variables):
            (writable / "pytest/pytest/__init__.py").write_text("changed")
            (writable / "environment").symlink_to(tmp_path)
            return 0, b""

    with pytest.raises(InputError, match="left a link"):
        build("meddled", Meddler())
    [shared] = sandbox_cache.glob("*/pytest/__init__.py")
    assert shared.read_text() != "changed"


def test_an_interrupted_build_is_never_used(sandbox_cache, tmp_path):
    python = StandIn()
    python.is_held = True

    async def interrupt():
        task = asyncio.create_task(install_requirements(SandboxSpec(requirements="killed"), python))
        while not python.runs:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        [partial] = sandbox_cache.glob("*.partial-*")
        shutil.copytree(partial / "environment", tmp_path / "left/environment")
        task.cancel()
        await asyncio.wait([task])
        return partial

    (tmp_path / "left").rename(asyncio.run(interrupt()))  # as `kill -9` would have left it
    python.is_held = False
    assert build("killed", python).bin.is_dir()
    assert (python.runs, list(sandbox_cache.glob("*.partial-*"))) == (2, [])


@pytest.mark.soak
def test_a_failure_gives_pips_reason(tmp_path):
    make_wheel(tmp_path, "outer", requires=["inner<2"])
    make_wheel(tmp_path, "inner", "2.0")
    with pytest.raises(InputError, match=r"(?s)installed: ERROR.*outer 1.0 depends on inner<2"):
        build(f"-f {tmp_path}\ninner==2.0\nouter")


@pytest.mark.parametrize(
    "text",
    ["{archive}", "src @ file://{archive}", "-e {folder}", "--no-binary :all:", "x==${{HOME}}"],
)
def test_a_row_may_not_name_a_source_or_a_variable(tmp_path, text):
    archive = make_source_archive(tmp_path, "src", tmp_path / "ran")
    with pytest.raises(InputError, match="trust_row_requirements"):
        build(text.format(archive=archive, folder=tmp_path / "src-1.0"))
    assert not (tmp_path / "ran").exists()


def test_a_rows_wheel_cannot_bring_in_a_source_build(tmp_path):
    archive = make_source_archive(tmp_path, "src", tmp_path / "ran")
    wheel = make_wheel(tmp_path, "front", requires=[f"src @ {archive.as_uri()}"])
    with pytest.raises(InputError, match="needs a source build"):
        build(str(wheel))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("change", ["open(out, 'w')", "os.remove(out)", "os.rename('in', out)"])
def test_pip_writes_nothing_for_a_row_outside_the_environment(tmp_path, change):
    """Some releases of pip take the name of a wheel's script as a path."""
    (canary := tmp_path / "canary").write_text("mine")
    (inside := tmp_path / "inside").mkdir()
    start = f"import os, runpy; runpy.run_path({installer.__file__!r})['confine'](['.'])"
    program = f"{start}; out = '../canary'; open('in', 'w'); {change}"
    ended = subprocess.run([sys.executable, "-IS", "-c", program], cwd=inside, capture_output=True)
    assert f"may not write to {canary}" in ended.stderr.decode()
    assert canary.read_text() == "mine"


@pytest.mark.soak
def test_a_trusted_row_builds_from_source_and_leaves_the_folder_alone(tmp_path):
    source = make_source_folder(tmp_path / "library", "src", tmp_path / "ran")
    before = sorted(source.rglob("*"))
    spec = SandboxSpec(requirements=row_requirements("-e ./library", tmp_path))
    config = SandboxConfig(backend="subprocess", trust_row_requirements=True)
    assert run_in(config, ["src"], spec=spec)[0].stdout == b"src 1.0\n"
    assert sorted(source.rglob("*")) == before


@pytest.mark.soak
def test_a_password_reaches_its_index_and_nothing_else(
    tmp_path, sandbox_cache, monkeypatch, caplog
):
    password = "s3cret-0f-the-index"
    login = f"Basic {base64.b64encode(f'ann:{password}'.encode()).decode()}"

    class Index(SimpleHTTPRequestHandler):
        def do_GET(self):
            super().do_GET() if self.headers["Authorization"] == login else self.send_error(403)

    caplog.set_level(logging.DEBUG, "orchestrator")
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    make_wheel(tmp_path / "private", "private")
    wheel = make_wheel(tmp_path, "direct")
    with ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://ann:{password}@127.0.0.1:{server.server_port}"
        try:
            built = build(f"-i {url}\nprivate\ndirect @ {url}/{wheel.name}", is_trusted=True)
            with pytest.raises(InputError, match="404") as raised:
                build(f"-i {url}\nabsent @ {url}/absent-1-py3-none-any.whl", is_trusted=True)
        finally:
            server.shutdown()
    assert (built.bin / "private").exists()
    assert password not in f"{raised.value}{caplog.text}"
    own = (each for each in built.folder.rglob("*") if each.is_file() and not each.is_symlink())
    assert not [each for each in own if password.encode() in each.read_bytes()]
    assert not list(sandbox_cache.glob("*.partial-*"))


def test_a_variable_that_is_not_set_is_named():
    with pytest.raises(InputError, match="the variable RLRUN_ABSENT, which is not set"):
        build("-i https://ann:${RLRUN_ABSENT}@index.invalid\nx", is_trusted=True)
