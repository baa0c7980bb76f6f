"""The environments whose prompts and graders are in the config."""

from typing import Annotated, Literal

from pydantic import Field

from orchestrator.config.environment import PromptedConfig, RowsConfig
from orchestrator.config.graders import Graders
from orchestrator.config.section import Text


class DatasetConfig(PromptedConfig, RowsConfig):
    """Your own rows. Each is asked once, unless there are tools."""

    kind: Literal["dataset"]
    prompt: Text | None = None
    """Jinja over the row. Left out: the row's `messages` or `prompt`."""
    system: Text | None = None
    """Jinja over the row, for a system message."""
    graders: Graders
    """The reward is their weighted sum."""


class ArithmeticConfig(PromptedConfig):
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


class CodingConfig(PromptedConfig):
    """Generated Python functions of one line, in rows that the code graders read as they are."""

    kind: Literal["coding"]
    prompt: Text = "Complete this Python function.\n\n```python\n{{ prompt }}```"
    """Jinja over the row, for the user's message."""
    system: Text | None = None
    """Jinja over the row, for a system message."""
    graders: Graders = Field(default=[{"kind": "unit_tests"}], validate_default=True)
    """The reward is their weighted sum."""


GeneratedConfig = ArithmeticConfig | CodingConfig
