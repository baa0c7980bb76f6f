"""Records what becomes of each key of a synth-ai file during its translation."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache, reduce
from typing import Any

from orchestrator.config.issues import Issue, Severity
from orchestrator.config.keys import Parts, descend, is_within, join_key, split_key
from orchestrator.errors import did_you_mean

MAX_SHOWN = 60


@dataclass(frozen=True)
class KeyMapping:
    """What became of one source key: it has either a native key or a reason."""

    key: str
    native: str | None = None
    reason: str | None = None
    """Why it is not applicable."""


class KeyMap:
    """Every key that is looked up counts as part of the dialect, whether the source has it or not.

    So the translators need no second list of keys, but must look each one up on every path.
    """

    def __init__(self, source: dict[str, Any], overridden: Collection[str]) -> None:
        self.source = source
        self.native: dict[str, Any] = {}
        self.sources: dict[str, str] = {}
        self.findings: list[Issue] = []
        self.doubtful: set[str] = set()
        self.known: set[Parts] = set()
        self.tables: set[Parts] = set()
        self._accounts: dict[Parts, KeyMapping] = {}
        self._overridden = [_unnumbered(split_key(key)) for key in overridden]

    def get(self, key: str) -> Any:
        parts, around = _place(key)
        self.known.add(parts)
        self.tables |= around
        node: Any = self.source
        for part in parts:
            node = node.get(part) if isinstance(node, dict) else None
        return node

    def given(self, *keys: str) -> dict[str, Any]:
        """Those of the keys that the source has, with their values."""
        return {key: value for key in keys if (value := self.get(key)) is not None}

    def entries(self, key: str) -> dict[str, Any]:
        """A table whose keys are the user's to choose."""
        table = self.get(key)
        self.tables.add(split_key(key))
        return table if isinstance(table, dict) else {}

    def count(self, key: str) -> int | None:
        """A number to calculate with. No native check will see it, so a bad one is reported."""
        value: int | None = self.get(key)
        if value is None or is_count(value):
            return value
        self.dismiss(key, "it is not a count")
        self.report(key, f"is {show_value(value)}; give a whole number of 1 or more")
        return None

    def switch(self, key: str) -> bool | None:
        value = self.get(key)
        if value is None or isinstance(value, bool):
            return value
        self.dismiss(key, "it is neither true nor false")
        self.report(key, f"is {show_value(value)}; write true or false")
        return None

    def expect(self, key: str, *allowed: str) -> None:
        """A key that only names the kind of job."""
        self.dismiss(key, "it names the kind of job")
        if (value := self.get(key)) not in (None, *allowed):
            self.report(
                key, f"is {show_value(value)}; write {' or '.join(map(show_value, allowed))}"
            )

    def written(self, native: str) -> Any:
        return reduce(descend, split_key(native), self.native)

    def put(self, native: str, value: Any, *keys: str) -> None:
        """Write a native value that comes from these source keys; diagnostics go to the first."""
        *path, name = split_key(native)
        table: Any = self.native
        for part in path:
            table = table[int(part)] if isinstance(table, list) else table.setdefault(part, {})
        table[name] = value
        self.credit(native, *keys)

    def credit(self, native: str, *keys: str) -> None:
        for key in keys:
            self.sources.setdefault(native, key)
            self._accounts.setdefault(split_key(key), KeyMapping(key, native=native))

    def choose(self, native: str, stated: dict[str, Any], severity: Severity = "error") -> Any:
        """The first of several statements of one setting. Those that differ are reported."""
        if not stated:
            return None
        first, value = next(iter(stated.items()))
        agreeing = [key for key, other in stated.items() if same_value(other, value)]
        self.credit(native, *agreeing)
        for key in stated.keys() - agreeing:
            self.dismiss(key, f"`{first}` is used instead")
        self.compare(stated, severity, settled_by=[native])
        return value

    def take(self, native: str, *keys: str, default: Any = None) -> Any:
        """Map a setting that has several spellings, which must agree."""
        value = self.choose(native, self.given(*keys))
        if (value := default if value is None else value) is not None:
            self.put(native, value)
        return value

    def require(self, native: str, *keys: str, severity: Severity = "error", fix: str) -> Any:
        value = self.take(native, *keys)
        if value is None:
            self.report_missing(keys[0], native, fix, severity)
        return value

    def compare(
        self, stated: dict[str, Any], severity: Severity, settled_by: Iterable[str] = ()
    ) -> None:
        if not stated:
            return
        first, value = next(iter(stated.items()))
        if others := {key: other for key, other in stated.items() if not same_value(other, value)}:
            against = " and ".join(
                f"`{key}` is {show_value(other)}" for key, other in others.items()
            )
            message = f"is {show_value(value)}, but {against}; make them equal, or keep only one"
            self.report(first, message, severity, related=others, settled_by=settled_by)

    def dismiss(self, keys: str | Iterable[str], reason: str) -> None:
        """Not applicable, and nothing is lost by that."""
        for key in self.given(*([keys] if isinstance(keys, str) else keys)):
            self._accounts.setdefault(split_key(key), KeyMapping(key, reason=reason))

    def forgo(
        self,
        keys: Iterable[str],
        reason: str,
        fix: str = "remove it",
        *,
        idle: Collection[Any] = (),
        settled_by: Iterable[str] = (),
    ) -> None:
        """Not applicable, and it matters: one warning, unless all the values are `idle`."""
        given = self.given(*keys)
        self.dismiss(given, reason)
        if active := [key for key, value in given.items() if value not in idle]:
            message = f"is not applied: {reason}; {fix}"
            self.report(active[0], message, "warning", related=active[1:], settled_by=settled_by)

    def report(
        self,
        key: str,
        message: str,
        severity: Severity = "error",
        *,
        related: Iterable[str] = (),
        settled_by: Iterable[str] = (),
        blocks_launch: bool = False,
    ) -> None:
        if not any(map(self.is_overridden, settled_by)):
            finding = Issue(key, message, severity, tuple(related), blocks_launch=blocks_launch)
            self.findings.append(finding)

    def report_missing(self, key: str, native: str, fix: str, severity: Severity = "error") -> None:
        self.report(key, f"`{key}` is missing; {fix}", severity, settled_by=[native])
        self.doubt(native)

    def doubt(self, native: str) -> None:
        """Its fault is reported here, so native checks need not repeat or build on it."""
        if not self.is_overridden(native):
            self.doubtful.add(native)

    def account(self, leaf: Parts) -> KeyMapping | None:
        """What was decided about this key, or about the nearest table around it."""
        for depth in range(len(leaf), 0, -1):
            if account := self._accounts.get(leaf[:depth]):
                native = account.native and join_key((*split_key(account.native), *leaf[depth:]))
                return KeyMapping(join_key(leaf), native, account.reason)
        return None

    def is_overridden(self, native: str) -> bool:
        parts = split_key(native)
        if parts[0] == "environment" and ("environment", "kind") in self._overridden:
            return True
        return any(is_within(parts, key) or is_within(key, parts) for key in self._overridden)


@lru_cache(maxsize=1024)  # each file of a folder is asked for the same few hundred keys
def _place(key: str) -> tuple[Parts, frozenset[Parts]]:
    parts = split_key(key)
    return parts, frozenset(parts[:depth] for depth in range(len(parts)))


def _unnumbered(parts: Parts) -> Parts:
    return ("environment", *parts[2:]) if parts[:2] == ("environment", "0") else parts


def is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def same_value(one: Any, other: Any) -> bool:
    """Equal, where nan is nan and true is not 1."""
    return one is other or (one == other and isinstance(one, bool) == isinstance(other, bool))


def show_value(value: Any) -> str:
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= MAX_SHOWN else f"{text[:MAX_SHOWN]}..."


def keys_in(tables: Iterable[str], names: str) -> list[str]:
    """Each of the names in each of the tables, where "" is the top level."""
    return [f"{table}.{name}".lstrip(".") for table in tables for name in names.split()]


NEAR_MISS = 0.8


class UnknownKeys:
    def __init__(self, ledger: KeyMap) -> None:
        self._ledger = ledger
        self._dialect = ledger.known | ledger.tables - {()}
        self._reported: set[Parts] = set()

    def account(self, leaf: Parts, is_table: bool) -> KeyMapping:
        key = join_key(leaf)
        if leaf in self._ledger.tables:
            if not is_table:
                self._ledger.report(key, f"should be a table; write it as [{key}]")
            return KeyMapping(key, reason="it is empty" if is_table else "it should be a table")
        # An unknown table is reported once, not for each of its keys.
        depth = next((n for n in range(1, len(leaf)) if leaf[:n] not in self._dialect), len(leaf))
        if leaf[:depth] not in self._reported:
            self._reported.add(leaf[:depth])
            self._report(leaf[:depth])
        return KeyMapping(key, reason="the dialect has no such key")

    def _report(self, stray: Parts) -> None:
        key, name = join_key(stray), stray[-1]
        siblings = [parts[-1] for parts in self._dialect if parts[:-1] == stray[:-1]]
        homes = sorted(join_key(parts) for parts in self._dialect if parts[-1] == name)
        if homes:
            hint = " or ".join(f"`{home}`" for home in homes[:3])
            message = f"is not read in this table, so it is not applied; did you mean {hint}?"
            self._ledger.report(key, message, "warning")
        elif is_near_miss(name, siblings):
            self._ledger.report(key, f"unknown key{did_you_mean(name, siblings)}")
        else:
            hint = did_you_mean(name, siblings) if get_close_matches(name, siblings) else ""
            message = f"unknown key, so it is not applied{hint or '; remove it'}"
            self._ledger.report(key, message, "warning")


def is_near_miss(name: str, choices: list[str]) -> bool:
    return bool(get_close_matches(name.casefold(), choices, n=1, cutoff=NEAR_MISS))
