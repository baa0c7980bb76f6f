"""Lists a run's files of rollouts, searches them, and follows one task through them."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import BinaryIO, NamedTuple, TypeVar

from orchestrator.errors import InputError
from orchestrator.records import rewards_differ
from orchestrator.reporting.rollouts import RolloutFilter, text_of
from orchestrator.store.images import ImageFolder
from orchestrator.store.results import Line
from orchestrator.ui.caching import Memo, Signature, TimeLimit, signature
from orchestrator.ui.confinement import OUTSIDE
from orchestrator.ui.folders import ServedFolder, entries
from orchestrator.ui.pictures import LinkedPictures
from orchestrator.ui.rollout_files import (
    BUFFER_BYTES,
    GroupFinder,
    GroupPlace,
    group_lines,
    parse_rollout,
)

T = TypeVar("T")

KINDS = {
    "train": "training",
    "eval": "held-out",
    "more_room": "with more room",
    "generate": "generated",
}
"""The folders under `rollouts/`."""
STEP_FILE = re.compile(r"step-(\d+)\.jsonl")
QUERIES_KEPT = 8


class Source(NamedTuple):
    """The rollouts of one stage or of one evaluation set."""

    kind: str
    name: str

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.name}"

    @property
    def label(self) -> str:
        return f"{KINDS[self.kind]}: {self.name}"

    @property
    def is_held_out(self) -> bool:
        """Its steps then count over all stages."""
        return self.kind in ("eval", "more_room")

    @property
    def unit(self) -> str:
        return "chunk" if self.kind == "generate" else "step"


class StepFile(NamedTuple):
    source: Source
    step: int
    path: str
    signature: Signature


class SavedGroup(NamedTuple):
    file: StepFile
    place: GroupPlace
    rollouts: list[Line]
    damaged: int
    """The number of its lines that could not be read."""


@dataclass(frozen=True)
class GroupFilter:
    text: str = ""
    rollouts: RolloutFilter = RolloutFilter()  # noqa: RUF009 (it is frozen)
    rewards_differ: bool | None = None

    def __bool__(self) -> bool:
        return self != GroupFilter()

    def matches(self, rollout: Line) -> bool:
        wanted = self.text.lower()
        has_text = not wanted or any(wanted in text.lower() for text in _texts(rollout))
        return has_text and self.rollouts.matches(rollout)

    def keeps(self, lines: list[bytes], images: ImageFolder) -> bool:
        # Plain text is saved as it is, so most groups are ruled out without being parsed.
        wanted = self.text.lower()
        is_plain = wanted and json.dumps(wanted)[1:-1] == wanted
        if is_plain and not any(wanted.encode() in line.lower() for line in lines):
            return False
        rollouts = list(map(images.restore, filter(None, map(parse_rollout, lines))))
        is_wanted = self.rewards_differ in (None, has_different_rewards(rollouts))
        return is_wanted and any(map(self.matches, rollouts))


class Visit(NamedTuple):
    """One group of the task that is followed."""

    file: StepFile
    place: GroupPlace
    environment: str
    prompt: int
    """A hash of the messages before the first reply."""
    rewards: dict[str | None, list[float]]


class RunRollouts:
    """The folder is listed, and not the metrics, so this works where those are damaged. A file
    appears only once it is complete."""

    def __init__(self, served: ServedFolder, name: str) -> None:
        self._served, self._folder = served, served.path / name / "rollouts"
        self.pictures = LinkedPictures(served, name)
        self._finders = defaultdict[Source, GroupFinder](GroupFinder)
        self._groups = Memo[list[GroupPlace]]()
        self._matches = Memo[Memo[list[GroupPlace]]](QUERIES_KEPT)
        self._visits = Memo[Memo[list[Visit]]](QUERIES_KEPT)

    def sources(self) -> list[Source]:
        return [
            Source(kind, entry.name)
            for kind in KINDS
            for entry in self._entries(kind)
            if not entry.name.startswith(".") and entry.is_dir()
        ]

    def files(self, source: Source) -> list[StepFile]:
        named = ((STEP_FILE.fullmatch(entry.name), entry) for entry in self._entries(source.key))
        found = (StepFile(source, int(n[1]), each.path, signature(each)) for n, each in named if n)
        return sorted(found)

    def search(
        self, files: Iterable[StepFile], wanted: GroupFilter, limit: TimeLimit
    ) -> Iterator[tuple[StepFile, list[GroupPlace]]]:
        """Yields each file with its matching groups, until the time is up."""

        def matching(step: StepFile, file: BinaryIO) -> list[GroupPlace]:
            places, images = self._places(step, file), self.pictures.folder
            return [
                p for p in places if not wanted or wanted.keeps([*group_lines(file, p)], images)
            ]

        return self._read_each(files, self._matches, wanted, matching, limit)

    def follow(
        self, files: Iterable[StepFile], task: str, limit: TimeLimit
    ) -> Iterator[tuple[StepFile, list[Visit]]]:
        """Yields each file with the task's groups in it, until the time is up."""

        def visits(step: StepFile, file: BinaryIO) -> list[Visit]:
            places = (place for place in self._places(step, file) if place.task == task)
            groups = (self._read_group(step, file, place) for place in places)
            return [_visit(group) for group in groups if group.rollouts]

        return self._read_each(files, self._visits, task, visits, limit)

    def group(self, step: StepFile, place: GroupPlace) -> SavedGroup:
        with self._open(step) as file:
            return self._read_group(step, file, place)

    def line(self, step: StepFile, number: int, position: int) -> bytes | None:
        """The saved line of a group's rollout. Damaged lines do not count."""
        with self._open(step) as file:
            places = (place for place in self._places(step, file) if place.number == number)
            lines = [each for p in places for each in group_lines(file, p) if parse_rollout(each)]
        return lines[position] if position < len(lines) else None

    def _read_each(
        self,
        files: Iterable[StepFile],
        queries: Memo[Memo[list[T]]],
        query: Hashable,
        read: Callable[[StepFile, BinaryIO], list[T]],
        limit: TimeLimit,
    ) -> Iterator[tuple[StepFile, list[T]]]:
        def read_file(step: StepFile) -> list[T]:
            with suppress(FileNotFoundError), self._open(step) as file:
                return read(step, file)
            return []  # a resume has dropped it

        known = queries.get(query, None, Memo)
        for step in files:
            found = known.within(limit, step.path, step.signature, partial(read_file, step))
            if found is None:
                return
            yield step, found

    def _read_group(self, step: StepFile, file: BinaryIO, place: GroupPlace) -> SavedGroup:
        parsed = list(map(parse_rollout, group_lines(file, place)))
        rollouts = list(map(self.pictures.folder.restore, filter(None, parsed)))
        return SavedGroup(step, place, rollouts, parsed.count(None))

    def _places(self, step: StepFile, file: BinaryIO) -> list[GroupPlace]:
        find = partial(self._finders[step.source].groups_in, file)
        return self._groups.get(step.path, step.signature, find)

    def _open(self, step: StepFile) -> BinaryIO:
        return (self._folder / step.path).open("rb", BUFFER_BYTES)

    def _entries(self, subfolder: str) -> "list[os.DirEntry[str]]":
        if not self._served.contains(folder := self._folder / subfolder):
            raise InputError(f"cannot read {folder}: {OUTSIDE}")
        return entries(folder)


def has_different_rewards(rollouts: list[Line]) -> bool:
    return any(map(rewards_differ, rewards_by_seat(rollouts).values()))


def rewards_by_seat(rollouts: list[Line]) -> dict[str | None, list[float]]:
    rewards = defaultdict(list)
    for rollout in rollouts:
        if (reward := rollout["grade"].get("reward")) is not None:
            rewards[rollout.get("seat")].append(reward)
    return dict(rewards)


def _visit(group: SavedGroup) -> Visit:
    first = group.rollouts[0]
    prompt = takewhile(lambda message: message["role"] != "assistant", first["messages"])
    return Visit(
        group.file,
        group.place,
        first["environment"],
        hash(json.dumps(list(prompt), default=repr)),
        rewards_by_seat(group.rollouts),
    )


def _texts(rollout: Line) -> Iterator[str]:
    yield from (rollout["task_id"], rollout["grade"]["detail"], rollout.get("completion") or "")
    yield from map(text_of, rollout["messages"])
