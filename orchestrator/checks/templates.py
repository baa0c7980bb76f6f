"""What changes when templates are validated together with other files."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from orchestrator.checks.verdict import Verdict
from orchestrator.config.diagnostics import VAR_OPTION, ConfigError, Diagnostic
from orchestrator.config.files import is_template
from orchestrator.config.keys import VAR_PREFIX
from orchestrator.config.variables import Variables


def partials(
    verdicts: dict[str, Verdict], paths: dict[str, Path], given: Sequence[str]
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
    from orchestrator.config.templating.reading import included_files  # imports Jinja

    try:
        values = Variables.among(given).values
    except ConfigError:
        values = {}
    includes = {identity: included_files(path, values) for identity, path in templates.items()}
    included = set[str]().union(*includes.values())
    # Files that only include each other would otherwise all go unchecked.
    outermost = (files for identity, files in includes.items() if identity not in included)
    return faulty & set[str]().union(*outermost)


def without_shared_variables(
    diagnostics: Iterable[Diagnostic], verdicts: Iterable[Verdict]
) -> list[Diagnostic]:
    """One config that uses a variable is enough."""
    files = [file for each in verdicts if each.draft for file in each.draft.document.files]
    return [
        each
        for each in diagnostics
        if each.place.file != VAR_OPTION
        or not any(each.key.removeprefix(VAR_PREFIX) in file.variables for file in files)
    ]
