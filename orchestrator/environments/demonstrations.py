"""SFT rows from the episodes that an environment's scripted solver wins on training tasks."""

import json
import os
import random
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.run import Config
from orchestrator.data.sft import MAX_DEMONSTRATIONS
from orchestrator.environments.base import Environment, task_stream
from orchestrator.errors import InputError, did_you_mean
from orchestrator.heartbeat import beat
from orchestrator.images.nested import with_data_urls
from orchestrator.records import Task
from orchestrator.seeding import derive_seed
from orchestrator.text_files import write_new_file

MAX_CONSECUTIVE_LOSSES = 200


def solver_demonstrations(configs: Sequence[EnvironmentConfig], seed: int) -> Iterator[Task]:
    """Yields rows of `messages` without end. Several environments are mixed by their weights."""
    if not (solvable := [each for each in configs if each.has_solver]):
        raise InputError("none of these environments has a solver; use a game, such as `wordle`")
    seed = derive_seed(seed, "demonstrations")
    environments: list[Environment] = [each.build(sandboxes=None) for each in solvable]
    tasks = task_stream(environments, [each.weight for each in solvable], seed)
    losses = {each.name: 0 for each in environments}
    for number, (environment, task) in enumerate(tasks):
        beat()
        name = environment.name
        messages = environment.demonstrate(task, random.Random(derive_seed(seed, number)))
        losses[name] = 0 if messages else losses[name] + 1
        if messages:
            row = {"environment": name, "task_id": task.id, "messages": messages}
            yield Task(task.id, row, f"the solver's game of {task.origin}")
        elif losses[name] == MAX_CONSECUTIVE_LOSSES:
            raise InputError(
                f"the solver of `{name}` lost {losses[name]} games in a row; raise `guesses`"
            )


def write_demos(config: Config, out: Path, count: int, name: str | None) -> None:
    """Implements `rlrun demos`."""
    if count > MAX_DEMONSTRATIONS:
        raise InputError(f"-n may be at most {MAX_DEMONSTRATIONS:,}")
    if os.path.lexists(out):
        raise InputError(f"{out} already exists; move it, or choose another")
    games = islice(solver_demonstrations(_choose_environments(config, name), config.seed), count)
    write_new_file(out, "".join(json.dumps(with_data_urls(game.row)) + "\n" for game in games))


def _choose_environments(config: Config, name: str | None) -> list[EnvironmentConfig]:
    """If several have the same name, the run's own is used, or else the earliest stage's."""
    by_name: dict[str, EnvironmentConfig] = {}
    for environment in (each for view in config.views for each in view.settings.environment):
        by_name.setdefault(environment.label, environment)
    if name is None:
        return list(by_name.values())
    if name not in by_name:
        raise InputError(f"--environment must name an environment{did_you_mean(name, by_name)}")
    return [by_name[name]]
