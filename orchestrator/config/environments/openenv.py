from typing import Annotated, Literal

from pydantic import AfterValidator, Field, JsonValue, PositiveInt

from orchestrator.config.environments.python import HELD_OUT_SEEDS, TRAINING_SEEDS
from orchestrator.config.environments.remote import RemoteConfig
from orchestrator.config.section import Text

FIRST_HELD_OUT_SEED = 1_000_000


def _without_seed(arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if "seed" in arguments:
        raise ValueError("has a `seed`, which would make all tasks one; remove it")
    return arguments


ResetArguments = Annotated[dict[str, JsonValue], AfterValidator(_without_seed)]


class OpenEnvConfig(RemoteConfig):
    """An OpenEnv server. Its tasks are seeds."""

    kind: Literal["openenv"]
    max_episodes: PositiveInt | None = None
    """Episodes open at once. Left out: as many as the server takes, up to `connections`."""
    seeds: Annotated[int, Field(ge=1, le=FIRST_HELD_OUT_SEED)] = TRAINING_SEEDS
    """How many seeds to train on, from 0 on."""
    held_out: Annotated[int, Field(ge=1, le=FIRST_HELD_OUT_SEED)] = HELD_OUT_SEEDS
    """How many seeds to evaluate on, from 1,000,000 on."""
    reset: ResetArguments = {}
    """Arguments of each reset, besides the seed."""
    eval_reset: ResetArguments = {}
    """Changes to `reset` for the held-out seeds, such as another split."""
    system: Text | None = None
    """Jinja over the first observation, for a system message."""
    prompt: Text | None = None
    """Jinja over the first observation. Left out: as `observation`."""
    observation: Text | None = None
    """Jinja over an observation's fields. Left out: their JSON, or a lone field's text."""
    actions: Literal["text", "tools"] | None = None
    """How the model acts. Left out: by text if an action needs one field, and else by tools."""
    text_field: Text | None = None
    """The action's field that takes the reply. Left out: the one that it needs."""
    fixed_action: dict[str, JsonValue] = {}
    """Fields that every action has, and the model doesn't choose."""
    rejections: list[Text] = []
    """A server's error with one of these phrases is an invalid move, and not a fault."""

    @property
    def held_out_count(self) -> int | None:
        return self.held_out
