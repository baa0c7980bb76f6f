from typing import Literal

from orchestrator.config.environments.base import EnvironmentSection


class WordleConfig(EnvironmentSection):
    """Guess a hidden word."""

    kind: Literal["wordle"]


class SokobanConfig(EnvironmentSection):
    """Push boxes onto targets."""

    kind: Literal["sokoban"]
