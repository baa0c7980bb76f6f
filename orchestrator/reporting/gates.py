"""Checks the conditions of `evaluation.gate`."""

from collections.abc import Iterator
from typing import Any

from orchestrator.config.evaluation import Gate
from orchestrator.errors import did_you_mean
from orchestrator.reporting.evaluations import (
    Evaluation,
    History,
    aligned_task_scores,
    by_set,
    difference_over_seeds,
    grader_names,
    grader_sign,
    meets_threshold,
)
from orchestrator.reporting.history import StageHistory
from orchestrator.reporting.verdict import has_measure, self_play_caveat
from orchestrator.wording import counted


def check_gates(
    settings: dict[str, Any], evaluations: list[Evaluation], stages: dict[str, StageHistory]
) -> list[dict[str, Any]]:
    """Checks the run's gates, and those of the stages that ran."""
    histories = by_set(evaluations)
    outcomes = [check_gate(g, histories[g.set or next(iter(histories))]) for g in _gates(settings)]
    for stage in settings["stages"] if stages else ():
        history = stages[stage["name"]]
        # A stage that only evaluates has gained nothing itself, so its gate covers the run so far.
        so_far = [each for each in evaluations if each["step"] <= history.first_step]
        own = by_set(history.evaluations if history.metrics else so_far)
        for gate in _gates(stage) if history.evaluations else ():
            name = history.sets[gate.set or next(iter(history.sets))]
            outcomes.append(check_gate(gate, own[name]) | {"stage": history.name})
    return [each for each in outcomes if each["passed"] is not None]


def check_gate(gate: Gate, history: History) -> dict[str, Any]:
    """Checks one gate against a set's last evaluation. What could not be measured fails.

    If nothing was trained, `min_improvement` cannot be checked, and `passed` is None if that was
    the only condition.
    """
    failures = list(_failures(gate, history))
    not_judged = ["min_improvement"] * (gate.min_improvement is not None and len(history) < 2)
    is_unchecked = (
        not_judged and not failures and gate.min_reward is None and gate.max_reward is None
    )
    return {
        "set": history[-1]["set"],
        "grader": gate.grader,
        "passed": None if is_unchecked else not failures,
        "failures": failures,
        "not_judged": not_judged,
    }


def _gates(settings: dict[str, Any]) -> list[Gate]:
    written = settings.get("evaluation", {}).get("gate") or []
    return [Gate(**each) for each in ([written] if isinstance(written, dict) else written)]


def _failures(gate: Gate, history: History) -> Iterator[str]:
    if gate.grader not in (None, *(names := grader_names(history))):
        yield f"no grader is named `{gate.grader}`{did_you_mean(str(gate.grader), names)}"
        return
    if not (gate.grader or has_measure(history)):
        yield "the reward measures nothing, since an evaluation leaves out relative scores"
        return
    if (error_rate := history[-1]["error_rate"]) > gate.max_error_rate:
        yield f"{error_rate:.0%} of the rollouts got no reward, past max_error_rate"
    first, last = aligned_task_scores([history[0], history[-1]], gate.grader)
    if not last.is_held_out:
        yield "every task of the set was also trained on"
        return
    mean = "mean score" if gate.grader else "mean reward"
    scope = " on the tasks never trained on" * bool(last.overlap)
    if last.unscored:
        scope += f", in the worst case for {counted(last.unscored, 'unscored rollout')},"
    least, most = last.at_bound(-1).value, last.at_bound(1).value
    if gate.min_reward is not None and not meets_threshold(least, gate.min_reward):
        yield f"{mean} {least:.4g}{scope} is below min_reward {gate.min_reward:g}"
    if gate.max_reward is not None and not meets_threshold(gate.max_reward, most):
        yield f"{mean} {most:.4g}{scope} is above max_reward {gate.max_reward:g}"
    if gate.min_improvement is None or len(history) < 2:
        return
    _, interval = difference_over_seeds([first], [last])
    gains = [grader_sign(history, gate.grader) * end for end in interval or ()]
    if not gate.grader and self_play_caveat(history):
        yield "min_improvement needs a fixed `opponent`, since the model played against itself"
    elif not gains:
        yield "min_improvement needs more tasks that were scored both times"
    elif not meets_threshold(min(gains), gate.min_improvement):
        yield (
            f"the improvement's interval starts at {min(gains):+.4g}, "
            f"below min_improvement {gate.min_improvement:g}"
        )
