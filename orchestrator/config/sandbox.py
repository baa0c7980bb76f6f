from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from orchestrator.config.section import Section, Text, Url, VariableName

ModuleName = Annotated[str, Field(pattern=r"^\w+(\.\w+)*$")]
IMAGE_KEYS = {"container": "image", "collimate": "template"}
"""For the back ends that have images: the key that names one."""
NEEDS_IMAGES = "can't be honoured unless sandbox.backend is `container` or `collimate`; remove it"


class SandboxConfig(Section):
    """Where a model's code runs."""

    backend: Literal["local", "container", "collimate", "subprocess"] = "local"
    """`local` isolates with bubblewrap. `subprocess` does not isolate at all."""
    concurrency: PositiveInt | None = None
    """Sandboxes at work at once; the rest wait. Left out: one for each core, two more with
    `local`, on each node; and 24 with `collimate`."""
    memory_mb: Annotated[int, Field(ge=64, le=2**30)] = 1024
    """For one sandbox."""
    processes: Annotated[int, Field(ge=8, le=2**20)] = 64
    """Processes and threads in one sandbox."""
    disk_mb: Annotated[int, Field(ge=1, le=2**30)] = 64
    """The size of the scratch folder, and of any one file."""
    preload: list[ModuleName] = []
    """For `local`: modules to import once, ahead of every sandbox, such as `numpy`."""
    image: Text | None = None
    """For `container`: the image, which must be on this machine and have `sh` and Python."""
    runtime: Literal["podman", "docker"] | None = None
    """For `container`. Left out: podman if it is installed, and else docker."""
    urls: list[Url] = []
    """For `collimate`: its daemons, or its gateway."""
    gateway: bool = False
    """For `collimate`: whether `urls` names the gateway."""
    template: Text | None = None
    """For `collimate`: the template that sandboxes start from."""
    api_key_env: VariableName | None = None
    """For `collimate`: the environment variable that holds the gateway's key."""
    python: Text = "python3"
    """For `container` and `collimate`: the interpreter there, 3.10 or later."""
