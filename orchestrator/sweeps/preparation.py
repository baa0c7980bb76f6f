"""Validates and plans a sweep's trials before any of them starts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.config.document import ConfigDocument
from orchestrator.config.issues import ConfigError, Diagnostic
from orchestrator.config.run import Config
from orchestrator.config.sweep import Objective
from orchestrator.planning.eval_sets import objective_weights, resolved_objective
from orchestrator.planning.job_keys import job_keys
from orchestrator.planning.plan import Plan
from orchestrator.planning.sweep_trials import Trial, trials_of
from orchestrator.stages.export import ExportStage, own_repository
from orchestrator.sweeps.search import propose, require_optuna, uses_results
from orchestrator.sweeps.slots import ListRayNodes, TrialSlot, trial_slots
from orchestrator.validation.runner import ValidationResult, plan_or_raise
from orchestrator.validation.sweeps import Sweep, read_sweep, trial_issues, validate_trials

TOTALS = (
    "training_rollouts", "max_completion_tokens", "optimizer_steps", "evaluation_rollouts",
    "max_evaluation_tokens", "generated_rollouts", "max_generated_tokens",
)  # fmt: skip


@dataclass(frozen=True)
class PreparedSweep:
    sweep: Sweep
    planned: dict[str, tuple[Config, Plan]]
    """The config and plan of each of `sweep.first_trials()`, by name."""
    diagnostics: list[Diagnostic]

    @property
    def count(self) -> int:
        search, seeds = self.sweep.config.search, self.sweep.space.seeds
        if not search:
            return len(self.planned)
        return search.trials * len(seeds.values if seeds else [0]) * (1 + self.sweep.config.control)

    @property
    def any_config(self) -> Config:
        return next(iter(self.planned.values()))[0]

    @property
    def objective(self) -> Objective:
        objective = resolved_objective(self.any_config, self.sweep.config.objective)
        configs = (config for config, _ in self.planned.values())
        return objective.directed(objective_weights(each, objective) for each in configs)

    @property
    def is_for_slurm(self) -> bool:
        return self.any_config.compute.executor == "slurm"

    @property
    def is_adaptive(self) -> bool:
        """Whether some proposals depend on the results of earlier trials."""
        search = self.sweep.config.search
        return search is not None and uses_results(search, search.trials - 1)

    @property
    def max_queued(self) -> int | None:
        """How many trials SLURM may run at once. An adaptive search needs a limit, since it would
        have no results to learn from if all trials were proposed at once."""
        config = self.sweep.config
        return config.parallel or (
            config.search.random_trials if config.search and self.is_adaptive else None
        )

    def slots(self, list_nodes: ListRayNodes | None = None) -> list[TrialSlot]:
        trials = list(self.planned.values())
        return trial_slots(trials, self.count, self.sweep.config.parallel, list_nodes)

    def plan(self, trial: Trial) -> tuple[Config, Plan]:
        """Raises `ConfigError` if a proposed trial is not valid."""
        if trial.name in self.planned:
            return self.planned[trial.name]
        result = self.sweep.validate_trial(trial, "sweep")
        if errors := [f for f in trial_issues(self.sweep, trial, result) if f.severity == "error"]:
            raise ConfigError(map(self.sweep.document.diagnose, errors))
        return _accept(result, trial)

    def known_trials(self) -> list[Trial]:
        """Returns the trials that do not depend on any results."""
        search, space = self.sweep.config.search, self.sweep.space
        if not search:
            return self.sweep.first_trials()
        numbers = (number for number in range(search.trials) if not uses_results(search, number))
        trials = trials_of((propose(search, space.ranges, n, []) for n in numbers), space)
        return list({trial.name: trial for trial in trials}.values())

    def budget(self) -> dict[str, Any]:
        """Totals the cost before any jobs are shared. Every trial of a search is assumed to cost as
        much as its most costly extreme."""
        plans = [plan for _, plan in self.planned.values()]
        is_search = self.sweep.config.search is not None

        def total(values: Iterable[int | None]) -> int | None:
            known = [value for value in values if value is not None]
            if len(known) < len(plans):
                return None
            return max(known) * self.count if is_search else sum(known)

        jobs = Counter(key for each in self.planned.values() for key in job_keys(*each).values())
        peaks = [each.peak_bytes for plan in plans for each in plan.memory]
        if self.is_for_slurm:
            at_once, threads = min(self.count, self.max_queued or self.count), None
        else:
            at_once, threads = len(slots := self.slots()), slots[0].threads
        return {
            "trials": self.count,
            "at_once": at_once,
            "threads_each": threads,
            **{name: total(getattr(plan, name) for plan in plans) for name in TOTALS},
            "disk_bytes": total(plan.disk.total_bytes if plan.disk else None for plan in plans),
            "peak_memory_bytes": max(peaks, default=None),
            "shared_jobs": None if is_search else jobs.total() - len(jobs),
        }


def prepare_sweep(path: Path, overrides: Sequence[str], command: str) -> PreparedSweep:
    """Raises `ConfigError` if any trial has an error."""
    sweep = read_sweep(ConfigDocument.read(path, overrides), overrides)
    results, diagnostics = validate_trials(sweep, command)
    if any(each.severity == "error" for each in diagnostics):
        raise ConfigError(each for each in diagnostics if each.severity != "note")
    if sweep.config.search:
        require_optuna()
    planned = {trial.name: _accept(results[trial.name], trial) for trial in sweep.first_trials()}
    return PreparedSweep(sweep, planned, diagnostics)


def _accept(result: ValidationResult, trial: Trial) -> tuple[Config, Plan]:
    if (config := result.draft and result.draft.config) and "name" not in trial.overrides:
        config.name = f"{config.name[:50]}/{trial.name}"
    for stage in config.stages if config else ():
        if isinstance(stage, ExportStage):
            if trial.control_of:  # nobody wants its model
                stage.push_to_hub, stage.private = None, True
            if stage.push_to_hub:
                stage.push_to_hub = own_repository(stage.push_to_hub, trial.name)
    return plan_or_raise(result)
