"""Losses over pairs of replies. In their data, each chosen reply is followed by the rejected."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from orchestrator.training.datum import Datum, MicroBatch, Output, Totals


def pair_statistics(margins: Tensor, totals: Totals) -> dict[str, Tensor]:
    """A micro-batch's share of the update's accuracy and mean margin."""
    margins, pairs = margins.detach(), totals.sequences / 2
    return {"accuracy": _is_higher(margins).sum() / pairs, "margin": margins.sum() / pairs}


@dataclass(frozen=True)
class DpoLoss:
    """The sigmoid loss of DPO, IPO's or SimPO's, as TRL defines them. The first two need each
    token's `reference` logprob as a field."""

    name: str
    beta: float
    gamma: float = 0.0
    """SimPO's target margin."""

    def __call__(self, batch: MicroBatch, totals: Totals) -> tuple[Tensor, dict[str, Tensor]]:
        log_ratios = batch.logprobs - batch.fields.get("reference", 0.0)
        losses, margins = self._of_pairs((log_ratios * batch.mask).sum(1), batch.mask.sum(1))
        return losses.sum() / (totals.sequences / 2), pair_statistics(margins, totals)

    def measure(
        self, policy: Sequence[Output], reference: Sequence[Output] | None
    ) -> list[dict[str, float]]:
        """Returns the figures of each pair, from logprobs that were computed without gradients."""
        sums, lengths = _sums(policy), torch.tensor([len(each.logprobs) for each in policy])
        losses, margins = self._of_pairs(sums - _sums(reference) if reference else sums, lengths)
        chosen, rejected = (sums / lengths).view(-1, 2).unbind(1)
        figures = {
            "loss": losses,
            "margin": margins,
            "ranking_accuracy": _is_higher(chosen - rejected),
            "chosen_logprob": chosen,
            "rejected_logprob": rejected,
        }
        if reference:
            means = _sums(reference) / lengths
            figures["reference_accuracy"] = _is_higher(means[0::2] - means[1::2])
        rows = torch.stack(list(figures.values()), dim=1).tolist()
        return [dict(zip(figures, row, strict=True)) for row in rows]

    def _of_pairs(self, log_ratios: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each pair's loss, and by how much its chosen reply has the higher reward."""
        summed, averaged = (each[0::2] - each[1::2] for each in (log_ratios, log_ratios / lengths))
        if self.name == "simpo":
            return -logsigmoid(self.beta * averaged - self.gamma), self.beta * averaged
        if self.name == "ipo":
            return (averaged - 1 / (2 * self.beta)) ** 2, self.beta * summed
        return -logsigmoid(self.beta * summed), self.beta * summed


@dataclass(frozen=True)
class BradleyTerryLoss:
    """A reward model's loss, as TRL defines it. Each datum has one value, which is its score, and
    the `margin` that its pair's scores should differ by as a field."""

    center_coef: float = 0.0

    def __call__(self, batch: MicroBatch, totals: Totals) -> tuple[Tensor, dict[str, Tensor]]:
        losses, margins = self._of_pairs(batch.values[:, 0], batch.fields["margin"][:, 0])
        return losses.sum() / (totals.sequences / 2), pair_statistics(margins, totals)

    def measure(self, scores: Sequence[float], data: Sequence[Datum]) -> list[dict[str, float]]:
        wanted = torch.tensor([datum.fields["margin"] for datum in data])
        losses, margins = self._of_pairs(torch.tensor(scores, dtype=torch.float64), wanted)
        pairs = zip(losses.tolist(), margins.tolist(), strict=True)
        return [{"loss": loss, "margin": margin} for loss, margin in pairs]

    def _of_pairs(self, scores: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        chosen, rejected = scores[0::2], scores[1::2]
        losses = -logsigmoid(chosen - rejected - wanted[0::2])
        return losses + self.center_coef * (chosen + rejected) ** 2, chosen - rejected


def _is_higher(margins: Tensor) -> Tensor:
    """A tie counts as a half."""
    return (margins.sign() + 1) / 2


def _sums(outputs: Sequence[Output]) -> Tensor:
    return torch.tensor([sum(each.logprobs) for each in outputs], dtype=torch.float64)
