"""Lays rollouts out for one forward pass, and splits them into passes by a token budget."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from orchestrator.config.training import DEFAULT_MICRO_BATCH_TOKENS
from orchestrator.models.architecture import can_select_logits, longest_packable, uses_fused_path
from orchestrator.models.fused.attention import attention_blocks, tree_attention
from orchestrator.models.fused.transformer import FusedTransformer
from orchestrator.models.loading import Model
from orchestrator.models.token_tree import TokenTree
from orchestrator.records import Segment, Transcript
from orchestrator.training.activation_checkpointing import has_activation_checkpointing
from orchestrator.training.chunked_logprobs import logprobs_from_hidden, logprobs_from_logits

# Off the tuned path, a tree's mask and attention grow with the square of its size.
MAX_TREE_TOKENS = 4096


class Layout(Protocol):
    def size_with(self, rollouts: Sequence[Transcript]) -> int:
        """Tokens in the forward pass if these were added."""

    def add(self, rollout: Transcript) -> None: ...

    def logprobs(self, model: Model, tokens: Tensor, temperature: float) -> Tensor:
        """Of the sampled tokens, in the order added."""


class TreeLayout:
    """One sequence in which a shared prefix stands once: a system message, a group's prompt,
    the words that two replies start with. Each token attends to its ancestors alone."""

    def __init__(self, is_tuned: bool = False) -> None:
        self._is_tuned = is_tuned
        self._tree = TokenTree()
        self._predictors: list[int] = []

    def size_with(self, rollouts: Sequence[Transcript]) -> int:
        own, shared = TokenTree(), set[int]()
        for segment in (segment for rollout in rollouts for segment in rollout.segments):
            own.add(inputs := _inputs(segment))
            shared.update(self._tree.known_path(inputs))
        return len(self._tree) + len(own) - len(shared)

    def add(self, rollout: Transcript) -> None:
        for segment in rollout.segments:
            path = self._tree.add(_inputs(segment))
            self._predictors += [path[position] for position in _predicting(segment)]

    def logprobs(self, model: Model, tokens: Tensor, temperature: float) -> Tensor:
        ids, positions = map(tokens.new_tensor, (self._tree.tokens, self._tree.positions))
        needed, rows = tokens.new_tensor(self._predictors).unique(return_inverse=True)
        if self._is_tuned:
            stack = FusedTransformer(model)
            blocks = list(attention_blocks(self._tree.branches, stack.head.weight))
            hidden = stack(
                ids,
                positions,
                lambda _, q, k, v: tree_attention(q, k, v, blocks),
                has_activation_checkpointing(model),
            )
            return logprobs_from_hidden(
                hidden[needed], stack.head.weight, rows, tokens, temperature
            )
        logits = model(
            input_ids=ids[None],
            position_ids=positions[None],
            attention_mask=self._mask(model)[None, None],
            logits_to_keep=needed,
            use_cache=False,
        ).logits
        return logprobs_from_logits(logits[0], rows, tokens, temperature)

    def _mask(self, model: Model) -> Tensor:
        visible = torch.zeros(len(self._tree), len(self._tree), dtype=torch.bool)
        for path, start in self._tree.branches:
            visible[path[start] : path[-1] + 1, path] = True
        visible = visible.tril_().to(model.device)
        dtype: Any = model.dtype
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


class PaddedLayout:
    """The plain way, right for any causal model: a row per segment, padded on the right,
    where no earlier token can see it."""

    def __init__(self) -> None:
        self._segments: list[Segment] = []

    def size_with(self, rollouts: Sequence[Transcript]) -> int:
        segments = self._segments + [each for rollout in rollouts for each in rollout.segments]
        return len(segments) * max(len(_inputs(segment)) for segment in segments)

    def add(self, rollout: Transcript) -> None:
        self._segments += rollout.segments

    def logprobs(self, model: Model, tokens: Tensor, temperature: float) -> Tensor:
        inputs = [torch.tensor(_inputs(segment)) for segment in self._segments]
        ids = pad_sequence(inputs, batch_first=True).to(model.device)
        width = ids.shape[1]
        keep = width - min(len(segment.prompt_token_ids) - 1 for segment in self._segments)
        options = {"logits_to_keep": keep} if can_select_logits(model) else {}
        logits = model(input_ids=ids, use_cache=False, **options).logits[:, -keep:]
        rows = [
            row * keep + position - (width - keep)
            for row, segment in enumerate(self._segments)
            for position in _predicting(segment)
        ]
        return logprobs_from_logits(logits.flatten(0, 1), ids.new_tensor(rows), tokens, temperature)


def micro_batches(
    rollouts: Sequence[Transcript], model: Model, budget: int | None
) -> Iterator[tuple[Layout, slice]]:
    """Layouts, each with the rollouts that it holds. A rollout is never divided, since some
    losses need all of it at once; one that exceeds the budget goes alone."""
    longest = max((len(_inputs(s)) for rollout in rollouts for s in rollout.segments), default=0)
    # Beyond the longest rollout, so that even a long prompt is shared by several replies.
    budget = budget or max(DEFAULT_MICRO_BATCH_TOKENS[model.device.type], longest * 3 // 2)
    tuned = uses_fused_path(model)
    is_tree = tuned or longest <= min(longest_packable(model), MAX_TREE_TOKENS // 2)
    if is_tree and not tuned:
        budget = min(budget, MAX_TREE_TOKENS)

    def new_layout() -> Layout:
        return TreeLayout(tuned) if is_tree else PaddedLayout()

    layout, start, index = new_layout(), 0, 0
    for _, members in groupby(rollouts, lambda rollout: rollout.segments[0].prompt_token_ids):
        # A group that fits in a pass is not divided, since each part would compute its prompt.
        group = list(members)
        is_whole = is_tree and new_layout().size_with(group) <= budget
        for unit in [group] if is_whole else ([rollout] for rollout in group):
            if index > start and layout.size_with(unit) > budget:
                yield layout, slice(start, index)
                layout, start = new_layout(), index
            for rollout in unit:
                layout.add(rollout)
            index += len(unit)
    if rollouts:
        yield layout, slice(start, None)


def _inputs(segment: Segment) -> list[int]:
    return segment.token_ids[:-1]  # nothing is predicted from the last token


def _predicting(segment: Segment) -> list[int]:
    """The positions whose next token was sampled."""
    first = len(segment.prompt_token_ids) - 1
    return [first + offset for offset, trained in enumerate(segment.loss_mask) if trained]
