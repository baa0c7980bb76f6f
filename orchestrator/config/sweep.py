"""Many runs from one file."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from orchestrator.config.section import Section, Text, left_out, lone_table_as_list

MAX_TRIALS = 10_000

Metric = Literal[
    "mean_reward", "improvement", "pass_at_k", "mean_tokens", "truncated_rate", "validation_loss"
]
LOWER_IS_BETTER = ("mean_tokens", "truncated_rate", "validation_loss")

Axes = dict[str, Any]
"""From a key to its values. Not typed further, since TOML nests a key that has dots."""


class Objective(Section):
    """What the settings are ranked by, at the end of each trial."""

    set: Text | None = None
    """An evaluation set. Left out: the first."""
    metric: Metric = "mean_reward"
    """`improvement` is the gain over the first evaluation, and `pass_at_k` is for all samples."""
    direction: Literal["maximize", "minimize"] | None = None
    """Left out: tokens, truncation and loss are minimised, and the others maximised."""
    confirm: bool = True
    """Measure the winner again on the held-out tasks past `evaluation.instances`, if any."""

    @property
    def can_confirm(self) -> bool:
        return self.confirm and self.metric not in ("improvement", "validation_loss")

    @property
    def sign(self) -> int:
        if self.direction:
            return 1 if self.direction == "maximize" else -1
        return -1 if self.metric in LOWER_IS_BETTER else 1


class Search(Section):
    """Settings that are proposed one by one, in place of a grid. It needs the `sweep` extra."""

    method: Literal["tpe", "random"] = "tpe"
    """`tpe` learns from the trials so far."""
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] = 20
    """How many settings are proposed. Each is run with every seed."""
    random_trials: PositiveInt = 5
    """How many that `tpe` draws at random before it learns."""
    seed: NonNegativeInt = 0
    """Of the proposals."""
    ranges: Axes = {}
    """For each key a list of choices, or `{ low, high }` with `log = true` if wanted."""


class EarlyStopping(Section):
    """Stops a trial that is worse than the median of the others at the same step. It needs
    `evaluation.every`."""

    after_steps: NonNegativeInt = 0
    """No trial is stopped sooner."""
    min_trials: PositiveInt = 3
    """How many others must have reached that step."""


class SweepConfig(Section):
    """Makes the file one for `rlrun sweep`. A key is written as for `--set`."""

    grid: Axes = {}
    """For each key a list of values. Every combination is tried."""
    zip: Annotated[list[Axes], BeforeValidator(lone_table_as_list)] = []
    """Like `grid`, but the keys of one table take their values in step."""
    exclude: Annotated[list[Axes], BeforeValidator(lone_table_as_list)] = []
    """A combination that has all the values of one of these is left out."""
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] | None = None
    """Each setting is run with each. Left out: the config's `seed`."""
    search: Search | None = None
    objective: Objective = left_out()
    early_stopping: EarlyStopping | None = None
    parallel: PositiveInt | None = None
    """The most trials at once. Left out: as many as the GPUs, or the cores and memory, allow."""
