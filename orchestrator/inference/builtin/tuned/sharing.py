"""Which rows of a batch hold the start of their prompts in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from orchestrator.inference.builtin.prefixes import common_length
from orchestrator.inference.builtin.request import Tokens

SHORTEST_SHARED = 8


@dataclass
class Family:
    rows: list[int]
    shared: int
    """Tokens."""

    @property
    def saved(self) -> int:
        return (len(self.rows) - 1) * self.shared


def families(prompts: Sequence[Tokens]) -> Iterator[Family]:
    """In sorted order, a prompt joins those before it unless less would then be saved."""
    family: Family | None = None
    for row in sorted(range(len(prompts)), key=prompts.__getitem__):
        prompt = prompts[row]
        if family:
            shared = common_length(prompts[family.rows[0]][: family.shared], prompt)
            if shared >= SHORTEST_SHARED and len(family.rows) * shared >= family.saved:
                family.rows.append(row)
                family.shared = shared
                continue
            yield family
        family = Family([row], len(prompt))
    if family:
        yield family
