from dataclasses import replace

from orchestrator.checks.verdict import Verdict
from orchestrator.config.diagnostics import ConfigError
from orchestrator.config.run import Config
from orchestrator.planning.plan import Plan
from orchestrator.planning.planner import make_plan


def accept(verdict: Verdict) -> tuple[Config, Plan]:
    """Raises `ConfigError`, with the warnings too, if there is any error."""
    faults = [each for each in verdict.diagnostics if each.severity != "note"]
    config = verdict.draft and verdict.draft.config
    if not config or any(each.severity == "error" for each in faults):
        raise ConfigError(faults)
    plan = make_plan(config, verdict.facts, verdict.trains)
    return config, replace(plan, notices=tuple(each.statement for each in faults))
