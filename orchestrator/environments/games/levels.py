"""Sokoban's levels. Each is found by playing backwards from a win, so it has a solution."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from orchestrator.config.environments.games import SokobanConfig
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.seeding import derive_seed

ROW = 16
"""A square is `row * ROW + column`. No board is as wide, so no step wraps around."""
STEPS = {"up": -ROW, "down": ROW, "left": -1, "right": 1}
HELD_OUT_SHARE = 4
MAX_POSITIONS = 20_000
"""A search goes no deeper once it has met so many."""
MAX_ROOMS, MAX_POSITIONS_IN_ALL = 2_000, 500_000
"""For one level."""


class Position(NamedTuple):
    player: int
    boxes: frozenset[int]


@dataclass(frozen=True)
class Room:
    floor: frozenset[int]
    targets: frozenset[int]

    def after(self, position: Position, step: int) -> Position | None:
        """None where the way is blocked."""
        player, boxes = position.player + step, position.boxes
        if player not in boxes:
            return Position(player, boxes) if player in self.floor else None
        is_free = player + step in self.floor and player + step not in boxes
        return Position(player, boxes - {player} | {player + step}) if is_free else None

    def before(self, position: Position) -> Iterator[Position]:
        player, boxes = position
        for step in STEPS.values():
            if player - step in self.floor and player - step not in boxes:
                yield Position(player - step, boxes)
                if player + step in boxes:
                    yield Position(player - step, boxes - {player + step} | {player})


@dataclass(frozen=True)
class Level:
    room: Room
    start: Position

    @property
    def fingerprint(self) -> int:
        squares = self.room.floor, self.room.targets, self.start.boxes
        return derive_seed(self.start.player, str([sorted(each) for each in squares]))


@lru_cache(maxsize=16)
def moves_to_win(room: Room, depth: int) -> dict[Position, int]:
    """The fewest, from every position that is near enough to a win."""
    frontier = [Position(square, room.targets) for square in sorted(room.floor - room.targets)]
    distances = dict.fromkeys(frontier, 0)
    for distance in range(1, depth + 1):
        earlier = (each for position in frontier for each in room.before(position))
        frontier = list(dict.fromkeys(each for each in earlier if each not in distances))
        distances |= dict.fromkeys(frontier, distance)
        if len(distances) > MAX_POSITIONS:
            break
    return distances


def make_level(config: SokobanConfig, seed: int, is_held_out: bool) -> Level:
    """A level's own content says on which side it is, so no seed can put it on the other."""
    rng, searched = random.Random(derive_seed("sokoban", seed, is_held_out)), 0
    for _ in range(MAX_ROOMS):
        beat()
        room = _room(config, rng)
        distances = moves_to_win(room, config.max_solution)
        for start in _starts(room, distances, config.min_solution, rng):
            level = Level(room, start)
            if (level.fingerprint % HELD_OUT_SHARE == 0) == is_held_out:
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
    room: Room, distances: dict[Position, int], least: int, rng: random.Random
) -> list[Position]:
    """Those at one distance, so that short solutions are as common as long ones."""
    starts: dict[int, list[Position]] = {}
    for position, distance in distances.items():
        if distance >= least and position.boxes.isdisjoint(room.targets):
            starts.setdefault(distance, []).append(position)
    chosen = rng.choice(list(starts.values())) if starts else []
    return rng.sample(chosen, len(chosen))
