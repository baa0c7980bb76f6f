"""The `[sweep]` table, which turns one config into many runs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from orchestrator.config.figures import VALIDATION, Figure, validation_name
from orchestrator.config.section import Section, Text, empty_table, lone_table_as_list
from orchestrator.records import grader_of

MAX_TRIALS = 10_000

LOWER_IS_BETTER = ("mean_tokens", "truncated_rate", "validation_loss")
METRICS = ("mean_reward", "improvement", "pass_at_k", *LOWER_IS_BETTER)

Axes = dict[str, Any]
"""Maps a key to its values. It is not typed further, since TOML turns a dotted key into nested
tables."""


class Objective(Section):
    """The metric by which settings are ranked, measured at the end of each trial."""

    set: Text | None = None
    """The evaluation set, or `STAGE/validation` for a stage's held-out rows. Default: the first
    set."""
    metric: Text = "mean_reward"
    """`mean_reward`, `improvement` (the gain over the first evaluation), `pass_at_k` (with k the
    number of samples), `mean_tokens`, `truncated_rate`, `validation_loss`, a grader's name, or a
    figure of a stage's held-out rows, such as `accuracy`. Without evaluation sets, the default is
    the figure that the last training stage is judged by."""
    direction: Literal["maximize", "minimize"] | None = None
    """Default: tokens, truncation, loss and a grader with a negative weight are minimized, and
    anything else is maximized."""
    confirm: bool = True
    """Evaluates the winner again on the held-out tasks beyond `evaluation.instances`, if there are
    any."""

    @property
    def grader(self) -> str | None:
        return None if self.metric in METRICS or self.stage else self.metric

    @property
    def stage(self) -> str | None:
        """The stage on whose held-out rows it is a figure, if it is one."""
        name = self.set or ""
        return name.removesuffix(VALIDATION) if name.endswith(VALIDATION) else None

    def resolved(
        self, figures: Mapping[str, Sequence[Figure]], has_sets: bool, graders: Collection[str]
    ) -> Self:
        """A copy that names its stage and its direction, if it means a figure. `figures` has those
        of each training stage, in order. A grader's name wins over a figure's."""
        is_default, stages = self.metric == "mean_reward", list(figures)[::-1]
        if self.set:
            stages = [name for name in stages if name == self.stage]
        elif is_default:
            stages = [] if has_sets else stages[:1]
        elif grader_of(self.metric) in graders:
            return self
        for name, figure in [(each, own) for each in stages for own in figures[each]]:
            if figure.is_goal if is_default else figure.key == self.metric:
                direction = self.direction or ("minimize" if figure.sign < 0 else "maximize")
                own = {"set": validation_name(name), "metric": figure.key, "direction": direction}
                return self.model_copy(update=own)
        return self

    def directed(self, weights: Iterable[Mapping[str, float]]) -> Self:
        """A copy whose direction, unless one is set, follows from its grader's weight in these
        runs."""
        is_penalty = self.grader and any(
            each.get(grader_of(self.metric), 1) < 0 for each in weights
        )
        direction = self.direction or ("minimize" if is_penalty else None)
        return self.model_copy(update={"direction": direction})

    @property
    def can_confirm(self) -> bool:
        is_on_set = not self.stage and self.metric not in ("improvement", "validation_loss")
        return self.confirm and is_on_set

    @property
    def sign(self) -> int:
        if self.direction:
            return 1 if self.direction == "maximize" else -1
        return -1 if self.metric in LOWER_IS_BETTER else 1


class Search(Section):
    """Proposes settings one at a time, instead of trying a grid. It needs the `sweep` extra."""

    method: Literal["tpe", "random"] = "tpe"
    """`tpe` (the tree-structured Parzen estimator) learns from the trials so far."""
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] = 20
    """How many settings are proposed. Each is run with every seed."""
    random_trials: PositiveInt = 5
    """How many settings `tpe` draws at random before it starts to learn."""
    seed: NonNegativeInt = 0
    """The random seed for the proposals."""
    ranges: Axes = {}
    """For each key, a list of choices or a range `{ low, high }`. Add `log = true` for a
    logarithmic range."""


class EarlyStopping(Section):
    """Stops a trial that is worse than the median of the others at the same step. It needs
    `evaluation.every`."""

    after_steps: NonNegativeInt = 0
    """No trial is stopped before this step."""
    min_trials: PositiveInt = 3
    """How many other trials must have reached the step."""


class SweepConfig(Section):
    """Makes the file a sweep, to be run with `rlrun sweep`. Keys are written as for `--set`."""

    grid: Axes = {}
    """For each key, a list of values. Every combination is tried."""
    zip: Annotated[list[Axes], BeforeValidator(lone_table_as_list)] = []
    """Like `grid`, but the keys of one table vary together: all take their first value, then their
    second, and so on."""
    exclude: Annotated[list[Axes], BeforeValidator(lone_table_as_list)] = []
    """A combination is skipped if it has all the values in one of these tables."""
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] | None = None
    """Every setting is run with each of these seeds. Default: the config's `seed`."""
    control: bool = False
    """Also runs each trial with `algorithm.shuffle_rewards`, and compares each setting with that
    control. It doubles the training. A control is never ranked."""
    search: Search | None = None
    objective: Objective = empty_table()
    early_stopping: EarlyStopping | None = None
    parallel: PositiveInt | None = None
    """The most trials that run at once. Default: as many as the GPUs, or the cores and memory,
    allow."""
