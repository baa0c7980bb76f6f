"""The `sokoban` environment: push boxes onto targets, one move a turn."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count, product
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, NonNegativeInt

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.issues import Issue
from orchestrator.data.tasks import SeedList
from orchestrator.environments.base import Environment
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.images.drawing import Shape, draw
from orchestrator.integrations.games.base import Game, GameConfig, GameEnvironment, Turns
from orchestrator.integrations.games.moves import read_move
from orchestrator.records import Image, Task
from orchestrator.seeding import derive_seed

ROW = 16
"""A square is `row * ROW + column`. No board is as wide, so no step wraps around."""
STEPS = {"up": -ROW, "down": ROW, "left": -1, "right": 1}
HELD_OUT_ONE_IN = 4
MAX_POSITIONS = 20_000
"""The search of one room goes no deeper once it has seen this many states."""
MAX_ROOMS, MAX_POSITIONS_IN_ALL = 2_000, 500_000
"""The limits on the search for one level."""


RULES = (
    "You are P. Push each box B onto a target T within {turns} moves. # and the edge are walls, "
    "* is a box on a target, + is you on one. Reply with one move: up, down, left or right."
)
PICTURE_RULES = (
    "You are the blue circle. Push each brown box onto a red target within {turns} moves. Black "
    "squares are walls, and a box on a target is green. Reply with one move: up, down, left or "
    "right."
)
SQUARE_PIXELS = 48
MOVES = {name: move for move in STEPS for name in (move, move[0])}
TRAINING_LEVELS = 100_000
MAX_REPEATS = 200
"""After this many consecutive duplicates, there are taken to be no more levels to hold out."""


class SokobanConfig(GameConfig):
    """Push boxes onto targets."""

    kind: Literal["sokoban"]
    size: Annotated[int, Field(ge=3, le=10)] = 5
    """The side of the board, inside its outer wall."""
    boxes: Annotated[int, Field(ge=1, le=4)] = 1
    """The number of boxes. No box starts on a target."""
    walls: NonNegativeInt = 2
    """The number of wall squares on the board."""
    min_solution: Turns = 2
    """The fewest moves that a level's shortest solution has."""
    max_solution: Turns = 8
    """The most moves that a level's shortest solution has."""
    spare_moves: Annotated[int, Field(ge=0, le=200)] = 4
    """How many turns a game allows beyond `max_solution`. An invalid move uses one up."""
    view: Literal["board", "words", "picture"] = "board"
    """What follows a move: the board, or where boxes and targets lie from the player, as in
    `Box: 1 up, 2 left.` With either, the first message has the board. With `picture`, every
    message has the board as an image, and never as text."""
    held_out: Annotated[int, Field(ge=1, le=10_000)] = 128
    """Levels to evaluate on."""

    @property
    def default_max_turns(self) -> int:
        return self.max_solution + self.spare_moves

    @property
    def is_endless(self) -> bool:
        return True

    @property
    def held_out_count(self) -> int:
        return self.held_out

    @property
    def picture_side(self) -> int | None:
        return (self.size + 1) * SQUARE_PIXELS if self.view == "picture" else None

    @requires(Access.FILES)
    def check_levels(self, context: CheckContext) -> Iterator[Issue]:
        if self.min_solution > self.max_solution:
            message = f"is above `max_solution` ({self.max_solution}); lower it, or raise that"
            yield context.error(".min_solution", message, ".max_solution")
        else:
            yield from self._try_first_task(context, ".")

    def build(self, sandboxes: object) -> Environment:
        return SokobanEnvironment(self)


class BoardState(NamedTuple):
    player: int
    boxes: frozenset[int]


@dataclass(frozen=True)
class Room:
    floor: frozenset[int]
    targets: frozenset[int]

    def after(self, position: BoardState, step: int) -> BoardState | None:
        """The state after a step, or None if the way is blocked."""
        player, boxes = position.player + step, position.boxes
        if player not in boxes:
            return BoardState(player, boxes) if player in self.floor else None
        is_free = player + step in self.floor and player + step not in boxes
        return BoardState(player, boxes - {player} | {player + step}) if is_free else None

    def before(self, position: BoardState) -> Iterator[BoardState]:
        """The states from which one step leads to this one."""
        player, boxes = position
        for step in STEPS.values():
            if player - step in self.floor and player - step not in boxes:
                yield BoardState(player - step, boxes)
                if player + step in boxes:
                    yield BoardState(player - step, boxes - {player + step} | {player})


@dataclass(frozen=True)
class Level:
    room: Room
    start: BoardState

    @property
    def fingerprint(self) -> int:
        squares = self.room.floor, self.room.targets, self.start.boxes
        return derive_seed(self.start.player, str([sorted(each) for each in squares]))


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
        """If levels are scarce, a seed that finds none reuses another's, so the run continues."""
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
        config = self._config
        if config.view == "picture":
            return config.rules or PICTURE_RULES.format(turns=config.default_max_turns)
        rules = config.rules or RULES.format(turns=config.default_max_turns)
        return "\n".join(dict.fromkeys([rules, self._board(), self._view()]))

    def pictures(self) -> list[Image]:
        if not (side := self._config.picture_side):
            return []
        return [draw(side, self._shapes(), background="black")]

    def make_move(self, reply: str) -> tuple[str | None, str]:
        if not (name := read_move(reply, MOVES.__contains__)):
            return None, f"Invalid: reply up, down, left or right.\n{self._view()}"
        if not (position := self._room.after(self._position, STEPS[MOVES[name]])):
            return None, f"Blocked.\n{self._view()}"
        self._position = position
        return MOVES[name], self._view()

    def progress(self) -> float:
        return 1 - self._distance(self._position) / self._shortest

    def solver_reply(self, rng: random.Random) -> str:
        """A move on a shortest path to a win."""
        return min(
            rng.sample(list(STEPS), len(STEPS)),
            key=lambda move: self._distance(self._room.after(self._position, STEPS[move])),
        )

    def save(self) -> list[int]:
        return [self._position.player, *sorted(self._position.boxes)]

    def load(self, saved: list[int]) -> None:
        self._position = BoardState(saved[0], frozenset(saved[1:]))

    def _distance(self, position: BoardState | None) -> float:
        return self._distances.get(position, float("inf")) if position else float("inf")

    def _view(self) -> str:
        if self._config.view == "picture":
            return ""
        if self._config.view == "board":
            return self._board()
        things = ("Box", self._position.boxes), ("Target", self._room.targets)
        return " ".join(
            f"{name}: {self._directions_to(square)}."
            for name, each in things
            for square in sorted(each)
        )

    def _directions_to(self, square: int) -> str:
        (row, column), (own_row, own_column) = (
            divmod(each, ROW) for each in (square, self._position.player)
        )
        down, right = row - own_row, column - own_column
        lengths = {"up": -down, "down": down, "left": -right, "right": right}
        return ", ".join(f"{n} {move}" for move, n in lengths.items() if n > 0) or "here"

    def _board(self) -> str:
        side = range(self._config.size)
        return "\n".join(" ".join(self._symbol(r * ROW + c) for c in side) for r in side)

    def _symbol(self, square: int) -> str:
        if square not in self._room.floor:
            return "#"
        player, boxes = self._position
        symbols = "P+" if square == player else "B*" if square in boxes else ".T"
        return symbols[square in self._room.targets]

    def _shapes(self) -> Iterator[Shape]:
        """The player is smaller than a target, so that one which they stand on still shows."""
        player, boxes = self._position
        for square in sorted(self._room.floor):
            y, x = ((1 + each) * SQUARE_PIXELS for each in divmod(square, ROW))
            is_target = square in self._room.targets
            yield Shape("square", "gray", x, y, SQUARE_PIXELS // 2)
            yield Shape("square", "white", x, y, SQUARE_PIXELS // 2 - 1)
            if square in boxes:
                yield Shape("square", "green" if is_target else "brown", x, y, 18)
            elif is_target:
                yield Shape("circle", "red", x, y, 19)
            if square == player:
                yield Shape("circle", "blue", x, y, 14)


# Each level is found by searching backwards from a win, so it has a solution.


@lru_cache(maxsize=16)
def moves_to_win(room: Room, depth: int) -> dict[BoardState, int]:
    """The length of the shortest solution, for every state within `depth` moves of a win."""
    frontier = [BoardState(square, room.targets) for square in sorted(room.floor - room.targets)]
    distances = dict.fromkeys(frontier, 0)
    for distance in range(1, depth + 1):
        earlier = (each for position in frontier for each in room.before(position))
        frontier = list(dict.fromkeys(each for each in earlier if each not in distances))
        distances |= dict.fromkeys(frontier, distance)
        if len(distances) > MAX_POSITIONS:
            break
    return distances


def make_level(config: SokobanConfig, seed: int, is_held_out: bool) -> Level:
    """A level's content decides whether it is held out, so no seed can put it on both sides."""
    rng, searched = random.Random(derive_seed("sokoban", seed, is_held_out)), 0
    for _ in range(MAX_ROOMS):
        beat()
        room = _room(config, rng)
        distances = moves_to_win(room, config.max_solution)
        for start in _starts(room, distances, config.min_solution, rng):
            level = Level(room, start)
            if (level.fingerprint % HELD_OUT_ONE_IN == 0) == is_held_out:
                return level
        if (searched := searched + len(distances)) > MAX_POSITIONS_IN_ALL:
            break
    raise InputError(
        f"found no level that takes {config.min_solution} to {config.max_solution} moves; widen "
        "`min_solution` to `max_solution`, lower `boxes` or `walls`, or change `size`"
    )


def _room(config: SokobanConfig, rng: random.Random) -> Room:
    squares = [row * ROW + column for row, column in product(range(config.size), repeat=2)]
    floor = rng.sample(squares, len(squares))[config.walls :]
    return Room(frozenset(floor), frozenset(floor[: config.boxes]))


def _starts(
    room: Room, distances: dict[BoardState, int], min_distance: int, rng: random.Random
) -> list[BoardState]:
    """The states at one random distance, so that short solutions are as common as long ones."""
    starts: dict[int, list[BoardState]] = {}
    for position, distance in distances.items():
        if distance >= min_distance and position.boxes.isdisjoint(room.targets):
            starts.setdefault(distance, []).append(position)
    chosen = rng.choice(list(starts.values())) if starts else []
    return rng.sample(chosen, len(chosen))
