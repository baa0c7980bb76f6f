"""A podman or docker container for each sandbox."""

import asyncio
import resource
import shutil
import uuid
from asyncio.subprocess import PIPE
from collections.abc import Iterator
from pathlib import Path

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.processes.cleanup import clean_up
from orchestrator.sandbox import container_init
from orchestrator.sandbox.container_client import fault_of, spawn
from orchestrator.sandbox.container_session import ContainerSandbox
from orchestrator.sandbox.environment import command_environment
from orchestrator.sandbox.protocol import MAX_OUTPUT_BYTES, SandboxError

RUNTIMES = ("podman", "docker")
SCRATCH = "/scratch"
START_DEADLINE_S = 60.0
LARGEST_ULIMIT = 2**15  # podman lowers its own limit on processes to pid_max, which may be this
ISOLATION = (
    *("--network=none", "--read-only", "--user=65534:65534", "--cap-drop=ALL"),
    *("--security-opt=no-new-privileges", "--init=false", "--no-healthcheck"),
    "--log-driver=none",  # or all output would also go to the host's disk
)
PODMAN_ISOLATION = ("--read-only-tmpfs=false", "--http-proxy=false", "--image-volume=ignore")
CAVEATS = {
    "memory": "{} has no memory cgroup here, so `memory_mb` limits each process but not their sum.",
    "processes": "{} has no pids cgroup here, so `processes` is not enforced.",
}


class ContainerBackend:
    def __init__(self, config: SandboxConfig) -> None:
        self._config = config
        installed = next((each for each in RUNTIMES if shutil.which(each)), RUNTIMES[0])
        self._runtime: str = config.runtime or installed
        self._source = Path(container_init.__file__).read_text(encoding="utf-8")
        self._limits: list[str] = []
        self._open: set[ContainerSandbox] = set()
        self.caveats: list[str] = []

    async def start(self) -> None:
        config, runtime = self._config, self._runtime
        await self._check_image()
        memory = [f"--memory={config.memory_mb}m", f"--memory-swap={config.memory_mb}m"]
        processes = [f"--pids-limit={config.processes}"]
        # Without a controller, some runtimes ignore its limit and others refuse to start.
        for limits in (memory + processes, processes, memory, []):
            self._limits = limits
            try:
                sandbox = await self.open()
                break
            except SandboxError as error:
                if not limits:
                    raise InputError(
                        f"{runtime} can't run `{config.image}`, which needs `sh` and, as "
                        f"`sandbox.python`, Python 3.10 or later with ctypes: {error}"
                    ) from None
        await sandbox.close()
        missing = [limit for limit, holds in sandbox.enforced.items() if not holds]
        self.caveats = [CAVEATS[limit].format(runtime) for limit in missing]

    async def open(self) -> ContainerSandbox:
        name = f"rlrun-{uuid.uuid4().hex}"
        client = await spawn(self._run_command(name), PIPE)
        removal = [self._runtime, "rm", "--force", "--volumes", name]
        sandbox = ContainerSandbox(client, self._config.python, removal, self._open.discard)
        self._open.add(sandbox)
        try:
            await sandbox.await_start(START_DEADLINE_S)
        except BaseException:
            await clean_up(sandbox.close(), "a sandbox")
            raise
        return sandbox

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._open))

    async def _check_image(self) -> None:
        image, runtime = self._config.image, self._runtime
        if not shutil.which(runtime):
            wanted = self._config.runtime or " or ".join(RUNTIMES)
            raise InputError(f"the `container` sandbox needs {wanted}; install it, or use `local`")
        if not image:
            raise InputError("the `container` sandbox needs an image; set `sandbox.image`")
        if fault := await fault_of([runtime, "image", "inspect", "--", image]):
            if broken := await fault_of([runtime, "info"]):
                raise InputError(f"{runtime} does not work; `{runtime} info` says: {broken}")
            raise InputError(
                f"{runtime} has no image `{image}`, and rlrun pulls none; get it with "
                f"`{runtime} pull {image}` ({fault})"
            )

    def _run_command(self, name: str) -> list[str]:
        config = self._config
        sizes = config.memory_mb * 2**20, config.processes, config.disk_mb * 2**20, MAX_OUTPUT_BYTES
        return [
            *(self._runtime, "run", "--rm", "--interactive", "--pull=never", f"--name={name}"),
            *ISOLATION,
            *(PODMAN_ISOLATION if self._runtime == "podman" else ()),
            *self._limits,
            *_modest_ulimits(),
            f"--tmpfs={SCRATCH}:rw,exec,nosuid,nodev,mode=1777,size={config.disk_mb}m",
            f"--shm-size={config.disk_mb}m",
            f"--workdir={SCRATCH}",
            *(f"--env={key}={value}" for key, value in command_environment(SCRATCH).items()),
            *(f"--entrypoint={config.python}", "--", str(config.image)),
            *("-I", "-S", "-X", "utf8", "-c", self._source, *map(str, sizes)),
        ]


def _modest_ulimits() -> Iterator[str]:
    """Podman asks for more by default, and fails where even root may not raise a limit."""
    for name, kind in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
        most = resource.getrlimit(kind)[1]
        yield f"--ulimit={name}={most if 0 < most < LARGEST_ULIMIT else LARGEST_ULIMIT}"
