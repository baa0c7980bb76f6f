"""The `[evaluation]` table: how the model is measured, on which sets, and the gates to pass."""

from typing import Annotated, Literal

from pydantic import Discriminator, NonNegativeFloat, NonNegativeInt, PositiveInt, Tag

from orchestrator.config.graders import Graders
from orchestrator.config.rollout import StopStrings
from orchestrator.config.section import (
    DataSource,
    Deferred,
    Fraction,
    ImagesKey,
    ImportPath,
    Name,
    Section,
    Text,
    TopP,
)
from orchestrator.config.tools import McpServer, ToolSource
from orchestrator.config.traits import Trait

MAX_ERROR_RATE = 0.05
"""If a larger share of an evaluation's rollouts has no reward, its score is not relied on."""


class Measurement(Section):
    """How a set is measured. A named set inherits the keys that it omits from `[evaluation]`."""

    instances: PositiveInt | None = None
    """How many tasks to evaluate, from the start of the set. Default: all. In `[evaluation]`, it is
    also the default for an environment's `held_out`."""
    skip: NonNegativeInt = 0
    """How many tasks to skip before those."""
    samples: PositiveInt = 1
    """Rollouts per task. More than one needs a temperature above 0."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature. 0 is greedy decoding."""
    top_p: TopP = 1.0
    """Nucleus sampling. It needs a temperature above 0."""
    max_new_tokens: PositiveInt | None = None
    """The token limit for each reply. Default: `rollout.max_new_tokens`."""
    stop: StopStrings | None = None
    """Strings that end a reply. Default: `rollout.stop`."""
    pass_reward: float = 1.0
    """The reward that counts as a pass, for pass@k."""

    def seed(self, run_seed: int) -> int:
        """Greedy evaluations ignore the run's seed, so that graders that use randomness behave the
        same in every run."""
        return run_seed if self.temperature else 0


class EvaluationSet(Measurement):
    """A named set to evaluate on. It inherits the keys that it omits from `[evaluation]`."""

    name: Name
    """Its name in the results."""
    data: DataSource
    """Its rows: a file, a data set on the hub, or `./file.py:name`."""
    map: ImportPath | Literal[False] | None = None
    """A function that reshapes or drops its rows, or false for none. Default: the first
    environment's."""
    images: ImagesKey = None
    """The column with a row's images, or false for none. Default: the first environment's if the
    rows have it, or else `images` or `image` if that holds images."""
    prompt: Text | None = None
    """The user's message, as a Jinja template that can use the row's columns. Default: the first
    environment's."""
    system: Text | None = None
    """A system message, as a Jinja template that can use the row's columns. Default: the first
    environment's."""
    graders: Graders | None = None
    """The reward functions, whose scores are weighted and summed. Default: the first
    environment's."""
    tools: list[ToolSource] | None = None
    """Python functions and JSON schemas that the model may call. Default: the first
    environment's."""
    call_tool: ImportPath | None = None
    """A function that runs the tools given as JSON schemas. Default: the first environment's."""
    mcp: list[McpServer] | None = None
    """MCP servers whose tools the model may call. Default: the first environment's."""
    row_tools: bool | None = None
    """Whether the JSON schemas in a row's `tools` column are offered to the model. Default: as in
    the first environment, or else only if there is a `call_tool`."""
    continue_final_message: bool | None = None
    """Whether a prompt that ends in a message of the assistant has started the reply, which the
    model then continues. Default: the first environment's."""


class Gate(Section):
    """Conditions that the result must meet, or the command exits with 3. They are checked on the
    tasks that were never trained on, assuming the worst case for rollouts that got no reward."""

    set: Name | None = None
    """The evaluation set to check. Default: the first."""
    grader: Text | None = None
    """The name of a grader, to check its unweighted score. Default: the whole reward is checked."""
    min_reward: float | None = None
    """The mean of the last evaluation must be at least this."""
    max_reward: float | None = None
    """That mean must be at most this. It is for a grader that measures something unwanted."""
    min_improvement: float | None = None
    """The lower end of the improvement's 95% confidence interval must be at least this. For a
    grader with a negative weight, a fall counts as an improvement."""
    max_error_rate: Fraction = MAX_ERROR_RATE
    """The largest share of the evaluation's rollouts that may have no reward."""


Gates = Annotated[
    Annotated[Deferred[Gate], Tag("<one>")] | Annotated[list[Deferred[Gate]], Tag("<several>")],
    Discriminator(lambda value: "<several>" if isinstance(value, list) else "<one>"),
]


class EvaluationConfig(Measurement):
    """How the model is measured on held-out tasks."""

    every: PositiveInt | None = None
    """Also evaluates every this many steps. There is always an evaluation before the first step and
    after the last."""
    gate: Gates | None = None
    """One `[evaluation.gate]`, or several `[[evaluation.gate]]`. If any is not met, the command
    exits with 3."""
    slices: Annotated[list[Text] | None, Trait.OPERATIONAL] = None
    """Columns to report by, such as `["operation", "info.level"]`, in each set that has them. A
    slice that is clearly worse makes the verdict `mixed`."""
    sets: list[Deferred[EvaluationSet]] = []
    """Named sets to evaluate on, in addition to each environment's held-out tasks."""

    def gates(self) -> list[tuple[str, Gate]]:
        """Every gate, with its key."""
        if isinstance(self.gate, list):
            return [(f"evaluation.gate.{number}", each) for number, each in enumerate(self.gate)]
        return [("evaluation.gate", self.gate)] if self.gate else []

    def measurements(self) -> list[tuple[str, Measurement]]:
        """This table and then each named set, with their keys."""
        sets = [(f"evaluation.sets.{number}", each) for number, each in enumerate(self.sets)]
        return [("evaluation", self), *sets]

    def measurement(self, evaluation_set: EvaluationSet) -> Measurement:
        """The set's own settings, with this table's for those that it omits."""
        own = evaluation_set.model_fields_set
        return Measurement.model_construct(
            **{
                key: getattr(evaluation_set if key in own else self, key)
                for key in Measurement.model_fields
            }
        )
