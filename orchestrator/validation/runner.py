"""Runs the checks of one config, for every command.

Each check declares the `Access` that it needs, and a command runs every check that it has the
access for. `validate` reads local files. `plan` and a launch also use the hub and look at this
machine. The rest is left to the launch's first job, in `preflight`.

Imports take most of the time of a `validate`, so what only some configs need is imported late.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from inspect import isfunction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.config.checks import Access, CheckContext, Purpose, required_access
from orchestrator.config.files import ConfigFile
from orchestrator.config.issues import ConfigError, Diagnostic, Issue
from orchestrator.config.kind import PluginLoader
from orchestrator.config.loading import ConfigDraft, read_draft
from orchestrator.config.run import Config, GradingConfig
from orchestrator.data.run_images import RunImages
from orchestrator.planning.inputs import PlanInputs
from orchestrator.store.outputs import with_saved_outputs
from orchestrator.validation import (
    hardware,
    model,
    outputs,
    quantization,
    settings,
    stages,
    tools,
    unused_settings,
    vision,
)
from orchestrator.validation.context import RunContext, check_model_and_data
from orchestrator.validation.image_rules import image_rules
from orchestrator.validation.user_code import check_files_and_functions

if TYPE_CHECKING:
    from orchestrator.planning.plan import Plan

NO_ACCESS = Access(0)
VALIDATE_ACCESS = Access.CONFIG | Access.FILES
PLAN_ACCESS = VALIDATE_ACCESS | Access.NETWORK | Access.MACHINE
LAUNCH_COMMANDS = ("launch", "eval", "sweep", "probe")

RUN_CHECKS: tuple[Callable[[RunContext], Iterable[Issue]], ...] = (
    *stages.RUN_CHECKS,
    *outputs.RUN_CHECKS,
    *settings.RUN_CHECKS,
    *unused_settings.RUN_CHECKS,
    check_model_and_data,
    *vision.RUN_CHECKS,
    *hardware.RUN_CHECKS,
)
STAGE_CHECKS: tuple[Callable[[CheckContext], Iterable[Issue]], ...] = (
    *stages.STAGE_CHECKS,
    *outputs.STAGE_CHECKS,
    *settings.STAGE_CHECKS,
    *tools.STAGE_CHECKS,
    *hardware.STAGE_CHECKS,
    *model.STAGE_CHECKS,
    *vision.STAGE_CHECKS,
    *quantization.STAGE_CHECKS,
    *unused_settings.STAGE_CHECKS,
    check_files_and_functions,
)


class ValidationResult(NamedTuple):
    diagnostics: list[Diagnostic]
    draft: ConfigDraft | None = None
    plan_inputs: PlanInputs = PlanInputs()
    trains: bool = True
    """Whether the stages are to run. Otherwise the model is only evaluated."""

    @property
    def is_sweep(self) -> bool:
        return bool(self.draft and "sweep" in self.draft.document.data)

    @property
    def config(self) -> Config | None:
        """The config, unless it has an error."""
        return self.draft.config if self.draft and not _errors(self.diagnostics) else None

    @property
    def warnings(self) -> list[str]:
        return [each.statement for each in self.diagnostics if each.severity == "warning"]

    def config_or_raise(self) -> Config:
        """Raises a `ConfigError` that lists the errors and the warnings, if there is an error."""
        if config := self.config:
            return config
        raise ConfigError(each for each in self.diagnostics if each.severity != "note")


def validate_config(
    path: Path | ConfigFile, overrides: Sequence[str], command: str, is_on_node: bool = False
) -> ValidationResult:
    """Runs the checks of `command`, which is `validate`, `plan`, `launch`, `eval`, `probe` or, for
    a trial, `sweep`."""
    try:
        draft = read_draft(Config, path, overrides, _plugin_loader(command))
    except ConfigError as error:
        return ValidationResult(list(error.diagnostics))
    if command == "launch" and "sweep" in draft.document.data:
        message = "defines many runs; use `rlrun sweep`, or launch a single run with --set sweep="
        return ValidationResult([draft.document.diagnose(Issue("sweep", message))], draft)
    if draft.config is None:
        return ValidationResult(draft.diagnostics(), draft)

    purpose = _purpose(draft.config, command, draft.document.dialect)
    file = draft.document.files[0].path
    if purpose is Purpose.EVALUATE:
        draft.config = with_saved_outputs(draft.config, file)
    run = RunContext(draft.config, file, purpose, is_on_node=is_on_node)
    issues = list(run_checks(run))
    # A config that is already known to be invalid is not worth waiting on the network for.
    is_offline = command == "validate" or _errors(draft.diagnostics(issues))
    run = replace(run, access=VALIDATE_ACCESS if is_offline else PLAN_ACCESS)
    diagnostics = draft.diagnostics([*issues, *run_checks(run, done=Access.CONFIG)])
    if command in LAUNCH_COMMANDS:
        diagnostics = [replace(d, severity="error") if d.blocks_launch else d for d in diagnostics]
    return ValidationResult(diagnostics, draft, run.plan_inputs, run.trains)


def plan_or_raise(result: ValidationResult) -> tuple[Config, "Plan"]:
    """Plans the validated config. Raises `ConfigError` if it has an error."""
    from orchestrator.planning.planner import make_plan

    config = result.config_or_raise()
    plan = make_plan(config, result.plan_inputs, result.trains)
    return config, replace(plan, notices=tuple(result.warnings))


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    return load_as(Config, path, overrides)


def load_as(schema: type[Config], path: Path, overrides: Sequence[str] = ()) -> Config:
    """Loads a config for a command that launches nothing. Raises `ConfigError` if it is invalid."""
    draft = read_draft(schema, path, overrides)
    if errors := config_errors(draft):
        raise ConfigError(errors)
    assert draft.config
    return draft.config


def load_for_grading(path: Path, overrides: Sequence[str]) -> tuple[Config, RunImages]:
    """Loads a config for a command that grades or plays its tasks, with what an earlier run made
    for it. Raises `InputError`."""
    config = with_saved_outputs(load_as(GradingConfig, path, overrides), path)
    return config, RunImages(image_rules(config, path))


def config_errors(draft: ConfigDraft) -> list[Diagnostic]:
    """Runs the checks that need only the config, for a command that launches nothing."""
    path = draft.document.files[0].path
    issues = run_checks(RunContext(draft.config, path, Purpose.READ)) if draft.config else ()
    return _errors(draft.diagnostics(issues))


def run_checks(run: RunContext, done: Access = NO_ACCESS) -> Iterator[Issue]:
    """Runs every check that `run.access` allows, except those that `done` allowed before."""
    for run_check in RUN_CHECKS:
        if is_due(run_check, run.access, done):
            yield from run_check(run)
    stage_checks = [check for check in STAGE_CHECKS if is_due(check, run.access, done)]
    for context in run.stages:
        for check in stage_checks:
            yield from map(context.stage.located, check(context))
        for kind_check, own_context in kind_checks(context, run.access, done):
            yield from map(context.stage.located, kind_check(own_context))


def is_due(check: Callable[..., Any], access: Access, done: Access) -> bool:
    required = required_access(check)
    return required in access and required not in done


def kind_checks(
    context: CheckContext, access: Access, done: Access
) -> Iterator[tuple[Callable[..., Any], CheckContext]]:
    """Yields the due checks of a stage, its engine, its environments and its graders."""
    stage = context.stage
    kinds: list[tuple[str, object]] = [("stages.0", stage.spec)] if stage.name else []
    kinds += [("topology", stage.settings.topology.engine_kind), *stage.settings.kinds()]
    for key, kind in kinds:
        for method in _check_methods(type(kind)):  # type: ignore[arg-type]
            if is_due(method, access, done):
                yield method.__get__(kind), replace(context, key=key)


@cache
def _check_methods(kind: type) -> list[Callable[..., Any]]:
    members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    return [
        each
        for name, each in members.items()
        if isfunction(each) and (name == "check" or hasattr(each, "access"))
    ]


def _plugin_loader(command: str) -> PluginLoader | None:
    """A stage that is named by import path is the user's code, which `validate` never runs."""
    if command == "validate":
        return None
    from orchestrator.plugins import load_function

    return load_function


def _purpose(config: Config, command: str, dialect: str | None) -> Purpose:
    if command in ("sweep", "probe"):
        trains = dialect != "eval" and stages.is_for_training(config)
    elif command in LAUNCH_COMMANDS:
        trains = command == "launch" and dialect != "eval"
    else:
        trains = stages.is_for_training(config)
    return Purpose.TRAIN if trains else Purpose.EVALUATE


def _errors(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    return [each for each in diagnostics if each.severity == "error"]
