from typing import Any

from orchestrator.config.evaluation import Gate
from orchestrator.reporting.scores import Evaluation, by_set, improvement, reaches, score
from orchestrator.reporting.stages import StageHistory


def judge_gates(
    settings: dict[str, Any], evaluations: list[Evaluation], stages: dict[str, StageHistory]
) -> list[dict[str, Any]]:
    """The run's gate, and those of the stages that ran."""
    verdicts = []
    if written := settings["evaluation"].get("gate"):
        gate, histories = Gate(**written), by_set(evaluations)
        verdicts.append(judge_gate(gate, histories[gate.set or next(iter(histories))]))
    for stage in settings["stages"] if stages else ():
        history, written = stages[stage["name"]], stage.get("evaluation", {}).get("gate")
        if written and history.evaluations:
            gate = Gate(**written)
            name = history.sets[gate.set or next(iter(history.sets))]
            # A stage that only evaluates has gained nothing itself, so it judges the run so far.
            so_far = [each for each in evaluations if each["step"] <= history.first_step]
            verdict = judge_gate(
                gate, by_set(history.evaluations if history.metrics else so_far)[name]
            )
            verdicts.append(verdict | {"stage": history.name})
    return verdicts


def judge_gate(gate: Gate, history: list[Evaluation]) -> dict[str, Any]:
    """Judges one set's last evaluation. What could not be measured does not pass."""
    failures = []
    if (error_rate := history[-1]["error_rate"]) > gate.max_error_rate:
        failures.append(f"{error_rate:.0%} of the rollouts got no reward, past max_error_rate")
    mean = score(history[-1])["mean_reward"]
    if gate.min_reward is not None and not reaches(mean, gate.min_reward):
        failures.append(f"mean reward {mean:.4g} is below min_reward {gate.min_reward:g}")
    if gate.min_improvement is not None and len(history) > 1:
        interval = (improvement(history[0], history[-1]) or {}).get("ci95")
        if not interval:
            failures.append("min_improvement needs more tasks that were scored both times")
        elif not reaches(interval[0], gate.min_improvement):
            failures.append(
                f"the improvement's interval starts at {interval[0]:+.4g}, "
                f"below min_improvement {gate.min_improvement:g}"
            )
    return {"set": history[-1]["set"], "passed": not failures, "failures": failures}
