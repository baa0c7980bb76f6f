"""Validates several files and folders together, as `rlrun validate` does."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.config.fields import all_keys
from orchestrator.config.files import is_template, plain_name, read_config_text
from orchestrator.config.issues import VAR_OPTION, ConfigError, Diagnostic, Location
from orchestrator.config.keys import VAR_PREFIX, Parts, join_key, leaves, without_indices
from orchestrator.config.overrides import TemplateVariables
from orchestrator.config.run import Config
from orchestrator.errors import closest_match
from orchestrator.validation.runner import ValidationResult, validate_config

OTHER_TOOLS_FILES = frozenset(
    {"pyproject.toml", "Cargo.toml", "ruff.toml", "uv.toml", "taplo.toml"}
)
# Many tools have a [model] and a [training]. No config is complete without one of these keys.
TELLTALE_KEYS = (("extends",), ("model", "base"), ("environment", "kind"), ("stages", "kind"))
# A run folder's config is a record, and a virtual environment's files are not the user's.
SKIPPED_FOLDER_MARKERS = frozenset({"run.json", "sweep.json", "pyvenv.cfg"})
EXTENDS = r"""(?m)^extends *= *["']([^"'\n\0]+)"""


class ValidationReport(NamedTuple):
    configs: int
    """How many were checked."""
    diagnostics: list[Diagnostic]


def validate_paths(
    paths: Sequence[Path], overrides: Sequence[str], strict: bool
) -> ValidationReport:
    """An error that several configs share, such as one in their base, is reported once."""
    diagnostics: list[Diagnostic] = []
    results: dict[str, ValidationResult] = {}
    files: dict[str, Path] = {}
    for path in paths:
        is_folder = os.path.isdir(path)  # noqa: PTH112 (never raises)
        configs = 0
        for file in _toml_files(path) if is_folder else [path]:
            identity = os.path.realpath(file)
            result = results.get(identity) or _validate_file(file, overrides)
            if is_folder and (reason := _why_for_another_tool(result)):
                diagnostics.append(_skipped(file, reason))
            else:
                results[identity], files[identity] = result, file
                configs += 1
        if not configs:
            message = "there is no config in this folder; name one that holds *.toml files"
            diagnostics.append(Diagnostic(Location(str(path)), "", message))
    for identity in sorted(_included_fragments(results, files, overrides)):
        del results[identity]
        diagnostics.append(_skipped(files[identity], "it is checked where it is included"))
    bases = {os.path.realpath(base) for n in results for base in _bases(files[n], results[n])}
    for identity, result in results.items():
        if identity in bases and result.draft and _is_incomplete(result):
            file = result.draft.document.files[0].path
            diagnostics.append(_skipped(file, "it is checked in the configs that extend it"))
        else:
            diagnostics += result.diagnostics
    diagnostics = _without_used_variables(diagnostics, results.values())
    if strict:
        diagnostics = [
            replace(each, severity="error") if each.severity == "warning" else each
            for each in diagnostics
        ]
    return ValidationReport(len(results), list(dict.fromkeys(diagnostics)))


def _validate_file(file: Path, overrides: Sequence[str]) -> ValidationResult:
    result = validate_config(file, overrides, "validate")
    if not result.draft or not result.is_sweep:
        return result
    from orchestrator.validation.sweeps import read_sweep, validate_trials

    try:
        _, diagnostics = validate_trials(read_sweep(result.draft.document, overrides), "validate")
    except ConfigError as error:
        diagnostics = list(error.diagnostics)
    return result._replace(diagnostics=diagnostics)


def _toml_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        is_task = "task.toml" in names and ("instruction.md" in names or "environment" in folders)
        if parent != str(folder) and (is_task or SKIPPED_FOLDER_MARKERS.intersection(names)):
            folders.clear()
            continue
        for name in sorted(names):
            file = Path(parent, name)
            plain = plain_name(file).name
            is_hidden = name[0] == "." or (name[0] == "_" and is_template(file))
            if plain.lower().endswith(".toml") and not is_hidden and plain not in OTHER_TOOLS_FILES:
                yield file


def _bases(file: Path, result: ValidationResult) -> Iterator[Path]:
    """The files that a config extends. If it could not be read, its text may still name one."""
    if result.draft:
        yield from (each.path for each in result.draft.document.files[1:])
        return
    with suppress(ConfigError):
        yield from (file.parent / name for name in re.findall(EXTENDS, read_config_text(file)))


def _included_fragments(
    results: dict[str, ValidationResult], paths: dict[str, Path], overrides: Sequence[str]
) -> set[str]:
    """Returns the files that are not valid configs by themselves, and that a template includes."""
    invalid = {
        identity
        for identity, result in results.items()
        if any(each.severity == "error" for each in result.diagnostics)
    }
    templates = {identity: path for identity, path in paths.items() if is_template(path)}
    if not invalid or not templates:
        return set()
    from orchestrator.config.templating.rendering import included_files  # imports Jinja

    try:
        values = TemplateVariables.among(overrides).values
    except ConfigError:
        values = {}
    includes = {identity: included_files(path, values) for identity, path in templates.items()}
    included = set[str]().union(*includes.values())
    # Files that only include each other would otherwise all go unchecked.
    outermost = (files for identity, files in includes.items() if identity not in included)
    return invalid & set[str]().union(*outermost)


def _without_used_variables(
    diagnostics: Iterable[Diagnostic], results: Iterable[ValidationResult]
) -> list[Diagnostic]:
    """Drops the complaint that a `--var` is unused, if any of the configs uses it."""
    files = [file for each in results if each.draft for file in each.draft.document.files]
    return [
        each
        for each in diagnostics
        if each.location.file != VAR_OPTION
        or not any(each.key.removeprefix(VAR_PREFIX) in file.variables for file in files)
    ]


def _why_for_another_tool(result: ValidationResult) -> str | None:
    """A file whose keys are only misspelt is still taken for a config."""
    if not result.draft or result.draft.document.dialect or result.draft.document.has_syntax_errors:
        return None
    data = result.draft.document.files[0].data
    if not data or result.config:
        return None
    if data.keys().isdisjoint(Config.model_fields):
        known = {"extends", *(part for key in all_keys() for part in key)}  # imports every kind
        # Many of Python's tools are configured under [tool], which is not a slip for `tools`.
        is_misspelt = any(_resembles(key, known) for key in data if key != "tool")
        return None if is_misspelt else "it has no key that a config has"
    keys = _outer_keys(data)
    if any(_resembles(key[-1], _siblings(key, TELLTALE_KEYS)) for key in keys):
        return None
    for key in keys:
        if not _resembles(key[-1], _siblings(key, all_keys())):
            return (
                f"it has no `model.base` or `extends`, and `{join_key(key)}` is no key of a config"
            )
    return None


def _outer_keys(data: dict[str, Any]) -> list[Parts]:
    """The keys of the first two levels. Deeper ones may be the user's own, as in `options`."""
    paths = (without_indices(parts) for parts, _ in leaves(data))
    return list(dict.fromkeys(path[:length] for path in paths for length in (1, 2)))


def _siblings(key: Parts, known: Iterable[Parts]) -> set[str]:
    return {each[-1] for each in known if each[:-1] == key[:-1]}


def _resembles(name: str, known: Iterable[str]) -> bool:
    return closest_match(name, known, cutoff=0.75) is not None


def _is_incomplete(result: ValidationResult) -> bool:
    """Whether it lacks a key, which a config that extends it may supply."""
    return any(each.is_unwritten and each.severity == "error" for each in result.diagnostics)


def _skipped(file: Path, reason: str) -> Diagnostic:
    return Diagnostic(Location(str(file)), "", f"skipped {file.name}: {reason}", "note")
