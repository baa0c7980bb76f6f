"""What a stage's images cost, as the model's processor will prepare them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from orchestrator.models.vision.processor_settings import ProcessorSettings


Size = tuple[int, int]
"""A width and a height."""

ASSUMED_SIZE = 1024, 1024


def costliest(*prompts: Sequence[Size]) -> list[Sequence[Size]]:
    """Of the prompts that have most images, those that some processor makes most tokens of. Qwen's
    goes by their pixels, and SmolVLM's by how square they are, since it enlarges them."""
    if not (found := [each for each in prompts if each]):
        return []
    largest = max(found, key=lambda sizes: (len(sizes), sum(map(math.prod, sizes))))
    return [
        largest,
        max(found, key=lambda sizes: (len(sizes), sum(min(s) / max(s) for s in sizes))),
    ]


@dataclass(frozen=True)
class ImageEstimate:
    in_prompt: int
    """The images of the prompt or row that has most."""
    prompt_tokens: int
    """What those take together."""
    in_later_turn: int
    """The images of each later observation."""
    size: Size
    """That of the most costly image, which the fields below describe."""
    is_assumed: bool
    """Whether the images will be known only at launch."""
    tokens: int
    tiles: int
    pixels: int
    """What the vision tower is given, in all tiles."""
    one_tile_tokens: int | None
    """If a CPU is to encode several tiles of it, what it would take with a budget of one."""

    @classmethod
    def of(
        cls,
        processor: "ProcessorSettings",
        sizes: Sequence[Size],
        in_later_turn: int,
        is_expected: bool,
        is_on_cpu: bool,
    ) -> Self | None:
        """`sizes` are of the images in a prompt, as far as they are known. If there are none, one
        is counted only if it `is_expected`. Returns None for a processor that is not known."""
        costs = {size: cost for size in sizes or [ASSUMED_SIZE] if (cost := processor.cost(size))}
        if not costs:
            return None
        size = max(costs, key=costs.__getitem__)
        counted, (tokens, pixels, tiles) = sizes or [size] * is_expected, costs[size]
        is_slow = is_on_cpu and tiles > 1
        one_tile = processor.with_budget(pixels // tiles).cost(size) if is_slow else None
        return cls(
            in_prompt=len(counted),
            prompt_tokens=sum(costs[each].tokens for each in counted),
            in_later_turn=in_later_turn,
            size=size,
            is_assumed=not sizes,
            tokens=tokens,
            tiles=tiles,
            pixels=pixels,
            one_tile_tokens=one_tile.tokens if one_tile else None,
        )

    @property
    def one_tile_advice(self) -> str | None:
        if not self.one_tile_tokens:
            return None
        return (
            f"On a CPU, each tile is slow. With model.max_pixels = {self.pixels // self.tiles}, it "
            f"would be one tile and {self.one_tile_tokens:,} tokens: 1/{self.tiles} of the vision "
            "tower's work, with less detail."
        )

    @property
    def later_turn_tokens(self) -> int:
        return self.in_later_turn * self.tokens
