"""A prefix tree of token sequences, laid out flat so that each shared prefix appears once."""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne
from typing import NamedTuple

ROOT = -1


class Branch(NamedTuple):
    """The nodes that one sequence added to the tree: `path[start:]`, which are consecutive."""

    path: list[int]
    start: int


class TokenTree:
    """A node is a token's index in the flat layout. Parents come before their children.

    It is a radix tree, so Python takes a step for each branch and not for each token.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.branches: list[Branch] = []
        self._forks: dict[tuple[int, int], range] = {}
        """Each branch's nodes, by its parent node and its first token."""

    def __len__(self) -> int:
        return len(self.tokens)

    def known_path(self, tokens: Sequence[int]) -> list[int]:
        """Returns the nodes of the longest prefix of `tokens` that is already in the tree."""
        path: list[int] = []
        while len(path) < len(tokens) and (nodes := self._forks.get(_fork(path, tokens))):
            differs = map(ne, self.tokens[nodes.start : nodes.stop], tokens[len(path) :])
            path += nodes[: next(compress(count(), differs), len(tokens) - len(path))]
        return path

    def add(self, tokens: Sequence[int], ends_from: int = 0) -> list[int]:
        """Adds a sequence, and returns its nodes. If its last node would lie before `ends_from`, a
        new one is added, so that the caller computes that token again."""
        path = self.known_path(tokens)
        is_known = len(path) == len(tokens)
        if is_known and path and path[-1] < ends_from:
            path.pop()
        if (start := len(path)) < len(tokens):
            nodes = range(len(self), len(self) + len(tokens) - start)
            if not is_known:
                self._forks[_fork(path, tokens)] = nodes
            path += nodes
            self.tokens += tokens[start:]
            self.positions += range(start, len(tokens))
            self.branches.append(Branch(path, start))
        return path


def _fork(path: list[int], tokens: Sequence[int]) -> tuple[int, int]:
    return path[-1] if path else ROOT, tokens[len(path)]
