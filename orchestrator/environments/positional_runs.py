"""Works out the record of a run from before splits were recorded.

Such a run split its rows by position, and named its tasks by position too."""

import os
import tomllib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from orchestrator.config.data import HubData
from orchestrator.config.environments.base import RowsConfig
from orchestrator.config.environments.prompted import DatasetConfig
from orchestrator.config.environments.shell import ShellConfig
from orchestrator.config.run import Config
from orchestrator.config.staged import Staged
from orchestrator.config.stages import SftStage
from orchestrator.environments.fingerprints import (
    ID_COLUMNS,
    Fingerprints,
    Identify,
    demonstration_fingerprint,
    prompt_fingerprint,
    row_fingerprint,
)
from orchestrator.environments.inheritance import as_dataset
from orchestrator.environments.prompts import Prompter
from orchestrator.environments.shell_rows import COLUMNS
from orchestrator.environments.split import Split, hold_out
from orchestrator.environments.split_record import SplitRecord, file_name, validation_name
from orchestrator.environments.task_list import RowStore, TaskList
from orchestrator.errors import InputError
from orchestrator.grading.gold import gold_columns
from orchestrator.store import files
from orchestrator.store.run_folder import RunFolder
from orchestrator.tables.reader import Table


def work_out_record(folder: RunFolder, reads_hub: bool) -> SplitRecord:
    """Raises `InputError` if rows that the run split are no longer to be had."""
    return _OldRun(folder, reads_hub).record()


class _OldRun:
    def __init__(self, folder: RunFolder, reads_hub: bool) -> None:
        self._folder, self._reads_hub, self._run = folder, reads_hub, folder.run()
        self._inputs = self._run.get("first_inputs", self._run)
        self._record = SplitRecord()
        self._stores: dict[str, RowStore | None] = {}

    def record(self) -> SplitRecord:
        snapshot, snapshots = self._inputs["config_snapshot"], self._folder.snapshots
        text = snapshots.get(snapshot).decode() if snapshots.has(snapshot) else None
        config = Config.model_validate(tomllib.loads(text or self._folder.saved_config()))
        for view in config.views:
            first = next(iter(view.config.environment), None)
            named = (as_dataset(each, first) for each in view.config.evaluation.sets)
            for environment in (*view.config.environment, *named):
                if isinstance(environment, RowsConfig):
                    self._environment(environment, view)
            if isinstance(view.stage, SftStage):
                self._demonstrations(view.stage, view.name)
        return self._record

    def _environment(self, config: RowsConfig, view: Staged[Config]) -> None:
        for side, source in (("train", config.train), ("eval", config.eval)):
            is_split = not config.eval
            if not (store := self._read(source, side, *_reading(config), is_needed=is_split)):
                continue
            known = self._record.positions.setdefault(file_name(config.label, side), [])
            known += [store.content_ids] * (store.content_ids not in known)
            split = Split(range(len(store)), ())
            if is_split:
                split = hold_out(_prompts(store, config), int(config.held_out or 0))
            self._add(
                store, split, config.label, view.name, side == "train" and view.stage.kind == "rl"
            )

    def _demonstrations(self, stage: SftStage, name: str) -> None:
        if store := self._read(stage.data, "sft", ["messages"], demonstration_fingerprint, True):
            prompts = store.fingerprints.column("prompt")
            count = stage.held_out(len(set(prompts)))
            split = hold_out(prompts, count) if count else Split(range(len(store)), ())
            self._add(store, split, validation_name(name), name, trains=True)

    def _add(self, store: RowStore, split: Split, name: str, stage: str, trains: bool) -> None:
        for row in TaskList(store, split.held_out).fingerprints() if split.held_out else ():
            self._record.held_out.setdefault(name, Fingerprints()).append(row)
        if trains:
            self._record.add_trained(stage, TaskList(store, split.train).fingerprints())

    def _read(
        self,
        source: str | HubData | None,
        side: str,
        columns: Sequence[str],
        identify: Identify,
        is_needed: bool,
    ) -> RowStore | None:
        if source is None or (isinstance(source, HubData) and not self._reads_hub):
            return None
        with self._as_it_was(source) as original:
            store = RowStore(Table(original, columns), side, identify) if original else None
        hub_hash = self._inputs.get("hub_hashes", {}).get(str(source))
        if store and hub_hash in (None, hub_hash and store.checksum()):
            return store
        if is_needed:
            raise InputError(
                f"{source} has changed or gone since the run in {self._folder.path}, which has no "
                "snapshot of it, so the rows that it held out are not known; put back the rows "
                "that it was trained with"
            )
        return None

    @contextmanager
    def _as_it_was(self, source: str | HubData) -> Iterator[Path | HubData | None]:
        if isinstance(source, HubData):
            yield source
            return
        checksum, folder = self._inputs["data_hashes"].get(source), self._folder
        if checksum and folder.snapshots.has(checksum):
            with TemporaryDirectory(prefix="rlrun-rows-") as scratch:
                link = Path(scratch, Path(source).name)  # the name tells the format
                link.symlink_to(folder.snapshots.path(checksum).absolute())
                yield link
            return
        moved = folder.path / os.path.relpath(source, self._run["folder"])
        present = [path for path, own in self._run["data_hashes"].items() if own == checksum]
        places = [Path(source), moved, *map(Path, present)]
        yield next((p for p in places if p.is_file() and files.sha256(p) == checksum), None)


def _reading(config: RowsConfig) -> tuple[list[str], Identify]:
    """The columns that the environment looks for, and how it tells its rows apart."""
    if isinstance(config, DatasetConfig):
        prompter = Prompter(config.prompt, config.system)
        columns = [*prompter.columns, *gold_columns(config.graders)]
        return columns, partial(prompt_fingerprint, prompter=prompter)
    if isinstance(config, ShellConfig):
        return [*Prompter(config.prompt, config.system).columns, *COLUMNS], row_fingerprint
    return [], row_fingerprint


def _prompts(store: RowStore, config: RowsConfig) -> Sequence[int]:
    """What made two rows the same then."""
    if isinstance(config, DatasetConfig):
        return store.fingerprints.column("prompt")
    rows = (task.row for task in TaskList.whole(store))
    cells = (sorted((k, repr(row[k])) for k in row if k not in ID_COLUMNS) for row in rows)
    return array("q", (hash(repr(each)) for each in cells))
