"""Finds the groups in a file of rollouts while reading little of it, and reads one group.

A file holds its groups in the order of their numbers, and each line starts with its group and its
task. So one line of each group tells what the file has, and the others are skipped by seeking.
"""

import json
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from orchestrator.store.results import Line

HEAD = re.compile(
    rb'\{"stage": (?:null|"[^"\\]*"), "step": \d+, "group": (\d+), "task_id": "([ !#-\[\]-~]*)"'
)
TOKENS_START, TOKENS_END = b', "segments": [{"prompt_token_ids": [', b']}], "turns": ['
BUFFER_BYTES = 12_288
"""One read then usually has the end of one line and all of the next."""
REQUIRED = {"messages": list, "turns": list, "grade": dict, "task_id": str, "stop_reason": str}


class GroupPlace(NamedTuple):
    number: int
    task: str
    start: int
    """The offset of a line that is not after the group's first."""


class GroupFinder:
    """Learns how many bytes it can skip, since a run's files have groups of one size."""

    def __init__(self) -> None:
        self._skip = 0

    def groups_in(self, file: BinaryIO) -> list[GroupPlace]:
        size, groups = file.seek(0, 2), list[GroupPlace]()
        last, end, length, skip = None, 0, 0, self._skip
        while end < size:
            # Past the start of the last line, there would be nothing to see.
            gap = max(0, min(skip - length // 2, size - end - length * 3 // 2)) if last else 0
            start = file.seek(end + gap) + (len(file.readline()) if gap else 0)
            head = _head(line := file.readline())
            if head and head == last:
                skip += length // 2
            elif gap and not (head and last and head[0] == last[0] + 1):  # a group may lie between
                skip = min(skip * 7 // 8, gap + length // 4)
                continue
            elif head:
                groups.append(GroupPlace(*head, end if groups else 0))
                last, self._skip = head, skip
            end, length = start + len(line) if line else size, len(line)
        return groups


def group_lines(file: BinaryIO, place: GroupPlace) -> Iterator[bytes]:
    """Yields the group's lines, and any damaged ones among or after them."""
    file.seek(place.start)
    has_begun, own = False, place[:2]
    for line in file:
        head = _head(line)
        if has_begun and head not in (own, None):
            return
        has_begun = has_begun or head == own
        if (has_begun or (head is None and not place.start)) and line.endswith(b"\n"):
            yield line


def parse_rollout(line: bytes) -> Line | None:
    """Returns None for a damaged line. The tokens are most of a line, and are not parsed."""
    start = line.find(TOKENS_START)
    end = line.find(TOKENS_END, start)
    rollout = _parsed(line[:start] + line[end + 3 :]) if 0 < start < end else None
    if rollout is None or "segments" in rollout:  # a tool call's arguments had those keys
        rollout = _parsed(line)
    if rollout and all(isinstance(rollout.get(key), kind) for key, kind in REQUIRED.items()):
        return rollout
    return None


def _head(line: bytes) -> tuple[int, str] | None:
    """A line's group and task, or None if it is damaged or still being written."""
    if not line.endswith(b"\n"):
        return None
    if found := HEAD.match(line):
        return int(found[1]), found[2].decode()
    rollout = parse_rollout(line)
    is_placed = rollout and isinstance(rollout.get("group"), int)
    return (rollout["group"], rollout["task_id"]) if rollout and is_placed else None


def _parsed(line: bytes) -> Line | None:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
