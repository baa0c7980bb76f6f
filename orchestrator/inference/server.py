"""What an engine must provide to run as inference servers: a command and a client.

To add one, subclass `ServerKind`, write a `ServerClient` for its HTTP API, and list the kind in
`config/registry.py`. Starting, routing, watching and replacing the servers is the same for all.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from orchestrator.config.kind import EngineKind
from orchestrator.config.settings import Settings
from orchestrator.errors import RunError
from orchestrator.records import ModelInput

if TYPE_CHECKING:
    from orchestrator.inference.engine import Sample, SamplingParams
    from orchestrator.models.vision.processor import Processor


@dataclass(frozen=True)
class ServerSettings:
    """What the run has decided for one server that it starts."""

    model: str
    """A hub id or a folder. If the run trains an adapter, this is the base model."""
    revision: str | None
    host: str
    port: int
    key: str = field(repr=False)
    context_length: int | None
    """The longest episode. None if the config has no limit, and it is to take all that it can."""
    gpu_count: int
    shares_gpus: bool = False
    """Whether it shares its GPUs with the trainer. Only then is it put to sleep."""
    memory_share: float | None = None
    """The fraction of a shared GPU's memory that the plan leaves to the server."""
    adapter_rank: int | None = None
    """The rank of an adapter that it will be given, which may differ from `model.lora`'s."""
    processor: "Processor | None" = None
    """That of a model that sees. The server must prepare images as it does."""


class ServerCommand(NamedTuple):
    command: list[str]
    variables: dict[str, str]
    """Environment variables. Secrets go here, since anyone may read a command line."""


@dataclass(frozen=True)
class ClientOptions:
    connections: int
    stall_timeout_s: float
    """How long a server may have work without showing progress."""
    version: int = 0
    """The version of the weights that the server starts with."""
    probe_folder: Path | None = None
    """Where the client may write files to test the server with. None if it need not be tested."""
    processor: "Processor | None" = None
    """That of a model that sees."""


class ServerGoneError(RunError):
    """The server has died or hangs. A new one may well answer the same request."""


class ServerClient(Protocol):
    """The client of one server. A call raises `ServerGoneError` if the server is lost."""

    url: str
    name: str
    """The name of the model that the server says it serves."""
    max_model_len: int
    """The most tokens that it takes in a prompt and its reply."""
    has_known_weights: bool
    """False if an update has failed, or another run may have replaced the weights."""

    async def is_alive(self) -> bool:
        """Whether the server answers a health check. It may still be asleep."""

    async def start(self) -> None:
        """Reads the state of a server that is alive, and wakes it if it is asleep."""

    async def check_logprobs(self) -> None:
        """Raises `RunError` unless the server's logprobs are from after the temperature."""

    async def sample(
        self,
        prompt: ModelInput,
        params: "SamplingParams",
        *,
        hints: Mapping[str, Any] | None = None,
    ) -> "Sample":
        """`hints` name the episode and the lockstep batch. A client may ignore them."""

    async def update_weights(self, weights: Path, version: int) -> None:
        """Loads a model or an adapter, without waiting for the replies under way. A sleeping server
        may put that off until it wakes."""

    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...

    async def token_counts(self, timeout_s: float) -> object:
        """Returns a value that changes while the server computes tokens. Raises `HttpError`."""

    async def has_shut_down(self, timeout_s: float) -> bool:
        """Whether the server has stopped serving. One that is merely slow to answer has not."""

    async def unload_adapters(self) -> None:
        """Removes this run's adapters from a server that will outlive the run."""

    async def close(self) -> None:
        """Closes the connections, and leaves the server running."""


class ServerKind(EngineKind, ABC):
    """A kind of engine that a run can start as servers, and send its weights to."""

    accepts_hints: ClassVar[bool] = False
    """Whether its servers keep an episode's KV cache, and reassemble lockstep batches."""
    adapts_fused_experts: ClassVar[bool] = True
    """Whether its servers take an adapter on the 3D weights of a mixture of experts."""

    @abstractmethod
    def command(self, settings: Settings, server: ServerSettings) -> ServerCommand:
        """Returns the command that starts one server."""

    @abstractmethod
    def client(self, url: str, key: str, options: ClientOptions, is_direct: bool) -> ServerClient:
        """`is_direct` bypasses any HTTP proxy, and is set for a server that the run started."""

    def can_sleep(self, on_gpus: bool) -> bool:
        """Whether a server can release its memory to a trainer on the same devices."""
        return True

    def can_reload_tied_head(self, on_gpus: bool) -> bool:
        """Whether a server can take new full weights for a head that is tied to the embeddings."""
        return True
