"""Finds the tasks in the folders that a config names, and gives each one a row."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from orchestrator.config.section import ListedRows
from orchestrator.data.fingerprints import Fingerprint, row_fingerprint
from orchestrator.environments.harbor.files import TaskError
from orchestrator.environments.harbor.tasks import TASK_FILES, HarborTask, read_task
from orchestrator.errors import InputError, did_you_mean_file
from orchestrator.heartbeat import beat
from orchestrator.records import Task

MAX_DEPTH = 4
TASK_PARTS = (*TASK_FILES, "instruction.md", "tests/test.sh", "run-tests.sh")
"""A folder with any of these is meant as a task, so one that lacks the others is an error."""
CHECKSUM, IMAGE_CHECKSUM = "task_checksum", "image_checksum"


@dataclass
class FoundTasks:
    tasks: list[HarborTask] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    """Why a task cannot be run, by its name."""
    excluded: list[str] = field(default_factory=list)

    def rows(self, name: str) -> ListedRows:
        texts = (json.dumps(_row(task), default=str) for task in self.tasks)
        return ListedRows(name, tuple(str(task.folder) for task in self.tasks), tuple(texts))


def find_tasks(folders: Sequence[str], exclude: Sequence[str]) -> FoundTasks:
    """Raises `InputError` if a folder cannot be read, or holds no task."""
    found = FoundTasks()
    for name, folder in (each for root in folders for each in task_folders(Path(root))):
        beat()
        if any(matches(name, pattern) for pattern in exclude):
            found.excluded.append(name)
            continue
        try:
            found.tasks.append(read_task(name, folder))
        except TaskError as error:
            found.refused[name] = str(error)
    return found


def matches(name: str, pattern: str) -> bool:
    names = name, name.rpartition("/")[2]
    return pattern in names or any(fnmatchcase(each, pattern) for each in names)


def task_folders(root: Path) -> list[tuple[str, Path]]:
    """Each task's name, which is its path below `root`, and its folder."""
    try:
        if not root.is_dir():
            problem = f"{root} is a file" if root.exists() else f"there is no folder {root}"
            hint = "" if root.exists() else did_you_mean_file(root)
            raise InputError(problem + (hint or "; name a task's folder, or a folder of them"))
        if any((root / name).exists() for name in TASK_FILES):
            return [(root.name, root.resolve())]
        found = [(each.relative_to(root).as_posix(), each.resolve()) for each in _below(root, 1)]
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}") from None
    if not found:
        raise InputError(
            f"there is no task.toml or task.yaml in {root}, or up to {MAX_DEPTH} folders below it"
        )
    return found


def _below(parent: Path, depth: int) -> Iterator[Path]:
    for folder in sorted(parent.iterdir()):
        if folder.name.startswith((".", "__")) or not folder.is_dir():
            continue
        if any((folder / name).exists() for name in TASK_PARTS):
            yield folder
        elif depth < MAX_DEPTH:
            yield from _below(folder, depth + 1)


def _row(task: HarborTask) -> dict[str, object]:
    """It holds no path, so it stays the same when the tasks are moved."""
    metadata = task.settings.metadata
    return {
        "id": task.name,
        "prompt": task.instruction,
        "category": metadata.get("category"),
        "difficulty": metadata.get("difficulty"),
        "metadata": metadata,
        CHECKSUM: task.checksum,
        IMAGE_CHECKSUM: task.image_checksum,
    }


def task_fingerprint(task: Task) -> Fingerprint:
    """Hashes what the model is given. A task is then recognized under another name, and stays on
    its side of the split when its tests are corrected."""
    return row_fingerprint(Task("", {key: task.row.get(key) for key in ("prompt", IMAGE_CHECKSUM)}))
