"""Decodes with a `transformers` model's own forward pass."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache

from orchestrator.inference.builtin.cascade_attention import MIN_SAVED_ELEMENTS, SharedPrompts
from orchestrator.inference.builtin.fast_layers import Replacement, fast_layers, replaced, source_of
from orchestrator.inference.builtin.padded_attention import replacement_for, shared_prompts
from orchestrator.inference.builtin.padded_cache import EMPTY_ROW, PaddedCache, Row, RowState
from orchestrator.inference.builtin.pass_inputs import PassInputs
from orchestrator.inference.builtin.prefix_sharing import PrefillPass
from orchestrator.models.architecture import cache_keyword, can_select_logits
from orchestrator.models.device import upload
from orchestrator.models.text_model import Model, text_config, unwrap_peft
from orchestrator.models.vision.keys import Keys, rope_offset


class Decoder(Protocol):
    """Computes the next-token logits of a batch, and owns its KV cache."""

    def select(self, rows: Sequence[int]) -> None:
        """Keeps only these rows, in this order."""

    def copy_cache(self, row: int) -> Any:
        """Returns a row's keys and values for the episode's next turn, or None if it cannot."""

    def step(self, tokens: Tensor) -> Tensor:
        """Feeds one token to each row, and returns the logits for the next."""


@dataclass(frozen=True)
class Batching:
    """What a model allows. `choose_batching` finds that out."""

    longest: float = math.inf
    """Sequences of up to this length may share a batch with those of other lengths."""
    pads_prompts: bool = True
    """Whether prompts of different lengths may also be computed in one pass."""
    continues: bool = True
    """Whether several new tokens may follow cached ones."""
    replaces_attention: bool = True
    replaces_layers: bool = True


class PaddedModel:
    """A model's forward pass over a padded batch. A colocated trainer shares the model, so it is
    changed only for the duration of a pass."""

    def __init__(
        self, model: Model, batching: Batching, min_saved: int = MIN_SAVED_ELEMENTS
    ) -> None:
        self.model, self.batching, self.config = model, batching, text_config(model)
        self.device, self.min_saved = model.device, min_saved
        self._cache_keyword = cache_keyword(model)
        self._options = {"logits_to_keep": 1} if can_select_logits(model) else {}
        if getattr(self.config, "output_router_logits", False):
            self._options["output_router_logits"] = False  # their loss fails with a cache
        parameters = inspect.signature(unwrap_peft(model).forward).parameters
        self._takes_positions = "position_ids" in parameters
        has_interface = "ALL_ATTENTION_FUNCTIONS" in source_of(model)
        self.replaces_attention = batching.replaces_attention and has_interface

    @cached_property
    def is_recurrent(self) -> bool:
        layers = DynamicCache(config=self.config).layers
        return any(hasattr(layer, "recurrent_states") for layer in layers)

    @cached_property
    def _replacements(self) -> list[Replacement]:
        return fast_layers(self.model) if self.batching.replaces_layers else []

    def release(self) -> None:
        """Drops the copies of the weights."""
        vars(self).pop("_replacements", None)

    def __call__(
        self, ids: Tensor, mask: Tensor, positions: Tensor, cache: PaddedCache, **others: Tensor
    ) -> Tensor:
        """Returns the logits of the last column. `others` are further arguments for the model, and
        may replace the positions."""
        options: dict[str, Any] = {self._cache_keyword: cache, **self._options}
        if self._takes_positions:
            options["position_ids"] = positions
        options |= others
        attention = self.config._attn_implementation
        try:
            if self.replaces_attention:
                self.config._attn_implementation = replacement_for(attention)
            with replaced(self._replacements):
                output = self.model(input_ids=ids, attention_mask=mask, use_cache=True, **options)
        finally:
            self.config._attn_implementation = attention
        logits: Tensor = output.logits
        return logits[:, -1]


@dataclass(eq=False)
class Prompt:
    """Identifies the rows that were copied from one."""

    length: int
    rope_offset: int
    """With M-RoPE an image takes fewer positions than tokens, so later positions lag behind."""


class PaddedDecoder:
    """Decodes sequences of any lengths as one batch."""

    def __init__(self, model: PaddedModel, keeps_all_tokens: bool) -> None:
        self._model, self.keeps_all_tokens = model, keeps_all_tokens
        self._cache: PaddedCache | None = None
        self._prefilled: list[Row] = []
        """The rows before their first step. A group's are copied only to their final place."""
        self._lengths: Tensor | None = None
        """The cache's lengths, on the device."""
        self._rope_offsets: Tensor | None = None
        """Those of the rows' prompts, unless all are 0. They are uploaded with the lengths."""
        self._prompts: list[Prompt] = []
        self._shared: SharedPrompts | None = None

    def prefill(self, prefill: PrefillPass) -> Tensor:
        """Starts a row for each prompt, and returns the logits."""
        cache, count = self._new_cache(), prefill.new_tokens
        if prefill.cached:
            cache.append([_cached_row(prefill, prompt) for prompt in prefill.prompts])
        inputs = PassInputs(self._model.model, prefill.prompts, count)
        lengths, device = [len(prompt) for prompt in prefill.prompts], self._model.device
        on_device = upload(lengths, device)
        with inputs.applied():
            logits = self._forward(cache, inputs.ids, lengths, on_device, **inputs.options)
        self._prefilled = [cache.row(index) for index in range(len(lengths))]
        self._prompts = [Prompt(len(each), rope_offset(each)) for each in prefill.prompts]
        return logits

    def merge(self, others: Sequence["PaddedDecoder"]) -> None:
        """Appends the rows of decoders that have not yet taken a step."""
        self._prefilled += [row for other in others for row in other._prefilled]
        self._prompts += [prompt for other in others for prompt in other._prompts]
        self.keeps_all_tokens |= any(other.keeps_all_tokens for other in others)
        self._filled_cache()

    def copy_cache(self, row: int) -> RowState | None:
        """It copies, because a view would keep the whole batch's buffers alive."""
        if not self._model.batching.continues:
            return None
        return (self._cache.row(row) if self._cache else self._prefilled[row]).state.clone()

    def select(self, rows: Sequence[int]) -> None:
        """After the first step, the rows must be in `compaction_order`."""
        self._prompts = [self._prompts[row] for row in rows]
        if self._shared:
            self._shared.set_rows(self._prompts)
        if self._cache:
            self._cache.keep(rows)
            self._lengths = None
        else:
            self._prefilled = [self._prefilled[row] for row in rows]

    def step(self, tokens: Tensor) -> Tensor:
        cache = self._filled_cache()
        lengths = [length + 1 for length in cache.lengths]
        if self._lengths is None:
            offsets = [prompt.rope_offset for prompt in self._prompts]
            self._rope_offsets = upload(offsets, tokens.device) if any(offsets) else None
            self._lengths = upload(lengths, tokens.device)
        else:
            self._lengths = self._lengths + 1
        if self._shared:
            self._shared.own_columns += 1
        elif tokens.is_cpu:
            own = max(n - prompt.length for n, prompt in zip(lengths, self._prompts, strict=True))
            self._shared = SharedPrompts(self._prompts, own, self._model.min_saved)
        previous = shared_prompts.set(self._shared)
        try:
            return self._forward(cache, tokens[:, None], lengths, self._lengths)
        finally:
            shared_prompts.reset(previous)

    def _new_cache(self) -> PaddedCache:
        cache = PaddedCache(self._model.config)
        cache.keeps_all_tokens = self.keeps_all_tokens
        return cache

    def _filled_cache(self) -> PaddedCache:
        self._cache = self._cache or self._new_cache()
        if self._prefilled:
            self._cache.keeps_all_tokens = self.keeps_all_tokens
            self._cache.append(self._prefilled)
            self._prefilled, self._lengths, self._shared = [], None, None
        return self._cache

    def _forward(
        self,
        cache: PaddedCache,
        ids: Tensor,
        lengths: list[int],
        on_device: Tensor,
        **others: Tensor,
    ) -> Tensor:
        """`lengths` count the new tokens too."""
        positions = torch.arange(-max(lengths), 0, device=ids.device) + on_device[:, None]
        new = positions[:, -ids.shape[1] :]
        # A model without attention may expect a mask of the new tokens alone.
        mask = (positions if cache.has_attention else new) >= 0
        if self._rope_offsets is not None:
            new = new + self._rope_offsets[:, None]
        logits = self._model(ids, mask.long(), new.clamp(min=0), cache, **others)
        cache.set_lengths(lengths)
        return logits


def _cached_row(prefill: PrefillPass, prompt: tuple[int, ...]) -> Row:
    if (length := len(prompt) - prefill.new_tokens) <= 0:
        return EMPTY_ROW
    return Row(length, prefill.cached[prompt].first(length))


class PlainDecoder:
    """Decodes prompts of one length, and so needs no padding. Without a cache it
    recomputes each sequence for every token, which works for any model."""

    def __init__(self, model: Model, use_cache: bool) -> None:
        self._model = model
        self._use_cache = use_cache
        self._cache_keyword = cache_keyword(model)
        self._options: dict[str, Any] = {"use_cache": use_cache}
        if can_select_logits(model):
            self._options["logits_to_keep"] = 1
        # Left to itself, such a model continues from the positions of the last images that it saw.
        self._has_mrope = any(hasattr(each, "rope_deltas") for each in model.modules())

    @property
    def cache(self) -> Any:
        return self._options.get(self._cache_keyword)

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        self._prompts: list[Keys] = list(map(tuple, prompts))
        self._replies = upload([[]] * len(prompts), self._model.device, torch.long)
        return self._compute_all()

    def copy_cache(self, row: int) -> None:
        return None

    def select(self, rows: Sequence[int]) -> None:
        indices = upload(rows, self._replies.device)
        self._prompts, self._replies = [self._prompts[row] for row in rows], self._replies[indices]
        if self._use_cache:
            self.cache.reorder_cache(indices)

    def step(self, tokens: Tensor) -> Tensor:
        self._replies = torch.cat([self._replies, tokens[:, None]], dim=1)
        if not self._use_cache:
            return self._compute_all()
        if not self._has_mrope:
            return self._forward(tokens[:, None])
        last = len(self._prompts[0]) + self._replies.shape[1] - 1
        positions = [[last + rope_offset(prompt)] for prompt in self._prompts]
        return self._forward(tokens[:, None], position_ids=upload(positions, tokens.device))

    def _compute_all(self) -> Tensor:
        # The replies stay on the device, so zeros stand in for them.
        length, replies = len(self._prompts[0]), self._replies.shape[1]
        sequences = [prompt + (0,) * replies for prompt in self._prompts]
        inputs = PassInputs(self._model, sequences, length + replies)
        with inputs.applied():
            ids = torch.cat([inputs.ids[:, :length], self._replies], dim=1)
            return self._forward(ids, **inputs.options)

    def _forward(self, ids: Tensor, **others: Tensor) -> Tensor:
        output = self._model(input_ids=ids, **self._options, **others)
        if self._use_cache:
            self._options[self._cache_keyword] = output[self._cache_keyword]
        logits: Tensor = output.logits
        return logits[:, -1]


@torch.no_grad()
def cache_can_be_shared(model: Model) -> bool:
    """Tests whether selecting rows of the model's cache works. Some models keep other state, which
    that leaves behind."""

    def decode(use_cache: bool) -> Tensor:
        decoder = PlainDecoder(model, use_cache)
        decoder.prefill([range(3, 13), range(13, 23)])
        for rows in ([1, 0, 0], [2, 0]):
            decoder.select(rows)
            logits = decoder.step(upload(rows, model.device) + 5)
        return logits.float()

    expected = decode(use_cache=False)
    try:
        error = (decode(use_cache=True) - expected).std() / expected.std()
    except Exception:
        return False
    return bool(error < (1e-4 if model.dtype == torch.float32 else 0.05))
