"""Decodes with the fused forward pass on a GPU, from a paged KV cache that is allocated once."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.heartbeat import beat
from orchestrator.inference.builtin import gpu_memory
from orchestrator.inference.builtin.compilation import CudaGraphs, compiled
from orchestrator.inference.builtin.paged_attention import (
    PageReads,
    choose_kernel,
    merge_pages,
    paged_attention,
)
from orchestrator.inference.builtin.pages import PageTable
from orchestrator.inference.builtin.sampling import Tokens
from orchestrator.models.device import upload
from orchestrator.models.fused.attention import tree_attention
from orchestrator.models.fused.transformer import FusedLayer, FusedTransformer
from orchestrator.models.text_model import Model
from orchestrator.models.token_tree import Branch
from orchestrator.models.vision.inputs import place_images
from orchestrator.models.vision.keys import plain_ids

BATCH_SIZES = (8, 32, 128, 256, 512, gpu_memory.MAX_ROWS)
"""A batch is padded to one of these, so that few CUDA graphs are needed."""
MIN_READS_PER_ROW = 4


class Prefill(NamedTuple):
    """The `tokens` from `start` on have to be computed. The table has a slot for every token."""

    tokens: Tokens
    start: int
    table: PageTable


class StepInputs:
    """What a decoding step of one size reads. It stays at one address on the device."""

    def __init__(self, rows: int, reads: int, device: torch.device) -> None:
        sizes = [rows, rows, rows, reads, reads, reads + 1]
        self._buffer = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        self.tokens, self.positions, self.slots, *self._reads = self._buffer.split_with_sizes(sizes)

    @property
    def reads(self) -> PageReads:
        rows, lengths, starts = self._reads
        return PageReads(rows.long(), lengths, starts)

    def load(self, tokens: Sequence[int], tables: Sequence[PageTable], spare_slot: int) -> None:
        """Each token belongs in its table's last slot. The rows of padding write to the spare."""
        rows = [row for row, table in enumerate(tables) for _ in table.pages]
        no_rows, no_reads = len(self.tokens) - len(tokens), len(self._reads[0]) - len(rows)
        values = [*tokens, *[0] * no_rows]
        values += [len(table) - 1 for table in tables] + [0] * no_rows
        values += [table.last_slot for table in tables] + [spare_slot] * no_rows
        # Spread over the rows, the padding does not make the additions to one row wait in line.
        values += rows + [index % len(self.tokens) for index in range(no_reads)]
        values += [length for table in tables for length in table.lengths] + [0] * no_reads
        values += [page.start for table in tables for page in table.pages] + [0] * (no_reads + 1)
        self._buffer.copy_(upload(values, self._buffer.device, torch.int32))

    def advance(self, tokens: Tensor) -> None:
        """Moves every row to the next slot of its last page."""
        rows, lengths, starts = self._reads
        lengths.add_(starts[:-1] + lengths - 1 == self.slots.index_select(0, rows))
        self.tokens[: len(tokens)].copy_(tokens)
        self.positions[: len(tokens)].add_(1)
        self.slots[: len(tokens)].add_(1)


class PagedDecoder:
    """It reads the model's own parameters, so it stays valid while they are updated in place."""

    def __init__(self, model: Model, slots: int) -> None:
        self._model = model
        self._prefilling = transformer = FusedTransformer(model)
        self._device, dtype = transformer.head.weight.device, transformer.head.weight.dtype
        self._decoding = copy.copy(transformer)
        self._decoding.before_attention = compiled(FusedLayer.before_attention, self._device, dtype)
        self._decoding.after_attention = compiled(FusedLayer.after_attention, self._device, dtype)
        head_shape = transformer.kv_heads, transformer.head_dim
        self._attend = partial(
            paged_attention,
            choose_kernel(self._device, dtype, transformer.heads, *head_shape),
            compiled(merge_pages, self._device, dtype),
        )
        self._spare_slot = slots
        self._cache = torch.empty(
            len(transformer.layers), 2, slots + 1, *head_shape, dtype=dtype, device=self._device
        )
        self._graphs = CudaGraphs(self._device, dtype)
        self._inputs: dict[tuple[int, int], StepInputs] = {}

    def prefill(self, prompts: Sequence[Prefill], rows: Sequence[int]) -> Tensor:
        """Returns the logits after `prompts[row]` for each of the rows. A prompt may share slots
        that an earlier one computes."""
        last = []
        for spans in _prefill_passes(prompts):
            last.append(self._prefill_pass(spans))
            beat()
        return self._logits(torch.cat(last).index_select(0, upload(rows, self._device)))

    def step(self, tokens: Sequence[int], tables: Sequence[PageTable]) -> Tensor:
        """Feeds each token into its table's last slot, and returns the logits for the next."""
        rows = next(size for size in BATCH_SIZES if size >= len(tokens))
        reads = max(sum(len(table.pages) for table in tables), MIN_READS_PER_ROW * rows)
        self._size = rows, 1 << (reads - 1).bit_length()
        if self._size not in self._inputs:
            self._inputs[self._size] = StepInputs(*self._size, self._device)
        self._inputs[self._size].load(tokens, tables, self._spare_slot)
        return self._decode(len(tokens))

    def step_same_pages(self, tokens: Tensor) -> Tensor:
        """Like `step`, for the same rows on the same pages as last time. It uploads nothing."""
        self._inputs[self._size].advance(tokens)
        return self._decode(len(tokens))

    def release(self) -> None:
        """Frees the memory now, since the traceback of a failed request may keep this object. The
        graphs must not outlive it either: when torch destroys one, it frees the cuBLAS workspace
        that the next decoder's graphs use."""
        del self._cache, self._graphs, self._inputs

    def _decode(self, rows: int) -> Tensor:
        return self._logits(self._graphs.run(self._size, self._decoding_pass)[:rows])

    def _decoding_pass(self) -> Tensor:
        inputs = self._inputs[self._size]
        slots, reads = inputs.slots.long(), inputs.reads

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return self._attend(queries, *self._store(layer, slots, keys, values), reads)

        return self._decoding(inputs.tokens, inputs.positions, attend)

    def _prefill_pass(self, spans: Sequence[tuple[Prefill, range]]) -> Tensor:
        """Returns the last hidden state of each prompt that ends in this pass."""
        ids: list[int] = []
        positions: list[int] = []
        new_slots: list[int] = []
        seen_slots: list[int] = []
        branches, ends = [], []
        for prompt, span in spans:
            slots = prompt.table.slots()[: span.stop]
            nodes = range(len(seen_slots), len(seen_slots) + span.stop)
            branches.append(Branch(list(nodes), span.start))
            ids += prompt.tokens[span.start : span.stop]
            positions += span
            new_slots += slots[span.start :]
            seen_slots += slots
            if span.stop == len(prompt.tokens):
                ends.append(len(ids) - 1)
        blocks = list(self._prefilling.attention_blocks(branches))
        on_device = partial(upload, device=self._device, dtype=torch.int64)
        written, seen = on_device(new_slots), on_device(seen_slots)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            keys, values = self._store(layer, written, keys, values)
            return tree_attention(queries, keys[seen], values[seen], blocks)

        inputs, images = on_device(plain_ids(ids)), place_images(self._model, ids)
        hidden = self._prefilling(inputs, on_device(positions), attend, images=images)
        return hidden[on_device(ends)]

    def _store(
        self, layer: int, slots: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns all of the layer's keys and values."""
        all_keys, all_values = self._cache[layer, 0], self._cache[layer, 1]
        return all_keys.index_copy_(0, slots, keys), all_values.index_copy_(0, slots, values)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._prefilling.head(hidden)
        return logits


def _prefill_passes(prompts: Sequence[Prefill]) -> Iterator[list[tuple[Prefill, range]]]:
    """Divides the tokens to compute into passes that fit the workspace, and keeps their order."""
    spans: list[tuple[Prefill, range]] = []
    limit, new, seen = gpu_memory.PREFILL_TOKENS, 0, 0
    for prompt in prompts:
        for start in range(prompt.start, len(prompt.tokens), limit):
            span = range(start, min(start + limit, len(prompt.tokens)))
            is_full = (
                new + len(span) > limit or seen + span.stop > gpu_memory.PREFILL_CONTEXT_TOKENS
            )
            if spans and is_full:
                yield spans
                spans, new, seen = [], 0, 0
            spans.append((prompt, span))
            new, seen = new + len(span), seen + span.stop
    yield spans
