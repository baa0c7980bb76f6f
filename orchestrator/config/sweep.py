"""Many runs from one file."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from orchestrator.config.section import Section, Text, empty_table, lone_table_as_list

MAX_TRIALS = 10_000

LOWER_IS_BETTER = ("mean_tokens", "truncated_rate", "validation_loss")
METRICS = ("mean_reward", "improvement", "pass_at_k", *LOWER_IS_BETTER)

Axes = dict[str, Any]
"""From a key to its values. Not typed further, since TOML nests a key that has dots."""


class Objective(Section):
    """What the settings are ranked by, at the end of each trial."""

    set: Text | None = None
    """An evaluation set. Left out: the first."""
    metric: Text = "mean_reward"
    """`mean_reward`, `improvement` (the gain over the first evaluation), `pass_at_k` (for all
    samples), `mean_tokens`, `truncated_rate`, `validation_loss`, or a grader's name."""
    direction: Literal["maximize", "minimize"] | None = None
    """Left out: tokens, truncation, loss and a grader with a negative weight are minimised, and
    the others maximised."""
    confirm: bool = True
    """Measure the winner again on the held-out tasks past `evaluation.instances`, if any."""

    @property
    def grader(self) -> str | None:
        return None if self.metric in METRICS else self.metric

    def directed(self, weights: Iterable[Mapping[str, float]]) -> Self:
        """With the direction that its grader's weight implies in these runs, unless it has one."""
        is_penalty = self.grader and any(each.get(self.metric, 1) < 0 for each in weights)
        direction = self.direction or ("minimize" if is_penalty else None)
        return self.model_copy(update={"direction": direction})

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
    objective: Objective = empty_table()
    early_stopping: EarlyStopping | None = None
    parallel: PositiveInt | None = None
    """The most trials at once. Left out: as many as the GPUs, or the cores and memory, allow."""
