"""The one place that knows what is where in a run folder."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self

from orchestrator.errors import InputError
from orchestrator.records import Group
from orchestrator.store import files

FORMAT = 1
RUNS = Path("runs")
CONTENTS = (
    "run.json", "config.toml", "plan.json", "metrics.jsonl", "evaluations.jsonl", "summary.json",
    "report.md", "rollouts", "checkpoints", "model", "logs",
)  # fmt: skip

Status = Literal["running", "succeeded", "failed", "interrupted"]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.plan = path / "plan.json"
        self.summary = path / "summary.json"
        self.report = path / "report.md"
        self.model = path / "model"
        self.log = path / "logs" / "run.log"
        self._was_made_here = False
        self._run = path / "run.json"
        self._metrics = path / "metrics.jsonl"
        self._evaluations = path / "evaluations.jsonl"

    @classmethod
    def create(cls, name: str, path: Path | None = None) -> Self:
        """Claims `path`, or a new folder under `runs/`. It never takes over another's files."""
        try:
            folder = cls((path or _new_folder(name)).absolute())
            folder._was_made_here = path is None or not path.exists()
            folder._claim()
        except OSError as error:
            raise InputError(
                f"can't make the run folder {path or RUNS}: {error.strerror}"
            ) from None
        folder.update_run(format=FORMAT, name=name, status="running", started_at=_now())
        return folder

    def _claim(self) -> None:
        if self._run.exists():
            raise InputError(f"{self.path} already holds a run; choose another --run-dir")
        if taken := [name for name in CONTENTS if (self.path / name).exists()]:
            raise InputError(
                f"a run would overwrite {self.path / taken[0]}; choose another --run-dir"
            )
        self.path.mkdir(parents=True, exist_ok=True)
        with self._run.open("x") as file:  # of two launches at once, only one gets past this
            file.write("{}")
        self.log.parent.mkdir()

    def discard(self) -> None:
        """Undoes `create`."""
        for name in CONTENTS:
            files.remove(self.path / name)
        if self._was_made_here:
            with suppress(OSError):  # something else has been put in it
                self.path.rmdir()

    def run(self) -> dict[str, Any]:
        return dict(json.loads(self._run.read_bytes()))

    def update_run(self, **fields: Any) -> None:
        files.write_json(self._run, self.run() | fields)

    def finish(self, status: Status, error: str | None = None) -> None:
        self.update_run(status=status, error=error, finished_at=_now())

    def metrics(self) -> list[dict[str, Any]]:
        return list(files.read_lines(self._metrics))

    def add_metrics(self, metrics: dict[str, Any]) -> None:
        files.append_line(self._metrics, metrics)

    def evaluations(self) -> list[dict[str, Any]]:
        return list(files.read_lines(self._evaluations))

    def add_evaluation(self, evaluation: dict[str, Any], groups: Iterable[Group]) -> None:
        step = evaluation["step"]
        _write_rollouts(self._evaluation_file(evaluation["set"], step), step, groups)
        files.append_line(self._evaluations, evaluation)

    def evaluation_rollouts(self, set_name: str, step: int) -> Iterator[dict[str, Any]]:
        return files.read_lines(self._evaluation_file(set_name, step))

    def _evaluation_file(self, set_name: str, step: int) -> Path:
        return self.path / "rollouts" / "eval" / set_name / f"{_step_name(step)}.jsonl"

    def add_training_rollouts(self, stage: str, step: int, groups: Iterable[Group]) -> None:
        file = self.path / "rollouts" / "train" / stage / f"{_step_name(step)}.jsonl"
        _write_rollouts(file, step, groups)

    def checkpoint(self, stage: str, step: int) -> Path:
        return self.path / "checkpoints" / stage / _step_name(step)

    @contextmanager
    def new_checkpoint(self, stage: str, step: int) -> Iterator[Path]:
        """A folder to fill."""
        with files.atomically(self.checkpoint(stage, step)) as draft:
            yield draft
            weights = sorted(file.name for file in draft.glob("*.safetensors"))
            index = {"format": FORMAT, "stage": stage, "step": step, "weights": weights}
            files.write_json(draft / "index.json", index)

    def prune_checkpoints(self, stage: str, keep: int) -> None:
        for old in sorted(self.checkpoint(stage, 0).parent.glob("step-*"))[:-keep]:
            files.remove(old)


def _write_rollouts(file: Path, step: int, groups: Iterable[Group]) -> None:
    files.write_lines(
        file,
        (
            {"step": step, "group": number, **asdict(rollout)}
            for number, group in enumerate(groups)
            for rollout in group.rollouts
        ),
    )


def _new_folder(name: str) -> Path:
    slug = re.sub(r"[^\w.]+", "-", name).strip("-.")[:40] or "run"
    stem = f"{slug}-{datetime.now():%Y%m%d-%H%M%S}"
    RUNS.mkdir(exist_ok=True)
    numbers = count(2)
    path = RUNS / stem
    while True:
        try:
            path.mkdir()
        except FileExistsError:
            path = RUNS / f"{stem}-{next(numbers)}"
        else:
            return path


def _step_name(step: int) -> str:
    return f"step-{step:06d}"


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
