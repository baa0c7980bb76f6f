"""The `[sandbox]` table."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from orchestrator.config.section import (
    FilePath,
    Section,
    Text,
    VariableName,
    http_url,
    resolve_path,
)
from orchestrator.config.traits import Trait

ModuleName = Annotated[str, Field(pattern=r"^\w+(\.\w+)*$")]
IMAGE_KEYS = {"container": "image", "prime": "image", "collimate": "template"}
"""The key that names the image, for each backend that has images."""
NEEDS_IMAGES = (
    "needs sandbox.backend to be `container`, `prime` or `collimate`; set that, or remove it"
)
PRIME_KEY_VARIABLE = "PRIME_API_KEY"


def _url_or_socket(value: str) -> str:
    if not value.startswith("unix:"):
        return http_url(value)
    if not value.startswith("unix:///") or value.endswith("/") or "\0" in value:
        raise ValueError("must hold a socket's full path; write it like unix:///run/serve.sock")
    return value


def is_image_path(image: str) -> bool:
    """Whether it names a file or a folder, and not an image in a registry."""
    return image.startswith(("/", ".", "~")) or (image.endswith(".sif") and ":" not in image)


def _image(value: object) -> object:
    return resolve_path(value, value) if isinstance(value, str) and is_image_path(value) else value


class SandboxConfig(Section):
    """The sandboxes in which the model's code runs."""

    backend: Literal["local", "container", "prime", "collimate", "subprocess"] = "local"
    """`local` isolates code with bubblewrap or Landlock, `container` with podman, Docker or
    Apptainer, and `prime` and `collimate` on those services. `subprocess` does not isolate it."""
    concurrency: PositiveInt | None = None
    """How many sandboxes run at once; the rest wait. Default: on each node, one per core, plus two
    with `local`. With `prime` and `collimate`, 24."""
    memory_mb: Annotated[int, Field(ge=64, le=2**30)] = 1024
    """The memory limit for one sandbox."""
    processes: Annotated[int, Field(ge=8, le=2**20)] = 64
    """The limit on processes and threads in one sandbox."""
    disk_mb: Annotated[int, Field(ge=1, le=2**30)] = 64
    """The size limit for the scratch folder, and for any one file."""
    requirements: FilePath | None = None
    """A requirements file or a `pylock.toml`. Its packages are installed once, outside the sandbox,
    into an environment that becomes the sandbox's Python."""
    trust_row_requirements: bool = False
    """Whether the `requirements` of a row may build packages from source, which runs their code on
    this machine, and may use environment variables. Also whether a task's own image is given pip's
    passwords while requirements are installed in it."""
    preload: list[ModuleName] = []
    """For `local`: modules, such as `numpy`, that are imported once so that every sandbox starts
    with them."""
    image: Annotated[Text, BeforeValidator(_image)] | None = None
    """For `container`: the image, which is pulled if it is missing. With Apptainer it may also be a
    `.sif` file, or a folder such as `./root`. For `prime`: the image, by default
    `python:3.12-slim`. For `collimate`: an image that the gateway bakes into a template."""
    build_timeout_s: Annotated[float, Field(gt=0, le=10**6)] = 3600.0
    """The time limit for building, pulling or baking one image. With `container`, a task may set
    its own."""
    runtime: Literal["podman", "docker", "apptainer"] | None = None
    """For `container`. Default: podman if it is installed, and otherwise docker."""
    urls: list[Annotated[str, AfterValidator(_url_or_socket)]] = []
    """For `collimate`: the URLs of its daemons, or of its gateway. `unix:///PATH` is a socket."""
    gateway: bool = False
    """For `collimate`: whether `urls` names the gateway."""
    template: Text | None = None
    """For `collimate`: the template that sandboxes start from."""
    api_key_env: VariableName | None = None
    """The environment variable that holds the key of Collimate's gateway, or of Prime. Default for
    `prime`: `PRIME_API_KEY`."""
    lifetime_minutes: Annotated[PositiveInt, Trait.OPERATIONAL] = 120
    """For `prime`: when the service ends a sandbox, even if rlrun was killed. It must be longer
    than any episode."""
    python: Text = "python3"
    """For `container`, `prime` and `collimate`: the Python inside the sandbox, 3.10 or later."""
