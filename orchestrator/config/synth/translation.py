"""Turns a synth-ai document into a native one, and accounts for each of its keys."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from orchestrator.config.findings import Finding
from orchestrator.config.keys import join_key
from orchestrator.config.synth.evaluation import translate_eval
from orchestrator.config.synth.ledger import Account, Ledger, show
from orchestrator.config.synth.recognition import Kind
from orchestrator.config.synth.rl import translate_rl
from orchestrator.config.synth.screening import leaves, screen
from orchestrator.config.synth.sft import translate_sft
from orchestrator.config.synth.strays import Strays

TRANSLATORS: dict[Kind, Callable[[Ledger], None]] = {
    "rl": translate_rl,
    "sft": translate_sft,
    "eval": translate_eval,
}


@dataclass(frozen=True)
class Translation:
    native: dict[str, Any]
    """A native config document, whose `environment` is a single table."""
    sources: dict[str, str]
    """The source key that each native key came from."""
    accounts: tuple[Account, ...]
    """Each leaf of the source once, in order. An array is one leaf, and so is an empty table."""
    findings: tuple[Finding, ...]
    """By source key. That of a missing setting is absent from the source."""
    doubtful: frozenset[str]
    """The native keys that those findings already cover."""


def translate(
    document: dict[str, Any], kind: Kind, overridden: Collection[str] = ()
) -> Translation:
    """`overridden` holds the native keys that `--set` will replace, which settles their faults."""
    source, withheld, objections = screen(document)
    ledger = Ledger(source, overridden)
    TRANSLATORS[kind](ledger)
    _labels(ledger, kind)
    strays = Strays(ledger)
    accounts = tuple(
        Account(join_key(leaf), reason=withheld[leaf])
        if leaf in withheld
        else ledger.account(leaf) or strays.account(leaf, isinstance(value, dict))
        for leaf, value in leaves(document)
    )
    findings = (*objections, *ledger.findings)
    return Translation(
        ledger.native, ledger.sources, accounts, findings, frozenset(ledger.doubtful)
    )


def _labels(ledger: Ledger, kind: Kind) -> None:
    ledger.dismiss("metadata", "only synth-ai's hosted service reads it")
    ledger.dismiss("type", "the kind of a file follows from its tables")
    if (claimed := ledger.get("type")) not in (None, kind):
        message = f"is {show(claimed)}, but the tables are those of an {kind} file; remove it"
        ledger.report("type", message, "warning")
    for name, value in ledger.entries("tags").items():
        key = join_key(("tags", name))
        if isinstance(value, str | int | float):
            ledger.put(key, value, key)
        else:
            ledger.dismiss(key, "a native tag is a string, a number or a boolean")
