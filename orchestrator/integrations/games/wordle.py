"""The `wordle` environment: guess a hidden word from what each guess reveals of its letters."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.issues import Issue
from orchestrator.config.section import FilePath
from orchestrator.environments.base import Environment
from orchestrator.errors import InputError
from orchestrator.integrations.games.base import Game, GameConfig, GameEnvironment, Turns
from orchestrator.integrations.games.moves import normalize_text, read_move
from orchestrator.records import Task
from orchestrator.seeding import derive_seed
from orchestrator.text_files import open_text
from orchestrator.wording import counted

BUILT_IN_WORDS = Path(__file__).with_name("words.txt")
MAX_CHARACTERS = 10_000_000
HELD_OUT_ONE_IN = 5


HELD_OUT_BUILT_IN_WORDS = 64
RULES = (
    "Guess my {word_length}-letter word in {guesses} tries. I mark each letter green (right "
    "place), yellow (elsewhere in the word) or gray (not in it). Reply with one word."
)
MARK_SCORES = {"green": 1.0, "yellow": 0.5, "gray": 0.0}
GUESSES_COMPARED, SECRETS_SAMPLED = 20, 50
Marks = tuple[str, ...]


class WordleConfig(GameConfig):
    """Guess a hidden word."""

    kind: Literal["wordle"]
    words: FilePath | None = None
    """A text file of words. Default: a built-in list, of 3 to 5 letters."""
    word_length: Annotated[int, Field(ge=2, le=20)] = 5
    """Words of other lengths are ignored."""
    guesses: Turns = 6
    """Turns in a game. An invalid guess uses one up."""
    listed_only: bool = False
    """Whether a guess must be on the list. Otherwise any letters will do. The built-in list lacks
    most English words."""
    held_out: PositiveInt | None = None
    """Words to evaluate on, up to half. Default: 64 built-in ones, or a fifth of a file's."""

    @property
    def default_max_turns(self) -> int:
        return self.guesses

    @property
    def held_out_count(self) -> int | None:
        return self.held_out or (None if self.words else HELD_OUT_BUILT_IN_WORDS)

    def pin_held_out(self, count: int) -> None:
        if self.words:
            self.held_out = count

    @requires(Access.FILES)
    def check_words(self, context: CheckContext) -> Iterator[Issue]:
        if not self.words or Path(self.words).is_file():  # a missing file is reported elsewhere
            yield from self._try_first_task(context, ".words" if self.words else ".")

    def build(self, sandboxes: object) -> Environment:
        return WordleEnvironment(self)


class WordleEnvironment(GameEnvironment):
    def __init__(self, config: WordleConfig) -> None:
        self.name, self.config = config.label, config
        self.training_words, held_out = split_words(config)
        self.listed = frozenset([*self.training_words, *held_out])
        self.train_tasks, self.eval_tasks = _tasks(self.training_words), _tasks(held_out)

    def game(self, task: Task) -> Game:
        return Wordle(self, task.row["word"])


class Wordle(Game):
    def __init__(self, environment: WordleEnvironment, secret: str) -> None:
        super().__init__(environment.config, secret)
        self._environment, self._config, self._secret = environment, environment.config, secret
        self._clues: dict[str, Marks] = {}

    def introduction(self) -> str:
        return self._config.rules or RULES.format_map(dict(self._config))

    def make_move(self, reply: str) -> tuple[str | None, str]:
        length, tries = self._config.word_length, f"Tries left: {self.turns_left}."
        guess = read_move(reply, lambda word: len(word) == length and word.isalpha())
        if guess is None:
            return None, f"Invalid: reply with one {length}-letter word. {tries}"
        if self._config.listed_only and guess not in self._environment.listed:
            return None, f"Invalid: {guess} is not on my list. {tries}"
        marks = self._clues[guess] = mark_guess(guess, self._secret)
        return guess, f"{', '.join(map(' '.join, zip(guess, marks, strict=True)))}. {tries}"

    def progress(self) -> float:
        scores = (sum(MARK_SCORES[each] for each in marks) for marks in self._clues.values())
        return max(scores, default=0) / self._config.word_length

    def solver_reply(self, rng: random.Random) -> str:
        """The solver knows only training words, so no demonstration shows a held-out one."""
        return best_guess(self._environment.training_words, self._clues, rng)

    def save(self) -> list[str]:
        return sorted(self._clues)

    def load(self, saved: list[str]) -> None:
        self._clues = {guess: mark_guess(guess, self._secret) for guess in saved}


def split_words(config: WordleConfig) -> tuple[list[str], list[str]]:
    """The training words and the held-out words. The order in the file does not matter."""
    listed = _read_words(Path(config.words or BUILT_IN_WORDS))
    fitting = {word for word in listed if len(word) == config.word_length and word.isalpha()}
    words = sorted(fitting, key=lambda word: (derive_seed(word), word))
    source = config.words or "the built-in list"
    found = f"{source} has {counted(len(words), 'word')} of {config.word_length} letters"
    if len(words) < 2:
        raise InputError(
            f"{found}, and a game needs 2; change `word_length`, or set `words` to a file with a "
            "word on each line"
        )
    count = config.held_out_count or max(1, len(words) // HELD_OUT_ONE_IN)
    if count > len(words) // 2:
        raise InputError(f"{found}; lower `held_out` to at most {len(words) // 2}")
    return words[count:], words[:count]


def _read_words(path: Path) -> list[str]:
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path}: a word list may have at most {MAX_CHARACTERS:,} characters")
    return normalize_text(text).split()


def _tasks(words: list[str]) -> list[Task]:
    return [Task(f"word-{word}", {"word": word}, origin=f"task word-{word}") for word in words]


def mark_guess(guess: str, secret: str) -> Marks:
    """Each letter of the secret matches one of the guess: greens first, then left to right."""
    unmatched = [wanted for given, wanted in zip(guess, secret, strict=True) if given != wanted]
    marks = []
    for given, wanted in zip(guess, secret, strict=True):
        if given == wanted:
            marks.append("green")
        elif given in unmatched:
            unmatched.remove(given)
            marks.append("yellow")
        else:
            marks.append("gray")
    return tuple(marks)


def best_guess(words: Sequence[str], clues: dict[str, Marks], rng: random.Random) -> str:
    """Samples words that fit the clues, and picks the one whose marks distinguish the most."""
    possible = [
        w for w in words if all(mark_guess(guess, w) == seen for guess, seen in clues.items())
    ]
    sample = rng.sample(possible, min(SECRETS_SAMPLED, len(possible)))
    return max(
        sample[:GUESSES_COMPARED], key=lambda guess: len({mark_guess(guess, w) for w in sample})
    )
