"""Translates a synth-ai document into a native one, leaving out anything that may be a secret."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.config.issues import Issue
from orchestrator.config.keys import Parts, join_key
from orchestrator.integrations.synth.dialect.detection import SynthFileKind
from orchestrator.integrations.synth.dialect.evaluation import translate_eval
from orchestrator.integrations.synth.dialect.key_map import (
    KeyMap,
    KeyMapping,
    UnknownKeys,
    show_value,
)
from orchestrator.integrations.synth.dialect.rl import translate_rl
from orchestrator.integrations.synth.dialect.sft import translate_sft

MAX_NESTING = 32
SECRET_NAME = re.compile(
    r"(?i)(?:^|[_-])(?:headers|authorization|cookie|(?:api|access|secret|private)[_-]?keys?"
    r"|secrets?|password|credentials?|(?<![be]os_)(?<!pad_)(?<!stop_)token)$"
)
# A bearer token, a provider's key, or a URL with a login or a key in its query.
SECRET_TEXT = re.compile(
    r"(?i)^bearer \S+$|^(?:sk|gsk|hf)[_-][\w-]{20,}$"
    r"|^\w+://(?:[^/]*@|[^?]*\?.*(?:key|token|secret|password)=)"
)
SECRET = "it may hold a secret, and secrets are never copied"
UNWRITABLE = "it is too large a number or too deep a table"

TRANSLATORS: dict[SynthFileKind, Callable[[KeyMap], None]] = {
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
    mappings: tuple[KeyMapping, ...]
    """One for each leaf of the source, in order. An array or an empty table is one leaf."""
    issues: tuple[Issue, ...]
    """Their keys are those of the source, including any that it lacks."""
    reported_keys: frozenset[str]
    """The native keys that those issues already cover."""


def translate_synth_file(
    document: dict[str, Any], kind: SynthFileKind, overridden: Collection[str] = ()
) -> Translation:
    """`overridden` holds the native keys that `--set` will replace. Their issues are dropped."""
    source, withheld, withheld_issues = withhold_unsafe_values(document)
    key_map = KeyMap(source, overridden)
    TRANSLATORS[kind](key_map)
    _labels(key_map, kind)
    unknown = UnknownKeys(key_map)
    mappings = tuple(
        KeyMapping(join_key(leaf), reason=withheld[leaf])
        if leaf in withheld
        else key_map.mapping_of(leaf) or unknown.mapping_of(leaf, isinstance(value, dict))
        for leaf, value in _leaves(document)
    )
    issues = (*withheld_issues, *key_map.issues)
    return Translation(
        key_map.native, key_map.sources, mappings, issues, frozenset(key_map.reported_keys)
    )


def _labels(key_map: KeyMap, kind: SynthFileKind) -> None:
    key_map.ignore("metadata", "only synth-ai's hosted service reads it")
    key_map.ignore("type", "the kind of a file follows from its tables")
    if (claimed := key_map.get("type")) not in (None, kind):
        message = f"is {show_value(claimed)}, but the tables are those of an {kind} file; remove it"
        key_map.report("type", message, "warning")
    for name, value in key_map.entries("tags").items():
        key = join_key(("tags", name))
        if isinstance(value, str | int | float):
            key_map.put(key, value, key)
        else:
            key_map.ignore(key, "a native tag is a string, a number or a boolean")


def _leaves(document: dict[str, Any]) -> Iterator[tuple[Parts, Any]]:
    """Each value that is not a table with entries, in order. An array is one value."""
    pending: list[tuple[Parts, Any]] = [((), document)]
    while pending:
        parts, value = pending.pop()
        if isinstance(value, dict) and value:
            pending.extend(((*parts, name), value[name]) for name in reversed(value))
        elif parts:
            yield parts, value


def withhold_unsafe_values(
    document: dict[str, Any],
) -> tuple[dict[str, Any], dict[Parts, str], list[Issue]]:
    """Removes secrets and values that TOML cannot hold.

    Returns the remaining document, the reason for each leaf that was removed, and the issues to
    report."""
    kept: dict[str, Any] = {}
    withheld: dict[Parts, str] = {}
    issues: dict[Issue, None] = {}
    for parts, value in _leaves(document):
        if reason := _reason_to_withhold(parts, value):
            withheld[parts] = reason
            issues[_withheld_issue(parts, reason)] = None
            continue
        table = kept
        for part in parts[:-1]:
            table = table.setdefault(part, {})
        table[parts[-1]] = {} if isinstance(value, dict) else value
    return kept, withheld, list(issues)


def _reason_to_withhold(parts: Parts, value: Any) -> str | None:
    pending = [(len(parts), any(map(SECRET_NAME.search, parts)), value)]
    while pending:
        depth, is_named_secret, item = pending.pop()
        if isinstance(item, str) and (is_named_secret or SECRET_TEXT.search(item)):
            return SECRET
        if depth > MAX_NESTING or (isinstance(item, int) and item.bit_length() > 63):
            return UNWRITABLE
        if isinstance(item, list):
            pending.extend((depth + 1, is_named_secret, each) for each in item)
        elif isinstance(item, dict):
            pending.extend(
                (depth + 1, is_named_secret or bool(SECRET_NAME.search(name)), each)
                for name, each in item.items()
            )
    return None


def _withheld_issue(parts: Parts, reason: str) -> Issue:
    if reason == UNWRITABLE:
        return Issue(join_key(parts), f"is not applied: {reason}; correct it")
    # A diagnostic quotes its line, so this one points at the table around the secret.
    depth = next((n for n, part in enumerate(parts) if SECRET_NAME.search(part)), len(parts) - 1)
    is_address = parts[-1].endswith("url")  # without which another server might be asked
    return Issue(
        join_key(parts[:depth]),
        f"`{join_key(parts[: depth + 1])}` is not applied: {reason}; keep it in an environment "
        "variable, and name that in `environment.api_key_env` or `topology.api_key_env`",
        "error" if is_address else "warning",
    )
