"""What a task needs of its sandbox beyond the `[sandbox]` table."""

from dataclasses import dataclass, fields

from orchestrator.config.sandbox import IMAGE_KEYS, SandboxConfig
from orchestrator.errors import InputError


@dataclass(frozen=True, slots=True)
class SandboxSpec:
    """Hashable and picklable, since it names a backend in the pool and goes to Ray's nodes."""

    image: str | None = None
    """An image, or a Collimate template."""
    build_context: str | None = None
    """A folder with a Dockerfile, which is built once and cached by its content."""
    build_timeout_s: float | None = None
    """The time limit for building or pulling the image. A backend that does neither ignores it."""
    requirements: str | None = None
    """The text of a lock file. The pool fills in the config's."""
    trusts_requirements: bool = False
    """Whether their source builds may run outside the sandbox. The pool sets this."""
    workdir: str | None = None
    """Where commands start. Default: the scratch folder, or with `is_writable` the image's own."""
    folders: tuple[str, ...] = ()
    """Absolute folders that exist, are writable and are private to the sandbox."""
    is_writable: bool = False
    """Whether the image's whole root is writable, as the image's own user."""
    user: str | None = None
    """With `is_writable`, the name or number of a user in place of the image's own."""
    variables: tuple[tuple[str, str], ...] = ()
    has_network: bool = False
    memory_mb: int | None = None
    disk_mb: int | None = None
    processes: int | None = None
    cpus: float | None = None
    is_workspace: bool = False
    """Whether it is for a repository and its tests, which need more of a system than one program
    does: a loopback interface, terminals and a user's name. Any backend accepts it."""

    def applied_to(self, config: SandboxConfig) -> SandboxConfig:
        """The config with this spec's image and limits in place of its own."""
        own = {"memory_mb": self.memory_mb, "disk_mb": self.disk_mb, "processes": self.processes}
        image = {IMAGE_KEYS[config.backend]: self.image} if config.backend in IMAGE_KEYS else {}
        return config.model_copy(update={k: v for k, v in (own | image).items() if v})

    def refuse_all_but(self, backend: str, *supported: str) -> None:
        """Raises `InputError` if a field is set that the backend does not support."""
        always = (
            "memory_mb",
            "disk_mb",
            "processes",
            "is_workspace",
            "trusts_requirements",
            "build_timeout_s",
        )
        for field in fields(self):
            is_set = getattr(self, field.name) != field.default
            if is_set and field.name not in (*supported, *always):
                raise InputError(
                    f"the `{backend}` sandbox cannot give a task its `{field.name}`; "
                    'set sandbox.backend to "container"'
                )


DEFAULT_SPEC = SandboxSpec()
