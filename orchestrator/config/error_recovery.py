"""Keeps validating a config after its first error, so that one pass reports them all.

Each invalid value is replaced by its default or by a placeholder, and its key is marked as invalid.
An issue that depends on such a key is dropped, since it may only be a consequence of the first
error.
"""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from orchestrator.config.error_messages import SchemaError, explain_errors
from orchestrator.config.issues import Issue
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

ConfigT = TypeVar("ConfigT", bound=Config)

MAX_ROUNDS = 12
# For required keys that the word "unknown" doesn't suit.
PLACEHOLDERS: dict[str, Any] = {
    "model": {}, "graders": [{"kind": "json"}], "function": "unknown:unknown",
    "factory": "unknown:unknown", "buffer_tokens": 1, "url": "http://unknown",
}  # fmt: skip


@dataclass
class ErrorRecovery(Generic[ConfigT]):
    config: ConfigT | None = None
    findings: list[Issue] = field(default_factory=list)
    missing: set[Issue] = field(default_factory=set)
    """Those of the findings that say a key is required."""
    _doubtful: set[Parts] = field(default_factory=set)
    _holds_doubt: set[Parts] = field(default_factory=set)
    _renamed: dict[Parts, Parts] = field(default_factory=dict)

    def validate(
        self,
        schema: type[ConfigT],
        document: dict[str, Any],
        load_plugin: PluginLoader | None = None,
    ) -> None:
        for round_ in range(MAX_ROUNDS):
            try:
                self.config = schema.model_validate(document, context={LOAD_PLUGIN: load_plugin})
                return
            except ValidationError as error:
                faults = explain_errors(error, document, load_plugin)
            if round_ == 0:
                document = deepcopy(document)
            # A misspelt key explains why the right one is missing, so it goes first.
            for fault in sorted(faults, key=lambda fault: fault.is_missing):
                is_settled = fault.is_missing and _get(document, fault.parts) is not None
                if not is_settled:
                    self._report(fault)
                    self._repair(fault, document)

    def trusted(self, finding: Issue) -> Issue | None:
        """The finding with its keys as they are written, unless it rests on a faulty one."""
        keys = [split_key(key) for key in (finding.key, *finding.related)]
        if any(
            self._is_doubtful(k) or with_environment_index(k) in self._holds_doubt for k in keys
        ):
            return None
        key, *related = map(self._as_written, keys)
        return replace(finding, key=key, related=tuple(related))

    def _report(self, fault: SchemaError) -> None:
        if not self._is_doubtful(fault.parts):
            self.findings.append(Issue(self._as_written(fault.parts), fault.message))
            if fault.is_missing:
                self.missing.add(self.findings[-1])

    def _repair(self, fault: SchemaError, document: dict[str, Any]) -> None:
        parts = fault.parts
        while isinstance(table := _get(document, parts[:-1]), list):
            parts = parts[:-1]  # dropping one item would renumber the others
        if not isinstance(table, dict):  # it went with an earlier repair
            return
        key, meant = parts[-1], fault.meant_key
        owner = next((part for part in reversed(parts[:-1]) if not part.isdecimal()), "")
        if fault.meant_kind:
            table[key] = fault.meant_kind
        elif key == "kind" and owner in PLACEHOLDER_KINDS:
            table.clear()
            table[key] = PLACEHOLDER_KINDS[owner]
            self.doubt(parts[:-1])
        elif fault.is_missing:
            table[key] = (
                "unknown"
                if owner == "graders" and key == "model"
                else deepcopy(PLACEHOLDERS.get(key, "unknown"))
            )
            self.doubt(parts)
        elif _is_misspelt_table(table, parts, meant) and meant:
            table[meant[-1]] = table.pop(key)
            self._renamed[meant] = parts
        else:
            table.pop(key, None)
            self.doubt(meant or parts)

    def doubt(self, parts: Parts) -> None:
        parts = with_environment_index(parts)
        self._doubtful.add(parts)
        self._holds_doubt.update(parts[:length] for length in range(1, len(parts)))

    def _is_doubtful(self, parts: Parts) -> bool:
        parts = with_environment_index(parts)
        return any(parts[:length] in self._doubtful for length in range(1, len(parts) + 1))

    def _as_written(self, parts: Parts) -> str:
        for meant, written in reversed(self._renamed.items()):
            for spelling in (meant, with_environment_index(meant)):
                if parts[: len(spelling)] == spelling:
                    parts = written + parts[len(spelling) :]
        return join_key(parts)


def _is_misspelt_table(table: dict[str, Any], parts: Parts, meant: Parts | None) -> bool:
    """Then its keys are checked as those of the table that was meant."""
    is_table = isinstance(table.get(parts[-1]), dict | list)
    return bool(is_table and meant and meant[:-1] == parts[:-1] and meant[-1] not in table)


def _get(document: Any, parts: Parts) -> Any:
    if existing_prefix(document, parts) != parts:
        return None
    for part in parts:
        document = descend(document, part)
    return document
