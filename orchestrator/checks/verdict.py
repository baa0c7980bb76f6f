"""Every check of one config, for `validate`, `plan` and a launch alike.

What only some configs need is imported late, since imports are most of the time that this takes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.checks.data import Survey, survey_run
from orchestrator.checks.games import game_faults
from orchestrator.checks.idle import idle_gates, idle_settings
from orchestrator.checks.languages import language_faults
from orchestrator.checks.model import inspect_model
from orchestrator.checks.parallel import parallel_faults, parallel_sizes
from orchestrator.checks.plugins import plugin_faults
from orchestrator.checks.purpose import is_for_training, purpose_faults
from orchestrator.checks.secrets import secret_faults
from orchestrator.checks.support import cluster_blockers, launch_blockers
from orchestrator.checks.unheeded import unheeded_settings
from orchestrator.config.diagnostics import ConfigError, Diagnostic
from orchestrator.config.findings import Finding
from orchestrator.config.loading import Draft, read_draft
from orchestrator.config.run import Config
from orchestrator.config.staged import Staged
from orchestrator.planning.facts import Facts


@dataclass(frozen=True)
class Verdict:
    diagnostics: list[Diagnostic]
    draft: Draft[Config] | None = None
    facts: Facts = field(default_factory=Facts)
    trains: bool = True
    """Whether the stages are to run, rather than an evaluation alone."""

    @property
    def is_sweep(self) -> bool:
        return bool(self.draft and "sweep" in self.draft.document.data)


def judge(path: Path, overrides: Sequence[str], command: str, is_on_node: bool = False) -> Verdict:
    """`validate` asks nothing of the network or of this machine; the other commands do. For SLURM,
    this machine counts only if it `is_on_node`."""
    try:
        draft = read_draft(Config, path, overrides)
    except ConfigError as error:
        return Verdict(list(error.diagnostics))
    config = draft.config
    if command == "launch" and "sweep" in draft.document.data:
        message = "makes many runs; use `rlrun sweep`, or launch one with --set sweep="
        return Verdict([draft.document.diagnose(Finding("sweep", message))], draft)
    if config is None:
        return Verdict(draft.diagnostics(), draft)
    trains = is_for_training(config)
    if command in ("launch", "eval"):
        trains = command == "launch" and draft.document.dialect != "eval"
    looks_around = command != "validate" and all(d.severity != "error" for d in draft.diagnostics())
    facts, findings = _examine(config, path, trains, looks_around, is_on_node)
    diagnostics = draft.diagnostics([*findings, *secret_faults(config, path)])
    if command in ("launch", "eval"):
        diagnostics = [replace(d, severity="error") if d.blocks_launch else d for d in diagnostics]
    return Verdict(diagnostics, draft, facts, trains)


def _examine(
    config: Config, path: Path, trains: bool, looks_around: bool, is_on_node: bool
) -> tuple[Facts, list[Finding]]:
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
    view: Staged[Config], survey: Survey, trains: bool, looks_around: bool, is_on_node: bool
) -> tuple[Facts, list[Finding]]:
    config = view.config
    architecture, findings = inspect_model(config, trains, may_download=looks_around)
    facts = Facts(
        architecture.shape,
        architecture.context,
        survey.rows,
        survey.longest_prompt_characters,
        survey.longest_demonstration_characters,
    )
    if looks_around and (is_on_node or config.compute.executor != "slurm"):
        from orchestrator.checks.machine import this_machine

        facts = replace(facts, machine=this_machine(config.compute))
    if looks_around:
        from orchestrator.checks.reach import reach_faults

        findings += reach_faults(config)
    if facts.shape and (looks_around or config.compute.gpu_type) and (trains or config.set_names):
        from orchestrator.checks.fit import fit_findings

        findings += fit_findings(config, facts, trains, parallel_sizes(config, architecture))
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
