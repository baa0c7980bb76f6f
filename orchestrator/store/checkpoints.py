"""One stage's checkpoints. Each is there whole or not at all, and can tell if it was damaged."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.store import files
from orchestrator.store.layout import FORMAT, require_known_format, step_name, steps_in

log = logging.getLogger(__name__)

INDEX = "index.json"


class Position(NamedTuple):
    """Beside weights and optimiser, all that the next step depends on: the learning rate and
    every random number follow from the step."""

    step: int = 0
    tasks_drawn: int = 0


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / step_name(step)

    def steps(self) -> list[int]:
        return list(steps_in(self.folder))

    @contextmanager
    def new(self, position: Position, seed: int) -> Iterator[Path]:
        """A folder to fill."""
        with files.atomically(self.path(position.step)) as draft:
            yield draft
            index = {
                "format": FORMAT,
                "stage": self.folder.name,
                **position._asdict(),
                "seed": seed,
                "weights": sorted(file.name for file in draft.glob("*.safetensors")),
                "files": files.checksums(draft),
            }
            files.write_json(draft / INDEX, index | {"checksum": _checksum(index)})

    def newest_whole(self) -> Position:
        for step in reversed(self.steps()):
            index = self._index(step)
            damage = files.damage(self.path(step), index["files"]) if index else f"{INDEX} is lost"
            if index and not damage:
                return Position(index["step"], index["tasks_drawn"])
            log.warning("%s is damaged (%s), so it is passed over", self.path(step), damage)
        return Position()

    def prune(self, keep: int, best: int | None) -> None:
        for step in self.steps()[:-keep]:
            if step != best:
                files.remove(self.path(step))

    def _index(self, step: int) -> dict[str, Any] | None:
        try:
            index = dict(json.loads((self.path(step) / INDEX).read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            return None
        if index.pop("checksum", None) != _checksum(index):
            return None
        require_known_format(index["format"], self.path(step))
        return index if index["step"] == step else None


def _checksum(index: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()
