"""Writes and reads the lines of `evaluations.jsonl`, and gives the score of each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from statistics import fmean
from typing import Any

from orchestrator.config.run import GradingConfig
from orchestrator.config.weights import weights_in_results
from orchestrator.records import Group
from orchestrator.reporting.metrics import commonest_failure, rollout_metrics
from orchestrator.reporting.over_seeds import mean_of_models
from orchestrator.reporting.readings import (
    Evaluation,
    Samples,
    grade_score,
    pass_counts,
    read_together,
)
from orchestrator.reporting.statistics import pass_at
from orchestrator.store.results import Line, Results
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import clipped

MAX_CAUSE_CHARACTERS = 300
NOT_IN_SCORE = ("rewards", "failed", "grader_scores", "weights", "overlap", "rows_hash")


def evaluation_record(
    set_name: str,
    step: int,
    groups: Sequence[Group],
    pass_reward: float,
    weights: dict[str, float] | None = None,
) -> Evaluation:
    metrics = rollout_metrics(groups)
    grades = {g.rollouts[0].task_id: [asdict(r.grade) for r in g.scored] for g in groups}
    failed = {
        task: [number for number, grade in enumerate(own) if grade["status"] == "failed"]
        for task, own in grades.items()
    }
    return {
        "set": set_name,
        "step": step,
        "samples": len(groups[0].rollouts),
        "pass_reward": pass_reward,
        **{key: metrics[key] for key in ("errors", "error_rate", "failures", "failure_rate")},
        "failure_cause": clipped(commonest_failure(groups), MAX_CAUSE_CHARACTERS) or None,
        **{key: metrics[key] for key in ("truncated_rate", "components")},
        "mean_tokens": metrics["completion_tokens"] / metrics["rollouts"],
        **{key: metrics[key] for key in ("turns_mean", "tool_calls_mean", "stop_reasons")},
        "weights": weights or {},
        "rewards": {group.rollouts[0].task_id: group.rewards for group in groups},
        "failed": {task: numbers for task, numbers in failed.items() if numbers},
        "grader_scores": _grader_scores(grades),
    }


def read_evaluations(folder: RunFolder) -> list[Evaluation]:
    return completed(folder.results.evaluations(), folder)


def completed(evaluations: Iterable[Evaluation], folder: RunFolder) -> list[Evaluation]:
    """Adds the tasks that were also trained on, and what the lines of an older folder lack."""
    overlap, found = folder.run().get("overlap", {}), []
    config: GradingConfig | None = None
    for line in evaluations:
        added = {"overlap": [t for t in overlap.get(line["set"], ()) if t in line["rewards"]]}
        found.append(evaluation := {"failures": 0, "failure_rate": 0.0} | line | added)
        if "grader_scores" not in line:
            config = config or GradingConfig.model_validate(folder.settings())
            evaluation["weights"] = weights_in_results(config, line["set"])
            evaluation["grader_scores"] = _ScoresInRollouts(folder.results, line)
    return found


def score(evaluation: Evaluation) -> dict[str, Any]:
    """Over all its tasks, also those that were trained on."""
    (reading,) = read_together([evaluation | {"overlap": ()}])
    mean, ci95 = mean_of_models([reading])
    scored = {
        "set": evaluation["set"],
        "step": evaluation["step"],
        "mean_reward": mean if reading.by_task else None,
        "n": reading.tasks,
        "ci95": ci95,
        "unscored_tasks": reading.tasks - len(reading.by_task),
        "overlap": len(evaluation.get("overlap", ())),
    }
    if evaluation["samples"] > 1:
        scored |= {"avg_at_k": scored["mean_reward"], "pass_at_k": _pass_rates(evaluation)}
    return scored | {key: value for key, value in evaluation.items() if key not in NOT_IN_SCORE}


def by_set(evaluations: Iterable[Evaluation]) -> dict[str, list[Evaluation]]:
    histories: dict[str, list[Evaluation]] = {}
    for evaluation in sorted(evaluations, key=lambda each: each["step"]):
        histories.setdefault(evaluation["set"], []).append(evaluation)
    return histories


def _pass_rates(evaluation: Evaluation) -> dict[str, float]:
    """For powers of two and for all samples, over the tasks that have k scored ones."""
    samples, counts = evaluation["samples"], pass_counts(evaluation)
    rates = {}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        if chances := [pass_at(k, scored, passes) for scored, passes in counts if scored >= k]:
            rates[str(k)] = fmean(chances)
    return rates


def _grader_scores(grades: Mapping[str, list[Line]]) -> dict[str, Samples]:
    names = dict.fromkeys(name for own in grades.values() for g in own for name in g["components"])
    return {
        name: {task: [grade_score(grade, name) for grade in own] for task, own in grades.items()}
        for name in names
    }


class _ScoresInRollouts(Mapping[str, Samples]):
    """An older folder has the graders' scores only in its rollouts. Those are large, so they are
    read only when a score is asked for."""

    def __init__(self, results: Results, evaluation: Evaluation) -> None:
        self._results, self._evaluation = results, evaluation

    @cached_property
    def _scores(self) -> dict[str, Samples]:
        line, grades = self._evaluation, defaultdict(list)
        for rollout in self._results.evaluation_rollouts(line["set"], line["step"]):
            if rollout["grade"]["reward"] is not None:
                grades[rollout["task_id"]].append(rollout["grade"])
        is_whole = all(len(grades[task]) == len(own) for task, own in line["rewards"].items())
        return _grader_scores(grades) if is_whole else {}

    def __getitem__(self, name: str) -> Samples:
        return self._scores[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._scores)

    def __len__(self) -> int:
        return len(self._scores)
