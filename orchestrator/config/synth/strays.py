"""Accounts for the keys that no translator claimed."""

from difflib import get_close_matches

from orchestrator.config.keys import Parts, join_key
from orchestrator.config.synth.ledger import Account, Ledger
from orchestrator.errors import did_you_mean

NEAR_MISS = 0.8


class Strays:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._dialect = ledger.known | ledger.tables - {()}
        self._reported: set[Parts] = set()

    def account(self, leaf: Parts, is_table: bool) -> Account:
        key = join_key(leaf)
        if leaf in self._ledger.tables:
            if not is_table:
                self._ledger.report(key, f"should be a table; write it as [{key}]")
            return Account(key, reason="it is empty" if is_table else "it should be a table")
        # An unknown table is reported once, not for each of its keys.
        depth = next((n for n in range(1, len(leaf)) if leaf[:n] not in self._dialect), len(leaf))
        if leaf[:depth] not in self._reported:
            self._reported.add(leaf[:depth])
            self._report(leaf[:depth])
        return Account(key, reason="the dialect has no such key")

    def _report(self, stray: Parts) -> None:
        key, name = join_key(stray), stray[-1]
        siblings = [parts[-1] for parts in self._dialect if parts[:-1] == stray[:-1]]
        homes = sorted(join_key(parts) for parts in self._dialect if parts[-1] == name)
        if homes:
            hint = " or ".join(f"`{home}`" for home in homes[:3])
            message = f"is not read in this table, so it is not applied; did you mean {hint}?"
            self._ledger.report(key, message, "warning")
        elif near_miss(name, siblings):
            self._ledger.report(key, f"unknown key{did_you_mean(name, siblings)}")
        else:
            hint = did_you_mean(name, siblings) if get_close_matches(name, siblings) else ""
            message = f"unknown key, so it is not applied{hint or '; remove it'}"
            self._ledger.report(key, message, "warning")


def near_miss(name: str, choices: list[str]) -> bool:
    return bool(get_close_matches(name.casefold(), choices, n=1, cutoff=NEAR_MISS))
