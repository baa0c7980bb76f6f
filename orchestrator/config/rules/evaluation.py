"""Rules for evaluation."""

from collections.abc import Iterator

from orchestrator.config.findings import Finding
from orchestrator.config.run import GradingConfig
from orchestrator.errors import did_you_mean


def _sampling_has_an_effect(config: GradingConfig) -> Iterator[Finding]:
    shared = config.evaluation
    for where, each in shared.measurements():
        for key in ("samples", "top_p"):
            is_inherited = each is not shared and shared.temperature == 0
            if is_inherited and getattr(each, key) == getattr(shared, key):
                continue
            if each.temperature == 0 and getattr(each, key) != 1:
                yield Finding(
                    f"{where}.{key}",
                    "has no effect at temperature 0, which always gives the same reply; "
                    f"set {where}.temperature above 0",
                    related=(f"{where}.temperature", "evaluation.temperature"),
                )


def _gate_can_be_judged(config: GradingConfig) -> Iterator[Finding]:
    gate = config.evaluation.gate
    if gate and gate.min_reward is None and gate.min_improvement is None:
        yield Finding(
            "evaluation.gate", "has no condition; set `min_reward`, `min_improvement` or both"
        )
    if gate and gate.set and gate.set not in config.set_names:
        yield Finding(
            "evaluation.gate.set",
            f"no set is named `{gate.set}`{did_you_mean(gate.set, config.set_names)}",
            related=("environment", "evaluation.sets"),
        )


RULES = (_sampling_has_an_effect, _gate_can_be_judged)
