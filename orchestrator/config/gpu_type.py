"""Reads the name of a GPU, as a user or a driver writes it."""

import re
from typing import NamedTuple, Self

SIZE = re.compile(r"(?<![A-Z\d])(\d{1,4}) ?G(?:I?B)?\b|(?<=[AV]100-)(\d\d)$")


class GpuType(NamedTuple):
    words: tuple[str, ...]
    gib: int | None

    @classmethod
    def read(cls, name: str) -> Self:
        name = name.upper().replace("RTX", "RTX ")
        size = SIZE.search(name)
        words = re.findall(r"[A-Z\d]+", SIZE.sub(" ", name))
        return cls(tuple(words), int(size[1] or size[2]) if size else None)

    def describes(self, name: str, total_bytes: int) -> bool:
        is_that_large = not self.gib or abs(total_bytes / 2**30 / self.gib - 1) < 0.15
        return is_that_large and set(self.words) <= set(self.read(name).words)
