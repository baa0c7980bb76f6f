"""An image's Python, for which requirements are installed."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.runtime.concurrency import clean_up
from orchestrator.sandbox.base import Sandbox, SandboxError, last_line
from orchestrator.sandbox.container.runtime import Launch, Mount
from orchestrator.sandbox.requirements.build import BUILD_DEADLINE_S
from orchestrator.sandbox.spec import SandboxSpec

VERSION_CHECK = "import sys; sys.exit(sys.version_info < (3, 10) and 'it is older than 3.10')"
CHECK_DEADLINE_S = 60.0
NO_LIMITS = {"memory_mb": 2**24, "disk_mb": 2**20, "processes": 2**15}
"""The `[sandbox]` table's limits are for the model's code, and too tight for a compiler."""


async def python_problem(sandbox: Sandbox, python: str) -> str | None:
    """Why that interpreter cannot run rlrun's code, if it cannot."""
    check = await sandbox.exec([python, "-S", "-c", VERSION_CHECK], CHECK_DEADLINE_S)
    return (last_line(check.stderr) or f"exit code {check.exit_code}") if check.exit_code else None


@dataclass(frozen=True, slots=True)
class ImagePython:
    launch: Launch
    open_container: Callable[[Launch], Awaitable[Sandbox]]

    @property
    def identity(self) -> str:
        return f"{self.launch.image.identity} {self.launch.config.python}"

    @property
    def is_trusted(self) -> bool:
        spec = self.launch.spec
        return self.launch.config.trust_row_requirements or not (spec.image or spec.build_context)

    async def run(
        self,
        arguments: Sequence[str],
        writable: Path,
        readable: Sequence[Path],
        variables: Mapping[str, str],
    ) -> tuple[int, bytes]:
        mounts = (Mount(path, str(path)) for path in _outermost(readable))
        launch = replace(
            self.launch,
            config=self.launch.config.model_copy(update=NO_LIMITS),
            spec=SandboxSpec(is_writable=True, workdir="/", variables=tuple(variables.items())),
            mounts=(*self.launch.mounts, *mounts, Mount(writable, str(writable), is_writable=True)),
            has_host_network=True,
        )
        try:
            sandbox = await self.open_container(launch)
            try:
                if problem := await python_problem(sandbox, launch.config.python):
                    raise InputError(
                        f"the image needs, as `sandbox.python`, Python 3.10 or later: {problem}"
                    )
                result = await sandbox.exec([launch.config.python, *arguments], BUILD_DEADLINE_S)
            finally:
                await clean_up(sandbox.close(), "a sandbox")
        except SandboxError as error:
            raise InputError(f"pip's container failed: {error}") from None
        return result.exit_code, result.stdout + result.stderr


def _outermost(paths: Sequence[Path]) -> Iterator[Path]:
    """Nothing can be mounted on a link inside a read-only mount, so its target is mounted too."""
    every = {each for path in paths if path.exists() for each in (path, path.resolve())}
    return (path for path in sorted(every) if every.isdisjoint(path.parents))
