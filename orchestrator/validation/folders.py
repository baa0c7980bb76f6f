"""Validates several files and folders together, as `rlrun validate` does."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from orchestrator.config.fields import all_keys
from orchestrator.config.files import is_template, plain_name
from orchestrator.config.issues import VAR_OPTION, ConfigError, Diagnostic, Location
from orchestrator.config.keys import VAR_PREFIX
from orchestrator.config.overrides import TemplateVariables
from orchestrator.errors import closest_match
from orchestrator.validation.runner import ValidationResult, validate_config


def partials(
    verdicts: dict[str, ValidationResult], paths: dict[str, Path], given: Sequence[str]
) -> set[str]:
    """The files that are no config by themselves, and that a template includes."""
    faulty = {
        identity
        for identity, verdict in verdicts.items()
        if any(each.severity == "error" for each in verdict.diagnostics)
    }
    templates = {identity: path for identity, path in paths.items() if is_template(path)}
    if not faulty or not templates:
        return set()
    from orchestrator.config.templating.rendering import included_files  # imports Jinja

    try:
        values = TemplateVariables.among(given).values
    except ConfigError:
        values = {}
    includes = {identity: included_files(path, values) for identity, path in templates.items()}
    included = set[str]().union(*includes.values())
    # Files that only include each other would otherwise all go unchecked.
    outermost = (files for identity, files in includes.items() if identity not in included)
    return faulty & set[str]().union(*outermost)


def without_shared_variables(
    diagnostics: Iterable[Diagnostic], verdicts: Iterable[ValidationResult]
) -> list[Diagnostic]:
    """One config that uses a variable is enough."""
    files = [file for each in verdicts if each.draft for file in each.draft.document.files]
    return [
        each
        for each in diagnostics
        if each.place.file != VAR_OPTION
        or not any(each.key.removeprefix(VAR_PREFIX) in file.variables for file in files)
    ]


OTHER_TOOLS = frozenset({"pyproject.toml", "Cargo.toml", "ruff.toml", "uv.toml", "taplo.toml"})
# A run folder's config is a record, and a virtual environment's files are not the user's.
FOREIGN_FOLDER_MARKS = frozenset({"run.json", "sweep.json", "pyvenv.cfg"})


class ValidationReport(NamedTuple):
    configs: int
    diagnostics: list[Diagnostic]


def validate_paths(
    paths: Sequence[Path], overrides: Sequence[str], strict: bool
) -> ValidationReport:
    """A fault that several configs share, such as one in their base, is reported once."""
    diagnostics: list[Diagnostic] = []
    verdicts: dict[str, ValidationResult] = {}
    files: dict[str, Path] = {}
    for path in paths:
        is_folder = os.path.isdir(path)  # noqa: PTH112 (never raises)
        configs = 0
        for file in _toml_files(path) if is_folder else [path]:
            identity = os.path.realpath(file)
            verdict = verdicts.get(identity) or _judge(file, overrides)
            if is_folder and _is_another_tools(verdict):
                diagnostics.append(_skipped(file, "it has no key that a config has"))
            else:
                verdicts[identity], files[identity] = verdict, file
                configs += 1
        if not configs:
            message = "there is no config in this folder; name one that holds *.toml files"
            diagnostics.append(Diagnostic(Location(str(path)), "", message))
    for identity in sorted(partials(verdicts, files, overrides)):
        del verdicts[identity]
        diagnostics.append(_skipped(files[identity], "it is checked where it is included"))
    drafts = (verdict.draft for verdict in verdicts.values() if verdict.draft)
    bases = {os.path.realpath(file.path) for draft in drafts for file in draft.document.files[1:]}
    for identity, verdict in verdicts.items():
        if identity in bases and verdict.draft and _is_incomplete(verdict):
            file = verdict.draft.document.files[0].path
            diagnostics.append(_skipped(file, "it is checked in the configs that extend it"))
        else:
            diagnostics += verdict.diagnostics
    diagnostics = without_shared_variables(diagnostics, verdicts.values())
    if strict:
        diagnostics = [
            replace(each, severity="error") if each.severity == "warning" else each
            for each in diagnostics
        ]
    return ValidationReport(len(verdicts), list(dict.fromkeys(diagnostics)))


def _judge(file: Path, overrides: Sequence[str]) -> ValidationResult:
    verdict = validate_config(file, overrides, "validate")
    if not verdict.draft or not verdict.is_sweep:
        return verdict
    from orchestrator.validation.sweeps import read_sweep, validate_trials

    try:
        _, diagnostics = validate_trials(read_sweep(verdict.draft.document, overrides), "validate")
    except ConfigError as error:
        diagnostics = list(error.diagnostics)
    return replace(verdict, diagnostics=diagnostics)


def _toml_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if parent != str(folder) and FOREIGN_FOLDER_MARKS.intersection(names):
            folders.clear()
            continue
        for name in sorted(names):
            file = Path(parent, name)
            plain = plain_name(file).name
            is_hidden = name[0] == "." or (name[0] == "_" and is_template(file))
            if plain.lower().endswith(".toml") and not is_hidden and plain not in OTHER_TOOLS:
                yield file


def _is_another_tools(verdict: ValidationResult) -> bool:
    if not verdict.draft or verdict.draft.document.dialect or verdict.draft.document.is_damaged:
        return False
    keys, known = verdict.draft.document.files[0].data, {part for key in all_keys() for part in key}
    return bool(keys) and not any(
        closest_match(key, {*known, "extends"}, cutoff=0.75) for key in keys
    )


def _is_incomplete(verdict: ValidationResult) -> bool:
    return any(each.is_left_out and each.severity == "error" for each in verdict.diagnostics)


def _skipped(file: Path, reason: str) -> Diagnostic:
    return Diagnostic(Location(str(file)), "", f"skipped {file.name}: {reason}", "note")
