"""Building and pulling images."""

import asyncio
import os
import shlex
import shutil
import uuid

import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.sandbox.base import CommandResult
from orchestrator.sandbox.container.apptainer import Apptainer
from orchestrator.sandbox.container.build_context import context_hash, full_name, named_images
from orchestrator.sandbox.container.client import builds_at_once, run_build
from orchestrator.sandbox.container.docker import BUILT
from orchestrator.sandbox.pool import build_sandbox_backend
from orchestrator.sandbox.spec import SandboxSpec
from tests.configs import write
from tests.sandbox.driving import Sleeper, shell, with_pool
from tests.sandbox.image import output
from tests.sandbox.registry import serving_image

slow = pytest.mark.slow
PODMAN = SandboxConfig(backend="container", runtime="podman")


@pytest.fixture
def context(tmp_path, image):
    """Writes a Dockerfile, and gives the spec that builds it."""
    folder = tmp_path / "context"

    def spec_of(*lines, base=image, **fields):
        write(folder / "Dockerfile", "\n".join([f"FROM {base}", *lines]))
        return SandboxSpec(build_context=str(folder), is_writable=True, **fields)

    yield spec_of
    output("podman", "rmi", "--force", "--ignore", f"{BUILT}:{context_hash(folder)}")


def run(spec, script):
    async def scenario(pool):
        async with pool.fresh(spec) as sandbox:
            return await shell(sandbox, script)

    return with_pool(PODMAN, scenario)


def build_side_by_side(spec):
    """Each backend has locks of its own, as each process would."""

    async def main():
        config = spec.applied_to(PODMAN)
        await asyncio.gather(*(build_sandbox_backend(config, (), spec).build() for _ in range(3)))

    asyncio.run(main())


@pytest.mark.parametrize(
    ("name", "full"),
    [
        ("python:3.13-slim", "docker.io/library/python:3.13-slim"),
        ("ubuntu@sha256:ab", "docker.io/library/ubuntu@sha256:ab"),
        ("ann/task:1.0", "docker.io/ann/task:1.0"),
        ("registry.example/ann/task", "registry.example/ann/task"),
        ("registry:5000/task", "registry:5000/task"),
        ("localhost/task", "localhost/task"),
    ],
)
def test_a_short_name_is_on_docker_hub(name, full):
    assert full_name(name) == full


@pytest.mark.parametrize(
    ("text", "images"),
    [
        ("\ufeff# FROM no\r\nfrom --platform=linux/amd64 \\\r\n# why\r\n  a:1\r\n", ["a:1"]),
        ("FROM a AS One\nFROM one\nCOPY --from=0 x y\nCOPY --from=One x y\nFROM scratch", ["a"]),
        ('ARG V="3.1" W\nARG B=py:$V\nFROM ${B}-${W:-slim}\nARG V=4\nFROM b:$V', ["py:3.1-slim", "b:3.1"]),
        ("FROM a\nCOPY --chown=1 --from=b/c /x /y\nRUN --mount=type=bind,from=d,target=/d ls --from=e", ["a", "b/c", "d"]),
        ("FROM a\nRUN python3 <<'END'\nfrom os import path\nEND\nFROM b", ["a", "b"]),
        ("FROM a\nRUN python3 -c 'import os; \\\nfrom os import path'", ["a"]),
        ("FROM a:$UNKNOWN\nFROM\nFROM -x\nARG '", []),
    ],
)  # fmt: skip
def test_the_images_that_a_dockerfile_names(text, images):
    assert named_images(text) == images


def test_the_hash_follows_the_content_and_nothing_else(tmp_path):
    with pytest.raises(InputError, match="has no Dockerfile"):
        context_hash(tmp_path)
    write(tmp_path / "a/Dockerfile", "FROM x")
    file, link = write(tmp_path / "a/deep/file", "1"), tmp_path / "a/link"
    hashes = [context_hash(tmp_path / "a")]
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    os.utime(tmp_path / "b/deep/file", (0, 0))
    assert context_hash(tmp_path / "b") == hashes[0]
    for change in (
        lambda: file.write_text("2"),
        lambda: file.chmod(0o755),
        lambda: file.rename(file.with_name("other")),
        lambda: link.symlink_to("."),
        lambda: (link.unlink(), link.symlink_to("absent")),
        lambda: os.mkfifo(file),
    ):
        change()
        hashes.append(context_hash(tmp_path / "a"))
    assert len(set(hashes)) == len(hashes)


def test_a_task_cannot_have_a_folder_of_the_host_as_its_image(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    spec = SandboxSpec(image=str(tmp_path))
    with pytest.raises(InputError, match="may not be the folder"):
        asyncio.run(Apptainer().image(spec.applied_to(PODMAN), spec))


def test_only_a_few_builds_run_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    log, most = tmp_path / "log", builds_at_once()
    command = ["sh", "-c", 'echo 1 >> "$0"; sleep 0.1; echo -1 >> "$0"', str(log)]

    async def main():
        await asyncio.gather(*(run_build(command, "build", 60) for _ in range(most + 2)))

    asyncio.run(main())
    steps = list(map(int, log.read_text().split()))
    assert len(steps) == 2 * (most + 2)
    assert max(sum(steps[:n]) for n in range(len(steps))) <= most


@slow
def test_an_image_is_built_once_and_without_the_hosts_variables(context, tmp_path, monkeypatch):
    calls, podman = tmp_path / "calls", shlex.quote(shutil.which("podman"))
    script = f'#!/bin/sh\necho "$1" >> {shlex.quote(str(calls))}\nexec {podman} "$@"'
    write(tmp_path / "bin/podman", script).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    for name in ("MY_TOKEN", "ftp_proxy"):
        monkeypatch.setenv(name, "not-for-the-build")
    spec = context("ARG MY_TOKEN", 'SHELL ["bash", "-c"]', "RUN [[ -d / ]] && env > /seen")
    build_side_by_side(spec)
    seen = run(spec, "cat /seen").stdout
    assert b"PATH=" in seen
    assert b"not-for-the-build" not in seen
    assert calls.read_text().split().count("build") == 1


@slow
@pytest.mark.soak
def test_a_failed_build_shows_the_end_of_its_output(context):
    with pytest.raises(InputError, match=r"(?s)could not build .*Dockerfile.*reason 42") as caught:
        run(context("RUN yes | head -c 99999; echo reason $((6 * 7)); exit 1"), "true")
    assert len(str(caught.value)) < 4000


@slow
@pytest.mark.soak
def test_a_build_ends_at_its_time_limit(context):
    sleeper = Sleeper()
    with pytest.raises(InputError, match="within its time limit of 3 s"):
        run(context(f"RUN {sleeper.command}", build_timeout_s=3), "true")
    assert not sleeper.count()


@slow
@pytest.mark.soak
def test_a_short_name_is_pulled_once_from_what_stands_for_docker_hub(
    context, tmp_path, monkeypatch
):
    one, two, absent = (f"rlrun-test-{uuid.uuid4().hex}" for _ in range(3))
    repositories = f"library/{one}", f"ann/{two}"
    config = {"Env": ["PATH=/usr/bin", "MARK=pulled"]}
    with serving_image(tmp_path, repositories, config) as (address, fetched):
        settings = f'[[registry]]\nprefix = "docker.io"\nlocation = "{address}"\ninsecure = true'
        monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(write(tmp_path / "conf", settings)))
        try:
            build_side_by_side(named := SandboxSpec(image=f"{one}:1"))
            for spec in (named, context("ENV OTHER=1", base=f"ann/{two}")):
                assert run(spec, "echo $MARK") == CommandResult(0, b"pulled\n")
            with pytest.raises(
                InputError, match=f"(?s)could not pull .*{absent}.*manifest unknown"
            ):
                run(SandboxSpec(image=absent), "true")
        finally:
            output("podman", "rmi", "--force", "--ignore", f"{one}:1", f"ann/{two}")
    assert fetched.count(f"/v2/library/{one}/manifests/1") == 1
