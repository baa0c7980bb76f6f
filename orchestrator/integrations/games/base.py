"""What the games share: their settings, turns, rewards, snapshots and demonstrations."""

import hashlib
import json
import random
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from orchestrator.config.checks import CheckContext
from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.issues import Issue
from orchestrator.config.section import Fraction, Text
from orchestrator.environments.base import Environment, InitialObservation, Session, StepResult
from orchestrator.errors import InputError
from orchestrator.images.messages import with_pieces
from orchestrator.records import Grade, Image, Message, Task, Turn

Turns = Annotated[int, Field(ge=1, le=200)]


class GameConfig(EnvironmentConfig):
    """A game with a scripted solver."""

    rules: Text | None = None
    """Your own wording of the rules, which open the first message."""
    progress_reward: Fraction = 0.5
    """The total reward for progress towards a win, besides the 1 for winning. With 0, the mean
    reward is the solve rate."""

    may_save_state = True
    has_solver = True
    runs_in_process = True

    def check(self, context: CheckContext) -> Iterator[Issue]:
        if context.settings.rollout.max_turns < self.default_max_turns:
            message = f"cuts short the {self.default_max_turns} turns of `{self.label}`; remove it"
            yield context.warning("rollout.max_turns", message, ".")
        evaluation, count = context.settings.evaluation, self.held_out_count
        if count and evaluation.skip + (evaluation.instances or 0) > count:
            message = f"`{self.label}` holds out only {count} tasks; lower it, or raise `held_out`"
            setting = "instances" if evaluation.instances else "skip"
            yield context.warning(f"evaluation.{setting}", message, ".held_out")

    def _try_first_task(self, context: CheckContext, key: str) -> Iterator[Issue]:
        try:
            environment = self.build(sandboxes=None)
            environment.check_task(environment.train_tasks[0])
        except InputError as error:
            yield context.error(key, str(error), ".")


class Game(Session):
    """One game. A turn is rewarded only for beating the best progress so far."""

    def __init__(self, config: GameConfig, puzzle: str) -> None:
        self._settings = config
        neutral = {"weight", "graders", "words", "held_out"}
        self._identity = config.model_dump_json(exclude=neutral) + puzzle
        self._turns, self._best = 0, 0.0

    @abstractmethod
    def introduction(self) -> str: ...

    @abstractmethod
    def make_move(self, reply: str) -> tuple[str | None, str]:
        """Returns the move, or None if the reply has no valid one, and the text to show next."""

    def pictures(self) -> list[Image]:
        """What follows the text of each message."""
        return []

    @abstractmethod
    def progress(self) -> float:
        """Between 0 and 1. It is 1 only for a win."""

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
        return 0 if self.is_solved else self._settings.default_max_turns - self._turns

    def initial_observation(self) -> InitialObservation:
        return InitialObservation([self._message(self.introduction())])

    def respond(self, reply: str) -> StepResult:
        if not self.turns_left:
            return StepResult()
        self._turns += 1
        move, observation = self.make_move(reply)
        before, self._best = self._best, max(self._best, self.progress())
        return StepResult(
            [
                {"role": "user", "content": "Solved."}
                if self.is_solved
                else self._message(observation)
            ],
            reward=self._settings.progress_reward * (self._best - before),
            done=not self.turns_left,
            info={"move": move},
        )

    async def prepare(self) -> InitialObservation:
        return self.initial_observation()

    async def advance(self, turn: Turn) -> StepResult:
        return self.respond(turn.text)

    async def grade(self, messages: list[Message]) -> Grade:
        return Grade(float(self.is_solved), components={"solved": float(self.is_solved)})

    async def snapshot(self) -> bytes:
        return self._with_checksum(json.dumps([self._turns, self._best, self.save()]).encode())

    async def restore(self, snapshot: bytes) -> None:
        state = snapshot.partition(b"\n")[0]
        if snapshot != self._with_checksum(state):
            raise InputError("the snapshot is damaged, or is of another task or other settings")
        self._turns, self._best, saved = json.loads(state)
        self.load(saved)

    def _message(self, text: str) -> Message:
        return with_pieces({"role": "user"}, [text, *self.pictures()])

    def _with_checksum(self, state: bytes) -> bytes:
        checksum = hashlib.sha256(self._identity.encode() + state).hexdigest()
        return b"%s\n%s\n" % (state, checksum.encode())


class GameEnvironment(Environment):
    @abstractmethod
    def game(self, task: Task) -> Game: ...

    def check_task(self, task: Task) -> InitialObservation:
        return self.game(task).initial_observation()

    def open(self, task: Task, group_seed: int, seed: int) -> Session:
        return self.game(task)

    def demonstrate(self, task: Task, rng: random.Random) -> list[Message] | None:
        game = self.game(task)
        messages = game.initial_observation().messages
        while game.turns_left:
            reply = game.solver_reply(rng)
            messages.append({"role": "assistant", "content": reply})
            observations = game.respond(reply).observations
            messages += observations if game.turns_left else []
        return messages if game.is_solved else None
