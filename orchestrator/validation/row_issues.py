"""Derives what a config requires of its rows, and reports a scan's result at the config's keys."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from orchestrator.config.environment import EnvironmentConfig, PromptedConfig, RowsConfig
from orchestrator.config.evaluation import EvaluationSet
from orchestrator.config.graders import GraderConfig, without_relative
from orchestrator.config.issues import Issue, Severity
from orchestrator.config.section import ImageColumns
from orchestrator.config.settings import Settings
from orchestrator.data.prompts import PROMPT_COLUMNS, missing_prompt_advice
from orchestrator.data.readers import DATA_SUFFIXES
from orchestrator.data.row_templates import row_template
from orchestrator.data.rows import FileMessage, as_variable, list_names, normalize_column
from orchestrator.errors import InputError
from orchestrator.images.class_folders import has_class_folders
from orchestrator.images.values import is_path
from orchestrator.validation.row_scan import (
    MAX_SHOWN_ERRORS,
    Cause,
    GoldColumn,
    GraderKey,
    RowRequirements,
    Scan,
    Templates,
)
from orchestrator.wording import counted

TEMPLATE_SETTINGS = ("prompt", "system")
INHERITED_SETTINGS = (*TEMPLATE_SETTINGS, "graders")
MAX_SHOWN_LEFT_OUT = 10
IS_LEFT_OUT = "is left out"

Keys = Mapping[str, tuple[str, ...]]


class RowUsage(NamedTuple):
    """What is required of some rows, and which keys of the config require it."""

    requirements: RowRequirements
    keys: Keys = {}
    """For `prompt`, `system` and `graders`: the key that sets it, then any that could have."""
    issues: tuple[Issue, ...] = ()
    """What is wrong before any row is read."""
    map: str | None = None
    """The import path of the function that the rows go through first."""

    @property
    def prompt_keys(self) -> tuple[str, ...]:
        return self.keys.get("prompt", ()) + self.keys.get("system", ())

    def with_images(self, columns: ImageColumns) -> "RowUsage":
        return self._replace(requirements=self.requirements._replace(images=columns))

    def key(self, setting: str | GraderKey) -> str:
        if isinstance(setting, str):
            return self.keys[setting][0]
        return f"{self.keys['graders'][0]}.{setting[0]}.{setting[1]}"

    def related_keys(self, setting: str | GraderKey | None) -> tuple[str, ...]:
        """Returns the keys that an error in a row depends on, if this setting is its cause."""
        if not isinstance(setting, tuple):
            return self.prompt_keys if setting else ()
        graders, *others = self.keys["graders"]
        return (self.key(setting), f"{graders}.{setting[0]}.kind", *others)


def environment_usage(key: str, environment: EnvironmentConfig, settings: Settings) -> RowUsage:
    if isinstance(environment, PromptedConfig):
        return _prompted_usage(
            key,
            dict.fromkeys(INHERITED_SETTINGS, environment),
            environment,
            environment.may_continue_replies,
        )
    assert isinstance(environment, RowsConfig)
    requirements = _gold_requirements(environment.graders)._replace(has_hidden_state=True)
    keys = {"graders": (f"{key}.graders",)}
    requirements = requirements._replace(fingerprint=environment.fingerprinter)
    if not (reader := environment.row_validator(settings.sandbox.backend)):
        return RowUsage(requirements, keys)
    return _with_templates(
        requirements._replace(
            continue_final_message=environment.continue_final_message, read_row=reader
        ),
        environment.prompt_templates,
        {setting: (f"{key}.{setting}",) for setting in INHERITED_SETTINGS},
    )


def evaluation_set_usage(key: str, named: EvaluationSet, settings: Settings) -> RowUsage:
    from orchestrator.environments.evaluation_sets import (
        NO_GRADERS,
        agent_of_set,
        continues_final_message,
        environment_of_set,
        map_of_set,
        setting_owner,
    )

    first = next(iter(settings.environment), None)
    if agent := agent_of_set(named, first):
        graded_by = key if named.graders else "environment.0"
        usage, is_graded = environment_usage(graded_by, agent, settings), agent.has_rewards
    else:
        owners = {setting: setting_owner(setting, named, first) for setting in INHERITED_SETTINGS}
        usage = _prompted_usage(key, owners, named, continues_final_message(named, first))
        is_graded = bool(without_relative(owners["graders"].graders or ()))
    usage = usage._replace(map=map_of_set(named, first))
    if is_graded:
        return usage.with_images(environment_of_set(named, first).image_columns)
    ungraded = Issue(key, NO_GRADERS, related=(f"{key}.graders", "environment.0"))
    return usage._replace(issues=(ungraded, *usage.issues))


def _prompted_usage(
    key: str,
    owners: Mapping[str, PromptedConfig | EvaluationSet],
    table: object,
    may_continue: bool,
) -> RowUsage:
    """`owners` has the table that each setting comes from: this one, or the first environment."""
    keys: dict[str, tuple[str, ...]] = {}
    for setting, owner in owners.items():
        inherited = () if owner is table else (f"environment.0.{setting}",)
        keys[setting] = (*inherited, f"{key}.{setting}")
    requirements = _gold_requirements(
        owners["graders"].graders or (), isinstance(table, EvaluationSet)
    )
    requirements = requirements._replace(continue_final_message=may_continue)
    return _with_templates(requirements, (owners["prompt"].prompt, owners["system"].system), keys)


def _gold_requirements(
    graders: Sequence[GraderConfig], is_evaluation: bool = False
) -> RowRequirements:
    golds, optional, needed = [], [], []
    for index, grader in enumerate(graders):
        if is_evaluation and grader.is_relative:
            continue
        for setting, names in grader.columns.items():
            identity = grader.model_dump_json(exclude={"name", "weight"})
            golds.append(GoldColumn((index, setting), names, identity, grader.check_gold))
        optional += [Cause((index, key), (name,)) for key, name in grader.optional_columns.items()]
        needed += [Cause((index, key), names) for key, names in grader.needed_columns]
    return RowRequirements(
        golds=tuple(golds), optional_columns=tuple(optional), needed_columns=tuple(needed)
    )


def _with_templates(requirements: RowRequirements, templates: Templates, keys: Keys) -> RowUsage:
    """Invalid templates are reported once, and are not tried on the rows."""
    issues = []
    for setting, template in zip(TEMPLATE_SETTINGS, templates, strict=True):
        try:
            if template is not None:
                row_template(template, setting)
        except InputError as error:
            issues.append(Issue(keys[setting][0], str(error)))
    requirements = requirements._replace(templates=None if issues else templates)
    return RowUsage(requirements, keys, tuple(issues))


class ScannedRows(NamedTuple):
    """The scan of the rows that one key names."""

    key: str
    file: str | None
    """None for generated tasks."""
    usage: RowUsage
    scan: Scan

    @property
    def name(self) -> str:
        return Path(self.file).name if self.file else "the generated tasks"

    def row_name(self, number: int) -> str:
        if self.scan.origins:
            return "/".join(Path(self.scan.origins[number - 1]).parts[-2:])
        return f"{self.name}{':' if self.scan.has_lines else ', row '}{number}"


def absent_column_issues(rows: ScannedRows) -> Iterator[tuple[Cause, Issue]]:
    """Yields an issue for each column that is needed and that no row has."""
    scan, usage = rows.scan, rows.usage
    present = list(scan.columns)
    for cause in scan.absent_columns:
        is_optional = scan.rows and cause in usage.requirements.optional_columns
        is_needed = scan.rows and cause in usage.requirements.needed_columns
        if cause not in scan.error_counts and not is_optional and not is_needed:
            continue  # there are no rows, or none takes the branch of the prompt that uses it
        if cause == usage.requirements.unrecognised_row:
            yield cause, Issue(rows.key, f"{rows.name}: {scan.errors[cause][0].message}")
            continue
        if cause.columns == PROMPT_COLUMNS:
            fix = missing_prompt_advice(present)
        elif closest := _closest_name(cause.columns[0], present):
            spelling = _template_hint(closest, present) if isinstance(cause.setting, str) else ""
            fix = f"did you mean `{closest}`{spelling}?"
        elif is_needed:
            fix = "the function takes it as an argument, so add it or give it a default"
        else:
            fix = "name one of those"
        names = " or ".join(f"`{column}`" for column in cause.columns)
        message = f"no row of {rows.name} has a column {names}, only {list_names(present)}; {fix}"
        assert cause.setting
        key = usage.key(cause.setting)
        others = (rows.key if rows.file else key, *usage.related_keys(cause.setting))
        related = tuple(each for each in others if each != key)
        yield cause, Issue(key, message, "warning" if is_optional else "error", related)


def _template_hint(column: str, present: list[str]) -> str:
    """Says how to write a column in a template, if that differs from its name."""
    if column.isidentifier() or any(column.startswith(f"{other}.") for other in present):
        return ""
    return f", written {{{{ {as_variable(column)} }}}}"


def template_issues(rows: ScannedRows) -> Iterator[Issue]:
    """Finds templates that are valid Jinja, but do not take from the row what they should."""
    scan, usage = rows.scan, rows.usage
    single_braces = [
        (setting, column)
        for setting, text in zip(
            TEMPLATE_SETTINGS, usage.requirements.templates or (), strict=False
        )
        if text and not re.search(r"\{[{%]", text)
        for column in re.findall(r"(?<!boxed)\{([^{}]+)\}", text)
        if normalize_column(column) in map(normalize_column, scan.columns)
    ]
    is_constant = len(scan.prompts) > 1 and all(
        row.prompt == scan.prompts[0].prompt for row in scan.prompts
    )
    for setting, column in single_braces:
        name = column if column.isidentifier() else as_variable(column)
        message = f"`{{{column}}}` stays as it is; to fill in the column, write {{{{ {name} }}}}"
        yield Issue(usage.key(setting), message, "error" if is_constant else "warning")
    if is_constant and not single_braces and "prompt" in usage.keys:
        message = f"every row of {rows.name} gives the same prompt; use a column in it"
        yield Issue(usage.key("prompt"), message, "warning", usage.prompt_keys)


def row_issues(rows: ScannedRows) -> Iterator[Issue]:
    """Reports the first few rows that are left out or invalid, and counts the rest."""
    scan, usage = rows.scan, rows.usage
    for note in scan.notes:
        yield _at_row(rows, note, "warning" if note.is_warning else "note", ())
    if scan.passed_over:
        severity, note = scan.passed_over
        yield _at_row(rows, note, severity, ())
    for number, (cause, reason) in islice(scan.left_out.items(), MAX_SHOWN_LEFT_OUT):
        left_out = FileMessage(number, f"{rows.row_name(number)} {IS_LEFT_OUT}: {reason}")
        yield _at_row(rows, left_out, "warning", usage.related_keys(cause.setting))
    if (count := len(scan.left_out)) > MAX_SHOWN_LEFT_OUT:
        message = f"{count:,} rows of {rows.name} are left out in all"
        message += "" if usage.requirements.row_kind else "; a run's run.json lists them"
        yield Issue(rows.key, message, "warning")
    causes = [cause for cause in scan.error_counts if cause not in scan.absent_columns]
    errors = [(error, cause) for cause in causes for error in scan.errors[cause]]
    errors.sort(key=lambda pair: pair[0].number or 0)
    for error, cause in errors[:MAX_SHOWN_ERRORS]:
        yield _at_row(rows, error, "error", usage.related_keys(cause.setting))
    if (rest := sum(scan.error_counts[cause] for cause in causes) - MAX_SHOWN_ERRORS) > 0:
        related = dict.fromkeys(key for each in causes for key in usage.related_keys(each.setting))
        fix = f"fix the first {MAX_SHOWN_ERRORS} to see the next ones"
        message = f"{counted(rest, 'more error')} in {rows.name}; {fix}"
        yield Issue(rows.key, message, related=tuple(related))


def _at_row(
    rows: ScannedRows, found: FileMessage, severity: Severity, related: tuple[str, ...]
) -> Issue:
    if found.number is None:
        return Issue(rows.key, f"{rows.name}: {found.message}", severity, related)
    if rows.scan.origins:
        return Issue(rows.key, f"{rows.row_name(found.number)}: {found.message}", severity, related)
    if rows.scan.has_lines:
        return Issue(rows.key, found.message, severity, related, rows.file, found.number)
    return Issue(rows.key, f"row {found.number}: {found.message}", severity, related, rows.file)


def missing_file_issue(key: str, path: Path) -> Issue:
    if path.is_dir():
        problem, folder = f"{path} is a folder", path
    elif path.exists():
        return Issue(key, f"{path} is not a regular file; save the rows in one")
    else:
        problem, folder = f"there is no file {path}", path.parent
    if not str(path).isprintable():
        return Issue(key, f"{problem}; put a path with backslashes in 'single quotes'")
    if ".py:" in path.name:
        fix = "only a plain name may follow the colon, so give the rows one in that file"
        return Issue(key, f"{problem}; {fix}")
    names = []
    with suppress(OSError):
        names = sorted(p.name for p in folder.iterdir() if p.suffix.lower() in DATA_SUFFIXES)
    if path.is_dir() and (hint := _folder_hint(path)):
        return Issue(key, f"{problem}; {hint}")
    same_stem = (name for name in names if name.split(".")[0] == path.name.split(".")[0])
    if closest := next(same_stem, None) or _closest_name(path.name, names):
        return Issue(key, f"{problem}; did you mean `{closest}`?")
    if names:
        return Issue(key, f"{problem}; the folder has {list_names(names)}")
    return Issue(key, f"{problem}; name a file of rows")


def _folder_hint(folder: Path) -> str | None:
    with suppress(OSError):
        listed = chain(folder.glob("*/state.json"), folder.glob("*/metadata.*"))
        splits = {each.parent for each in listed}
        if splits := splits or set(filter(has_class_folders, folder.iterdir())):
            first = folder / "train" if folder / "train" in splits else min(splits)
            return f"name one of its splits, such as {first}"
        files = list(islice(chain(folder.glob("*.*"), folder.glob("*/*.*")), 1000))
        has_rows = any(each.suffix.lower() in DATA_SUFFIXES for each in files)
        if not has_rows and any(is_path(each.name) for each in files):
            return (
                "list its images in a metadata.jsonl or metadata.csv there, under `file_name`, or "
                "put them in a subfolder for each class"
            )
    return None


def _closest_name(word: str, names: list[str]) -> str | None:
    """A nested column also matches by its last part."""
    known = {normalize_column(name.rpartition(".")[2]): name for name in names}
    known |= {normalize_column(name): name for name in names}
    matches = get_close_matches(normalize_column(word), known, n=1)
    return known[matches[0]] if matches else None
