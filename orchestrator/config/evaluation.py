from typing import Annotated

from pydantic import Discriminator, NonNegativeFloat, NonNegativeInt, PositiveInt, Tag

from orchestrator.config.graders import Graders
from orchestrator.config.rollout import StopStrings
from orchestrator.config.section import DataSource, Fraction, ImportPath, Name, Section, Text, TopP

MAX_ERROR_RATE = 0.05
"""Of an evaluation's rollouts. With more errors, its score is not relied on."""


class Measurement(Section):
    """How a set is measured. A set takes what it leaves out from `[evaluation]`."""

    instances: PositiveInt | None = None
    """The first so many tasks. Left out: all."""
    skip: NonNegativeInt = 0
    """Tasks to pass over before those."""
    samples: PositiveInt = 1
    """Rollouts of each task. More than one needs a temperature above 0."""
    temperature: NonNegativeFloat = 0.0
    """0 takes the likeliest token."""
    top_p: TopP = 1.0
    """Needs a temperature above 0."""
    max_new_tokens: PositiveInt | None = None
    """Left out: the rollout's."""
    stop: StopStrings | None = None
    """Left out: the rollout's."""
    pass_reward: float = 1.0
    """The reward that counts as a pass, for pass@k."""

    def seed(self, run_seed: int) -> int:
        """Greedy replies need none, and then graders have the same luck in every run."""
        return run_seed if self.temperature else 0


class EvaluationSet(Measurement):
    """A further set to evaluate on. It takes what it leaves out from `[evaluation]`."""

    name: Name
    """Names it in the results."""
    data: DataSource
    """Its rows."""
    prompt: Text | None = None
    """Left out: the first environment's."""
    system: Text | None = None
    """Left out: the first environment's."""
    graders: Graders | None = None
    """Left out: the first environment's."""
    tools: list[ImportPath] | None = None
    """Left out: the first environment's."""


class Gate(Section):
    """Conditions that the result must meet, or the command exits with 3. They are judged on the
    tasks that were never trained on, in the worst case for rollouts that got no reward."""

    set: Name | None = None
    """The set that is judged. Left out: the first."""
    grader: Text | None = None
    """The name of a grader, whose score is then judged, before weighting. Left out: the reward."""
    min_reward: float | None = None
    """The least that the last evaluation's mean may be."""
    max_reward: float | None = None
    """The most that it may be, for a grader that measures something unwanted."""
    min_improvement: float | None = None
    """The least that the low end of the improvement's 95% interval may be. The score of a
    grader with a negative weight improves by falling."""
    max_error_rate: Fraction = MAX_ERROR_RATE
    """The share of its rollouts that may lack a reward."""


Gates = Annotated[
    Annotated[Gate, Tag("<one>")] | Annotated[list[Gate], Tag("<several>")],
    Discriminator(lambda value: "<several>" if isinstance(value, list) else "<one>"),
]


class EvaluationConfig(Measurement):
    """How the model is measured on held-out tasks."""

    every: PositiveInt | None = None
    """Steps between evaluations, besides before the first step and after the last."""
    gate: Gates | None = None
    """One `[evaluation.gate]`, or several `[[evaluation.gate]]`. If any is not met, the command
    exits with 3."""
    sets: list[EvaluationSet] = []
    """Named benchmarks, besides each environment's held-out tasks."""

    def gates(self) -> list[tuple[str, Gate]]:
        """Each with its key."""
        if isinstance(self.gate, list):
            return [(f"evaluation.gate.{number}", each) for number, each in enumerate(self.gate)]
        return [("evaluation.gate", self.gate)] if self.gate else []

    def measurements(self) -> list[tuple[str, Measurement]]:
        """This one and each set's, with their keys."""
        sets = [(f"evaluation.sets.{number}", each) for number, each in enumerate(self.sets)]
        return [("evaluation", self), *sets]

    def measurement(self, evaluation_set: EvaluationSet) -> Measurement:
        own = evaluation_set.model_fields_set
        return Measurement.model_construct(
            **{
                key: getattr(evaluation_set if key in own else self, key)
                for key in Measurement.model_fields
            }
        )
