"""Reads and writes a run's metrics, evaluations and rollouts."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from orchestrator.images.messages import images_in
from orchestrator.records import Group, Rollout, Slice
from orchestrator.store import files
from orchestrator.store.images import ImageFolder
from orchestrator.store.layout import (
    IMAGES_FOLDER,
    MORE_ROOM_FILE,
    SLICES_FILE,
    step_name,
    steps_in,
)

Line = dict[str, Any]


class JsonlTail:
    """Reads a JSON Lines file while it grows."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None  # held open, so that no other file can get its inode

    def new_lines(self) -> list[Any]:
        if self._file is None:
            if not self._path.exists():
                return []
            self._file = self._path.open("rb", buffering=0)
        whole, _, torn = self._file.read().rpartition(b"\n")
        self._file.seek(-len(torn), os.SEEK_CUR)
        return [json.loads(line) for line in whole.splitlines()]

    def was_replaced(self) -> bool:
        """Whether the file was rewritten, which is how lines are dropped from it."""
        return self._file is not None and not os.path.samestat(
            os.fstat(self._file.fileno()), self._path.stat()
        )

    def close(self) -> None:
        if self._file:
            self._file.close()


class ResultFiles:
    """Images are written before their rollouts, and those before the line that summarises them. So
    if the line exists, they do."""

    def __init__(self, run: Path) -> None:
        self._metrics = run / "metrics.jsonl"
        self._evaluations = run / "evaluations.jsonl"
        self._slices = run / SLICES_FILE
        self._more_room = run / MORE_ROOM_FILE
        self._more_room_rollouts = run / "rollouts" / "more_room"
        self._train = run / "rollouts" / "train"
        self._eval = run / "rollouts" / "eval"
        self.samples = run / "rollouts" / "generate"
        """For each stage that generates rows, a folder with a file for each chunk of its tasks."""
        self.images = ImageFolder(run / IMAGES_FOLDER, [run / "rollouts"])

    def metrics(self, stage: str | None = None) -> list[Line]:
        return [line for line in files.read_lines(self._metrics) if stage in (None, line["stage"])]

    def add_step(self, metrics: Line, groups: Iterable[Group] | None = None) -> None:
        if groups is not None:
            self._write_rollouts(self._train / metrics["stage"], metrics, groups)
        files.append_line(self._metrics, metrics)

    def training_rollouts(self, stage: str, step: int) -> Iterator[Line]:
        return self.read_rollouts(_file(self._train / stage, step))

    def read_rollouts(self, file: Path) -> Iterator[Line]:
        """Their messages have images in place of the references that are saved."""
        return map(self.images.restore, files.read_lines(file))

    def add_images(self, rollouts: Iterable[Rollout]) -> None:
        for rollout in rollouts:
            spans = (span for segment in rollout.segments for span in segment.images)
            self.images.add_if_readable([*images_in(rollout.messages), *(s.image for s in spans)])

    def sample_chunks(self) -> list[Line]:
        """The `stage` of each chunk of samples, its number as `step`, and its `file`."""
        return [
            {"stage": folder.name, "step": number, "file": file}
            for folder in sorted(self.samples.glob("[!.]*"))
            for number, file in steps_in(folder).items()
        ]

    def evaluations(self) -> list[Line]:
        return list(files.read_lines(self._evaluations))

    def add_evaluation(self, evaluation: Line, groups: Iterable[Group]) -> None:
        """Replaces any earlier evaluation of the same set and step."""
        key, earlier = (evaluation["set"], evaluation["step"]), self.evaluations()
        _keep(self._evaluations, earlier, [e for e in earlier if (e["set"], e["step"]) != key])
        self._drop_more_room(*key)
        self._write_rollouts(self._eval / evaluation["set"], evaluation, groups)
        files.append_line(self._evaluations, evaluation)

    def more_room(self) -> list[Line]:
        """The evaluations whose cut-off replies were sampled again with more tokens."""
        return list(files.read_lines(self._more_room))

    def add_more_room(self, line: Line, groups: Iterable[Group]) -> None:
        self._write_rollouts(self._more_room_rollouts / line["set"], line, groups)
        files.append_line(self._more_room, line)

    def copy_more_room(self, source: "ResultFiles", sets: Collection[str]) -> None:
        for line in (each for each in source.more_room() if each["set"] in sets):
            self._drop_more_room(name := line["set"], step := line["step"])
            original, copy = (_file(r._more_room_rollouts / name, step) for r in (source, self))
            self._copy_rollouts(source, original, copy)
            files.append_line(self._more_room, line)

    def _drop_more_room(self, set_name: str, step: int) -> None:
        lines = self.more_room()
        kept = [each for each in lines if (each["set"], each["step"]) != (set_name, step)]
        _keep(self._more_room, lines, kept)
        _file(self._more_room_rollouts / set_name, step).unlink(missing_ok=True)

    def slices(self) -> dict[str, list[Slice]]:
        """The slices of each evaluation set that has any."""
        try:
            saved = json.loads(self._slices.read_bytes())
        except FileNotFoundError:
            return {}
        return {name: [Slice(**each) for each in own] for name, own in saved.items()}

    def save_slices(self, slices: Mapping[str, list[Slice]]) -> None:
        if saved := {name: [each._asdict() for each in own] for name, own in slices.items() if own}:
            files.write_lines(self._slices, [saved])  # it redacts ids as in the evaluations
        else:
            self._slices.unlink(missing_ok=True)

    def drop_evaluations(self, sets: Collection[str], step: int) -> None:
        lines = self.evaluations()
        kept = [line for line in lines if line["set"] not in sets or line["step"] != step]
        _keep(self._evaluations, lines, kept)
        for name in sets:
            _file(self._eval / name, step).unlink(missing_ok=True)

    def evaluation_rollouts(self, set_name: str, step: int) -> Iterator[Line]:
        return self.read_rollouts(_file(self._eval / set_name, step))

    def replace_stage(self, stage: str, lines: list[Line], earlier: Collection[str]) -> None:
        others = [line for line in self.metrics() if line["stage"] != stage]
        start = sum(line["stage"] in earlier for line in others)
        files.write_lines(self._metrics, [*others[:start], *lines, *others[start:]])

    def copy_stage(self, source: "ResultFiles", stage: str, earlier: Collection[str]) -> int:
        """Copies a stage's metrics and rollouts from another run, and returns its number of
        steps."""
        lines = source.metrics(stage)
        for line in lines:
            if (file := _file(source._train / stage, line["step"])).exists():
                self._copy_rollouts(source, file, _file(self._train / stage, line["step"]))
        self.replace_stage(stage, lines, earlier)
        return len(lines)

    def copy_start(self, source: "ResultFiles", steps: int) -> None:
        """Copies another run's results up to this step, counted over all stages."""
        lines = source.metrics()[:steps]
        evaluations = [each for each in source.evaluations() if each["step"] <= steps]
        places = [(source._train, self._train, each["stage"], each["step"]) for each in lines]
        places += [(source._eval, self._eval, each["set"], each["step"]) for each in evaluations]
        for old, new, name, step in places:
            if (file := _file(old / name, step)).exists():
                self._copy_rollouts(source, file, _file(new / name, step))
        files.write_lines(self._metrics, lines)
        files.write_lines(self._evaluations, evaluations)

    def set_evaluations_aside(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for path in (self._evaluations, self._eval):
            if path.exists():
                path.replace(folder / path.name)

    def set_aside_in(self, folder: Path) -> "ResultFiles":
        """Opens the evaluations that `set_evaluations_aside` has moved to `folder`."""
        aside = ResultFiles(folder)
        aside._eval, aside.images = folder / self._eval.name, self.images
        return aside

    def take_evaluations_back(self, folder: Path) -> None:
        for path in (self._eval, self._evaluations):
            if (aside := folder / path.name).exists() and not path.exists():
                aside.replace(path)
        with suppress(OSError):  # there is none, or it holds more
            folder.rmdir()
            folder.parent.rmdir()

    def copy_evaluations(self, source: "ResultFiles", sets: Collection[str], steps: range) -> None:
        def is_wanted(line: Line) -> bool:
            return line["set"] in sets and line["step"] in steps

        lines = list(filter(is_wanted, source.evaluations()))
        for line in lines:
            original, copy = (_file(r._eval / line["set"], line["step"]) for r in (source, self))
            self._copy_rollouts(source, original, copy)
        others = [line for line in self.evaluations() if not is_wanted(line)]
        files.write_lines(self._evaluations, others + lines)

    def rewind(self, stage: str, step: int, later_stages: Collection[str]) -> None:
        """Drops every result from after this step of the stage."""
        last = dict.fromkeys(later_stages, 0) | {stage: step}
        lines, evaluations = self.metrics(), self.evaluations()
        kept = [line for line in lines if line["step"] <= last.get(line["stage"], line["step"])]
        _keep(self._evaluations, evaluations, [e for e in evaluations if e["step"] <= len(kept)])
        _keep(self._metrics, lines, kept)
        limits = {self._train / name: limit for name, limit in last.items()}
        for folder, limit in (limits | dict.fromkeys(self._eval.glob("*"), len(kept))).items():
            for number, file in steps_in(folder).items():
                if number > limit:
                    file.unlink()

    def tails(self) -> tuple[JsonlTail, JsonlTail]:
        """Readers that follow the metrics and the evaluations."""
        return JsonlTail(self._metrics), JsonlTail(self._evaluations)

    def drop_torn_lines(self) -> None:
        files.drop_torn_line(self._metrics)
        files.drop_torn_line(self._evaluations)

    def _write_rollouts(self, folder: Path, line: Line, groups: Iterable[Group]) -> None:
        numbered = [(n, rollout) for n, group in enumerate(groups) for rollout in group.rollouts]
        self.add_images(rollout for _, rollout in numbered)
        place = {"stage": line["stage"], "step": line["step"]}
        lines = (place | {"group": n} | files.fields_of(rollout) for n, rollout in numbered)
        files.write_lines(_file(folder, line["step"]), lines)

    def _copy_rollouts(self, source: "ResultFiles", original: Path, copy: Path) -> None:
        self.images.copy_from(source.images, [original])
        files.copy(original, copy)


def _file(folder: Path, step: int) -> Path:
    return folder / f"{step_name(step)}.jsonl"


def _keep(file: Path, lines: list[Line], kept: list[Line]) -> None:
    if len(kept) < len(lines):
        files.write_lines(file, kept)
