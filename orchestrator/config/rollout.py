from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt

from orchestrator.config.section import Fraction, Section, Text, TopP


def _gives_signal(fix: str, floor: float) -> AfterValidator:
    def check(value: float) -> float:
        if value <= floor:
            raise ValueError(f"must be {fix}, or a group's rollouts can't differ and teach nothing")
        return value

    return AfterValidator(check)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


StopStrings = Annotated[list[Text], BeforeValidator(_as_list)]


class RolloutConfig(Section):
    prompts_per_step: PositiveInt = 4
    group_size: Annotated[int, _gives_signal("2 or more", floor=1)] = 8
    max_new_tokens: PositiveInt = 256
    """Per turn."""
    max_turns: PositiveInt = 1
    temperature: Annotated[float, _gives_signal("above 0", floor=0)] = 1.0
    top_p: TopP = 1.0
    stop: StopStrings = []
    max_prompt_tokens: PositiveInt | None = None
    """Left out: whatever leaves room for a reply."""
    max_total_tokens: PositiveInt | None = None
    """Left out: the model's context."""
    max_observation_tokens: PositiveInt | None = None
    """An environment's longer message is cut to this."""
    timeout_s: PositiveFloat = 600.0
    """How long one episode may wait for its environment and graders."""
    concurrency: PositiveInt = 64
    """Episodes in flight, and so the built-in engine's largest batch."""
    deterministic: bool = True
    """Sample in waves, so that timing can't change what is batched with what."""
    max_staleness: NonNegativeInt = 0
    max_error_rate: Fraction = 0.75
    """The run stops when more rollouts than this get no reward, three steps in a row."""

    @property
    def batch_size(self) -> int:
        return self.prompts_per_step * self.group_size
