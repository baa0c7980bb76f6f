"""Reads a config file into its schema, and collects every error in its syntax and keys."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from orchestrator.config.document import ConfigDocument
from orchestrator.config.error_messages import SchemaError, explain_errors
from orchestrator.config.files import ConfigFile
from orchestrator.config.issues import Diagnostic, Issue
from orchestrator.config.keys import (
    Parts,
    descend,
    existing_prefix,
    join_key,
    split_key,
    with_environment_index,
)
from orchestrator.config.kind import LOAD_PLUGIN, PluginLoader
from orchestrator.config.registry import PLACEHOLDER_KINDS
from orchestrator.config.run import Config

MAX_ROUNDS = 12
# A missing required key is given the value "unknown", unless it needs one of these.
PLACEHOLDERS: dict[str, Any] = {
    "model": {},
    "function": "unknown:unknown",
    "factory": "unknown:unknown",
    "command": ["unknown"],
    "buffer_tokens": 1,
    "url": "http://unknown",
}


class ConfigDraft:
    """A config that may have errors. If it has, `config` is only good for finding more of them.

    A stage that is named by import path is imported with `load_plugin`. Without that, the stage's
    own keys are not checked.
    """

    def __init__(
        self,
        document: ConfigDocument,
        schema: type[Config] = Config,
        load_plugin: PluginLoader | None = None,
    ) -> None:
        self.document = document
        self._recovery = ErrorRecovery(document.reported_keys)
        config = self._recovery.validate(schema, document.data, load_plugin)
        # If a line could not be parsed, any default might be standing in for what it said.
        self.config = None if document.has_syntax_errors else config

    def diagnostics(self, more: Iterable[Issue] = ()) -> list[Diagnostic]:
        """Returns its own errors, and those of `more` that do not follow from them, by line."""
        document, recovery = self.document, self._recovery
        # A key that seems to be missing may be on a line that could not be parsed.
        own = [
            issue
            for issue in recovery.issues
            if not (document.has_syntax_errors and issue in recovery.missing_keys)
        ]
        others = filter(None, map(recovery.if_independent, [*self._preset_issues(), *more]))
        found = dict.fromkeys([*document.errors, *map(document.diagnose, [*own, *others])])
        return sorted(
            found, key=lambda d: (d.severity == "note", d.location.file, d.location.line or 0)
        )

    def _preset_issues(self) -> Iterator[Issue]:
        if preset := self.document.relabelled_preset():
            yield Issue(
                "algorithm.name",
                f"every setting of {preset} is spelled out here, so this would change only the "
                "label; start from a config that leaves them out",
            )


def read_draft(
    schema: type[Config],
    path: Path | ConfigFile,
    overrides: Sequence[str] = (),
    load_plugin: PluginLoader | None = None,
) -> ConfigDraft:
    """Raises `ConfigError` if the file cannot be read at all."""
    return ConfigDraft(ConfigDocument.read(path, overrides), schema, load_plugin)


class ErrorRecovery:
    """Keeps validating a config after its first error, so that one pass reports them all.

    Each invalid value is replaced by its default or by a placeholder, and its key is marked as
    invalid. An issue that depends on such a key is dropped, since it may only be a consequence of
    the first error.
    """

    def __init__(self, reported_keys: Iterable[str] = ()) -> None:
        """`reported_keys` are already known to be invalid, and are not reported again."""
        self.issues: list[Issue] = []
        self.missing_keys: set[Issue] = set()
        """Those of the issues that say a key is required."""
        self._invalid: set[Parts] = set()
        self._contain_invalid: set[Parts] = set()
        self._misspelt_tables: dict[Parts, Parts] = {}
        """Maps the right name of each to the name that was written."""
        for key in reported_keys:
            self._mark_invalid(split_key(key))

    def validate(
        self,
        schema: type[Config],
        document: dict[str, Any],
        load_plugin: PluginLoader | None = None,
    ) -> Config | None:
        """Returns the config with its invalid values replaced, or None if it is beyond repair."""
        for attempt in range(MAX_ROUNDS):
            try:
                return schema.model_validate(document, context={LOAD_PLUGIN: load_plugin})
            except ValidationError as failure:
                errors = explain_errors(failure, document, load_plugin)
            if attempt == 0:
                document = deepcopy(document)
            # A misspelt key explains why the right one is missing, so it is handled first.
            for error in sorted(errors, key=lambda error: error.is_missing):
                is_repaired = error.is_missing and _get(document, error.parts) is not None
                if not is_repaired:
                    self._report(error)
                    self._repair(error, document)
        return None

    def if_independent(self, issue: Issue) -> Issue | None:
        """The issue with its keys as they are written, or None if it depends on an invalid key."""
        keys = [split_key(key) for key in (issue.key, *issue.related)]
        for parts in keys:
            if self._is_invalid(parts) or with_environment_index(parts) in self._contain_invalid:
                return None
        key, *related = map(self._as_written, keys)
        return replace(issue, key=key, related=tuple(related))

    def _report(self, error: SchemaError) -> None:
        if not self._is_invalid(error.parts):
            self.issues.append(Issue(self._as_written(error.parts), error.message))
            if error.is_missing:
                self.missing_keys.add(self.issues[-1])

    def _repair(self, error: SchemaError, document: dict[str, Any]) -> None:
        parts = error.parts
        if "mcp" in parts[:-2]:  # which keys a server has depends on its `command` or `url`
            parts = parts[: parts.index("mcp") + 1]
        while isinstance(table := _get(document, parts[:-1]), list):
            parts = parts[:-1]  # the whole list goes, since dropping an item renumbers the rest
        if not isinstance(table, dict):  # an earlier repair removed it
            return
        key, meant = parts[-1], error.meant_key
        table_name = next((part for part in reversed(parts[:-1]) if not part.isdecimal()), "")
        if error.meant_kind:
            table[key] = error.meant_kind
        elif key == "kind" and table_name in PLACEHOLDER_KINDS:
            table.clear()
            table[key] = PLACEHOLDER_KINDS[table_name]
            self._mark_invalid(parts[:-1])
        elif error.is_missing:
            is_models_name = table_name == "graders" and key == "model"
            table[key] = "unknown" if is_models_name else deepcopy(PLACEHOLDERS.get(key, "unknown"))
            self._mark_invalid(parts)
        elif meant and _is_misspelt_table(table, parts, meant):
            table[meant[-1]] = table.pop(key)  # so that its keys are checked too
            self._misspelt_tables[meant] = parts
        else:
            table.pop(key, None)
            self._mark_invalid(meant or parts)

    def _mark_invalid(self, parts: Parts) -> None:
        parts = with_environment_index(parts)
        self._invalid.add(parts)
        self._contain_invalid.update(parts[:length] for length in range(1, len(parts)))

    def _is_invalid(self, parts: Parts) -> bool:
        parts = with_environment_index(parts)
        return any(parts[:length] in self._invalid for length in range(1, len(parts) + 1))

    def _as_written(self, parts: Parts) -> str:
        for meant, written in reversed(self._misspelt_tables.items()):
            for spelling in (meant, with_environment_index(meant)):
                if parts[: len(spelling)] == spelling:
                    parts = written + parts[len(spelling) :]
        return join_key(parts)


def _is_misspelt_table(table: dict[str, Any], parts: Parts, meant: Parts) -> bool:
    is_table = isinstance(table.get(parts[-1]), dict | list)
    return is_table and meant[:-1] == parts[:-1] and meant[-1] not in table


def _get(document: Any, parts: Parts) -> Any:
    if existing_prefix(document, parts) != parts:
        return None
    for part in parts:
        document = descend(document, part)
    return document
