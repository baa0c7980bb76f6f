"""Raises the likelihood of given replies."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice

import torch

from orchestrator.config.training import TrainingConfig
from orchestrator.models.loading import Model, trained_weights
from orchestrator.models.profiling import Stopwatch
from orchestrator.rollout.demonstrations import Demonstration
from orchestrator.training import distributed
from orchestrator.training.activation_checkpointing import enable_activation_checkpointing
from orchestrator.training.logprobs import layout_logprobs, passes, score
from orchestrator.training.optimizer import Optimizer, finite_or_none, learning_rate

SCORED_AT_ONCE = 256


class SupervisedTrainer:
    """The loss is the mean over all learned tokens, however the rows are split among passes and
    ranks."""

    def __init__(self, model: Model, config: TrainingConfig) -> None:
        self._model = model
        self._config = config
        self.optimizer = Optimizer(trained_weights(model), config)
        self.stopwatch = Stopwatch(model.device)
        if config.gradient_checkpointing:
            enable_activation_checkpointing(model)

    def step(self, rows: Sequence[Demonstration], step: int) -> dict[str, float | None]:
        tokens, loss = sum(row.token_count for row in rows), 0.0
        own = distributed.own_share(rows)
        for layout, part in passes(own, self._model, self._config.micro_batch_tokens):
            with self.stopwatch.phase("forward"):
                logprobs = layout_logprobs(self._model, layout, own[part], temperature=1.0)
                share = -torch.cat(logprobs).sum() / tokens
            with self.stopwatch.phase("backward"):
                share.backward()
            loss += share.item()
        with self.stopwatch.phase("optimizer"):
            norm = self.optimizer.update(step)
        return {
            "loss": finite_or_none(sum(distributed.all_gather(loss))),
            "grad_norm": finite_or_none(norm),
            "learning_rate": learning_rate(self._config, step),
            "skipped_updates": int(not math.isfinite(norm)),
            "rows": len(rows),
            "completion_tokens": tokens,
        }

    def loss(self, rows: Iterable[Demonstration]) -> float | None:
        total, tokens, pending = 0.0, 0, iter(rows)
        while chunk := list(islice(pending, SCORED_AT_ONCE)):
            own = score(
                self._model, distributed.own_share(chunk), 1.0, self._config.micro_batch_tokens
            )
            total -= float(torch.cat(own).sum()) if own else 0
            tokens += sum(row.token_count for row in chunk)
        return finite_or_none(sum(distributed.all_gather(total)) / tokens) if tokens else None
