"""synth-ai's services."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt

from orchestrator.config.environments.base import EnvironmentSection
from orchestrator.config.section import Section, Text, Url, VariableName, left_out


class SeededTasks(Section):
    """Tasks of a task app, which names each by a split and a seed."""

    split: Text | None = None
    """Left out: the app's default."""
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    """Exactly these. Left out: `count` seeds from `first_seed` on."""
    first_seed: NonNegativeInt = 0
    """Where the seeds start."""
    count: PositiveInt | None = None
    """Left out: as many as the run asks for."""


class SynthTaskAppConfig(EnvironmentSection):
    """A synth-ai task app, which plays and grades its own episodes."""

    kind: Literal["synth_task_app"]
    url: Url | None = None
    """Where it listens. A launch needs it."""
    api_key_env: VariableName = "ENVIRONMENT_API_KEY"
    """The environment variable that holds its key."""
    env_name: Text | None = None
    """Which of the app's environments."""
    policy_name: Text | None = None
    """Which of the app's ways to prompt the model."""
    env_config: dict[str, JsonValue] = {}
    """Passed to the app's environment."""
    policy_config: dict[str, JsonValue] = {}
    """Passed to the app's policy. Sampling is set in `[rollout]` and `[evaluation]`."""
    train: SeededTasks | None = None
    """The tasks to train on. Left out: it is only evaluated."""
    eval: SeededTasks = left_out()
    """The tasks to evaluate on."""

    @property
    def has_training_tasks(self) -> bool:
        return self.train is not None

    @property
    def usual_turns(self) -> int:
        return 1

    @property
    def held_out_count(self) -> int | None:
        return len(self.eval.seeds or ()) or self.eval.count


class SynthEnvConfig(EnvironmentSection):
    """An environment of synth-ai's hosted service."""

    kind: Literal["synth_env"]
