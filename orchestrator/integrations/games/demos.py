"""Writes the games of the scripted solvers as rows for supervised fine-tuning."""

import json
import os
from itertools import islice
from pathlib import Path

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.run import Config
from orchestrator.config.stages import MAX_DEMONSTRATIONS
from orchestrator.environments.demonstrations import solver_demonstrations
from orchestrator.errors import InputError, did_you_mean
from orchestrator.text_files import write_new_file


def write_demos(config: Config, out: Path, count: int, name: str | None) -> None:
    if count > MAX_DEMONSTRATIONS:
        raise InputError(f"-n may be at most {MAX_DEMONSTRATIONS:,}")
    if os.path.lexists(out):
        raise InputError(f"{out} already exists; move it, or choose another")
    games = islice(solver_demonstrations(_choose_environments(config, name), config.seed), count)
    write_new_file(out, "".join(json.dumps(game.row) + "\n" for game in games))


def _choose_environments(config: Config, name: str | None) -> list[EnvironmentConfig]:
    """Of two with one name, the run's own counts, and then the earlier stage's."""
    by_name: dict[str, EnvironmentConfig] = {}
    for environment in (each for view in config.views for each in view.config.environment):
        by_name.setdefault(environment.label, environment)
    if name is None:
        return list(by_name.values())
    if name not in by_name:
        raise InputError(f"--environment must name an environment{did_you_mean(name, by_name)}")
    return [by_name[name]]
