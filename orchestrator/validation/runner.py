"""Runs the checks of one config, for `validate`, `plan` and a launch alike.

What only some configs need is imported late, since imports are most of the time that this takes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.config.issues import ConfigError, Diagnostic, Issue
from orchestrator.config.loading import ConfigDraft, read_draft
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.run import Config
from orchestrator.planning.inputs import PlanInputs
from orchestrator.planning.plan import Plan
from orchestrator.planning.planner import make_plan
from orchestrator.validation.data import Survey, survey_run
from orchestrator.validation.games import game_faults
from orchestrator.validation.idle import idle_gates, idle_settings
from orchestrator.validation.languages import language_faults
from orchestrator.validation.model import inspect_model
from orchestrator.validation.parallel import parallel_faults, parallel_sizes
from orchestrator.validation.purpose import is_for_training, purpose_faults
from orchestrator.validation.secrets import secret_faults
from orchestrator.validation.support import cluster_blockers, launch_blockers
from orchestrator.validation.unused_settings import unheeded_settings
from orchestrator.validation.user_code import plugin_faults


@dataclass(frozen=True)
class ValidationResult:
    diagnostics: list[Diagnostic]
    draft: ConfigDraft[Config] | None = None
    facts: PlanInputs = field(default_factory=PlanInputs)
    trains: bool = True
    """Whether the stages are to run, rather than an evaluation alone."""

    @property
    def is_sweep(self) -> bool:
        return bool(self.draft and "sweep" in self.draft.document.data)


def validate_config(
    path: Path, overrides: Sequence[str], command: str, is_on_node: bool = False
) -> ValidationResult:
    """`validate` asks nothing of the network or of this machine; the other commands do. For SLURM,
    this machine counts only if it `is_on_node`."""
    try:
        draft = read_draft(Config, path, overrides)
    except ConfigError as error:
        return ValidationResult(list(error.diagnostics))
    config = draft.config
    if command == "launch" and "sweep" in draft.document.data:
        message = "makes many runs; use `rlrun sweep`, or launch one with --set sweep="
        return ValidationResult([draft.document.diagnose(Issue("sweep", message))], draft)
    if config is None:
        return ValidationResult(draft.diagnostics(), draft)
    trains = is_for_training(config)
    if command in ("launch", "eval"):
        trains = command == "launch" and draft.document.dialect != "eval"
    looks_around = command != "validate" and all(d.severity != "error" for d in draft.diagnostics())
    facts, findings = _examine(config, path, trains, looks_around, is_on_node)
    diagnostics = draft.diagnostics([*findings, *secret_faults(config, path)])
    if command in ("launch", "eval"):
        diagnostics = [replace(d, severity="error") if d.blocks_launch else d for d in diagnostics]
    return ValidationResult(diagnostics, draft, facts, trains)


def _examine(
    config: Config, path: Path, trains: bool, looks_around: bool, is_on_node: bool
) -> tuple[PlanInputs, list[Issue]]:
    facts, findings = {}, [*purpose_faults(config, trains), *idle_gates(config, trains)]
    findings += [*cluster_blockers(config), *unheeded_settings(config)]
    surveys, across_stages = survey_run(config, path, trains)
    for view in config.views:
        facts[view.name], found = _examine_view(
            view, surveys[view.name], trains and view.trains, looks_around, is_on_node
        )
        findings += map(view.located, found)
    return replace(next(iter(facts.values())), stages=facts), findings + across_stages


def _examine_view(
    view: ResolvedStage, survey: Survey, trains: bool, looks_around: bool, is_on_node: bool
) -> tuple[PlanInputs, list[Issue]]:
    config = view.config
    architecture, findings = inspect_model(config, trains, may_download=looks_around)
    facts = PlanInputs(
        architecture.shape,
        architecture.context,
        survey.rows,
        survey.longest_prompt_characters,
        survey.longest_demonstration_characters,
    )
    if looks_around and (is_on_node or config.compute.executor != "slurm"):
        from orchestrator.planning.machine import this_machine

        facts = replace(facts, machine=this_machine(config.compute))
    if looks_around:
        from orchestrator.validation.reach import reach_faults

        findings += reach_faults(config)
    if facts.shape and (looks_around or config.compute.gpu_type) and (trains or config.set_names):
        from orchestrator.validation.fit import fit_findings

        findings += fit_findings(view, facts, trains, parallel_sizes(config, architecture))
    return facts, [
        *findings,
        *survey.findings,
        *parallel_faults(config, architecture),
        *plugin_faults(config),
        *language_faults(config),
        *game_faults(config),
        *idle_settings(view, trains),
        *launch_blockers(view),
    ]


def plan_or_raise(verdict: ValidationResult) -> tuple[Config, Plan]:
    """Raises `ConfigError`, with the warnings too, if there is any error."""
    faults = [each for each in verdict.diagnostics if each.severity != "note"]
    config = verdict.draft and verdict.draft.config
    if not config or any(each.severity == "error" for each in faults):
        raise ConfigError(faults)
    plan = make_plan(config, verdict.facts, verdict.trains)
    return config, replace(plan, notices=tuple(each.statement for each in faults))
