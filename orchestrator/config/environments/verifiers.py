from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, PositiveFloat, PositiveInt

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.section import Text, VariableName, resolve_path

MAX_TASKS = 1_000_000


def _interpreter(value: object) -> object:
    """Only the folder is resolved: the file is a link that leads out of its environment."""
    if not isinstance(value, str) or not value:
        return value
    return str(Path(resolve_path(str(Path(value).parent), value), Path(value).name))


def _package(value: str) -> str:
    if not all(part.isidentifier() for part in module_of(value).split(".")):
        raise ValueError('is not a package\'s name; write it like "wordle" or "owner/wordle"')
    return value


def module_of(package: str) -> str:
    """A hub's `owner/some-name@version` is installed as `some_name`."""
    return package.rpartition("/")[2].partition("@")[0].replace("-", "_")


class VerifiersConfig(EnvironmentConfig):
    """An installed environment package of `verifiers`, which plays and grades its own episodes."""

    kind: Literal["verifiers"]
    package: Annotated[Text, AfterValidator(_package)]
    """Its name, as `vf-eval` takes it."""
    python: Annotated[Text, BeforeValidator(_interpreter)] | None = None
    """The interpreter that has it installed, such as `./venv/bin/python`. Left out: rlrun's."""
    arguments: dict[str, JsonValue] = {}
    """The settings of its taskset, or the keywords of its `load_environment`."""
    eval_arguments: dict[str, JsonValue] = {}
    """Changes to `arguments` that give the tasks to evaluate on, such as another split."""
    env: dict[str, JsonValue] = {}
    """The rest of verifiers' own `[env]` table, such as `agent.runtime`."""
    held_out: PositiveInt | None = None
    """How many tasks to hold out, up to half. Left out: its own evaluation set, or a tenth."""
    max_tasks: Annotated[int, Field(ge=2, le=MAX_TASKS)] | None = None
    """Only its first tasks, this many. Left out: all, or 10,000 if they have no end."""
    max_episodes: PositiveInt | None = None
    """Episodes open at once. Left out: only `rollout.concurrency` limits them."""
    pass_env: list[VariableName] = []
    """Environment variables that it needs, such as a judge's key. It gets no other keys."""
    load_timeout_s: PositiveFloat = 600.0
    """For importing it and loading its tasks."""

    writes_own_prompts = True
    may_call_endpoint = True
