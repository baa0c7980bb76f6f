"""Wordle's words, and which of them are held out."""

from pathlib import Path

from orchestrator.config.environments.games import WordleConfig
from orchestrator.environments.games.moves import folded
from orchestrator.errors import InputError
from orchestrator.seeding import derive_seed
from orchestrator.text_files import open_text
from orchestrator.wording import counted

BUILT_IN = Path(__file__).with_name("words.txt")
MAX_CHARACTERS = 10_000_000
USUAL_HELD_OUT_SHARE = 5


def split_words(config: WordleConfig) -> tuple[list[str], list[str]]:
    """Those to train on and those to evaluate on, whatever their order in the file."""
    listed = _read(Path(config.words or BUILT_IN))
    fitting = {word for word in listed if len(word) == config.word_length and word.isalpha()}
    words = sorted(fitting, key=lambda word: (derive_seed(word), word))
    source = config.words or "the built-in list"
    found = f"{source} has {counted(len(words), 'word')} of {config.word_length} letters"
    if len(words) < 2:
        raise InputError(
            f"{found}, and a game needs 2; change `word_length`, or set `words` to a file with a "
            "word on each line"
        )
    count = config.held_out_count or max(1, len(words) // USUAL_HELD_OUT_SHARE)
    if count > len(words) // 2:
        raise InputError(f"{found}; lower `held_out` to at most {len(words) // 2}")
    return words[count:], words[:count]


def _read(path: Path) -> list[str]:
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path}: a word list may have at most {MAX_CHARACTERS:,} characters")
    return folded(text).split()
