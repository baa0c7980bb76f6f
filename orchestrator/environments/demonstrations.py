"""Demonstrations: the games that the scripted solvers win, on training tasks."""

import random
from collections.abc import Iterator, Sequence

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.environments.games import SokobanConfig, WordleConfig
from orchestrator.environments.base import task_stream
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.integrations.games.base import Game, GameEnvironment
from orchestrator.integrations.games.sokoban import SokobanEnvironment
from orchestrator.integrations.games.wordle import WordleEnvironment
from orchestrator.records import Message, Task
from orchestrator.seeding import derive_seed

MAX_LOSSES_IN_A_ROW = 200
NO_SOLVER = "only an environment of kind `wordle` or `sokoban` has a solver to demonstrate it"


def build_game(config: WordleConfig | SokobanConfig) -> GameEnvironment:
    return WordleEnvironment(config) if config.kind == "wordle" else SokobanEnvironment(config)


def games_among(configs: Sequence[EnvironmentConfig]) -> list[WordleConfig | SokobanConfig]:
    return [each for each in configs if isinstance(each, WordleConfig | SokobanConfig)]


def solver_demonstrations(configs: Sequence[EnvironmentConfig], seed: int) -> Iterator[Task]:
    """Rows of `messages`, without end. Several games mix by their weights."""
    if not (games := games_among(configs)):
        raise InputError(NO_SOLVER)
    seed = derive_seed(seed, "demonstrations")
    environments = {each.label: build_game(each) for each in games}
    tasks = task_stream(list(environments.values()), [each.weight for each in games], seed)
    losses = dict.fromkeys(environments, 0)
    for number, (environment, task) in enumerate(tasks):
        beat()
        name, rng = environment.name, random.Random(derive_seed(seed, number))
        messages = _play(environments[name].game(task), rng)
        losses[name] = 0 if messages else losses[name] + 1
        if messages:
            row = {"environment": name, "task_id": task.id, "messages": messages}
            yield Task(task.id, row, f"the solver's game of {task.origin}")
        elif losses[name] == MAX_LOSSES_IN_A_ROW:
            raise InputError(
                f"the solver of `{name}` lost {MAX_LOSSES_IN_A_ROW} games in a row; raise `guesses`"
            )


def _play(game: Game, rng: random.Random) -> list[Message] | None:
    messages = game.opening().messages
    while game.turns_left:
        reply = game.solver_reply(rng)
        messages.append({"role": "assistant", "content": reply})
        observations = game.respond(reply).observations
        messages += observations if game.turns_left else []
    return messages if game.is_solved else None
