from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.section import FilePath, Fraction, Text

HELD_OUT_BUILT_IN_WORDS = 64

Turns = Annotated[int, Field(ge=1, le=200)]


class GameConfig(EnvironmentConfig):
    """A game that is played in plain text, and has a scripted solver."""

    rules: Text | None = None
    """Your own wording of the rules, which open the first message."""
    progress_reward: Fraction = 0.5
    """What getting nearer to a win pays in all, besides the 1 for winning. With 0, the mean
    reward is the solve rate."""

    has_solver = True

    may_save_state = True


class WordleConfig(GameConfig):
    """Guess a hidden word."""

    kind: Literal["wordle"]
    words: FilePath | None = None
    """A text file of words. Left out: a built-in list, of 3 to 5 letters."""
    word_length: Annotated[int, Field(ge=2, le=20)] = 5
    """Words of other lengths are passed over."""
    guesses: Turns = 6
    """Turns in a game. An invalid guess uses one up."""
    listed_only: bool = False
    """Whether a guess must be on the list. Otherwise any letters will do."""
    held_out: PositiveInt | None = None
    """Words to evaluate on, up to half. Left out: 64 built-in ones, or a fifth of a file's."""

    @property
    def usual_turns(self) -> int:
        return self.guesses

    @property
    def held_out_count(self) -> int | None:
        return self.held_out or (None if self.words else HELD_OUT_BUILT_IN_WORDS)


class SokobanConfig(GameConfig):
    """Push boxes onto targets."""

    kind: Literal["sokoban"]
    size: Annotated[int, Field(ge=3, le=10)] = 5
    """The side of the board, inside its outer wall."""
    boxes: Annotated[int, Field(ge=1, le=4)] = 1
    """None starts on a target."""
    walls: NonNegativeInt = 2
    """Squares of wall on the board."""
    min_solution: Turns = 2
    """The fewest moves that a level's shortest solution has."""
    max_solution: Turns = 8
    """The most moves that a level's shortest solution has."""
    spare_moves: Annotated[int, Field(ge=0, le=200)] = 4
    """A game has `max_solution` turns and these. An invalid move uses one up."""
    view: Literal["board", "words"] = "board"
    """What follows a move: the board, or where boxes and targets lie from the player, as in
    `Box: 1 up, 2 left.` The first message always has the board."""
    held_out: Annotated[int, Field(ge=1, le=10_000)] = 128
    """Levels to evaluate on."""

    @property
    def usual_turns(self) -> int:
        return self.max_solution + self.spare_moves

    @property
    def held_out_count(self) -> int:
        return self.held_out
