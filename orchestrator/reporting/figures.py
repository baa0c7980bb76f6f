"""Pairs the figures that a stage measured on its held-out rows, before and after training.

The prompt is the unit, because the rows of one prompt are not independent.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from orchestrator.config.figures import Figure, validation_name
from orchestrator.reporting.evaluations import TaskScores, shared_tasks
from orchestrator.reporting.text import metric_words
from orchestrator.reporting.verdict import NO_VERDICT, Change, decide_verdict
from orchestrator.store.results import Line

Measurement = dict[str, Any]
"""The value of `held_out` in a line of `metrics.jsonl`."""


def measurements(line: Line) -> Iterator[tuple[int, Measurement]]:
    """Yields those of one line, each with the number of the stage's steps that came before it."""
    for key, step in (("held_out_before", line["step"] - 1), ("held_out", line["step"])):
        if key in line:
            yield step, line[key]


def prompt_scores(measured: Measurement, key: str) -> TaskScores | None:
    """Returns the figure's mean for each prompt that was not trained on, or for all if every one
    was. A figure that is not finite on some row has no scores, since the rest would flatter it."""
    if None in (values := measured["figures"].get(key, [None])):
        return None
    rows = defaultdict(list)
    for prompt, value in zip(measured["prompts"], values, strict=True):
        rows[prompt].append(value)
    trained = set(measured["overlap"])
    held_out = [prompt for prompt in rows if prompt not in trained]
    means = {prompt: fmean(rows[prompt]) for prompt in held_out or rows}
    return TaskScores(
        fmean(means.values()),
        means,
        tasks=len(means),
        overlap=len(trained),
        is_held_out=bool(held_out),
    )


@dataclass(frozen=True)
class StageFigures:
    stage: str
    figures: Sequence[Figure]
    metrics: Sequence[Line]
    first_step: int
    """The number of steps in all the stages before this one."""

    @cached_property
    def by_step(self) -> dict[int, Measurement]:
        return dict(each for line in self.metrics for each in measurements(line))

    def curve(self, key: str) -> dict[int, TaskScores]:
        """Returns a figure by the stage's own steps."""
        found = {step: prompt_scores(each, key) for step, each in self.by_step.items()}
        return {step: scores for step, scores in found.items() if scores}

    @cached_property
    def changes(self) -> dict[Figure, Change]:
        """The change in each figure from the stage's first weights to the last measured."""
        if 0 not in self.by_step or len(self.by_step) < 2:
            return {}
        found = {}
        for figure in self.figures:
            before, after = (self._scores(step, figure.key) for step in (0, max(self.by_step)))
            if before and after and shared_tasks([before, after]):
                name, sign, is_goal = validation_name(self.stage), figure.sign, figure.is_goal
                change = Change(name, None, [before], [after], sign, is_goal, figure.key)
                found[figure] = replace(change, qualifier=figure.qualifier)
        return found

    @cached_property
    def results(self) -> list[dict[str, Any]]:
        """The changes as JSON, with the keys that a set's improvement has."""
        return [
            change.figures()
            | {
                "n": len(shared_tasks([*change.before, *change.after])),
                "from_step": self.first_step,
                "to_step": self.first_step + max(self.by_step),
                "overlap": change.after[0].overlap,
                "held_out": change.after[0].is_held_out,
                **{"errors": 0, "unscored_tasks": 0, "failures": [0, 0], "failure_cause": None},
            }
            for change in self.changes.values()
        ]

    @property
    def improvements(self) -> list[dict[str, Any]]:
        pairs = zip(self.changes, self.results, strict=True)
        return [result for figure, result in pairs if figure.is_goal]

    @cached_property
    def notes(self) -> list[str]:
        """Says what a gain in the figures would hide."""
        found = []
        for figure, change in self.changes.items():
            direction, means = change.direction(), change.figures()
            words = metric_words(figure.key)
            if direction < 0 and figure.warning and _exceeds_tolerance(figure, change):
                fall = f"{words} went from {means['before']:.3f} to {means['after']:.3f}"
                found.append(f"{figure.warning} ({fall})")
            if direction > 0 and figure.caveat:
                found.append(figure.caveat)
            for key, rule in figure.baselines if direction > 0 else ():
                scores = self._scores(max(self.by_step), key)
                if scores and _does_as_well(scores, change):
                    found.append(
                        f"The {words} of {means['after']:.3f} is not clearly better than the "
                        f"{scores.value:.3f} of {rule}, which takes no training"
                    )
        return found

    def _scores(self, step: int, key: str) -> TaskScores | None:
        return prompt_scores(self.by_step[step], key)


def figures_verdict(runs: Sequence[StageFigures]) -> dict[str, Any]:
    """Judges one stage, in one run or in a setting's seeds. Without a goal, it has no verdict."""
    changes = []
    for figure, change in runs[0].changes.items():
        if all(figure in run.changes for run in runs):
            before = [run.changes[figure].before[0] for run in runs]
            after = [run.changes[figure].after[0] for run in runs]
            joint = replace(change, before=before, after=after)
            if figure.is_goal or (
                figure.tolerance is not None and _exceeds_tolerance(figure, joint)
            ):
                changes.append(joint)
    if not any(each.is_goal for each in changes):
        return dict(NO_VERDICT)
    result = decide_verdict(changes)
    result["verdict_details"]["reasons"] += runs[0].notes
    return result


def _does_as_well(baseline: TaskScores, change: Change) -> bool:
    """Whether a baseline gets at least half of the gain, and the result is not clearly better."""
    halfway = (change.before[0].value + change.after[0].value) / 2
    is_near = change.sign * (baseline.value - halfway) >= 0
    return is_near and replace(change, before=[baseline]).direction() <= 0


def _exceeds_tolerance(figure: Figure, change: Change) -> bool:
    means = change.figures()
    return bool(-figure.sign * means["delta"] > (figure.tolerance or 0) * abs(means["before"]))
