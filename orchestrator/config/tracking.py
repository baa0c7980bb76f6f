"""The `[tracking]` table."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from orchestrator.config.section import Deferred, Section, Text, VariableName


class WandbConfig(Section):
    """Logs the run to Weights & Biases. It needs the `wandb` extra."""

    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]+$", max_length=128)] = "rlrun"
    """The project to log to."""
    entity: Text | None = None
    """The team or user to log as. Default: the API key's default entity."""
    group: Text | None = None
    """The group of runs within the project."""
    mode: Literal["online", "offline"] | None = None
    """`offline` only writes to the run folder. Default: `WANDB_MODE`, or else `online`."""
    api_key_env: VariableName = "WANDB_API_KEY"
    """The environment variable that holds the API key. Offline mode needs none."""
    rollouts: Annotated[int, Field(ge=0, le=100)] = 8
    """The rows of each table of sample rollouts. With 0, no prompt or reply is sent."""
    rollouts_every: PositiveInt = 10
    """The steps between two tables of training rollouts. A stage's first step and every evaluation
    get one too."""


class TrackingConfig(Section):
    """Experiment trackers that get a copy of the metrics and evaluations. A stage cannot override
    this table."""

    tensorboard: bool = False
    """Writes `tensorboard/` in the run folder. It needs the `tensorboard` extra."""
    wandb: Deferred[WandbConfig] | None = None
    timeout_s: Annotated[float, Field(gt=0, le=86400)] = 60.0
    """A tracker that takes longer than this to start, to log a step or to finish is dropped."""
