"""Judges named tests from the results of the pytest sessions that a check ran."""

import os

from orchestrator.environments.shell.checks.guest.node_ids import enclosing, normal_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any


def judge(names: "list[str]", sessions: "list[dict[str, Any]]", start: str) -> "list[list[str]]":
    """The id that decided each name, its outcome and its message. A test has passed only if it did
    each time that it was to run, so a session that the code under test makes up gains nothing."""
    sessions = [each for each in sessions if each["program"] == "pytest"]
    within: dict[str, list[list[str]]] = {normal_name(name): [] for name in names}
    uncollected, passed = {}, set()
    for session in sessions:
        for kind in ("results", "uncollected"):
            for node_id, (outcome, message) in session[kind].items():
                result = [node_id, outcome, message]
                spellings = set(_spellings(node_id, session["root"], start))
                for name in within.keys() & {n for each in spellings for n in enclosing(each)}:
                    within[name].append(result)
                if kind == "uncollected":
                    uncollected.update(dict.fromkeys(spellings, result))
                elif outcome == "passed":
                    passed.add(node_id)

    def decide(name: str) -> "list[str]":
        around = [uncollected[each] for each in (".", *enclosing(name)) if each in uncollected]
        for result in (*around, *within[name]):
            if result[1] != "passed" and not (result[1] == "deselected" and result[0] in passed):
                return result
        return [name, "passed" if within[name] else "missing", ""]

    return [decide(normal_name(name)) for name in names]


def _spellings(node_id: str, root: str, start: str) -> "Iterator[str]":
    """As pytest writes it, from its root folder, and from the working folder."""
    yield normal_name(node_id)
    path, separator, rest = node_id.partition("::")
    if path and root and root != start:
        yield os.path.relpath(os.path.join(root, path), start) + separator + rest
