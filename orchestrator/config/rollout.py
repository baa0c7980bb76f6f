"""The `[rollout]` table."""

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

DEFAULT_CONCURRENCY = 64
MIN_CONCURRENCY_PER_REPLICA = 256
"""Keeps a GPU busy during an evaluation, however small the training batch is."""


def _allows_variation(temperature: float) -> float:
    if temperature <= 0:
        raise ValueError(
            "must be above 0, or a group's rollouts cannot differ and nothing is learned; "
            "1.0 is usual"
        )
    return temperature


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Temperature = Annotated[
    float,
    AfterValidator(_allows_variation),
    Field(json_schema_extra={"exclusiveMinimum": 0}),
]
StopStrings = Annotated[list[Text], BeforeValidator(_as_list)]


class EndpointConfig(Section):
    """The chat endpoint through which external harnesses call the model that is being trained."""

    host: Text = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] = 0
    """The port to listen on. 0 picks a free one."""
    url: Url | None = None
    """The URL at which a harness on another machine reaches that port. Default:
    `http://HOST:PORT`."""


class RolloutConfig(Section):
    """How training episodes are sampled."""

    prompts_per_step: Annotated[PositiveInt, Trait.RL_ONLY] = 4
    """How many tasks are sampled for each step."""
    group_size: Annotated[PositiveInt, Trait.RL_ONLY] = 8
    """Rollouts per task. A method that compares their rewards needs 2 or more."""
    curriculum: Annotated[bool, Trait.RL_ONLY] = False
    """Repeats tasks whose groups had signal, in up to three draws of four. The other draws still go
    through every task. The more of those give no signal, the more is repeated."""
    max_new_tokens: PositiveInt = 256
    """The token limit for each reply. A reply that is cut off is still graded, and is recorded as
    truncated."""
    max_turns: PositiveInt = 1
    """The most replies in an episode. The default depends on the environment: 1 for a plain data
    set, 8 with tools, and 32 for an agent."""
    temperature: Annotated[Temperature, Trait.RL_ONLY] = 1.0
    """The sampling temperature. The model's own generation defaults are never used."""
    top_p: Annotated[TopP, Trait.RL_ONLY] = 1.0
    """Nucleus sampling. The sampler and the trainer both take logprobs from the full distribution,
    so a value below 1 biases the gradient slightly."""
    stop: StopStrings = []
    """Strings that end a reply, in addition to the EOS tokens of the model and tokenizer. Their
    tokens are trained on, but graders see only the text before them. The exception is a string that
    closes a tag which the reply opened, such as `</answer>`: it is kept, and with `engine =
    "openai"` rlrun applies it after the server has finished the reply."""
    max_prompt_tokens: PositiveInt | None = None
    """Preflight refuses a longer prompt. Default: any length that leaves room for a reply."""
    max_total_tokens: PositiveInt | None = None
    """An episode that reaches this many tokens ends as truncated. Default: the model's context
    length."""
    max_observation_tokens: PositiveInt | None = None
    """Each observation from the environment is truncated to this many tokens."""
    timeout_s: PositiveFloat = 600.0
    """An episode fails after waiting this long in total for its environment and graders. Time spent
    queuing for a sandbox, a function or a connection, and a shell's commands, do not count."""
    tool_timeout_s: PositiveFloat | None = None
    """The time limit for one call of a tool. The model is told of a timeout, and the episode
    continues. Default: 60, or half of `timeout_s` if that is less."""
    concurrency: PositiveInt | None = None
    """How many episodes sample at once, which is also the built-in engine's largest batch. Default:
    on a GPU or with vLLM, every batch under way, and at least 256 for each replica. It is 64
    elsewhere, and for tools or an environment's own program or server without `max_episodes`. For
    such an `agent` it is 32."""
    deterministic: bool | None = None
    """Advances episodes in lockstep, so that timing cannot change which requests are batched
    together. With `false`, each episode runs at its own pace, and a slow one delays no other.
    Default: `true` only for the built-in engine on a CPU."""
    snapshots: bool = False
    """Saves the environment's state after every turn, in the run's `snapshots/` folder."""
    endpoint: EndpointConfig = empty_table()
    max_staleness: NonNegativeInt = 0
    """How many steps sampling may run ahead of training. 0 is on-policy, and more needs a
    `topology.type` other than `colocated`."""
    max_error_rate: Annotated[Fraction, Trait.RL_ONLY] = 0.75
    """The run stops if a larger share of rollouts gets no reward for three steps in a row."""
    max_no_signal_steps: Annotated[NonNegativeInt, Trait.RL_ONLY, Trait.OPERATIONAL] = 20
    """The run fails after this many steps in a row with nothing to learn from, unless the stage has
    learned to solve its tasks. 0 turns that off."""

    @property
    def batch_size(self) -> int:
        return self.prompts_per_step * self.group_size
