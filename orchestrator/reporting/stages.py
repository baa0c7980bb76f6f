"""What each stage did, and what it gained."""

import json
from dataclasses import dataclass
from typing import Any

from orchestrator.reporting.scores import Evaluation, by_set, improvement, score
from orchestrator.store.run_folder import RunFolder


@dataclass(frozen=True)
class StageHistory:
    name: str
    kind: str
    sets: dict[str, str]
    first_step: int
    """The steps of all stages before it."""
    metrics: list[dict[str, Any]]
    evaluations: list[Evaluation]
    """From its first weights to its last."""

    @property
    def improvements(self) -> list[dict[str, Any]]:
        histories = by_set(self.evaluations).values()
        changes = (improvement(h[0], h[-1]) for h in histories if h[0]["step"] == self.first_step)
        return [change for change in changes if change]

    @property
    def validation_losses(self) -> dict[int, float]:
        losses = {0: self.metrics[0].get("validation_loss_before")} if self.metrics else {}
        losses |= {line["step"]: line.get("validation_loss") for line in self.metrics}
        return {step: loss for step, loss in losses.items() if loss is not None}

    @property
    def best_step(self) -> int | None:
        """By validation loss if there is one, and otherwise by the stage's first set."""
        merits = {step: -loss for step, loss in self.validation_losses.items()}
        if not merits and self.sets:
            history = by_set(self.evaluations).get(next(iter(self.sets.values())), [])
            means = {e["step"] - self.first_step: score(e)["mean_reward"] for e in history}
            merits = {step: mean for step, mean in means.items() if mean is not None}
        return max(filter(None, merits), key=lambda step: (merits[step], step), default=None)

    def summary(self) -> dict[str, Any]:
        losses, improvements, validation = self.validation_losses, self.improvements, None
        if 0 in losses and len(losses) > 1:
            validation = {"before": losses[0], "after": losses[max(losses)]}
        return {
            "name": self.name,
            "kind": self.kind,
            "steps": len(self.metrics),
            "improvement": improvements[0] if improvements else None,
            "improvements": improvements,
            "validation_loss": validation,
            "best_step": self.best_step,
        }


def stage_histories(folder: RunFolder) -> dict[str, StageHistory]:
    metrics, evaluations = folder.results.metrics(), folder.results.evaluations()
    histories, first = {}, 0
    # A launch that is killed in its first instant has no plan yet.
    for stage in json.loads(folder.plan.read_bytes())["stages"] if folder.plan.exists() else ():
        name = stage["name"]
        own = [line for line in metrics if line["stage"] == name]
        measured = [each for each in evaluations if first <= each["step"] <= first + len(own)]
        histories[name] = StageHistory(name, stage["kind"], stage["sets"], first, own, measured)
        first += len(own)
    return histories
