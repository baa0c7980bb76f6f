"""Apptainer, for clusters that have no podman or Docker.

It is made to share the host with a trusted program. So its options here turn off all that they
can, and the first process does the rest, in `privileges.finish_isolation`.
"""

import asyncio
import json
import os
import platform
import re
import shutil
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.config.sandbox import SandboxConfig, is_image_path
from orchestrator.errors import InputError
from orchestrator.sandbox.cache import cache_folder, cached
from orchestrator.sandbox.container.build_context import DOCKERFILE, context_hash, full_name
from orchestrator.sandbox.container.client import ask, run_build
from orchestrator.sandbox.container.docker import LOCAL, Docker
from orchestrator.sandbox.container.privileges import HOSTNAME
from orchestrator.sandbox.container.runtime import ROOT_CAPABILITIES, Image, Launch, Mount
from orchestrator.sandbox.spec import SandboxSpec

ISOLATION = (
    *("--containall", "--no-init", "--no-eval", "--no-umask", "--no-nv", "--no-rocm", "--pwd=/"),
    *("--no-mount=home,cwd,tmp,sys,hostfs,bind-paths", f"--hostname={HOSTNAME}"),
    "--writable-tmpfs",  # so that the first process can make folders to mount on
)
# The first process gives up the first two before it runs a command.
AS_ROOT = ("--no-privs", f"--add-caps={','.join(('SYS_ADMIN', 'SETPCAP', *ROOT_CAPABILITIES))}")
AS_USER = ("--userns", "--fakeroot", "--ignore-subuid", "--ignore-fakeroot-command")
REFUSED_SYSCALLS = """
    ptrace process_vm_readv process_vm_writev pidfd_getfd kcmp add_key request_key keyctl bpf
    perf_event_open userfaultfd syslog io_uring_setup io_uring_enter io_uring_register setns unshare
    open_by_handle_at
"""
CLONE_NEWUSER, AF_VSOCK = 0x10000000, 40
JSON_OBJECT = re.compile(rb"(?m)^(\d+)\s*\|.*\|JSON\.Generic")
ONE_USER = (
    "Apptainer gives an ordinary user a container whose only user is root, so `su`, `chown` to "
    "another user and most of `apt` fail in it."
)
HOST_NETWORK = "under Apptainer, a sandbox with a network shares the host's, with its loopback."


class Apptainer:
    name = "apptainer"

    def __init__(self) -> None:
        self._is_root = os.geteuid() == 0
        self._seccomp_file = Path()

    @property
    def client_variables(self) -> dict[str, str]:
        """Others, such as a site's APPTAINER_BIND, would add mounts or reach the container."""
        kept = ("PATH", "HOME", "APPTAINER_CONFIGDIR")
        return {name: os.environ[name] for name in kept if name in os.environ}

    async def image(self, config: SandboxConfig, spec: SandboxSpec) -> Image:
        timeout_s, name = spec.build_timeout_s or config.build_timeout_s, str(config.image)
        self._seccomp_file = await _cached(_seccomp_profile(), ".json", _write_seccomp_profile)
        if not spec.build_context and is_image_path(name):
            is_folder = await asyncio.to_thread(Path(name).is_dir)
            if spec.image and is_folder:
                raise InputError(
                    f"a task's image may not be the folder `{name}`, since a data set could then "
                    "show the model any files of this machine; make a .sif file, or use "
                    "`sandbox.image`"
                )
            # Its own scripts set its variables, and may have changed those that it began with.
            image = replace(await self._inspect(Path.cwd() / name), variables={})
        else:
            image = await self._inspect(await self._converted(config, spec, timeout_s))
        user = spec.user or image.user
        if spec.is_writable and not self._is_root and not _is_root(user):
            raise InputError(
                f"the task's USER is `{user}`, but under Apptainer an ordinary user can "
                "only be root in a container; use podman"
            )
        return await self._mountable(image, timeout_s)

    def limit_options(self, launch: Launch) -> list[tuple[str, ...]]:
        return []  # a cluster's job has a cgroup, but may not make more

    def run_command(self, name: str, launch: Launch, arguments: Sequence[str]) -> list[str]:
        has_network = launch.has_host_network or launch.spec.has_network
        hosts = [Mount(Path("/etc/hosts"), "/etc/hosts")] * has_network
        return [
            *(self.name, "--quiet", "exec", *ISOLATION, *(AS_ROOT if self._is_root else AS_USER)),
            *["--net", "--network=none"] * (not has_network),
            f"--security=seccomp:{self._seccomp_file}",
            *(mount.option for mount in (*launch.mounts, *hosts)),
            *(launch.image.name, *launch.interpreter, *arguments),
        ]

    def remove_command(self, name: str) -> None:
        return None  # nothing outlasts its first process

    def saving_commands(self, name: str, image: str) -> None:
        return None

    def init_settings(self, launch: Launch) -> dict[str, Any]:
        isolation = {
            "is_writable": launch.spec.is_writable,
            "size_mb": launch.config.disk_mb,
            "scratch": [*launch.scratch_folders, "/dev/shm"],
            "writable": [mount.target for mount in launch.mounts if mount.is_writable],
            "capabilities": ROOT_CAPABILITIES * launch.spec.is_writable,
        }
        # Since then, RLIMIT_NPROC counts the processes of each user namespace separately.
        is_recent = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (5, 14)
        return {"isolation": isolation, "has_own_process_count": is_recent and not self._is_root}

    def caveats(self, launch: Launch) -> list[str]:
        is_alone = launch.spec.is_writable and not self._is_root
        return [ONE_USER] * is_alone + [HOST_NETWORK] * launch.spec.has_network

    async def _converted(self, config: SandboxConfig, spec: SandboxSpec, timeout_s: float) -> Path:
        """The cached .sif file of a build context or of an image's name."""
        name = str(config.image)
        builder = next((Docker(each) for each in ("podman", "docker") if shutil.which(each)), None)

        async def convert(file: Path) -> None:
            if not builder:
                raise InputError(
                    f"Apptainer cannot build {spec.build_context}/{DOCKERFILE}; run once where "
                    f"podman is installed and {cache_folder('apptainer')} is the same folder"
                )
            image, archive = await builder.image(config, spec), file.with_name("image.tar")
            command = [builder.name, "save", f"--output={archive}", "--", image.name]
            await run_build(command, f"save `{image.name}`", timeout_s)
            await self._build(file, f"docker-archive:{archive}", timeout_s)

        if spec.build_context:
            key = await asyncio.to_thread(context_hash, Path(spec.build_context))
            return await _cached(key, ".sif", convert)
        if builder and isinstance(found := await builder.inspect(name), Image):
            return await _cached(found.identity, ".sif", convert)
        if name.startswith(LOCAL):
            raise InputError(
                f"neither podman nor Docker has `{name}`, and a name that starts with `{LOCAL}` is "
                "in no registry; build the image, or name a .sif file"
            )
        source = name if "://" in name else f"docker://{full_name(name)}"
        return await _cached(source, ".sif", lambda file: self._build(file, source, timeout_s))

    async def _build(self, target: Path, source: str, timeout_s: float, *options: str) -> None:
        command = [self.name, "build", "--disable-cache", *options, str(target), source]
        await run_build(command, f"make an image of `{source}`", timeout_s)

    async def _inspect(self, path: Path) -> Image:
        try:
            status = await asyncio.to_thread(path.stat)
        except OSError as error:
            raise InputError(f"the image {path} cannot be read: {error.strerror}") from None
        name, identity = str(path), f"{path} {status.st_size} {status.st_mtime_ns}"
        # A .sif file that was made from an OCI image keeps its configuration.
        for number in JSON_OBJECT.findall((await ask([self.name, "sif", "list", name]))[0]):
            content, _ = await ask([self.name, "sif", "dump", number.decode(), name])
            with suppress(ValueError, TypeError, AttributeError):
                if "data" not in (config := json.loads(content)):
                    return Image.described(name, identity, config)
        return Image(name, identity)

    async def _mountable(self, image: Image, timeout_s: float) -> Image:
        """Without FUSE, an ordinary user cannot mount a .sif file, so it is unpacked once."""
        has_fuse = os.access("/dev/fuse", os.R_OK | os.W_OK)
        if self._is_root or has_fuse or await asyncio.to_thread(Path(image.name).is_dir):
            return image

        async def unpack(folder: Path) -> None:
            await self._build(folder, image.name, timeout_s, "--sandbox")

        return replace(image, name=str(await _cached(image.identity, "", unpack)))


def _is_root(user: str) -> bool:
    return set(user.split(":")) <= {"", "0", "root"}


async def _cached(key: str, suffix: str, write: Callable[[Path], Awaitable[None]]) -> Path:
    async def make(scratch: Path) -> Path:
        await write(path := scratch / f"made{suffix}")
        return path

    return await cached("apptainer", key, make, suffix)


async def _write_seccomp_profile(file: Path) -> None:
    await asyncio.to_thread(file.write_text, _seccomp_profile())


def _seccomp_profile() -> str:
    def when(name: str, operator: str, value: int, second: int = 0) -> dict[str, Any]:
        first = {"index": 0, "op": f"SCMP_CMP_{operator}", "value": value, "valueTwo": second}
        return {"names": [name], "args": [first]}

    rules = [
        {"names": REFUSED_SYSCALLS.split()},
        when("prlimit64", "NE", 0),  # the limits of the first process
        when("socket", "MASKED_EQ", 0xFFFFFFFF, AF_VSOCK),  # no network namespace isolates it
        when("clone", "MASKED_EQ", CLONE_NEWUSER, CLONE_NEWUSER),
    ]
    syscalls = [rule | {"action": "SCMP_ACT_ERRNO"} for rule in rules]
    return json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": syscalls})
