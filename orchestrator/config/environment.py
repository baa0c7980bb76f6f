from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from orchestrator.config.data import DataSource
from orchestrator.config.graders import Graders
from orchestrator.config.section import (
    Name,
    Section,
    Text,
    Url,
    VariableName,
    left_out,
    lone_table_as_list,
)


class EnvironmentSection(Section):
    kind: str
    name: Name | None = None
    """Names its evaluation set. Left out: the kind."""
    weight: PositiveFloat = 1.0
    """Its share of the training prompts, among several environments."""

    @property
    def label(self) -> str:
        return self.name or self.kind

    @property
    def has_tasks(self) -> bool:
        return True

    @property
    def has_training_tasks(self) -> bool:
        return True


class DatasetConfig(EnvironmentSection):
    """Your own rows, each asked once."""

    kind: Literal["dataset"]
    train: DataSource | None = None
    """The rows to train on. `rlrun eval` and `rlrun grade` don't need them."""
    eval: DataSource | None = None
    """The rows to evaluate on. Left out: rows held out of `train`."""
    held_out: PositiveInt | None = None
    """How many prompts to hold out, up to half. Left out: `evaluation.instances`, or a tenth."""
    prompt: Text | None = None
    """Jinja over the row. Left out: the row's `messages` or `prompt`."""
    system: Text | None = None
    """Jinja over the row, for a system message."""
    graders: Graders
    """The reward is their weighted sum."""

    @property
    def has_tasks(self) -> bool:
        return bool(self.train or self.eval)

    @property
    def has_training_tasks(self) -> bool:
        return bool(self.train)


class ArithmeticConfig(EnvironmentSection):
    """Generated word problems, with the columns `question` and `answer`."""

    kind: Literal["arithmetic"]
    operations: Annotated[list[Literal["add", "subtract", "multiply"]], Field(min_length=1)] = [
        "add",
        "subtract",
    ]
    """Each problem has one of these."""
    max_operand: Annotated[int, Field(ge=5, le=10**9)] = 50
    """The largest number in a problem."""
    prompt: Text = "{{ question }}"
    """Jinja over the row, for the user's message."""
    system: Text | None = None
    """Jinja over the row, for a system message."""
    graders: Graders = Field(default=[{"kind": "math"}], validate_default=True)
    """The reward is their weighted sum."""


class CodingConfig(EnvironmentSection):
    """Generated Python functions of one line, in rows that the code graders read as they are."""

    kind: Literal["coding"]
    prompt: Text = "Complete this Python function.\n\n```python\n{{ prompt }}```"
    """Jinja over the row, for the user's message."""
    system: Text | None = None
    """Jinja over the row, for a system message."""
    graders: Graders = Field(default=[{"kind": "unit_tests"}], validate_default=True)
    """The reward is their weighted sum."""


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


GeneratedConfig = ArithmeticConfig | CodingConfig
PromptedConfig = DatasetConfig | GeneratedConfig
"""The environments whose prompts and graders are in the config."""
EnvironmentConfig = Annotated[PromptedConfig | SynthTaskAppConfig, Field(discriminator="kind")]


Environments = Annotated[
    list[EnvironmentConfig],
    BeforeValidator(lone_table_as_list),
]
