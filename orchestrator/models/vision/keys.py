"""Tokens as prefix trees and caches compare them, which tells one image from another."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Self

from orchestrator.records import Image

Keys = tuple[int, ...]
"""Token ids, with a `Placeholder` for each position that an image fills. Any slice of them holds
all that is needed to compute it."""
Position = tuple[int, int, int]
"""A token's time, row and column, by which M-RoPE rotates it."""

INDEX_BITS = 32


class Placeholder(int):
    """A negative number that is made of an image's hash and an index among its `count` tokens."""

    image: Image
    index: int
    count: int
    position: Position | None

    def __new__(cls, image: Image, index: int, count: int, position: Position | None) -> Self:
        self = super().__new__(cls, ~(int(image.sha256, 16) << INDEX_BITS | index))
        self.image, self.index, self.count, self.position = image, index, count, position
        return self

    def __getnewargs__(self) -> tuple[Image, int, int, Position | None]:  # type: ignore[override]
        return self.image, self.index, self.count, self.position


def placeholders(image: Image, count: int, start: int, columns: int | None) -> Keys:
    """With M-RoPE, they form a grid of `columns`, whose first has the position `start`."""
    return _placeholders(image, id(image.source), count, start if columns else 0, columns)


@lru_cache(maxsize=32)  # a group's rollouts come together
def _placeholders(image: Image, _: int, count: int, start: int, columns: int | None) -> Keys:
    """Equal images may have different sources, so the source's id is an argument too."""

    def position(index: int) -> Position | None:
        return (start, start + index // columns, start + index % columns) if columns else None

    return tuple(Placeholder(image, index, count, position(index)) for index in range(count))


def has_images(keys: Sequence[int]) -> bool:
    return min(keys, default=0) < 0


def plain_ids(keys: Sequence[int]) -> list[int]:
    """Ids that can be embedded. An image's features then replace the result."""
    return [max(key, 0) for key in keys] if has_images(keys) else list(keys)


def image_runs(keys: Sequence[int]) -> list[range]:
    """The indices of each run of consecutive placeholders of one image."""
    runs: list[range] = []
    for index, key in enumerate(keys if has_images(keys) else ()):
        if key < 0:
            continues = index > 0 and keys[index - 1] == key + 1 and keys[index - 1] < 0
            runs.append(range(runs.pop().start if continues else index, index + 1))
    return runs


def rope_positions(keys: Sequence[int]) -> list[Position] | None:
    """Those of a whole sequence, or None if each token's position is simply its index."""
    if not ((runs := image_runs(keys)) and _position(keys[runs[0].start])):
        return None
    positions: list[Position] = []
    following = 0
    for key in keys:
        positions.append(_position(key) or (following, following, following))
        following = max(positions[-1]) + 1
    return positions


def rope_offset(keys: Sequence[int]) -> int:
    """What to add to the index of a token after these, for its position. With M-RoPE, an image
    takes only as many positions as its longer side has tokens."""
    if (runs := image_runs(keys)) and (last := _position(keys[runs[-1].stop - 1])):
        return max(last) + 1 - runs[-1].stop
    return 0


def _position(key: int) -> Position | None:
    return key.position if isinstance(key, Placeholder) else None
