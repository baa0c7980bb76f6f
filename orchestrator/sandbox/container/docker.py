"""Docker and podman, which has the same command line."""

import asyncio
import hashlib
import json
import posixpath
import resource
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestrator.config.sandbox import SandboxConfig, is_image_path
from orchestrator.errors import InputError
from orchestrator.runtime.hardware import usable_cpu_count
from orchestrator.sandbox.cache import cache_folder, holding_one_of
from orchestrator.sandbox.container.build_context import (
    DOCKERFILE,
    context_hash,
    full_name,
    named_images,
)
from orchestrator.sandbox.container.client import ask, run_build
from orchestrator.sandbox.container.runtime import NOBODY, ROOT_CAPABILITIES, Image, Launch
from orchestrator.sandbox.spec import SandboxSpec

LOCAL = "localhost/"
"""podman's prefix for images that come from no registry."""
BUILT = f"{LOCAL}rlrun-build"
LARGEST_ULIMIT = 2**15  # podman lowers its own limit on processes to pid_max, which may be this
ISOLATION = (
    *("--cap-drop=ALL", "--init=false", "--no-healthcheck"),
    "--log-driver=none",  # or all output would also go to the host's disk
)
READ_ONLY = ("--read-only", f"--user={NOBODY}", "--security-opt=no-new-privileges")
WRITABLE = ("--user=0:0", *(f"--cap-add={name}" for name in ROOT_CAPABILITIES))
PODMAN_ISOLATION = ("--read-only-tmpfs=false", "--http-proxy=false", "--image-volume=ignore")
# With other values, the first process would load files of the image. Commands get the image's.
NOTHING_LOADED = ("--env=LD_PRELOAD=", "--env=LC_ALL=POSIX")
LOW_PORTS = "--sysctl=net.ipv4.ip_unprivileged_port_start=0"  # Docker's default
UNLIMITED_ROOT = "in a writable image, `disk_mb` limits each file but not their sum."
PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
BUILD_OPTIONS = {
    # Only Docker's format has `SHELL`. podman's bridge needs a firewall that it often can't set up.
    "podman": ("--format=docker", "--http-proxy=false", "--network=host"),
    # Docker passes on the proxies of its client's settings, which may hold passwords.
    "docker": tuple(f"--build-arg={name}=" for each in PROXIES for name in (each, each.upper())),
}


class Docker:
    client_variables = None

    def __init__(self, name: str) -> None:
        self.name, self._is_podman = name, name == "podman"

    async def image(self, config: SandboxConfig, spec: SandboxSpec) -> Image:
        timeout_s = spec.build_timeout_s or config.build_timeout_s
        if spec.build_context:
            return await self._built(Path.cwd() / spec.build_context, timeout_s)
        if is_image_path(name := str(config.image)):
            raise InputError(f'`{name}` is a path, so set sandbox.runtime to "apptainer"')
        return await self._pulled(name, timeout_s)

    async def inspect(self, name: str) -> Image | str:
        """The image, or the reason why the runtime cannot describe it."""
        description, error = await ask([self.name, "image", "inspect", "--", name])
        if error:
            return error
        try:
            found = json.loads(description)[0]
            return Image.described(name, found.get("Id", name), found.get("Config") or {})
        except (ValueError, LookupError, AttributeError, TypeError):
            message = f"`{self.name} image inspect` did not describe the image in JSON"
            raise InputError(message) from None

    def limit_options(self, launch: Launch) -> list[tuple[str, ...]]:
        memory, cpus = launch.config.memory_mb, launch.spec.cpus
        return [
            (f"--memory={memory}m", f"--memory-swap={memory}m"),
            (f"--pids-limit={launch.config.processes}",),
            *([(f"--cpus={min(cpus, usable_cpu_count()):g}",)] if cpus else []),
        ]

    def run_command(self, name: str, launch: Launch, arguments: Sequence[str]) -> list[str]:
        program, *words = launch.interpreter
        is_writable, size = launch.spec.is_writable, f"{launch.config.disk_mb}m"
        # podman would fill it with the image's files, which the commands' user cannot change.
        scratch = f"rw,exec,nosuid,nodev,mode=1777,size={size}" + ",notmpcopyup" * self._is_podman
        return [
            *(self.name, "run", "--rm", "--interactive", "--pull=never", f"--name={name}"),
            *ISOLATION,
            *(WRITABLE if is_writable else READ_ONLY),
            *(PODMAN_ISOLATION if self._is_podman else _volume_covers(launch)),
            *self._network_options(launch),
            *launch.limits,
            *_ulimit_options(),
            *(f"--tmpfs={folder}:{scratch}" for folder in launch.scratch_folders),
            *(mount.option for mount in launch.mounts),
            *(f"--shm-size={size}", "--workdir=/"),
            *NOTHING_LOADED,
            *(f"--entrypoint={program}", "--", launch.image.name, *words, *arguments),
        ]

    def remove_command(self, name: str) -> list[str]:
        return [self.name, "rm", "--force", "--volumes", name]

    def saving_commands(self, name: str, image: str) -> tuple[list[str], list[str]]:
        # No process is left to pause, and pausing needs a cgroup.
        return [self.name, "commit", "--pause=false", name, image], [self.name, "rmi", image]

    def init_settings(self, launch: Launch) -> dict[str, Any]:
        return {}

    def caveats(self, launch: Launch) -> list[str]:
        return [UNLIMITED_ROOT] * launch.spec.is_writable

    def _network_options(self, launch: Launch) -> list[str]:
        if launch.has_host_network:
            return ["--network=host"]
        low_ports = [LOW_PORTS] * (launch.spec.is_writable and self._is_podman)
        return low_ports + ["--network=none"] * (not launch.spec.has_network)

    async def _pulled(self, name: str, timeout_s: float) -> Image:
        async def pull() -> None:
            if name.startswith(LOCAL):
                raise InputError(
                    f"{self.name} has no image `{name}`, and a name that starts with `{LOCAL}` is "
                    "in no registry; build the image, or correct its name"
                )
            command = [self.name, "pull", "--", full_name(name)]
            await run_build(command, f"pull `{full_name(name)}`", timeout_s)

        return await self._cached(name, pull)

    async def _built(self, folder: Path, timeout_s: float) -> Image:
        tag, file = f"{BUILT}:{await asyncio.to_thread(context_hash, folder)}", folder / DOCKERFILE

        async def build() -> None:
            # podman cannot pull a short name, but it does find one that has been pulled.
            for name in named_images(file.read_text("utf-8", "replace")) * self._is_podman:
                try:
                    await self._pulled(name, timeout_s)
                except InputError as error:
                    raise InputError(f"{file}: {error}") from None
            command = [
                *(self.name, "build", "--force-rm", f"--tag={tag}", f"--file={file}"),
                *BUILD_OPTIONS[self.name],
                *_ulimit_options(),
                str(folder),
            ]
            await run_build(command, f"build {file}", timeout_s)

        return await self._cached(tag, build)

    async def _cached(self, name: str, make: Callable[[], Awaitable[None]]) -> Image:
        if isinstance(found := await self.inspect(name), Image):
            return found
        if broken := (await ask([self.name, "info"]))[1]:
            raise InputError(f"{self.name} does not work; `{self.name} info` says: {broken}")
        lock = hashlib.sha256(ascii(full_name(name)).encode()).hexdigest()[:32]
        async with holding_one_of(cache_folder("locks") / f"{self.name}-{lock}"):
            if isinstance(found := await self.inspect(name), str):
                await make()
                found = await self.inspect(name)
        if isinstance(found, str):
            raise InputError(f"{self.name} has no image `{name}` even after making it: {found}")
        return found


def _volume_covers(launch: Launch) -> list[str]:
    """Docker gives each `VOLUME` of an image a writable folder on the host's disk, with no limit on
    its size, unless something else is mounted there."""
    if launch.spec.is_writable:
        return []
    paths = {posixpath.normpath("/" + path.lstrip("/")) for path in launch.image.volumes}
    uncovered = paths - {*launch.scratch_folders, "/dev/shm"}
    return [f"--tmpfs={path}:ro,size=4k" for path in sorted(uncovered)]


def _ulimit_options() -> Iterator[str]:
    """Podman's defaults are higher, and it fails where even root may not raise a limit."""
    for name, kind in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
        most = resource.getrlimit(kind)[1]
        yield f"--ulimit={name}={most if 0 < most < LARGEST_ULIMIT else LARGEST_ULIMIT}"
