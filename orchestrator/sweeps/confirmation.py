"""Measures the winner on tasks that played no part in picking it."""

import json
from typing import Any

from orchestrator.checks.acceptance import accept
from orchestrator.checks.verdict import judge
from orchestrator.config.run import Config
from orchestrator.errors import InputError
from orchestrator.execution.moves import find_moved, overrides_for_moves
from orchestrator.planning.plan import Plan
from orchestrator.reporting.comparison import Contender


def confirmation_of(run: Contender, used: int) -> tuple[Config, Plan] | None:
    """An evaluation past the first `used` tasks of the objective's set, if it has any."""
    if not run.objective.can_confirm:
        return None
    trial, label, config = run.folder, run.set_name, Config.model_validate(run.document)
    if label not in config.set_names or not trial.model.is_dir():
        return None
    named = [each.name for each in config.evaluation.sets]
    changes: dict[str, Any] = {"evaluation.skip": config.evaluation.skip + used}
    removed = ["stages", "evaluation.gate", "model.revision", "tracking", "evaluation.sets"]
    if label in named:
        number, _ = named.index(label), removed.pop()
        changes = {f"evaluation.sets.{number}.skip": config.evaluation.sets[number].skip + used}
    changes["model.base"] = str(trial.model)
    overrides = overrides_for_moves(run.document, find_moved(trial))
    overrides += [f"{key}=" for key in removed]
    overrides += [
        f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in changes.items()
    ]
    try:
        return accept(judge(trial.config, overrides, "eval"))
    except InputError:
        return None
