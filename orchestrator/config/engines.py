"""What the config and the plan need to know about a kind of engine."""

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


class BuiltinEngineKind(EngineKind):
    runs_in_driver = True


class VllmEngineKind(EngineKind):
    matches_trainer = False
    has_paged_cache = True
    has_tensor_parallel = True


class OpenAIEngineKind(EngineKind):
    is_remote = True
