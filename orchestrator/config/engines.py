"""What the config and the plan need to know about a kind of engine."""

from pathlib import Path
from typing import ClassVar


class EngineKind:
    """A value of `topology.engine`. Engines have no table of their own, and share `[topology]`."""

    is_remote: ClassVar[bool] = False
    """Whether it is only an endpoint, so that this machine has no model and no tokenizer."""
    runs_in_driver: ClassVar[bool] = False
    """Whether it can sample from the trainer's own copy of the model, in the same process."""
    matches_trainer: ClassVar[bool] = True
    """Whether its logprobs equal the trainer's. If not, importance weights are on by default."""
    has_paged_cache: ClassVar[bool] = False
    """Whether it reserves a share of the GPU and queues what its KV cache cannot hold."""
    has_tensor_parallel: ClassVar[bool] = False
    """Whether one copy of its model can span several GPUs."""
    health_route: ClassVar[str | None] = None
    """A route under `topology.url` that shows whether its server is up. None if it takes no URL."""

    def find_program(self) -> Path | None:
        """Returns the program that it runs, if any. Raises `InputError` if it is missing."""
        return None
