"""Whether a config's games can be set up, played to their end and demonstrated."""

import os
from collections.abc import Iterator

from orchestrator.config.environments.games import GameConfig, SokobanConfig, WordleConfig
from orchestrator.config.issues import Issue
from orchestrator.config.run import Config
from orchestrator.errors import InputError


def game_faults(config: Config) -> Iterator[Issue]:
    for number, game in enumerate(config.environment):
        if isinstance(game, WordleConfig | SokobanConfig):
            yield from _setup_faults(f"environment.{number}", game)
            yield from _limit_faults(f"environment.{number}", game, config)
    has_solver = any(isinstance(each, GameConfig) for each in config.environment)
    for key, stage in config.sft_stages:
        if stage.demonstrations and not has_solver:
            message = "needs an environment with a solver, `wordle` or `sokoban`; or set `data`"
            yield Issue(f"{key}.demonstrations", message, related=("environment",))


def _setup_faults(key: str, game: WordleConfig | SokobanConfig) -> Iterator[Issue]:
    from orchestrator.environments.demonstrations import build_game  # most configs have no game

    if game.kind == "sokoban" and game.min_solution > game.max_solution:
        message = f"is above `max_solution` ({game.max_solution}); lower it, or raise that"
        yield Issue(f"{key}.min_solution", message, related=(f"{key}.max_solution",))
    elif all(map(os.path.isfile, game.needs.files.values())):  # a missing one is reported elsewhere
        try:
            environment = build_game(game)
            environment.check(environment.train_tasks[0])
        except InputError as error:
            yield Issue(f"{key}.words" if game.needs.files else key, str(error), related=(key,))


def _limit_faults(key: str, game: GameConfig, config: Config) -> Iterator[Issue]:
    if config.rollout.max_turns < game.usual_turns:
        message = f"cuts short the {game.usual_turns} turns of `{game.label}`; remove it"
        yield Issue("rollout.max_turns", message, "warning", related=(key,))
    evaluation, count = config.evaluation, game.held_out_count
    if count and evaluation.skip + (evaluation.instances or 0) > count:
        message = f"`{game.label}` holds out only {count} tasks; lower it, or raise `held_out`"
        setting = "instances" if evaluation.instances else "skip"
        yield Issue(f"evaluation.{setting}", message, "warning", related=(f"{key}.held_out",))
