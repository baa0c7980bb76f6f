"""Reads a row as a shell task."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationError
from pydantic_core import ErrorDetails

from orchestrator.config.environments.shell import (
    MAX_FILES,
    InnerPath,
    ShellConfig,
    ShellSettings,
    is_pattern,
    utf8,
)
from orchestrator.config.sandbox import IMAGE_KEYS, NEEDS_IMAGES
from orchestrator.data.prompts import RowError
from orchestrator.data.rows import ABSENT, column_value
from orchestrator.records import Task

MAX_FILES_BYTES = 10 * 2**20
TEXT_COLUMNS = ("setup", "solution", "image", "verifier_image")


def _not_too_large(files: dict[str, str]) -> dict[str, str]:
    if sum(len(utf8(text)) for text in files.values()) > MAX_FILES_BYTES:
        raise ValueError(f"holds more than {MAX_FILES_BYTES // 2**20} MiB; use `setup` or an image")
    return files


Texts = Annotated[dict[InnerPath, str], Field(max_length=MAX_FILES), AfterValidator(_not_too_large)]


class ShellTask(ShellSettings):
    task_files: Texts = {}
    verifier_files: Texts = {}


SHELL_COLUMNS = tuple(ShellTask.model_fields)


@dataclass(frozen=True)
class ShellTaskReader:
    """Equal ones read alike, so that what `validate` found can be cached."""

    defaults: str
    """As JSON."""
    task_names: tuple[str, ...]
    verifier_names: tuple[str, ...]
    """Of the config's files."""
    has_images: bool

    @classmethod
    def of(cls, config: ShellConfig, backend: str) -> Self:
        return cls(
            config.model_dump_json(include=set(ShellSettings.model_fields)),
            tuple(Path(file).name for file in config.task_files),
            tuple(Path(file).name for file in config.verifier_files),
            backend in IMAGE_KEYS,
        )

    def __call__(self, task: Task) -> ShellTask:
        cells = {column: _cell(task, column) for column in SHELL_COLUMNS}
        given = {column: cell for column, cell in cells.items() if cell not in (ABSENT, None, "")}
        try:
            read = ShellTask.model_validate(json.loads(self.defaults) | given)
        except ValidationError as error:
            raise RowError(task, _describe_error(error.errors()[0])) from None
        if not read.verify:
            raise RowError(task, "nothing verifies the task; give the row or the config `verify`")
        for column in ("image", "verifier_image"):
            if column in given and not self.has_images:
                raise RowError(task, f"`{column}` {NEEDS_IMAGES}")
        if clash := _clash(_beside(self.task_names, read.task_files)):
            raise RowError(task, f"`task_files`: {clash}; rename one")
        named = [output for output in read.outputs if not is_pattern(output)]
        if clash := _clash([*_beside(self.verifier_names, read.verifier_files), *named]):
            raise RowError(task, f"`verifier_files` and `outputs`: {clash}; rename one")
        return read


def _cell(task: Task, column: str) -> Any:
    """CSV holds lists, tables and numbers as text, and Parquet gives a table all rows' keys."""
    value = column_value(task.row, column)
    if isinstance(value, str) and column not in TEXT_COLUMNS:
        with suppress(ValueError, RecursionError):
            decoded = json.loads(value)
            value = decoded if column != "verify" or isinstance(decoded, list) else value
    if isinstance(value, dict):
        return {path: text for path, text in value.items() if text is not None}
    return value


def _describe_error(fault: ErrorDetails) -> str:
    column, *inner = fault["loc"]
    item = inner[0] if inner and isinstance(inner[0], str) else fault["input"]
    place = f"`{column}`, {item!r:.60}" if inner else f"`{column}`"
    return f"{place}: {fault['msg'].removeprefix('Value error, ')}"


def _beside(shared: Iterable[str], own: dict[str, str]) -> list[str]:
    """A row's file replaces the config's of the same name."""
    return [*(name for name in shared if name not in own), *own]


def _clash(paths: Iterable[str]) -> str | None:
    files: set[PurePosixPath] = set()
    for path in map(PurePosixPath, paths):
        if path in files:
            return f"two files have the path {str(path)!r:.60}"
        files.add(path)
    folders = sorted(files.intersection(folder for path in files for folder in path.parents))
    return f"{str(folders[0])!r:.60} is both a file and a folder" if folders else None
