"""What each stage of a run did and gained, and the run's score at each step."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from orchestrator.config.figures import Curve, Figure
from orchestrator.config.section import Product
from orchestrator.config.sweep import Objective
from orchestrator.reporting.collapse import best_first
from orchestrator.reporting.evaluations import (
    LOOKS,
    Evaluation,
    History,
    TaskScores,
    by_set,
    grader_names,
    last_task_scores,
    read_evaluations,
)
from orchestrator.reporting.figures import StageFigures, figures_verdict
from orchestrator.reporting.metrics import is_wasted_step
from orchestrator.reporting.verdict import improvement, training_verdict
from orchestrator.store.run_folder import RunFolder


@dataclass(frozen=True)
class StageHistory:
    """The metrics and evaluations of one stage."""

    name: str
    kind: str
    sets: dict[str, str]
    first_step: int
    """The number of steps in all the stages before this one."""
    metrics: list[dict[str, Any]]
    evaluations: list[Evaluation]
    """The evaluations from the stage's first weights to its last."""
    start_step: int = 0
    """The step at which the policy that it starts from was made, and is evaluated. It is before
    `first_step` if another model has been trained since."""
    produces: Product | None = None
    curves: Sequence[Curve] = ()
    """Those of its own that some step has."""
    figures: Sequence[Figure] = ()
    is_control: bool = False
    """Whether it trains on shuffled rewards."""

    @cached_property
    def held_out(self) -> StageFigures:
        return StageFigures(self.name, self.figures, self.metrics, self.first_step)

    @property
    def trains_policy(self) -> bool:
        """An older plan does not say what a stage produces, and had only the policy to train."""
        return self.produces is Product.POLICY or (not self.produces and bool(self.metrics))

    @property
    def has_rollouts(self) -> bool:
        """Whether it trained on rollouts. Its kind cannot say, since that may be a user's own."""
        return any(line.get("rollouts") for line in self.metrics)

    @property
    def histories(self) -> dict[str, list[Evaluation]]:
        """Groups the evaluations by set, for the sets that were evaluated at the start."""
        found = by_set(self.evaluations).items()
        return {name: history for name, history in found if history[0]["step"] == self.start_step}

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
        """The step with the lowest validation loss, or else the best score on the first set."""
        if not (losses := self.validation_losses):
            return self._best_step_on(next(iter(self.sets.values()), None))
        own_steps = (step for step in losses if step > 0)
        return max(own_steps, key=lambda step: (-losses[step], step), default=None)

    @property
    def kept_steps(self) -> set[int]:
        """The checkpoints that are never pruned: the best, and those that a collapse would need."""
        watched = {each["set"] for each in self.evaluations if LOOKS in each}
        best = filter(None, {self.best_step, *map(self._best_step_on, watched)})
        return {own for step in best for own in self.steps_with_weights_of(step)}

    def steps_with_weights_of(self, step: int) -> Iterator[int]:
        """A wasted step may get no checkpoint of its own, since it has the weights of the last."""
        yield step
        while 1 < step <= len(self.metrics) and is_wasted_step(self.metrics[step - 1]):
            yield (step := step - 1)

    def _best_step_on(self, name: str | None) -> int | None:
        ranked = best_first(by_set(self.evaluations).get(name or "", []))
        return next((own for e in ranked if (own := e["step"] - self.first_step) > 0), None)

    def outcome(self) -> dict[str, Any]:
        """The verdict and the changes behind it: of the sets, or else of the held-out rows."""
        verdict = training_verdict([self.histories])
        return _outcome(verdict, self.improvements) if verdict["verdict"] else self.rows_outcome()

    def rows_outcome(self) -> dict[str, Any]:
        return _outcome(figures_verdict([self.held_out]), self.held_out.improvements)

    def summary(self) -> dict[str, Any]:
        losses, validation = self.validation_losses, None
        if 0 in losses and len(losses) > 1:
            validation = {"before": losses[0], "after": losses[max(losses)]}
        return {
            "name": self.name,
            "kind": self.kind,
            "steps": len(self.metrics),
            **self.outcome(),
            "figures": self.held_out.results,
            "figure_notes": self.held_out.notes,
            "validation_loss": validation,
            "best_step": self.best_step,
        }


def _outcome(verdict: dict[str, Any], improvements: list[dict[str, Any]]) -> dict[str, Any]:
    return verdict | {"improvement": next(iter(improvements), None), "improvements": improvements}


def final_stage(stages: Iterable[StageHistory]) -> StageHistory | None:
    """The stage that made the run's model. A gain of an earlier one says nothing of that model."""
    trained = [stage for stage in stages if stage.metrics]
    policies = [stage for stage in trained if stage.produces in (None, Product.POLICY)]
    return next(reversed(policies or trained), None)


def stage_histories(folder: RunFolder) -> dict[str, StageHistory]:
    metrics, evaluations = folder.results.metrics(), read_evaluations(folder)
    histories, first, start = {}, 0, 0
    for stage in folder.planned()["stages"]:
        name = stage["name"]
        own = [line for line in metrics if line["stage"] == name]
        produces = Product(stage["produces"]) if stage.get("produces") else None
        is_evaluated, last = produces in (None, Product.POLICY), first + len(own)
        measured = [each for each in evaluations if is_evaluated and start <= each["step"] <= last]
        declared = (Curve(**each) for each in stage.get("curves", ()))
        curves = [c for c in declared if any(line.get(c.key) is not None for line in own)]
        figures = list(map(Figure.from_json, stage.get("figures", ())))
        histories[name] = StageHistory(
            name,
            stage["kind"],
            stage["sets"],
            first,
            own,
            measured,
            start,
            produces,
            curves,
            figures,
            stage.get("is_control", False),
        )
        first, start = last, last if own and is_evaluated else start
    return histories


def run_task_scores(
    folder: RunFolder, objective: Objective, histories: Mapping[str, History] | None = None
) -> dict[int, TaskScores]:
    """Returns the objective at each evaluated step, counting steps over all stages."""
    if objective.metric == "validation_loss":
        stages = stage_histories(folder).values()
        losses = ((s.first_step, s.validation_losses) for s in stages)
        return {first + n: TaskScores(loss, {}) for first, own in losses for n, loss in own.items()}
    if objective.stage:
        if not (stage := stage_histories(folder).get(objective.stage)):
            return {}
        curve = stage.held_out.curve(objective.metric)
        return {stage.first_step + step: scores for step, scores in curve.items()}
    history = objective_history(histories or by_set(read_evaluations(folder)), objective)
    if not history or objective.grader not in (None, *grader_names(history)):
        return {}
    found = objective_task_scores([(history[0], each) for each in history], objective)
    pairs = zip(history, found, strict=True)
    return {
        each["step"]: task_scores
        for each, task_scores in pairs
        if not math.isnan(task_scores.value)
    }


def objective_curve(folder: RunFolder, objective: Objective) -> dict[int, float]:
    """Returns the objective by step, in the worst case for unscored rollouts.

    Early stopping and search use this, so an outage must not flatter a trial.
    """
    found = run_task_scores(folder, objective).items()
    return {step: task_scores.at_bound(-objective.sign).value for step, task_scores in found}


def objective_history(histories: Mapping[str, History], objective: Objective) -> History:
    return histories.get(objective.set or next(iter(histories), ""), [])


def objective_task_scores(histories: list[History], objective: Objective) -> list[TaskScores]:
    metric = "mean_reward" if objective.grader else objective.metric
    return last_task_scores(histories, metric, objective.grader)
