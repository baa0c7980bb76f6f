from typing import Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from orchestrator.config.data import DataSource
from orchestrator.config.graders import Graders
from orchestrator.config.rollout import StopStrings
from orchestrator.config.section import Fraction, Name, Section, Text, TopP


class Measurement(Section):
    """How a set is measured. A set takes what it leaves out from `[evaluation]`."""

    instances: PositiveInt | None = None
    """The first so many tasks. Left out: all."""
    samples: PositiveInt = 1
    temperature: NonNegativeFloat = 0.0
    top_p: TopP = 1.0
    max_new_tokens: PositiveInt | None = None
    """Left out: the rollout's."""
    stop: StopStrings | None = None
    """Left out: the rollout's."""
    pass_reward: float = 1.0
    """The reward that counts as a pass, for pass@k."""

    def refuse_idle_sampling(self, where: str) -> None:
        if self.temperature == 0 and (self.samples > 1 or self.top_p < 1):
            key = "samples" if self.samples > 1 else "top_p"
            raise ValueError(
                f"{where}: `{key}` has no effect at temperature 0, which always gives the same "
                "reply; set its `temperature` above 0"
            )


class EvaluationSet(Measurement):
    name: Name
    data: DataSource
    prompt: Text | None = None
    """`prompt`, `system` and `graders`, if left out, are the first environment's."""
    system: Text | None = None
    graders: Graders | None = None


class Gate(Section):
    set: Name | None = None
    """Left out: the first."""
    min_reward: float | None = None
    min_improvement: float | None = None
    """The least that the low end of the improvement's 95% interval may be."""
    max_error_rate: Fraction = 0.05
    """Graders tend to fail on bad replies, so a mean that leaves many out flatters."""

    @model_validator(mode="after")
    def _has_a_condition(self) -> Self:
        if self.min_reward is None and self.min_improvement is None:
            raise ValueError("set `min_reward`, `min_improvement` or both")
        return self


class EvaluationConfig(Measurement):
    every: PositiveInt | None = None
    """Steps between evaluations, besides before the first step and after the last."""
    gate: Gate | None = None
    sets: list[EvaluationSet] = []

    def measurement(self, evaluation_set: EvaluationSet) -> Measurement:
        own = evaluation_set.model_fields_set
        return Measurement(
            **{
                key: getattr(evaluation_set if key in own else self, key)
                for key in Measurement.model_fields
            }
        )
