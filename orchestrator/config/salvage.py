"""Validates a document past its faults, so that the checks across sections can still run.

Each faulty value gives way to its default or to a stand-in, and its key becomes doubtful.
Whatever rests on a doubtful key is not reported, since it may be an echo of the first fault.
"""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from orchestrator.config.faults import Fault, explain
from orchestrator.config.findings import Finding
from orchestrator.config.keys import Parts, descend, join_key, numbered, present_part, split_key
from orchestrator.config.run import GradingConfig

Schema = TypeVar("Schema", bound=GradingConfig)

MAX_ROUNDS = 12
# For required keys that the word "unknown" doesn't suit.
STAND_INS: dict[str, Any] = {
    "model": {}, "graders": [{"kind": "json"}], "function": "unknown:unknown",
    "factory": "unknown:unknown", "buffer_tokens": 1, "url": "http://unknown",
}  # fmt: skip
STAND_IN_KINDS = {"environment": "arithmetic", "graders": "json", "stages": "sft"}


@dataclass
class Salvage(Generic[Schema]):
    config: Schema | None = None
    findings: list[Finding] = field(default_factory=list)
    missing: set[Finding] = field(default_factory=set)
    """Those of the findings that say a key is required."""
    _doubtful: set[Parts] = field(default_factory=set)
    _holds_doubt: set[Parts] = field(default_factory=set)
    _renamed: dict[Parts, Parts] = field(default_factory=dict)

    def validate(self, schema: type[Schema], document: dict[str, Any]) -> None:
        for round_ in range(MAX_ROUNDS):
            try:
                self.config = schema.model_validate(document)
                return
            except ValidationError as error:
                faults = explain(error, document)
            if round_ == 0:
                document = deepcopy(document)
            # A misspelt key explains why the right one is missing, so it goes first.
            for fault in sorted(faults, key=lambda fault: fault.is_missing):
                is_settled = fault.is_missing and _get(document, fault.parts) is not None
                if not is_settled:
                    self._report(fault)
                    self._repair(fault, document)

    def trusted(self, finding: Finding) -> Finding | None:
        """The finding with its keys as they are written, unless it rests on a faulty one."""
        keys = [split_key(key) for key in (finding.key, *finding.related)]
        if any(self._is_doubtful(k) or numbered(k) in self._holds_doubt for k in keys):
            return None
        key, *related = map(self._as_written, keys)
        return replace(finding, key=key, related=tuple(related))

    def _report(self, fault: Fault) -> None:
        if not self._is_doubtful(fault.parts):
            self.findings.append(Finding(self._as_written(fault.parts), fault.message))
            if fault.is_missing:
                self.missing.add(self.findings[-1])

    def _repair(self, fault: Fault, document: dict[str, Any]) -> None:
        parts = fault.parts
        while isinstance(table := _get(document, parts[:-1]), list):
            parts = parts[:-1]  # dropping one item would renumber the others
        if not isinstance(table, dict):  # it went with an earlier repair
            return
        key, meant = parts[-1], fault.meant_key
        owner = next((part for part in reversed(parts[:-1]) if not part.isdecimal()), "")
        if fault.meant_kind:
            table[key] = fault.meant_kind
        elif key == "kind" and owner in STAND_IN_KINDS:
            table.clear()
            table[key] = STAND_IN_KINDS[owner]
            self.doubt(parts[:-1])
        elif fault.is_missing:
            table[key] = (
                "unknown"
                if owner == "graders" and key == "model"
                else deepcopy(STAND_INS.get(key, "unknown"))
            )
            self.doubt(parts)
        elif _is_misspelt_table(table, parts, meant) and meant:
            table[meant[-1]] = table.pop(key)
            self._renamed[meant] = parts
        else:
            table.pop(key, None)
            self.doubt(meant or parts)

    def doubt(self, parts: Parts) -> None:
        parts = numbered(parts)
        self._doubtful.add(parts)
        self._holds_doubt.update(parts[:length] for length in range(1, len(parts)))

    def _is_doubtful(self, parts: Parts) -> bool:
        parts = numbered(parts)
        return any(parts[:length] in self._doubtful for length in range(1, len(parts) + 1))

    def _as_written(self, parts: Parts) -> str:
        for meant, written in reversed(self._renamed.items()):
            for spelling in (meant, numbered(meant)):
                if parts[: len(spelling)] == spelling:
                    parts = written + parts[len(spelling) :]
        return join_key(parts)


def _is_misspelt_table(table: dict[str, Any], parts: Parts, meant: Parts | None) -> bool:
    """Then its keys are checked as those of the table that was meant."""
    is_table = isinstance(table.get(parts[-1]), dict | list)
    return bool(is_table and meant and meant[:-1] == parts[:-1] and meant[-1] not in table)


def _get(document: Any, parts: Parts) -> Any:
    if present_part(document, parts) != parts:
        return None
    for part in parts:
        document = descend(document, part)
    return document
