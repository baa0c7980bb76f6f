"""What the backend asks of a container runtime."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.sandbox.spec import SandboxSpec

SCRATCH = "/scratch"
NOBODY = "65534:65534"
# Installing packages, `chown` and `su` need these, and the first process needs the last in order
# to end what `su` starts.
ROOT_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "SETGID", "SETUID", "KILL")


@dataclass(frozen=True, slots=True)
class Image:
    name: str
    """What the runtime calls it."""
    identity: str
    """Changes when its content does."""
    user: str = ""
    workdir: str = ""
    variables: Mapping[str, str] = field(default_factory=dict)
    volumes: tuple[str, ...] = ()

    @classmethod
    def described(cls, name: str, identity: str, config: Mapping[str, Any]) -> Self:
        """`config` is the table of that name in an OCI image's configuration."""
        pairs = (each.partition("=") for each in config.get("Env") or ())
        return cls(
            name,
            identity,
            user=config.get("User") or "",
            workdir=config.get("WorkingDir") or "",
            variables={key: value for key, _, value in pairs if key},
            volumes=tuple(config.get("Volumes") or ()),
        )


@dataclass(frozen=True, slots=True)
class Mount:
    source: Path
    target: str
    is_writable: bool = False

    @property
    def option(self) -> str:
        """Every runtime reads this as CSV."""
        text = io.StringIO()
        cells = ["type=bind", f"source={self.source}", f"destination={self.target}"]
        csv.writer(text, lineterminator="").writerow(cells + ["readonly"] * (not self.is_writable))
        return f"--mount={text.getvalue()}"


@dataclass(frozen=True, slots=True)
class Launch:
    """Everything from which a container is started."""

    config: SandboxConfig
    spec: SandboxSpec
    image: Image
    interpreter: tuple[str, ...]
    """The command for the Python of the first process."""
    mounts: tuple[Mount, ...] = ()
    limits: tuple[str, ...] = ()
    """Those of the runtime's `limit_options` that it accepts here."""
    has_host_network: bool = False
    """Only for installing packages, never for a model's commands."""

    @property
    def scratch_folders(self) -> list[str]:
        """The only writable folders of a read-only root, parents first."""
        folders = {SCRATCH, *self.spec.folders, *["/tmp"] * self.spec.is_workspace}
        return [] if self.spec.is_writable else sorted(folders)


class Runtime(Protocol):
    name: str

    @property
    def client_variables(self) -> Mapping[str, str] | None:
        """The environment of `run_command`, or None for rlrun's own."""

    async def image(self, config: SandboxConfig, spec: SandboxSpec) -> Image:
        """Builds or pulls it if it is missing. Raises `InputError`."""

    def limit_options(self, launch: Launch) -> list[tuple[str, ...]]:
        """The options for each limit that needs a cgroup."""

    def run_command(self, name: str, launch: Launch, arguments: Sequence[str]) -> list[str]:
        """Runs the launch's interpreter, with these arguments, as process 1 of a container."""

    def remove_command(self, name: str) -> list[str] | None:
        """Removes a container whose client has failed to."""

    def saving_commands(self, name: str, image: str) -> tuple[list[str], list[str]] | None:
        """The commands that save a container's files as an image and remove that, if it has any."""

    def init_settings(self, launch: Launch) -> dict[str, Any]:
        """The settings of the first process that depend on the runtime."""

    def caveats(self, launch: Launch) -> list[str]: ...
