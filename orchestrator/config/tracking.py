from typing import Annotated, Literal

from pydantic import Field

from orchestrator.config.section import Section, Text, VariableName


class WandbConfig(Section):
    """A run in Weights & Biases. Needs the `wandb` extra."""

    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]+$", max_length=128)] = "rlrun"
    """The project to log to."""
    entity: Text | None = None
    """The team or user. Left out: the key's default."""
    group: Text | None = None
    """Groups runs in the project."""
    mode: Literal["online", "offline"] | None = None
    """`offline` only writes to the run folder. Left out: `WANDB_MODE`, or else `online`."""
    api_key_env: VariableName = "WANDB_API_KEY"
    """The environment variable that holds the key. Offline, none is needed."""


class TrackingConfig(Section):
    """Where else the metrics and evaluations go. It belongs to the run, not to a stage."""

    tensorboard: bool = False
    """Writes `tensorboard/` in the run folder. Needs the `tensorboard` extra."""
    wandb: WandbConfig | None = None
    timeout_s: Annotated[float, Field(gt=0, le=86400)] = 60.0
    """A tracker that takes longer to start, to take a step or to finish is given up."""
