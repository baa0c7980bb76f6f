"""Rules for evaluation."""

from collections.abc import Iterator

from orchestrator.config.issues import Issue
from orchestrator.config.run import Config
from orchestrator.config.settings import grader_weights
from orchestrator.errors import did_you_mean


def _sampling_has_an_effect(config: Config) -> Iterator[Issue]:
    shared = config.evaluation
    for where, each in shared.measurements():
        for key in ("samples", "top_p"):
            is_inherited = each is not shared and shared.temperature == 0
            if is_inherited and getattr(each, key) == getattr(shared, key):
                continue
            if each.temperature == 0 and getattr(each, key) != 1:
                yield Issue(
                    f"{where}.{key}",
                    "has no effect at temperature 0, which always gives the same reply; "
                    f"set {where}.temperature above 0",
                    related=(f"{where}.temperature", "evaluation.temperature"),
                )


def _gates_can_be_judged(config: Config) -> Iterator[Issue]:
    sets, related = config.set_names, ("environment", "evaluation.sets")
    for key, gate in config.evaluation.gates():
        if (gate.min_reward, gate.max_reward, gate.min_improvement) == (None, None, None):
            message = "has no condition; set `min_reward`, `max_reward` or `min_improvement`"
            yield Issue(key, message)
        if gate.set and gate.set not in sets:
            message = f"no set is named `{gate.set}`{did_you_mean(gate.set, sets)}"
            yield Issue(f"{key}.set", message, related=related)
        set_name = gate.set or next(iter(sets), "")
        graders = grader_weights(config, set_name)
        if gate.grader and graders and gate.grader not in graders:
            hint = did_you_mean(gate.grader, graders)
            message = f"`{set_name}` has no grader named `{gate.grader}`{hint}"
            yield Issue(f"{key}.grader", message, related=(*related, f"{key}.set"))


RULES = (_sampling_has_an_effect, _gates_can_be_judged)
