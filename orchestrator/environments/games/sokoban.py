"""Push boxes onto targets, one move a turn."""

import random
from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import count

from orchestrator.config.environments.games import SokobanConfig
from orchestrator.environments.games.game import Game, GameEnvironment
from orchestrator.environments.games.levels import (
    ROW,
    STEPS,
    Level,
    Position,
    make_level,
    moves_to_win,
)
from orchestrator.environments.games.moves import read_move
from orchestrator.environments.seeds import SeedList
from orchestrator.errors import InputError
from orchestrator.records import Task

RULES = (
    "You are P. Push each box B onto a target T within {turns} moves. # and the edge are walls, "
    "* is a box on a target, + is you on one. Reply with one move: up, down, left or right."
)
MOVES = {name: move for move in STEPS for name in (move, move[0])}
TRAINING_LEVELS = 100_000
MAX_REPEATS = 200
"""In a row, before the held-out levels are taken to have run out."""


class SokobanEnvironment(GameEnvironment):
    tasks_to_check = 16

    def __init__(self, config: SokobanConfig) -> None:
        self.name, self._config = config.label, config
        self.train_tasks = SeedList(range(TRAINING_LEVELS), "level", {"held_out": False})
        self.eval_tasks = SeedList(range(config.held_out), "held-out", {"held_out": True})
        self._training_level: Callable[[int], Level] = lru_cache(64)(self._make_training_level)

    async def start(self) -> None:
        _ = self._held_out_levels

    def game(self, task: Task) -> Game:
        seed, is_held_out = task.row["seed"], task.row["held_out"]
        level = self._held_out_levels[seed] if is_held_out else self._training_level(seed)
        return Sokoban(self._config, level)

    def _make_training_level(self, seed: int) -> Level:
        """Where levels are scarce, a seed that finds none borrows one, and the run goes on."""
        try:
            return make_level(self._config, seed, is_held_out=False)
        except InputError:
            if not seed:
                raise
            return self._training_level(seed // 2)

    @cached_property
    def _held_out_levels(self) -> list[Level]:
        first_seeds: dict[Level, int] = {}
        for seed in count():
            first_seeds.setdefault(make_level(self._config, seed, is_held_out=True), seed)
            if len(first_seeds) == self._config.held_out:
                break
            if seed - next(reversed(first_seeds.values())) > MAX_REPEATS:
                raise InputError(
                    f"`{self.name}` has only {len(first_seeds)} levels to hold out; lower "
                    "`held_out`, or raise `size`, `walls` or `max_solution`"
                )
        return list(first_seeds)


class Sokoban(Game):
    def __init__(self, config: SokobanConfig, level: Level) -> None:
        super().__init__(config, str(level.fingerprint))
        self._config, self._room, self._position = config, level.room, level.start
        self._distances = moves_to_win(level.room, config.max_solution)
        self._shortest = self._distances[level.start]

    def introduction(self) -> str:
        rules = self._config.rules or RULES.format(turns=self._config.usual_turns)
        return "\n".join(dict.fromkeys([rules, self._board(), self._view()]))

    def play(self, reply: str) -> tuple[str | None, str]:
        if not (name := read_move(reply, MOVES.__contains__)):
            return None, f"Invalid: reply up, down, left or right.\n{self._view()}"
        if not (position := self._room.after(self._position, STEPS[MOVES[name]])):
            return None, f"Blocked.\n{self._view()}"
        self._position = position
        return MOVES[name], self._view()

    def progress(self) -> float:
        return 1 - self._distance(self._position) / self._shortest

    def solver_reply(self, rng: random.Random) -> str:
        """Plays a shortest solution from the start."""
        return min(
            rng.sample(list(STEPS), len(STEPS)),
            key=lambda move: self._distance(self._room.after(self._position, STEPS[move])),
        )

    def save(self) -> list[int]:
        return [self._position.player, *sorted(self._position.boxes)]

    def load(self, saved: list[int]) -> None:
        self._position = Position(saved[0], frozenset(saved[1:]))

    def _distance(self, position: Position | None) -> float:
        return self._distances.get(position, float("inf")) if position else float("inf")

    def _view(self) -> str:
        if self._config.view == "board":
            return self._board()
        things = ("Box", self._position.boxes), ("Target", self._room.targets)
        return " ".join(
            f"{name}: {self._way_to(square)}." for name, each in things for square in sorted(each)
        )

    def _way_to(self, square: int) -> str:
        (row, column), (own_row, own_column) = (
            divmod(each, ROW) for each in (square, self._position.player)
        )
        down, right = row - own_row, column - own_column
        lengths = {"up": -down, "down": down, "left": -right, "right": right}
        return ", ".join(f"{n} {move}" for move, n in lengths.items() if n > 0) or "here"

    def _board(self) -> str:
        side = range(self._config.size)
        return "\n".join(" ".join(self._sign(r * ROW + c) for c in side) for r in side)

    def _sign(self, square: int) -> str:
        if square not in self._room.floor:
            return "#"
        player, boxes = self._position
        signs = "P+" if square == player else "B*" if square in boxes else ".T"
        return signs[square in self._room.targets]
