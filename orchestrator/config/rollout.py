from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from orchestrator.config.section import Fraction, Section, Text, TopP, Url, empty_table
from orchestrator.config.traits import Trait


def _gives_signal(bound: str, floor: float, usual: float) -> AfterValidator:
    def check(value: float) -> float:
        if value <= floor:
            raise ValueError(
                f"must be {bound}, or a group's rollouts can't differ and teach nothing; "
                f"{usual} is usual"
            )
        return value

    return AfterValidator(check)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


GroupSize = Annotated[
    int, _gives_signal("2 or more", floor=1, usual=8), Field(json_schema_extra={"minimum": 2})
]
Temperature = Annotated[
    float,
    _gives_signal("above 0", floor=0, usual=1.0),
    Field(json_schema_extra={"exclusiveMinimum": 0}),
]
StopStrings = Annotated[list[Text], BeforeValidator(_as_list)]


class EndpointConfig(Section):
    """Where outside harnesses reach the model that is being trained."""

    host: Text = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] = 0
    """0 takes a free one."""
    url: Url | None = None
    """How a harness on another machine reaches that port. Left out: `http://HOST:PORT`."""


class RolloutConfig(Section):
    """How training episodes are sampled."""

    prompts_per_step: Annotated[PositiveInt, Trait.RL_ONLY] = 4
    """Tasks in a step."""
    group_size: Annotated[GroupSize, Trait.RL_ONLY] = 8
    """Rollouts of each task; at least 2."""
    max_new_tokens: PositiveInt = 256
    """Per turn. A reply that is cut off is still graded, and is recorded as truncated."""
    max_turns: PositiveInt = 1
    """Replies in an episode. Left out: what is usual for the environment, which is 8 with tools."""
    temperature: Annotated[Temperature, Trait.RL_ONLY] = 1.0
    """Above 0. The sampling defaults that a model ships with never apply."""
    top_p: Annotated[TopP, Trait.RL_ONLY] = 1.0
    """Sampler and trainer both take logprobs before this cut, so below 1 the gradient is
    slightly biased."""
    stop: StopStrings = []
    """Strings that end a reply, as any EOS id of the model or tokenizer does. Their tokens are
    trained on; graders see the text before them. One that closes a tag which the reply opened, such
    as `</answer>`, is kept. With `engine = "openai"` rlrun applies those itself, after the server
    has finished the reply."""
    max_prompt_tokens: PositiveInt | None = None
    """A longer prompt is refused at preflight. Left out: whatever leaves room for a reply."""
    max_total_tokens: PositiveInt | None = None
    """An episode that reaches it ends as truncated. Left out: the model's context."""
    max_observation_tokens: PositiveInt | None = None
    """What an environment says between turns is cut to this."""
    timeout_s: PositiveFloat = 600.0
    """How long an episode may wait for its environment and graders, in all, not counting the line
    for a sandbox or a function, or a shell's commands. Past it the episode has failed."""
    tool_timeout_s: PositiveFloat | None = None
    """For one call of a Python tool. Past it the model is told so, and the episode goes on. Left
    out: 60, or half of `timeout_s` if that is less."""
    concurrency: PositiveInt = 64
    """Episodes that sample at once, and so the built-in engine's largest batch. Lower it to save
    memory; raise it on a GPU."""
    deterministic: bool = True
    """Sample in waves, so that timing can't change what is batched with what. With `false` each
    episode goes at its own pace, and a slow tool holds up no other."""
    snapshots: bool = False
    """Save an environment's state after every turn, in the run's `snapshots/`."""
    endpoint: EndpointConfig = empty_table()
    max_staleness: NonNegativeInt = 0
    """How many steps sampling may run ahead of training, in a split topology."""
    max_error_rate: Annotated[Fraction, Trait.RL_ONLY] = 0.75
    """The run stops when more rollouts than this get no reward, three steps in a row."""

    @property
    def batch_size(self) -> int:
        return self.prompts_per_step * self.group_size

    @property
    def in_waves(self) -> bool:
        """Sampling that runs ahead depends on timing anyway."""
        return self.deterministic and not self.max_staleness
