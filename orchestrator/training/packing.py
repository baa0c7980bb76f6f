"""Splits data into micro-batches by a token budget, and packs each for one forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain, compress, groupby
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from orchestrator.models.architecture import can_select_logits, uses_fused_path
from orchestrator.models.device import device_kind, upload
from orchestrator.models.fused.attention import tree_attention
from orchestrator.models.fused.transformer import FusedTransformer
from orchestrator.models.pass_memory import base_pass_tokens
from orchestrator.models.text_model import Model, has_value_head
from orchestrator.models.token_tree import TokenTree
from orchestrator.models.tree_forward import TreeForward
from orchestrator.models.vision.features import Encode
from orchestrator.models.vision.inputs import (
    PlacedImages,
    attends_within_images,
    place_images,
    token_keys,
)
from orchestrator.models.vision.keys import Keys, has_images, plain_ids, rope_positions
from orchestrator.training.activation_checkpointing import has_activation_checkpointing
from orchestrator.training.chunked_logprobs import (
    LogitTransform,
    logprobs_from_hidden,
    logprobs_from_logits,
)
from orchestrator.training.datum import Datum, DatumSegment, unit_ranges
from orchestrator.training.output_head import (
    final_hidden_states,
    head_projection,
    values_from_hidden,
)


class TokenSequence(NamedTuple):
    """A segment as the model reads it."""

    inputs: Keys
    """All tokens but the last, from which nothing is predicted."""
    prompt_length: int
    positions: list[int]
    """The positions whose next token is trained."""
    targets: list[int]
    """Those next tokens."""


class Layout(Protocol):
    """The arrangement of a micro-batch's tokens in the forward pass."""

    def size_with(self, sequences: Sequence[TokenSequence]) -> int:
        """Counts the tokens that the forward pass would have if these sequences were added."""

    def add(self, sequences: Sequence[TokenSequence]) -> None: ...

    def logprobs(
        self,
        model: Model,
        temperature: float,
        with_entropies: bool = False,
        encode: Encode | None = None,
    ) -> Tensor:
        """Runs the model, and returns the logprobs of all targets in the order added, or with a
        value head the value before each. `with_entropies` stacks the entropies below them.
        `encode` gives an image's features, in place of the cache or the tower."""


def micro_batches(
    data: Sequence[Datum],
    model: Model,
    budget: int | None,
    transform: LogitTransform | None = None,
    forward: TreeForward | None = None,
) -> Iterator[tuple[Layout, slice]]:
    """Yields each micro-batch's layout, with the slice of the data that it holds. Neither a datum
    nor a unit is ever split, because a loss may need all of it. One that exceeds the budget gets a
    micro-batch to itself. Given the model's `transform`, logits are computed only in chunks.
    Off the fused path, prefixes are shared only given the model's `forward` over a tree."""
    sequences = [[_token_sequence(model, segment) for segment in datum.segments] for datum in data]
    longest = max((len(each.inputs) for own in sequences for each in own), default=0)
    budget = budget or base_pass_tokens(device_kind(model.device), longest)
    is_tree = uses_fused_path(model) or forward is not None

    def new_layout() -> Layout:
        return TreeLayout(forward, transform) if is_tree else PaddedLayout(transform)

    def sequences_of(indices: range) -> list[TokenSequence]:
        return [each for index in indices for each in sequences[index]]

    layout, start = new_layout(), 0
    for _, members in groupby(unit_ranges(data), lambda unit: data[unit.start].prompt):
        # A group that fits in a micro-batch stays whole, or each part would compute its prompt.
        units = list(members)
        group = range(units[0].start, units[-1].stop)
        stays_whole = is_tree and new_layout().size_with(sequences_of(group)) <= budget
        for part in [group] if stays_whole else units:
            if part.start > start and layout.size_with(sequences_of(part)) > budget:
                yield layout, slice(start, part.start)
                layout, start = new_layout(), part.start
            layout.add(sequences_of(part))
    if data:
        yield layout, slice(start, None)


def _token_sequence(model: Model, segment: DatumSegment) -> TokenSequence:
    prompt, response = segment.prompt, segment.response.token_ids
    inputs = token_keys(model, segment.whole)[:-1]
    positions = compress(range(len(prompt) - 1, len(inputs)), segment.loss_mask)
    targets = compress(response, segment.loss_mask)
    return TokenSequence(inputs, len(prompt), list(positions), list(targets))


def _with_images(model: Model, images: PlacedImages | None, forward: Callable[[], Any]) -> Any:
    with images.applied(model) if images else nullcontext():
        return forward()


def _mrope_positions(rows: Sequence[Sequence[int]]) -> list[Tensor] | None:
    """Each sequence's, of shape (tokens, 3), unless all positions are simply indices."""
    found = [rope_positions(row) for row in rows]
    if not any(found):
        return None
    return [
        torch.tensor(own) if own else torch.arange(len(row))[:, None].expand(-1, 3)
        for row, own in zip(rows, found, strict=True)
    ]


def _apply_head(
    model: Model,
    hidden: Tensor,
    rows: Tensor,
    targets: Tensor,
    temperature: float,
    transform: LogitTransform,
    with_entropies: bool,
) -> Tensor:
    """`rows` has the row of `hidden` that comes before each target."""
    if has_value_head(model):
        return values_from_hidden(model, hidden).index_select(0, rows)
    head = head_projection(model)
    return logprobs_from_hidden(hidden, head, rows, targets, temperature, transform, with_entropies)


class TreeLayout:
    """One packed sequence with prefix sharing. A system message, a group's prompt, or the words
    that two replies start with appear once, and each token attends only to its ancestors. Without
    a `forward`, it takes the fused path."""

    def __init__(self, forward: TreeForward | None, transform: LogitTransform | None) -> None:
        self._forward, self._transform = forward, transform
        self._tree = TokenTree()
        self._predicting_nodes: list[int] = []
        self._targets: list[int] = []

    def size_with(self, sequences: Sequence[TokenSequence]) -> int:
        added, shared = TokenTree(), set[int]()
        for sequence in sequences:
            added.add(sequence.inputs)
            shared.update(self._tree.known_path(sequence.inputs))
        branches = len(self._tree.branches) + len(added.branches)
        padding = branches * self._forward.branch_padding if self._forward else 0
        return len(self._tree) + len(added) - len(shared) + padding

    def add(self, sequences: Sequence[TokenSequence]) -> None:
        for sequence in sequences:
            path = self._tree.add(sequence.inputs)
            self._predicting_nodes += [path[position] for position in sequence.positions]
            self._targets += sequence.targets

    def logprobs(
        self,
        model: Model,
        temperature: float,
        with_entropies: bool = False,
        encode: Encode | None = None,
    ) -> Tensor:
        # On a GPU, `unique` would make the host wait for the size of its result.
        nodes = torch.tensor(self._predicting_nodes, dtype=torch.long).unique(return_inverse=True)
        images = place_images(model, self._tree.tokens, encode)
        ids, positions, targets, needed, rows = (
            upload(each, model.device, torch.long)
            for each in (plain_ids(self._tree.tokens), self._positions(), self._targets, *nodes)
        )
        if self._forward is None:
            transformer = FusedTransformer(model)
            blocks = list(transformer.attention_blocks(self._tree.branches))
            hidden = transformer(
                ids,
                positions,
                attend=lambda _, q, k, v: tree_attention(q, k, v, blocks),
                checkpoint_layers=has_activation_checkpointing(model),
                images=images,
            ).index_select(0, needed)
            return _apply_head(
                model, hidden, rows, targets, temperature, LogitTransform(), with_entropies
            )
        options = {"logits_to_keep": needed} if can_select_logits(model) else {}
        run = partial(self._forward, self._tree, ids, positions, **options)
        forward = partial(_with_images, model, images, run)

        def select(outputs: Tensor) -> Tensor:
            return outputs[0] if options else outputs[0].index_select(0, needed)

        if self._transform is None:
            return logprobs_from_logits(
                select(forward().logits), rows, targets, temperature, with_entropies
            )
        hidden = select(final_hidden_states(model, forward))
        return _apply_head(
            model, hidden, rows, targets, temperature, self._transform, with_entropies
        )

    def _positions(self) -> Tensor | list[int]:
        tree = self._tree
        paths = [branch.path for branch in tree.branches] if has_images(tree.tokens) else []
        if not (whole := _mrope_positions([[tree.tokens[n] for n in path] for path in paths])):
            return tree.positions
        own = [each[branch.start :] for each, branch in zip(whole, tree.branches, strict=True)]
        return torch.cat(own).T.contiguous()


class PaddedLayout:
    """A row for each sequence, padded on the right. It needs no attention mask, and so works for
    any causal model."""

    def __init__(self, transform: LogitTransform | None) -> None:
        self._transform = transform
        self._sequences: list[TokenSequence] = []

    def size_with(self, sequences: Sequence[TokenSequence]) -> int:
        rows = [*self._sequences, *sequences]
        return len(rows) * max(len(row.inputs) for row in rows)

    def add(self, sequences: Sequence[TokenSequence]) -> None:
        self._sequences += sequences

    def logprobs(
        self,
        model: Model,
        temperature: float,
        with_entropies: bool = False,
        encode: Encode | None = None,
    ) -> Tensor:
        inputs = [torch.tensor(plain_ids(sequence.inputs)) for sequence in self._sequences]
        ids = upload(pad_sequence(inputs, batch_first=True), model.device)
        width = ids.shape[1]
        keep = width - min(sequence.prompt_length - 1 for sequence in self._sequences)
        options = {"logits_to_keep": keep} if can_select_logits(model) else {}
        keys = [(*each.inputs, *[0] * (width - len(each.inputs))) for each in self._sequences]
        images = place_images(model, [*chain(*keys)], encode)
        run = partial(model, input_ids=ids, use_cache=False, **options)
        if positions := _mrope_positions(keys):
            run = partial(
                run, position_ids=upload(torch.stack(positions), ids.device).movedim(2, 0)
            )
        if images and attends_within_images(model):
            is_image = ids.new_zeros(ids.numel()).index_fill(0, images.places, 1)
            run = partial(run, token_type_ids=is_image.view_as(ids))
        forward = partial(_with_images, model, images, run)
        predicting = [
            row * keep + position - (width - keep)
            for row, sequence in enumerate(self._sequences)
            for position in sequence.positions
        ]
        tokens = [target for sequence in self._sequences for target in sequence.targets]
        rows, targets = upload([predicting, tokens], model.device, torch.long)
        if self._transform is None:
            logits = forward().logits[:, -keep:].flatten(0, 1)
            return logprobs_from_logits(logits, rows, targets, temperature, with_entropies)
        hidden = final_hidden_states(model, forward)[:, -keep:].flatten(0, 1).index_select(0, rows)
        rows = torch.arange(len(rows), device=rows.device)
        return _apply_head(
            model, hidden, rows, targets, temperature, self._transform, with_entropies
        )
