"""The schema, checks and factory of the `verifiers` environment."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, PositiveFloat, PositiveInt

from orchestrator.config.checks import CheckContext
from orchestrator.config.environment import MaxEpisodesConfig
from orchestrator.config.issues import Issue
from orchestrator.config.section import Text, VariableName, resolve_path
from orchestrator.environments.base import Environment

MAX_TASKS = 1_000_000


def _interpreter(value: object) -> object:
    """Resolves only the folder, since the file is a link that leads out of its venv."""
    if not isinstance(value, str) or not value:
        return value
    return str(Path(resolve_path(str(Path(value).parent), value), Path(value).name))


def _package(value: str) -> str:
    if not all(part.isidentifier() for part in _module_name(value).split(".")):
        raise ValueError('is not a package\'s name; write it like "wordle" or "owner/wordle"')
    return value


def _module_name(package: str) -> str:
    """A hub's `owner/some-name@version` is installed as `some_name`."""
    return package.rpartition("/")[2].partition("@")[0].replace("-", "_")


class VerifiersConfig(MaxEpisodesConfig):
    """An installed environment package of `verifiers`, which runs and grades its own episodes."""

    kind: Literal["verifiers"]
    package: Annotated[Text, AfterValidator(_package)]
    """Its name, as `vf-eval` takes it."""
    python: Annotated[Text, BeforeValidator(_interpreter)] | None = None
    """The interpreter that has it installed, such as `./venv/bin/python`. Default: rlrun's."""
    arguments: dict[str, JsonValue] = {}
    """The settings of its taskset, or the keywords of its `load_environment`."""
    eval_arguments: dict[str, JsonValue] = {}
    """Changes to `arguments` that give the tasks to evaluate on, such as another split."""
    env: dict[str, JsonValue] = {}
    """The rest of verifiers' own `[env]` table, such as `agent.runtime`."""
    held_out: PositiveInt | None = None
    """How many tasks to hold out, up to half. Default: its own evaluation set, or a tenth."""
    max_tasks: Annotated[int, Field(ge=2, le=MAX_TASKS)] | None = None
    """Use only this many of its first tasks. Default: all, or 10,000 if they are endless."""
    pass_env: list[VariableName] = []
    """Environment variables that the package needs. It gets no other API keys. An OpenAI judge
    needs both `OPENAI_API_KEY` and `OPENAI_BASE_URL`."""
    load_timeout_s: PositiveFloat = 600.0
    """The time limit for importing the package and loading its tasks."""

    writes_own_prompts = True
    may_call_endpoint = True

    def check(self, context: CheckContext) -> Iterator[Issue]:
        if self.held_out and self.eval_arguments:
            message = "has no effect when `eval_arguments` is set; remove one of them"
            yield context.error(".held_out", message, ".eval_arguments")
        if "taskset" in self.env:
            message = "is set by `package` and `arguments`; remove it"
            yield context.warning(".env.taskset", message, blocks_launch=True)

    def build(self, sandboxes: object) -> Environment:
        from orchestrator.integrations.verifiers.environment import (
            VerifiersEnvironment,
            WorkerSettings,
        )
        from orchestrator.integrations.verifiers.worker.package import LoadRequest

        request = LoadRequest(
            package=self.package,
            module=_module_name(self.package),
            arguments=self.arguments,
            eval_arguments=self.eval_arguments,
            env=self.env,
            max_tasks=self.max_tasks,
            task_limit=MAX_TASKS,
            has_graders=bool(self.graders),
        )
        settings = WorkerSettings(request, self.python, self.pass_env, self.load_timeout_s)
        return VerifiersEnvironment(self.label, settings, self.held_out, self.max_episodes)
