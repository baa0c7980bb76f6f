"""Checks a sweep: its own table, and then each trial as the config that it is."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.config.document import ConfigDocument
from orchestrator.config.error_recovery import ErrorRecovery
from orchestrator.config.fields import all_keys
from orchestrator.config.issues import ConfigError, Diagnostic, Issue
from orchestrator.config.keys import is_within, split_key, without_indices
from orchestrator.config.overrides import ParsedOverride, is_variable
from orchestrator.config.run import Config, GradingConfig
from orchestrator.config.sweep import METRICS, Search, SweepConfig
from orchestrator.errors import closest_match, did_you_mean
from orchestrator.planning.eval_sets import (
    OTHER_GRADERS,
    OTHER_TASKS,
    comparison_basis,
    first_difference,
    objective_weights,
    result_set_names,
    task_range,
)
from orchestrator.planning.sweep_trials import (
    SweepSpace,
    Trial,
    edge_settings,
    grid_settings,
    read_sweep_space,
    sweep_space_issues,
    trials_of,
)
from orchestrator.validation.runner import ValidationResult, validate_config

MAX_VARIANTS = 5
USUAL_RANDOM_TRIALS = Search.model_fields["random_trials"].default
MEASURING_SECTIONS = ("evaluation", "environment", "stages", "var")
USED_BY = {"training": ("sft", "rl"), "algorithm": ("rl",), "rollout": ("rl",)}


@dataclass(frozen=True)
class Sweep:
    path: Path
    overrides: Sequence[str]
    document: ConfigDocument
    config: SweepConfig
    space: SweepSpace

    @property
    def name(self) -> str:
        return str(self.document.data["name"])

    def first_trials(self) -> list[Trial]:
        """A grid's trials, or those at the edges of a search."""
        settings = edge_settings(self.space) if self.config.search else grid_settings(self.space)
        return trials_of(settings, self.space)

    def judge(self, trial: Trial, command: str) -> ValidationResult:
        """A fault of a swept value points at that value's line, and an unknown key at its own."""
        axes, given = {axis.key: axis for axis in self.space.axes}, []
        for key, value in trial.overrides.items():
            at, values = axes[key].written_at, axes[key].values
            item = (str(n) for n, v in enumerate(values) if v is value and isinstance(values, list))
            place = self.document.place((*at, *list(item)[:1]) if _is_known(key) else at)
            given.append(ParsedOverride(key, value, place))
        return validate_config(self.path, [*self.overrides, "sweep=", *given], command)


def _is_known(key: str) -> bool:
    return is_variable(key) or without_indices(split_key(key)) in all_keys()


def read_sweep(document: ConfigDocument, overrides: Sequence[str]) -> Sweep:
    """Raises `ConfigError` if `[sweep]` is absent or faulty."""
    salvage, written = ErrorRecovery[GradingConfig](), document.data.get("sweep")
    salvage.validate(GradingConfig, {} if written is None else {"sweep": written})
    findings, config = salvage.findings, salvage.config and salvage.config.sweep
    if not findings and not document.faults and config and written is not None:
        space = read_sweep_space(config, written)
        findings = sweep_space_issues(space, config) or list(_overridden_axes(space, overrides))
        sweep = Sweep(document.files[0].path, overrides, document, config, space)
        if not findings and sweep.first_trials():
            return sweep
        findings = findings or [Issue("sweep.exclude", "leaves no trial; exclude less")]
    if written is None and not document.faults:
        findings = [Issue("sweep", "is required; add [sweep.grid], or use `rlrun launch`")]
    raise ConfigError([*document.faults, *map(document.diagnose, findings)])


def _overridden_axes(space: SweepSpace, overrides: Sequence[str]) -> Iterator[Issue]:
    for key in (split_key(override.partition("=")[0]) for override in overrides):
        for axis in space.axes:
            if is_within(key, split_key(axis.key)):
                yield axis.issue("is swept, so the value on the command line would have no effect")


def validate_trials(
    sweep: Sweep, command: str
) -> tuple[dict[str, ValidationResult], list[Diagnostic]]:
    """By trial. A fault that several share is reported once."""
    verdicts = {trial.name: sweep.judge(trial, command) for trial in sweep.first_trials()}
    owners: dict[Diagnostic, list[str]] = defaultdict(list)
    for name, verdict in verdicts.items():
        own = [
            *verdict.diagnostics,
            *map(sweep.document.diagnose, trial_issues(sweep, verdict)),
        ]
        for diagnostic in dict.fromkeys(own):
            owners[diagnostic].append(name)
    faults = [*_mixed_executors(verdicts.values()), *_unlike_measures(sweep, verdicts)]
    return verdicts, [*map(sweep.document.diagnose, faults), *_once_each(owners, len(verdicts))]


def _once_each(owners: dict[Diagnostic, list[str]], trials: int) -> Iterator[Diagnostic]:
    variants: Counter[object] = Counter()
    for each, names in sorted(owners.items(), key=lambda item: item[0].place.line or 0):
        variants[kind := (each.place, each.key, each.severity)] += 1
        more = f" and {len(names) - 1:,} more" * (len(names) > 1)
        where = f" (in trial {names[0]}{more})" * (len(names) < trials and each.severity != "note")
        if variants[kind] <= MAX_VARIANTS:
            yield replace(each, message=each.message + where)


def trial_issues(sweep: Sweep, verdict: ValidationResult) -> Iterable[Issue]:
    if config := _sound_config(verdict):
        yield from _objective_faults(sweep.config, config)
        yield from _idle_axes(sweep.space, config)


def _sound_config(verdict: ValidationResult) -> Config | None:
    is_sound = all(each.severity != "error" for each in verdict.diagnostics)
    return verdict.draft.config if verdict.draft and is_sound else None


def _unlike_measures(sweep: Sweep, verdicts: dict[str, ValidationResult]) -> Iterator[Issue]:
    """Means over different tasks, or by different graders, can't be ranked."""
    objective, bases = sweep.config.objective, []
    for trial in sweep.first_trials():
        config = _sound_config(verdicts[trial.name])
        if config and not any(
            f.severity == "error" for f in _objective_faults(sweep.config, config)
        ):
            basis = comparison_basis(config, objective, {})
            basis[OTHER_TASKS] = basis.get(OTHER_TASKS), task_range(config, objective)
            bases.append((trial.overrides, basis))
    unlike = [
        ([key for key, value in overrides.items() if value != bases[0][0].get(key)], how)
        for overrides, basis in bases[1:]
        if (how := first_difference(bases[0][1], basis))
    ]
    if not unlike:
        return
    keys, how = min(unlike, key=lambda each: len(each[0]))
    axes = [axis for axis in sweep.space.axes if axis.key in keys]
    axis = min(axes, key=lambda each: split_key(each.key)[0] not in MEASURING_SECTIONS)
    remedy = "name in `sweep.objective.set` a set of [[evaluation.sets]] that all trials share"
    if how == OTHER_GRADERS:
        remedy += ", or in `sweep.objective.metric` a grader that they share"
    if objective.metric == "validation_loss":
        remedy = "give all trials the same `validation_data`"
    yield axis.issue(
        f"has the trials measured {how}, so their scores can't be ranked; give it one value, "
        f"or {remedy}"
    )


def _mixed_executors(verdicts: Iterable[ValidationResult]) -> Iterator[Issue]:
    configs = (each.draft.config for each in verdicts if each.draft and each.draft.config)
    if len({config.compute.executor == "slurm" for config in configs}) > 1:
        message = 'compute.executor must be "slurm" for all trials or for none; make two sweeps'
        yield Issue("sweep", message)


def _idle_axes(space: SweepSpace, config: Config) -> Iterator[Issue]:
    for axis in space.axes if config.stages else ():
        kinds = USED_BY.get(split_key(axis.key)[0], ())
        users = [each for each in config.staged if each.stage.kind in kinds]
        if users and all(each.owns(axis.key) for each in users):
            own = f"stages.{users[-1].number}.{axis.key}"
            yield axis.issue(f"has no effect on training, as each stage has its own; sweep `{own}`")


def _objective_faults(sweep: SweepConfig, config: Config) -> Iterator[Issue]:
    objective, key = sweep.objective, "sweep.objective"
    sets = [name for names in result_set_names(config).values() for name in names.values()]
    if objective.metric == "validation_loss":
        if not config.sft_stages:
            yield Issue(f"{key}.metric", "needs a stage of kind `sft`; choose another metric")
        if objective.set:
            yield Issue(f"{key}.set", "has no effect on this metric; remove it", "warning")
    elif not sets:
        yield Issue(key, 'there is no set to rank by; add one, or set metric = "validation_loss"')
    elif objective.set and objective.set not in sets:
        message = f"no set is named `{objective.set}`{did_you_mean(objective.set, sets)}"
        yield Issue(f"{key}.set", message)
    elif name := objective.grader:
        graders = objective_weights(config, objective)
        # An environment that grades itself names the parts of its reward only as it runs.
        if name not in graders and (graders or closest_match(name, METRICS, cutoff=0.8)):
            hint = did_you_mean(name, [*METRICS, *graders])
            yield Issue(f"{key}.metric", f"no metric or grader is named `{name}`{hint}")
    search = sweep.search
    if search and search.method == "random" and search.random_trials != USUAL_RANDOM_TRIALS:
        message = 'has no effect with method = "random", where all are; remove it'
        yield Issue("sweep.search.random_trials", message, "warning")
    if sweep.early_stopping and not any(each.config.evaluation.every for each in config.staged):
        yield Issue("sweep.early_stopping", "has no scores to go by; set evaluation.every")
