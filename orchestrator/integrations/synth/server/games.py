"""What synth-ai's own Wordle and Sokoban call their settings, moves and observations."""

from collections.abc import Sequence
from typing import Any

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.integrations.games.sokoban import SokobanConfig
from orchestrator.integrations.games.wordle import WordleConfig, mark_guess
from orchestrator.records import Task, Turn

MARK_LETTERS = {"green": "G", "yellow": "Y", "gray": "B"}
SOKOBAN_ACTIONS = dict(enumerate(["up", "down", "left", "right"] * 2, start=1))
"""synth-ai numbers four pushes and then four moves. Here every move may push."""


def fixed_settings(config: EnvironmentConfig) -> dict[str, Any]:
    """The settings that a client may state, with the only values that they can have."""
    if isinstance(config, WordleConfig):
        return {"word_length": config.word_length, "max_guesses": config.guesses}
    # This is synth-ai's default, and so asks for nothing in particular.
    return {"difficulty": "easy"} if isinstance(config, SokobanConfig) else {}


def move_parameter(config: EnvironmentConfig) -> str:
    """The parameter of `interact`."""
    return {"wordle": "guess", "sokoban": "action"}.get(config.kind, "answer")


def named_move(config: EnvironmentConfig, move: Any) -> Any:
    is_numbered = isinstance(config, SokobanConfig) and type(move) is int
    return SOKOBAN_ACTIONS.get(move, move) if is_numbered else move


def observation_fields(
    config: EnvironmentConfig, task: Task, turns: Sequence[Turn]
) -> dict[str, Any]:
    if not isinstance(config, WordleConfig):
        return {}
    word, left = task.row["word"], config.guesses - len(turns)
    guesses = [turn.info["move"] for turn in turns if turn.info.get("move")]
    return {
        "status": "won" if word in guesses else "in_progress" if left else "lost",
        "remaining_guesses": left,
        "guesses": guesses,
        "feedback": ["".join(MARK_LETTERS[m] for m in mark_guess(each, word)) for each in guesses],
    }
