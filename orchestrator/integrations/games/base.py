"""What the games share: turns, rewards and snapshots."""

import hashlib
import json
import random
from abc import abstractmethod
from typing import Any

from orchestrator.config.environments.games import GameConfig
from orchestrator.environments.base import Environment, InitialObservation, Session, StepResult
from orchestrator.errors import InputError
from orchestrator.records import Grade, Message, Task, Turn


class Game(Session):
    """A turn is paid only for beating the best progress so far, so nothing is paid twice."""

    def __init__(self, config: GameConfig, puzzle: str) -> None:
        self._settings = config
        self._identity = config.model_dump_json(exclude={"weight", "words", "held_out"}) + puzzle
        self._turns, self._best = 0, 0.0

    @abstractmethod
    def introduction(self) -> str: ...

    @abstractmethod
    def play(self, reply: str) -> tuple[str | None, str]:
        """The move that was made, if the reply held a valid one, and what the player is told."""

    @abstractmethod
    def progress(self) -> float:
        """1 for a win, and only then."""

    @abstractmethod
    def solver_reply(self, rng: random.Random) -> str: ...

    @abstractmethod
    def save(self) -> Any:
        """The position, as JSON data."""

    @abstractmethod
    def load(self, saved: Any) -> None: ...

    @property
    def is_solved(self) -> bool:
        return self._best == 1

    @property
    def turns_left(self) -> int:
        return 0 if self.is_solved else self._settings.usual_turns - self._turns

    def opening(self) -> InitialObservation:
        return InitialObservation([{"role": "user", "content": self.introduction()}])

    def respond(self, reply: str) -> StepResult:
        if not self.turns_left:
            return StepResult()
        self._turns += 1
        move, observation = self.play(reply)
        before, self._best = self._best, max(self._best, self.progress())
        return StepResult(
            [{"role": "user", "content": "Solved." if self.is_solved else observation}],
            reward=self._settings.progress_reward * (self._best - before),
            done=not self.turns_left,
            info={"move": move},
        )

    async def prepare(self) -> InitialObservation:
        return self.opening()

    async def advance(self, turn: Turn) -> StepResult:
        return self.respond(turn.text)

    async def grade(self, messages: list[Message]) -> Grade:
        return Grade(float(self.is_solved), components={"solved": float(self.is_solved)})

    async def snapshot(self) -> bytes:
        return self._sealed(json.dumps([self._turns, self._best, self.save()]).encode())

    async def restore(self, snapshot: bytes) -> None:
        state = snapshot.partition(b"\n")[0]
        if snapshot != self._sealed(state):
            raise InputError("the snapshot is damaged, or is of another task or other settings")
        self._turns, self._best, saved = json.loads(state)
        self.load(saved)

    def _sealed(self, state: bytes) -> bytes:
        checksum = hashlib.sha256(self._identity.encode() + state).hexdigest()
        return b"%s\n%s\n" % (state, checksum.encode())


class GameEnvironment(Environment):
    @abstractmethod
    def game(self, task: Task) -> Game: ...

    def check(self, task: Task) -> InitialObservation:
        return self.game(task).opening()

    def open(self, task: Task, group_seed: int, seed: int) -> Session:
        return self.game(task)
