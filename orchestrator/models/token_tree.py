"""A prefix tree of token sequences, laid out flat so that each shared prefix appears once."""

from collections.abc import Sequence
from typing import NamedTuple

ROOT = -1


class Branch(NamedTuple):
    """The nodes that one sequence added to the tree: `path[start:]`, which are consecutive."""

    path: list[int]
    start: int


class TokenTree:
    """A node is a token's index in the flat layout. Parents come before their children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.branches: list[Branch] = []
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def known_path(self, tokens: Sequence[int]) -> list[int]:
        """Returns the nodes of the longest prefix of `tokens` that is already in the tree."""
        path, node = [], ROOT
        for token in tokens:
            if (node := self._children.get((node, token), ROOT)) == ROOT:
                break
            path.append(node)
        return path

    def add(self, tokens: Sequence[int], ends_from: int = 0) -> list[int]:
        """Adds a sequence, and returns its nodes. If its last node would lie before `ends_from`, a
        new one is added, so that the caller computes that token again."""
        path = self.known_path(tokens)
        if len(path) == len(tokens) and path and path[-1] < ends_from:
            path.pop()
        if (start := len(path)) < len(tokens):
            for node, token in enumerate(tokens[start:], start=len(self)):
                self._children.setdefault((path[-1] if path else ROOT, token), node)
                path.append(node)
            self.tokens += tokens[start:]
            self.positions += range(start, len(tokens))
            self.branches.append(Branch(path, start))
        return path
