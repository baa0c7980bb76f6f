"""Words what a scan found, at the config's keys."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from pathlib import Path

from orchestrator.config.issues import Issue, Severity
from orchestrator.data.prompts import NAME_PROMPT_COLUMN, PROMPT_COLUMNS
from orchestrator.data.readers import DATA_SUFFIXES
from orchestrator.data.rows import FileMessage, as_variable, list_names, normalize_column
from orchestrator.validation.data_scan import SHOWN_FAULTS, Cause, Scan
from orchestrator.validation.data_usage import Usage

SHOWN_LEFT_OUT = 10


@dataclass(frozen=True)
class Source:
    key: str
    file: str | None
    """None for generated tasks."""
    usage: Usage
    scan: Scan

    @property
    def name(self) -> str:
        return Path(self.file).name if self.file else "the generated tasks"

    def place(self, number: int) -> str:
        return f"{self.name}{':' if self.scan.has_lines else ', row '}{number}"


def absent_columns(source: Source) -> Iterator[tuple[Cause, Issue]]:
    """A finding for each column that is needed and that no row has."""
    scan, usage = source.scan, source.usage
    present = list(scan.columns)
    for cause in scan.unseen:
        is_optional = scan.rows and cause in usage.demands.optional
        # Uncounted: there are no rows, or none takes that branch of the prompt.
        if cause not in scan.counts and not is_optional:
            continue
        if cause.columns == PROMPT_COLUMNS:
            fix = NAME_PROMPT_COLUMN
        elif nearest := _nearest(cause.columns[0], present):
            written = _in_template(nearest, present) if isinstance(cause.setting, str) else ""
            fix = f"did you mean `{nearest}`{written}?"
        else:
            fix = "rename one" if cause.setting is None else "name one of those"
        names = " or ".join(f"`{column}`" for column in cause.columns)
        message = f"no row of {source.name} has a column {names}, only {list_names(present)}; {fix}"
        key = source.key if cause.setting is None else usage.key(cause.setting)
        grounds = (source.key if source.file else key, *usage.rests_on(cause.setting))
        related = tuple(each for each in grounds if each != key)
        yield cause, Issue(key, message, "warning" if is_optional else "error", related)


def _in_template(column: str, present: list[str]) -> str:
    is_nested = any(column.startswith(f"{other}.") for other in present)
    return (
        "" if column.isidentifier() or is_nested else f", written {{{{ {as_variable(column)} }}}}"
    )


def template_findings(source: Source) -> Iterator[Issue]:
    """Templates that are valid Jinja, but don't take from the row what they were meant to."""
    scan, usage = source.scan, source.usage
    slips = [
        (setting, column)
        for setting, text in zip(("prompt", "system"), usage.demands.templates or (), strict=False)
        if text and not re.search(r"\{[{%]", text)
        for column in re.findall(r"(?<!boxed)\{([^{}]+)\}", text)
        if normalize_column(column) in map(normalize_column, scan.columns)
    ]
    is_constant = len(scan.prompts) > 1 and all(
        row.prompt == scan.prompts[0].prompt for row in scan.prompts
    )
    for setting, column in slips:
        name = column if column.isidentifier() else as_variable(column)
        message = f"`{{{column}}}` stays as it is; to fill in the column, write {{{{ {name} }}}}"
        yield Issue(usage.key(setting), message, "error" if is_constant else "warning")
    if is_constant and not slips and not usage.demands.is_demonstration:
        message = f"every row of {source.name} gives the same prompt; use a column in it"
        yield Issue(usage.key("prompt"), message, "warning", usage.prompt_keys)


def row_findings(source: Source) -> Iterator[Issue]:
    scan, usage = source.scan, source.usage
    for note in scan.notes:
        yield _at_row(source, note, "note", ())
    for number, (cause, reason) in islice(scan.unreadable.items(), SHOWN_LEFT_OUT):
        remark = FileMessage(number, f"{source.place(number)} is left out: {reason}")
        yield _at_row(source, remark, "warning", usage.rests_on(cause.setting))
    if (count := len(scan.unreadable)) > SHOWN_LEFT_OUT:
        message = (
            f"{count:,} rows of {source.name} are left out in all; a run's run.json lists them"
        )
        yield Issue(source.key, message, "warning")
    causes = [cause for cause in scan.counts if cause not in scan.unseen]
    faults = sorted(
        ((remark, cause) for cause in causes for remark in scan.faults[cause]),
        key=lambda fault: fault[0].number or 0,
    )
    for remark, cause in faults[:SHOWN_FAULTS]:
        yield _at_row(source, remark, "error", usage.rests_on(cause.setting))
    if (rest := sum(scan.counts[cause] for cause in causes) - SHOWN_FAULTS) > 0:
        related = {key: None for cause in causes for key in usage.rests_on(cause.setting)}
        yield Issue(
            source.key,
            f"{rest:,} more fault{'s' * (rest > 1)} in {source.name}; mend the first "
            f"{SHOWN_FAULTS} to see the next",
            related=tuple(related),
        )


def no_such_file(key: str, path: Path) -> Issue:
    if path.is_dir():
        problem, folder = f"{path} is a folder", path
    elif path.exists():
        return Issue(key, f"{path} is not a regular file; save the rows in one")
    else:
        problem, folder = f"there is no file {path}", path.parent
    if not str(path).isprintable():
        return Issue(key, f"{problem}; put a path with backslashes in 'single quotes'")
    names = []
    with suppress(OSError):
        names = sorted(p.name for p in folder.iterdir() if p.suffix.lower() in DATA_SUFFIXES)
    same_stem = (name for name in names if name.split(".")[0] == path.name.split(".")[0])
    if nearest := next(same_stem, None) or _nearest(path.name, names):
        return Issue(key, f"{problem}; did you mean `{nearest}`?")
    if names:
        return Issue(key, f"{problem}; the folder has {list_names(names)}")
    return Issue(key, f"{problem}; name a file of rows")


def _at_row(
    source: Source, remark: FileMessage, severity: Severity, related: tuple[str, ...]
) -> Issue:
    if remark.number is None:
        return Issue(source.key, f"{source.name}: {remark.message}", severity, related)
    if source.scan.has_lines:
        return Issue(source.key, remark.message, severity, related, source.file, remark.number)
    message = f"row {remark.number}: {remark.message}"
    return Issue(source.key, message, severity, related, source.file)


def _nearest(word: str, names: list[str]) -> str | None:
    """A nested column is also known by its last part."""
    known = {normalize_column(name.rpartition(".")[2]): name for name in names}
    known |= {normalize_column(name): name for name in names}
    return next(
        (known[match] for match in get_close_matches(normalize_column(word), known, n=1)), None
    )
