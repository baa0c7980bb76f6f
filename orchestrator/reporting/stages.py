"""What each stage did, and what it gained."""

from dataclasses import dataclass
from typing import Any

from orchestrator.reporting.readings import Evaluation, read_together
from orchestrator.reporting.scores import by_set, read_evaluations
from orchestrator.reporting.verdict import improvement, judge_training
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
    def histories(self) -> dict[str, list[Evaluation]]:
        """Of the sets that its first weights were evaluated on."""
        found = by_set(self.evaluations).items()
        return {name: history for name, history in found if history[0]["step"] == self.first_step}

    @property
    def improvements(self) -> list[dict[str, Any]]:
        changes = (improvement(each[0], each[-1]) for each in self.histories.values())
        return [change for change in changes if change]

    @property
    def validation_losses(self) -> dict[int, float]:
        losses = {0: self.metrics[0].get("validation_loss_before")} if self.metrics else {}
        losses |= {line["step"]: line.get("validation_loss") for line in self.metrics}
        return {step: loss for step, loss in losses.items() if loss is not None}

    @property
    def best_step(self) -> int | None:
        """By validation loss if there is one, and otherwise by the stage's first set, in the worst
        case for what went unscored."""
        merits = {step: -loss for step, loss in self.validation_losses.items()}
        if not merits and self.sets:
            history = by_set(self.evaluations).get(next(iter(self.sets.values())), [])
            readings = zip(history, read_together(history) if history else (), strict=True)
            merits = {
                evaluation["step"] - self.first_step: reading.at_bound(-1).value
                for evaluation, reading in readings
                if reading.by_task
            }
        return max(filter(None, merits), key=lambda step: (merits[step], step), default=None)

    def summary(self) -> dict[str, Any]:
        losses, improvements, validation = self.validation_losses, self.improvements, None
        if 0 in losses and len(losses) > 1:
            validation = {"before": losses[0], "after": losses[max(losses)]}
        return {
            "name": self.name,
            "kind": self.kind,
            "steps": len(self.metrics),
            **judge_training([self.histories]),
            "improvement": improvements[0] if improvements else None,
            "improvements": improvements,
            "validation_loss": validation,
            "best_step": self.best_step,
        }


def stage_histories(folder: RunFolder) -> dict[str, StageHistory]:
    metrics, evaluations = folder.results.metrics(), read_evaluations(folder)
    histories, first = {}, 0
    for stage in folder.planned()["stages"]:
        name = stage["name"]
        own = [line for line in metrics if line["stage"] == name]
        measured = [each for each in evaluations if first <= each["step"] <= first + len(own)]
        histories[name] = StageHistory(name, stage["kind"], stage["sets"], first, own, measured)
        first += len(own)
    return histories
