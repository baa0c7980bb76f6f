"""The schemas, checks and factories of `synth_task_app` and `synth_env`."""

import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.environment import RemoteConfig
from orchestrator.config.issues import Issue
from orchestrator.config.section import Name, Section, Text, VariableName, empty_table
from orchestrator.environments.base import Environment
from orchestrator.integrations.synth.seeds import (
    MAX_SEEDS,
    SeededTasks,
    Seeds,
)

if TYPE_CHECKING:
    from orchestrator.integrations.remote import RemoteService

DEFAULT_KEY_VARIABLE = "ENVIRONMENT_API_KEY"
SERVED_MAX_TURNS = 32
"""The default limit for an episode that `rlrun serve-env` ends by itself."""

POLICY_KEYS_SET_BY_RUN = {
    "temperature": "rollout.temperature",
    "top_p": "rollout.top_p",
    "max_tokens": "rollout.max_new_tokens",
    "model": "model.base",
    "inference_url": "rollout.endpoint.url",
}
"""The keys of a task app's `policy_config` that are replaced, and where each value comes from."""


class SynthConfig(RemoteConfig):
    """What the two kinds share."""

    api_key_env: VariableName = DEFAULT_KEY_VARIABLE
    """The environment variable that holds its key. The default one may be unset, for a server
    that wants no key."""
    env_config: dict[str, JsonValue] = {}
    """Settings that are passed to the server's environment."""
    train: Seeds | None = empty_table()
    """The tasks to train on."""
    eval: Seeds = empty_table()
    """The tasks to evaluate on."""

    seeds_may_overlap = True

    @property
    def has_training_tasks(self) -> bool:
        return self.train is not None

    @property
    def is_endless(self) -> bool:
        return self.train is not None and not (self.train.seeds or self.train.count)

    @property
    def held_out_count(self) -> int | None:
        return len(self.eval.seeds or ()) or self.eval.count

    def apply_evaluation_defaults(self, skip: int, instances: int | None) -> None:
        if not self.held_out_count:
            self.eval.count = instances and skip + instances

    def _service(self) -> "RemoteService":
        from orchestrator.integrations.remote import RemoteService

        is_optional = self.api_key_env == DEFAULT_KEY_VARIABLE
        return RemoteService(self, key_header="X-API-Key", is_key_optional=is_optional)

    @requires(Access.CONFIG)
    def check_seeds(self, context: CheckContext) -> Iterator[Issue]:
        for side, tasks in (("train", self.train), ("eval", self.eval)):
            if tasks and tasks.seeds and (tasks.count or tasks.first_seed):
                message = "leaves `first_seed` and `count` without effect; remove it or them"
                yield context.error(f".{side}.seeds", message)
            elif tasks and (tasks.count or 0) > MAX_SEEDS:
                message = f"is {tasks.count:,}, but the most is {MAX_SEEDS:,}; lower it"
                yield context.warning(f".{side}.count", message, blocks_launch=True)


class SynthTaskAppConfig(SynthConfig):
    """A synth-ai task app, which runs and grades its own episodes."""

    kind: Literal["synth_task_app"]
    request_timeout_s: PositiveFloat = 3600.0
    """The time limit for a whole episode, including sampling. `rollout.timeout_s` limits only
    the time that the app itself takes."""
    connections: PositiveInt = 256
    """The most concurrent requests. Each running episode holds one."""
    env_name: Text | None = None
    """Which of the app's environments."""
    policy_name: Text | None = None
    """Which of the app's policies builds the prompts."""
    policy_config: dict[str, JsonValue] = {}
    """Passed to the app's policy. Sampling is set in `[rollout]` and `[evaluation]`."""
    train: SeededTasks | None = None
    """The tasks to train on. Default: it is only evaluated."""
    eval: SeededTasks = empty_table()
    """The tasks to evaluate on."""

    writes_own_prompts = True
    may_call_endpoint = True

    @property
    def default_max_turns(self) -> int:
        return 1

    def check(self, context: CheckContext) -> Iterator[Issue]:
        for name in self.policy_config:
            if own := POLICY_KEYS_SET_BY_RUN.get(name):
                message = f"is replaced by the run's own value; remove it, and set {own}"
                yield context.warning(f".policy_config.{name}", message)

    @requires(Access.MACHINE)
    def check_app_can_call_back(self, context: CheckContext) -> Iterator[Issue]:
        """The app calls the model. This only warns, since any host name might be this machine's."""
        from orchestrator.serving.address import is_loopback

        def is_local(host: str) -> bool:
            return host in ("0.0.0.0", "::") or is_loopback(host)

        endpoint, host = context.settings.rollout.endpoint, urlsplit(self.url or "").hostname
        if endpoint.url or not is_local(endpoint.host):
            return
        if host and not is_local(host) and host != socket.gethostname().lower():
            yield context.warning(
                ".url",
                "an app on another machine can't call the model, which listens on loopback; set "
                "rollout.endpoint.host to an address that the app can reach, or for a tunnel set "
                "rollout.endpoint.port and url",
            )

    def build(self, sandboxes: object) -> Environment:
        from orchestrator.integrations.synth.task_app import AppSettings, TaskAppEnvironment

        settings = AppSettings(self.env_name, self.env_config, self.policy_name, self.policy_config)
        return TaskAppEnvironment(self, self._service(), settings, self.train, self.eval)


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
    """A tool that the service accepts calls to."""

    name: Name
    """The name that the service knows it by."""
    description: str = ""
    """What the model is told about it."""
    parameters: Annotated[dict[str, JsonValue], AfterValidator(_schema)] = {"type": "object"}
    """A JSON Schema. A call that breaks it gets an error, and is not sent."""


class SynthEnvConfig(SynthConfig):
    """An environment of synth-ai's hosted service, or of `rlrun serve-env`."""

    kind: Literal["synth_env"]
    env_name: Text = "crafter"
    """Which of the service's environments."""
    system: Text | None = None
    """The system message. Default: Crafter's rules, or none."""
    observation: Annotated[Text, AfterValidator(_template)] | None = None
    """A Jinja template that turns an observation's fields into a message. Default: its `text`
    field, or else a line for each field."""
    use_vision: bool = False
    """Whether each observation's image, such as Crafter's screen, follows its text. A template can
    instead place one, as `{{ observation_image_data_url }}`."""
    image_only_mode: bool = False
    """Whether the image is shown in place of the text."""
    tools: list[RemoteTool] = []
    """What the model may call. Default: Crafter's `interact` and `interact_many`. For any other
    environment, `rlrun serve-env` then writes the whole conversation."""

    may_save_state = True

    @property
    def is_crafter(self) -> bool:
        return self.env_name.lower() == "crafter"

    @property
    def takes_conversation(self) -> bool:
        """Whether the service writes the messages and offers the tools."""
        return not (self.tools or self.is_crafter)

    @property
    def default_max_turns(self) -> int:
        return SERVED_MAX_TURNS if self.takes_conversation else super().default_max_turns

    @model_validator(mode="after")
    def _has_tools(self) -> Self:
        if self.takes_conversation and (self.system or self.observation):
            raise ValueError(
                f"only Crafter's tools are built in; describe those of `{self.env_name}` in "
                "[[environment.tools]], or for `rlrun serve-env` remove `system` and `observation`"
            )
        if self.takes_conversation and (self.use_vision or self.image_only_mode):
            raise ValueError(
                "`rlrun serve-env` sends its environment's images by itself; remove `use_vision` "
                "and `image_only_mode`, or describe another service's [[environment.tools]]"
            )
        if self.image_only_mode and self.observation:
            raise ValueError("`image_only_mode` leaves `observation` without effect; remove one")
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise ValueError("two tools have the same name; remove or rename one")
        return self

    def build(self, sandboxes: object) -> Environment:
        from orchestrator.integrations.synth import crafter, env_service
        from orchestrator.integrations.synth.hosted_episode import HostedService

        service, formatter = self._service(), None
        if not self.takes_conversation:
            formatter = env_service.SynthFormatter(
                system=self.system or (crafter.RULES if self.is_crafter else None),
                template=self.observation,
                tools=[tool.model_dump() for tool in self.tools] or crafter.TOOLS,
                default_view=crafter.crafter_view if self.is_crafter else None,
                redact=service.redact,
                adds_images=self.use_vision or self.image_only_mode,
                shows_text=not self.image_only_mode,
            )
        host = HostedService(service, self.env_name, self.env_config)
        return env_service.SynthEnvironment(
            self.label, self.train, self.eval, self.max_episodes, host, formatter
        )
