"""Lays rollouts out for one forward pass, and splits them into passes by a token budget."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from orchestrator.config.training import DEFAULT_MICRO_BATCH_TOKENS
from orchestrator.models.architecture import can_select_logits, longest_packable
from orchestrator.models.loading import Model
from orchestrator.records import Segment, Transcript

# A tree's mask and attention grow with the square of its size. Rows have no such limit.
MAX_TREE_TOKENS = 4096


class Layout(Protocol):
    def size_with(self, rollout: Transcript) -> int:
        """Tokens in the forward pass if the rollout were added."""

    def add(self, rollout: Transcript) -> None: ...

    def logits(self, model: Model) -> tuple[Tensor, Tensor]:
        """Rows of logits, and the row that predicts each sampled token, in the order added."""


class Tree:
    """One sequence in which a shared prefix stands once: a system message, a group's prompt,
    the words that two replies start with. Each token attends to its ancestors alone."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[int, int], int] = {}
        """(parent, token) to its place in the sequence. Parents come first; the root is -1."""
        self._predictors: list[int] = []

    def size_with(self, rollout: Transcript) -> int:
        size = len(self._nodes)
        for segment in rollout.segments:
            node: int | None = -1
            for token in _inputs(segment):
                node = None if node is None else self._nodes.get((node, token))
                size += node is None
        return size

    def add(self, rollout: Transcript) -> None:
        for segment in rollout.segments:
            path = [-1]
            for token in _inputs(segment):
                path.append(self._nodes.setdefault((path[-1], token), len(self._nodes)))
            self._predictors += [path[1 + position] for position in _predicting(segment)]

    def logits(self, model: Model) -> tuple[Tensor, Tensor]:
        visible = torch.eye(len(self._nodes), dtype=torch.bool)
        for node, (parent, _) in enumerate(self._nodes):
            if parent >= 0:
                visible[node, :node] = visible[parent, :node]
        visible = visible.to(model.device)
        dtype: Any = model.dtype
        mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
        needed, rows = visible.new_tensor(self._predictors, dtype=torch.long).unique(
            return_inverse=True
        )
        logits = model(
            input_ids=needed.new_tensor([[token for _, token in self._nodes]]),
            position_ids=visible.sum(-1)[None] - 1,
            attention_mask=mask[None, None],
            logits_to_keep=needed,
            use_cache=False,
        ).logits
        return logits[0], rows


class Rows:
    """The plain way, right for any causal model: a row per segment, padded on the right,
    where no earlier token can see it."""

    def __init__(self) -> None:
        self._segments: list[Segment] = []

    def size_with(self, rollout: Transcript) -> int:
        segments = self._segments + rollout.segments
        return len(segments) * max(len(_inputs(segment)) for segment in segments)

    def add(self, rollout: Transcript) -> None:
        self._segments += rollout.segments

    def logits(self, model: Model) -> tuple[Tensor, Tensor]:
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
        return logits.flatten(0, 1), ids.new_tensor(rows)


def micro_batches(
    rollouts: Sequence[Transcript], model: Model, budget: int | None
) -> Iterator[tuple[Layout, slice]]:
    """Layouts, each with the rollouts that it holds. A rollout is never divided, since some
    losses need all of it at once; one that exceeds the budget goes alone."""
    longest = max((len(_inputs(s)) for rollout in rollouts for s in rollout.segments), default=0)
    # Beyond the longest rollout, so that even a long prompt is shared by several replies.
    budget = budget or max(DEFAULT_MICRO_BATCH_TOKENS[model.device.type], longest * 3 // 2)
    new_layout: type[Layout] = Rows
    if longest <= min(longest_packable(model), MAX_TREE_TOKENS // 2):
        new_layout, budget = Tree, min(budget, MAX_TREE_TOKENS)
    layout, start = new_layout(), 0
    for index, rollout in enumerate(rollouts):
        if index > start and layout.size_with(rollout) > budget:
            yield layout, slice(start, index)
            layout, start = new_layout(), index
        layout.add(rollout)
    if rollouts:
        yield layout, slice(start, None)


def _inputs(segment: Segment) -> list[int]:
    return segment.token_ids[:-1]  # nothing is predicted from the last token


def _predicting(segment: Segment) -> list[int]:
    """The positions whose next token was sampled."""
    first = len(segment.prompt_token_ids) - 1
    return [first + offset for offset, trained in enumerate(segment.loss_mask) if trained]
