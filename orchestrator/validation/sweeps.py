"""Validates a sweep: its `[sweep]` table, each trial's config, and that trials can be ranked."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.config.document import ConfigDocument
from orchestrator.config.fields import sections_at
from orchestrator.config.issues import ConfigError, Diagnostic, Issue
from orchestrator.config.keys import is_within, split_key, without_indices
from orchestrator.config.loading import ErrorRecovery
from orchestrator.config.overrides import ParsedOverride, is_variable
from orchestrator.config.run import Config, GradingConfig
from orchestrator.config.stages import UnloadedStageConfig
from orchestrator.config.sweep import METRICS, Objective, Search, SweepConfig
from orchestrator.data.row_dataset import RowDataSettings
from orchestrator.errors import closest_match, did_you_mean
from orchestrator.planning.eval_sets import (
    OTHER_GRADERS,
    OTHER_LOSS,
    OTHER_TASKS,
    comparison_basis,
    first_difference,
    objective_weights,
    resolved_objective,
    result_set_names,
    task_range,
)
from orchestrator.planning.job_keys import job_keys
from orchestrator.planning.sweep_trials import (
    SHUFFLE,
    SweepSpace,
    Trial,
    edge_settings,
    grid_settings,
    read_sweep_space,
    sweep_space_issues,
    trials_of,
)
from orchestrator.records import grader_of
from orchestrator.store.outputs import by_reference
from orchestrator.validation.runner import ValidationResult, plan_or_raise, validate_config

MAX_MESSAGES_PER_KEY = 5
"""Trials may each word an issue differently, for example with their own value."""
DEFAULT_RANDOM_TRIALS = Search.model_fields["random_trials"].default
SCORING_TABLES = ("evaluation", "environment", "stages", "var")
"""An axis in one of these is the likeliest reason why two trials are scored differently."""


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
        """Returns the trials that are validated up front: a whole grid, or a search's extremes."""
        settings = edge_settings(self.space) if self.config.search else grid_settings(self.space)
        return trials_of(settings, self.space)

    def validate_trial(self, trial: Trial, command: str) -> ValidationResult:
        """An error in a swept value points at that value's line, and an unknown key at its axis."""
        axes, given = {axis.key: axis for axis in self.space.axes}, []
        for key, value in trial.overrides.items():
            if key not in axes:  # it makes the trial a control
                place = self.document.location(("sweep", "control"))
                given.append(ParsedOverride(key, value, place))
                continue
            at, values = axes[key].written_at, axes[key].values
            item = (str(n) for n, v in enumerate(values) if v is value and isinstance(values, list))
            place = self.document.location((*at, *list(item)[:1]) if _is_known_key(key) else at)
            given.append(ParsedOverride(key, value, place))
        return validate_config(self.path, [*self.overrides, "sweep=", *given], command)


def _is_known_key(key: str) -> bool:
    *table, name = without_indices(split_key(key)) or [""]
    return is_variable(key) or any(name in each.model_fields for each in sections_at(table))


def read_sweep(document: ConfigDocument, overrides: Sequence[str]) -> Sweep:
    """Raises `ConfigError` if `[sweep]` is missing or invalid."""
    recovery, written = ErrorRecovery(), document.data.get("sweep")
    run = recovery.validate(GradingConfig, {} if written is None else {"sweep": written})
    issues, config = recovery.issues, run and run.sweep
    if not issues and not document.errors and config and written is not None:
        space = read_sweep_space(config, written)
        issues = sweep_space_issues(space, config) or list(_overridden_axes(space, overrides))
        sweep = Sweep(document.files[0].path, overrides, document, config, space)
        if not issues and sweep.first_trials():
            return sweep
        issues = issues or [Issue("sweep.exclude", "excludes every trial; exclude fewer")]
    if written is None and not document.errors:
        issues = [Issue("sweep", "is required; add [sweep.grid], or use `rlrun launch`")]
    raise ConfigError([*document.errors, *map(document.diagnose, issues)])


def _overridden_axes(space: SweepSpace, overrides: Sequence[str]) -> Iterator[Issue]:
    for key in (split_key(override.partition("=")[0]) for override in overrides):
        for axis in space.axes:
            if is_within(key, split_key(axis.key)):
                yield axis.issue("is swept, so the value on the command line would have no effect")


def validate_trials(
    sweep: Sweep, command: str
) -> tuple[dict[str, ValidationResult], list[Diagnostic]]:
    """Returns each trial's result, and all diagnostics with those that trials share listed once."""
    results = {trial.name: sweep.validate_trial(trial, command) for trial in sweep.first_trials()}
    trials_with: dict[Diagnostic, list[str]] = defaultdict(list)
    for trial in sweep.first_trials():
        name, result = trial.name, results[trial.name]
        own = [
            *result.diagnostics,
            *map(sweep.document.diagnose, trial_issues(sweep, trial, result)),
        ]
        for diagnostic in dict.fromkeys(own):
            trials_with[diagnostic].append(name)
    issues = [*_mixed_executors(results.values()), *_incomparable_scores(sweep, results)]
    return results, [
        *map(sweep.document.diagnose, issues),
        *_merge_across_trials(trials_with, len(results)),
    ]


def _merge_across_trials(
    trials_with: dict[Diagnostic, list[str]], trials: int
) -> Iterator[Diagnostic]:
    variants: Counter[object] = Counter()
    for each, names in sorted(trials_with.items(), key=lambda item: item[0].location.line or 0):
        variants[kind := (each.location, each.key, each.severity)] += 1
        more = f" and {len(names) - 1:,} more" * (len(names) > 1)
        where = f" (in trial {names[0]}{more})" * (len(names) < trials and each.severity != "note")
        if variants[kind] <= MAX_MESSAGES_PER_KEY:
            yield replace(each, message=each.message + where)


def trial_issues(sweep: Sweep, trial: Trial, result: ValidationResult) -> Iterable[Issue]:
    if config := result.config:
        yield from _control_issues(trial, config, result.trains)
        yield from _objective_issues(sweep.config, config)
        yield from _overridden_in_every_stage(sweep.space, config)
        if not (result.trains and any(each.trains for each in config.resolved_stages)):
            yield from _evaluation_issues(sweep)


def _control_issues(trial: Trial, config: Config, trains: bool) -> Iterator[Issue]:
    """A control is made only by `sweep.control`, so that none can be ranked."""
    stages = config.resolved_stages
    if not trial.control_of:
        for stage in (each for each in stages if each.settings.algorithm.shuffle_rewards):
            message = (
                "would put a control into the ranking; remove it, and set sweep.control = true"
            )
            yield Issue(stage.written_key(SHUFFLE), message)
        return
    may_shuffle = any(s.is_control or isinstance(s.spec, UnloadedStageConfig) for s in stages)
    if not (trains and may_shuffle):
        message = "needs a stage of RL, whose rewards it can shuffle; remove it"
        yield Issue("sweep.control", message)


def _evaluation_issues(sweep: Sweep) -> Iterator[Issue]:
    """For a trial that trains nothing, where luck alone would rank the values of such a key."""
    if sweep.config.objective.metric == "improvement":
        message = "needs training, and this config is only evaluated; choose another metric"
        yield Issue("sweep.objective.metric", message)
    for axis in sweep.space.axes:
        table, _, name = axis.key.partition(".")
        if table == "rollout" and name in ("temperature", "top_p"):
            yield axis.issue(f"has no effect on an evaluation; sweep `evaluation.{name}`")
        elif table in ("training", "algorithm"):
            yield axis.issue("has no effect, since this config is only evaluated; remove it")


def _incomparable_scores(sweep: Sweep, results: dict[str, ValidationResult]) -> Iterator[Issue]:
    """Trials cannot be ranked if their scores are over different tasks or by different graders."""
    objective, bases = sweep.config.objective, []
    for trial in (each for each in sweep.first_trials() if not each.control_of):
        config = results[trial.name].config
        if config and not any(
            f.severity == "error" for f in _objective_issues(sweep.config, config)
        ):
            objective = resolved_objective(config, sweep.config.objective)
            basis = comparison_basis(config, objective, _output_keys(results[trial.name]))
            basis[OTHER_TASKS] = basis.get(OTHER_TASKS), task_range(config, objective)
            bases.append((trial.overrides, basis))
    differences = []
    for overrides, basis in bases:
        # Each seed makes its own outputs, and is compared only with the same seed.
        first, expected = next(e for e in bases if e[0].get("seed") == overrides.get("seed"))
        if how := first_difference(expected, basis):
            differences.append(
                ([key for key in overrides if overrides[key] != first.get(key)], how)
            )
    if not differences:
        return
    keys, how = min(differences, key=lambda each: len(each[0]))
    axes = [axis for axis in sweep.space.axes if axis.key in keys]
    axis = min(axes, key=lambda each: split_key(each.key)[0] not in SCORING_TABLES)
    fix = "set `sweep.objective.set` to one of [[evaluation.sets]] that all trials share"
    if how == OTHER_GRADERS:
        fix += ", or `sweep.objective.metric` to a grader that they share"
    if objective.stage or objective.metric == "validation_loss":
        fix = "give all trials the same `validation_data`"
    if how == OTHER_LOSS:
        fix = "set `sweep.objective.metric` to one that does not depend on the loss"
    yield axis.issue(
        f"causes the trials to be measured {how}, so their scores can't be ranked; give it one "
        f"value, or {fix}"
    )


def _output_keys(result: ValidationResult) -> dict[str, str]:
    """For each `stage:NAME`, a value that is equal in the trials that will make the same output."""
    if not (result.config and result.config.needs.outputs):
        return {}
    return by_reference(job_keys(*plan_or_raise(result)))


def _mixed_executors(results: Iterable[ValidationResult]) -> Iterator[Issue]:
    configs = (each.draft.config for each in results if each.draft and each.draft.config)
    if len({config.compute.executor == "slurm" for config in configs}) > 1:
        message = 'compute.executor must be "slurm" for all trials or for none; make two sweeps'
        yield Issue("sweep", message)


def _overridden_in_every_stage(space: SweepSpace, config: Config) -> Iterator[Issue]:
    for axis in space.axes if config.stages else ():
        table = split_key(axis.key)[0]
        users = [
            each
            for each in config.resolved_stages
            if (table == "training" and each.trains)
            or (table == "algorithm" and each.spec.samples_rollouts)
            or (table == "rollout" and each.spec.samples_tasks)
        ]
        if users and all(each.owns(axis.key) for each in users):
            own = f"stages.{users[-1].number}.{axis.key}"
            yield axis.issue(
                f"has no effect on training, as each stage overrides it; sweep `{own}`"
            )


def _objective_issues(sweep: SweepConfig, config: Config) -> Iterator[Issue]:
    objective, key = resolved_objective(config, sweep.objective), "sweep.objective"
    sets = [name for names in result_set_names(config).values() for name in names.values()]
    if objective.stage:
        yield from _figure_issues(objective, config)
    elif objective.metric == "validation_loss":
        if not any(each.trains and not each.samples_rollouts for each in config.stages):
            yield Issue(f"{key}.metric", "needs a stage of kind `sft`; choose another metric")
        if objective.set:
            yield Issue(f"{key}.set", "has no effect on this metric; remove it", "warning")
    elif not sets and objective.grader and any(each.figures for each in config.stages):
        figures = [figure.key for each in config.stages for figure in each.figures]
        message = f"no stage measures `{objective.metric}`{did_you_mean(objective.metric, figures)}"
        yield Issue(f"{key}.metric", message)
    elif not sets:
        yield Issue(key, 'there is no set to rank by; add one, or set metric = "validation_loss"')
    elif objective.set and objective.set not in sets:
        message = f"no set is named `{objective.set}`{did_you_mean(objective.set, sets)}"
        yield Issue(f"{key}.set", message)
    elif name := objective.grader:
        graders = objective_weights(config, objective)
        # An environment that grades itself names the parts of its reward only as it runs.
        is_known = grader_of(name) in graders
        environments = [each for view in config.views for each in view.settings.environment]
        relative = {g.name for each in environments for g in each.graders if g.is_relative}
        is_all_known = graders and not any(each.has_own_reward for each in environments)
        if not is_known and grader_of(name) in relative:
            message = f"`{name}` gives relative scores, which cannot rank trials; choose another"
            yield Issue(f"{key}.metric", message)
        elif not is_known and (is_all_known or closest_match(name, METRICS, cutoff=0.8)):
            hint = did_you_mean(name, [*METRICS, *graders])
            yield Issue(f"{key}.metric", f"no metric or grader is named `{name}`{hint}")
    search = sweep.search
    if search and search.method == "random" and search.random_trials != DEFAULT_RANDOM_TRIALS:
        message = 'has no effect with method = "random", where every trial is random; remove it'
        yield Issue("sweep.search.random_trials", message, "warning")
    evaluates_midway = any(each.settings.evaluation.every for each in config.resolved_stages)
    if sweep.early_stopping and not evaluates_midway:
        yield Issue("sweep.early_stopping", "needs scores during training; set evaluation.every")


def _figure_issues(objective: Objective, config: Config) -> Iterator[Issue]:
    key, stages = "sweep.objective", {each.name: each.spec for each in config.resolved_stages}
    if not (spec := stages.get(name := str(objective.stage))):
        yield Issue(f"{key}.set", f"no stage is named `{name}`{did_you_mean(name, stages)}")
        return
    figures = [figure.key for figure in spec.figures]
    if objective.metric not in figures and not isinstance(spec, UnloadedStageConfig):
        hint = did_you_mean(objective.metric, figures) if figures else "; name an evaluation set"
        yield Issue(f"{key}.metric", f"`{name}` does not measure `{objective.metric}`{hint}")
    elif isinstance(spec, RowDataSettings) and spec.validation_rows == 0:
        yield Issue(key, f"`{name}` holds out no rows to rank by; raise its `validation_rows`")
