"""What goes into and comes out of a trainer. Importing this module does not import torch."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from orchestrator.images.files import file_content
from orchestrator.records import Image, ImageSpan, ModelInput, Segment

if TYPE_CHECKING:
    from torch import Tensor

FieldValue = float | Sequence[float]
"""One value for each trained token, or a single number that applies to all of them."""
Metrics = dict[str, float | None]


def finite_or_none(value: float | None) -> float | None:
    """JSON has no NaN or infinity, so metrics hold None instead."""
    return value if value is not None and math.isfinite(value) else None


@dataclass(frozen=True, slots=True)
class DatumSegment:
    """One unbroken context. `loss_mask` has a 1 for each trained position of the response."""

    prompt: ModelInput
    response: ModelInput
    loss_mask: Sequence[int]

    def __post_init__(self) -> None:
        if not len(self.prompt):
            raise ValueError("a prompt needs at least one token, from which the next is predicted")
        if len(self.loss_mask) != len(self.response):
            raise ValueError(
                f"the loss mask has {len(self.loss_mask)} values, but the response has "
                f"{len(self.response)} tokens"
            )

    @property
    def whole(self) -> ModelInput:
        """The prompt, and the response after it."""
        prompt, response, shift = self.prompt, self.response, len(self.prompt)
        later = (ImageSpan(s.image, s.start + shift, s.stop + shift) for s in response.images)
        return ModelInput(prompt.token_ids + response.token_ids, (*prompt.images, *later))


@dataclass(frozen=True, slots=True)
class Datum:
    """One training example, such as a rollout or a demonstration."""

    segments: Sequence[DatumSegment]
    """There are several if the conversation's history was rewritten between turns."""
    fields: Mapping[str, FieldValue] = field(default_factory=dict)
    """What the loss needs besides the logprobs, such as advantages or reference logprobs."""
    unit: int | None = None
    """Adjacent data with the same unit always share a micro-batch, as a DPO pair must."""

    def __post_init__(self) -> None:
        for name, value in self.fields.items():
            if not isinstance(value, int | float) and len(value) != self.token_count:
                raise ValueError(
                    f"the field `{name}` has {len(value)} values, but the datum has "
                    f"{self.token_count} trained tokens"
                )

    @classmethod
    def from_segments(
        cls,
        segments: Iterable[Segment],
        fields: Mapping[str, FieldValue] | None = None,
        unit: int | None = None,
    ) -> Self:
        """Builds a datum from the segments of a rollout or a demonstration."""
        converted = [DatumSegment(each.prompt, each.response, each.loss_mask) for each in segments]
        return cls(converted, fields or {}, unit)

    @classmethod
    def at_last_token(
        cls,
        tokens: Sequence[int],
        pad_id: int,
        fields: Mapping[str, FieldValue] | None = None,
        unit: int | None = None,
    ) -> Self:
        """Builds a datum whose only value is that of a whole text. Like the classifiers of
        `transformers`, it reads the last token that is not padding, even if that also ends text."""
        end = next((n for n in range(len(tokens), 0, -1) if tokens[n - 1] != pad_id), 1)
        # A value is read before a trained token, which the model itself never sees.
        text, after = ModelInput.from_tokens(tokens[:end]), ModelInput.from_tokens([pad_id])
        return cls([DatumSegment(text, after, [1])], fields or {}, unit)

    def with_fields(self, **fields: FieldValue) -> Self:
        return replace(self, fields={**self.fields, **fields})

    @property
    def prompt(self) -> ModelInput:
        """The first segment's prompt, which the rollouts of a group have in common."""
        return self.segments[0].prompt

    @property
    def images(self) -> list[Image]:
        parts = (part for each in self.segments for part in (each.prompt, each.response))
        return [span.image for part in parts for span in part.images]

    @property
    def token_count(self) -> int:
        """The number of trained tokens."""
        return sum(sum(segment.loss_mask) for segment in self.segments)


def with_image_bytes(data: Sequence[Datum]) -> list[Datum]:
    """For a process that may lack the images' files. Each is read once, and so is pickled once."""
    images = {image for datum in data for image in datum.images}
    read = {image: replace(image, source=file_content(image)) for image in images}

    def of_input(part: ModelInput) -> ModelInput:
        return replace(part, images=tuple(replace(s, image=read[s.image]) for s in part.images))

    def of_datum(datum: Datum) -> Datum:
        own = [
            replace(each, prompt=of_input(each.prompt), response=of_input(each.response))
            for each in datum.segments
        ]
        return replace(datum, segments=own)

    return [of_datum(datum) if datum.images else datum for datum in data]


def unit_ranges(data: Sequence[Datum]) -> list[range]:
    """Returns the indices of each unit. A datum without a unit forms one by itself."""
    ranges: list[range] = []
    seen: set[int] = set()
    for index, datum in enumerate(data):
        if datum.unit not in seen:
            ranges.append(range(index, index + 1))
        elif datum.unit == data[index - 1].unit:
            ranges[-1] = range(ranges[-1].start, index + 1)
        else:
            raise ValueError(f"the data of unit {datum.unit} must be next to each other")
        if datum.unit is not None:
            seen.add(datum.unit)
    return ranges


@dataclass(frozen=True, slots=True)
class Output:
    """What a model computed for one datum."""

    logprobs: list[float]
    """One for each trained token."""

    @property
    def values(self) -> list[float]:
        """What a value head gives in their place: the value of the text before each token."""
        return self.logprobs


@dataclass(frozen=True, slots=True)
class Totals:
    """The size of a whole update. A loss divides by these, and never by the size of its
    micro-batch, so that the split into micro-batches and ranks cannot change the gradient."""

    sequences: int
    tokens: int


@dataclass(frozen=True, slots=True)
class MicroBatch:
    """The input of a loss. Each tensor has a row for each datum, in the order given, and a column
    for each trained token. Shorter rows are padded with zeros."""

    logprobs: "Tensor"
    mask: "Tensor"
    """False on the padding."""
    fields: Mapping[str, "Tensor"]
    """A field that is a single number in every datum has one column, and so broadcasts."""
    entropies: "Tensor | None" = None
    """The entropy of the whole distribution at each token, with its gradient. It is computed only
    for a loss whose attribute `needs_entropies` is true."""

    @property
    def values(self) -> "Tensor":
        """What a value head gives in place of logprobs: the value of the text before each token."""
        return self.logprobs


Loss = Callable[[MicroBatch, Totals], tuple["Tensor", Mapping[str, "float | Tensor"]]]
"""Returns a micro-batch's share of the update's loss, and statistics. Both are summed over the
micro-batches of all ranks. A statistic may be a scalar tensor, which spares a wait for the GPU. A
loss is pickled to reach the ranks, so it must be a module-level function or an instance of a
module-level class."""
