"""synth-ai's services."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from orchestrator.config.environments.remote import RemoteConfig
from orchestrator.config.section import Name, Section, Text, VariableName, empty_table


class Seeds(Section):
    """Tasks that seeds stand for."""

    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    """Exactly these. Left out: `count` seeds from `first_seed` on."""
    first_seed: NonNegativeInt = 0
    """Where the seeds start."""
    count: PositiveInt | None = None
    """Left out: in evaluation `evaluation.instances` or 128, and in training all that are not
    evaluated on."""


class SeededTasks(Seeds):
    """Tasks of a task app, which names each by a split and a seed."""

    split: Text | None = None
    """Left out: the app's default."""


class SynthConfig(RemoteConfig):
    api_key_env: VariableName = "ENVIRONMENT_API_KEY"
    """The environment variable that holds its key."""
    env_config: dict[str, JsonValue] = {}
    """Passed to its environment."""
    train: Seeds | None = empty_table()
    """The tasks to train on."""
    eval: Seeds = empty_table()
    """The tasks to evaluate on."""

    @property
    def has_training_tasks(self) -> bool:
        return self.train is not None

    @property
    def held_out_count(self) -> int | None:
        return len(self.eval.seeds or ()) or self.eval.count

    def apply_evaluation_defaults(self, skip: int, instances: int | None) -> None:
        if not self.held_out_count:
            self.eval.count = instances and skip + instances


class SynthTaskAppConfig(SynthConfig):
    """A synth-ai task app, which plays and grades its own episodes."""

    kind: Literal["synth_task_app"]
    request_timeout_s: PositiveFloat = 3600.0
    """For a whole episode, with its sampling. `rollout.timeout_s` limits the app's own share."""
    connections: PositiveInt = 256
    """Each open episode holds one."""
    env_name: Text | None = None
    """Which of the app's environments."""
    policy_name: Text | None = None
    """Which of the app's ways to prompt the model."""
    policy_config: dict[str, JsonValue] = {}
    """Passed to the app's policy. Sampling is set in `[rollout]` and `[evaluation]`."""
    train: SeededTasks | None = None
    """The tasks to train on. Left out: it is only evaluated."""
    eval: SeededTasks = empty_table()
    """The tasks to evaluate on."""

    writes_own_prompts = True
    may_call_endpoint = True

    @property
    def usual_turns(self) -> int:
        return 1


def _schema(value: dict[str, Any]) -> dict[str, Any]:
    from jsonschema import Draft202012Validator, SchemaError  # slow to import

    try:
        Draft202012Validator.check_schema(value)
    except SchemaError as error:
        raise ValueError(f"is not a JSON Schema: {error.message:.200}") from None
    return value


def _template(source: str) -> str:
    from jinja2 import Environment, TemplateSyntaxError  # as above

    try:
        Environment().parse(source)
    except (TemplateSyntaxError, RecursionError) as error:
        raise ValueError(f"is not valid Jinja: {error}") from None
    return source


class RemoteTool(Section):
    """A call that the service takes."""

    name: Name
    """As the service knows it."""
    description: str = ""
    """For the model."""
    parameters: Annotated[dict[str, JsonValue], AfterValidator(_schema)] = {"type": "object"}
    """A JSON Schema. A call that breaks it is answered with the fault, and is not sent."""


class SynthEnvConfig(SynthConfig):
    """An environment of synth-ai's hosted service."""

    kind: Literal["synth_env"]
    env_name: Text = "crafter"
    """Which of the service's environments."""
    system: Text | None = None
    """The system message. Left out: Crafter's rules, or none."""
    observation: Annotated[Text, AfterValidator(_template)] | None = None
    """Jinja over the fields of an observation. Left out: a compact text of them."""
    tools: list[RemoteTool] = []
    """What the model may call. Left out: Crafter's `interact` and `interact_many`."""

    may_save_state = True

    @property
    def is_crafter(self) -> bool:
        return self.env_name.lower() == "crafter"

    @model_validator(mode="after")
    def _has_tools(self) -> Self:
        if not self.tools and not self.is_crafter:
            raise ValueError(
                f"only Crafter's tools are built in; describe those of `{self.env_name}` in "
                "[[environment.tools]]"
            )
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise ValueError("two tools have the same name; remove or rename one")
        return self
