"""What earlier runs held out and trained on, so that this run keeps their split and task ids."""

import os
import tomllib
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from orchestrator.config.environment import EnvironmentConfig, PromptedConfig, RowsConfig
from orchestrator.config.figures import validation_name
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.run import Config
from orchestrator.config.section import HubData
from orchestrator.data.fingerprints import (
    ID_COLUMNS,
    Fingerprinter,
    Fingerprints,
    prompt_fingerprint,
    row_fingerprint,
)
from orchestrator.data.overlap import OverlapIndex
from orchestrator.data.prompts import PromptBuilder
from orchestrator.data.readers import RowReader
from orchestrator.data.row_dataset import RowDataSettings, validation_size
from orchestrator.data.splits import (
    BASE_MODEL,
    NO_EARLIER_SPLIT,
    EarlierSplit,
    Split,
    SplitRecord,
    positions_key,
    split_by_position,
)
from orchestrator.data.tasks import RowStore, TaskList, split_tasks
from orchestrator.errors import InputError
from orchestrator.store import files
from orchestrator.store.layout import SPLITS_FILE, run_that_made, run_that_saved

if TYPE_CHECKING:
    from orchestrator.environments.base import Environment
    from orchestrator.store.run_folder import RunFolder


@dataclass(frozen=True)
class SplitHistory:
    own: SplitRecord = field(default_factory=SplitRecord)
    """This run's record from before a resume. The base model's training is under `BASE_MODEL`."""
    followed: SplitRecord = field(default_factory=SplitRecord)
    """The record of the run whose split this one keeps: itself, or else the run that its config
    or its model came from."""
    warning: str | None = None
    """Set if a run made the base model, but what it trained on cannot be read."""

    @classmethod
    def of(
        cls, config_file: Path, model: str, run: "RunFolder | None" = None, reads_hub: bool = True
    ) -> "SplitHistory":
        """Raises `InputError` if this run, or the one that saved the config, lost its record."""
        if run and (own := _load_record(run, reads_hub)):
            return cls(own, own)
        source_run, stage = run_that_made(model)
        saved_by = run_that_saved(config_file)
        if not (source_run or saved_by):
            return cls()
        from orchestrator.store.run_folder import RunFolder

        source_record = warning = None
        try:
            source_record = source_run and _load_record(
                RunFolder.open(source_run), reads_hub, stage
            )
        except InputError as error:
            warning = f"its overlap with the evaluation is not checked, since {error}"
        followed = _load_record(RunFolder.open(saved_by), reads_hub) if saved_by else None
        own = SplitRecord()
        if source_record:
            own.trained[BASE_MODEL] = Fingerprints(chain(*source_record.trained.values()))
            # Its task ids are not inherited, so that two models' evaluations can be paired.
            followed = followed or replace(source_record, positions={})
        return cls(own, followed or SplitRecord(), warning)

    def earlier(self, name: str) -> EarlierSplit:
        return EarlierSplit(self.followed.held_out.get(name), self._trained)

    @property
    def _trained(self) -> tuple[Fingerprints, ...]:
        return tuple(dict.fromkeys([*self.own.trained.values(), *self.followed.trained.values()]))

    def can_withhold(
        self, file: Fingerprints, indices: Collection[int], training_rows: int
    ) -> bool:
        """Whether these rows have never been trained on, and other training rows would remain."""
        if not 0 < len(indices) < training_rows:
            return False
        rows = {row.row for row in file.at(indices)}
        return all(rows.isdisjoint(trained.column("row")) for trained in self._trained)

    def rows_with_held_out_images(
        self, file: Fingerprints, indices: Sequence[int], held_out: Iterable[OverlapIndex]
    ) -> set[int]:
        """Those of a stage's rows that it leaves out, since an environment holds out their images.
        `held_out` is read only if the rows have images."""
        found: set[int] = set()
        for tasks in held_out if file.images else ():
            more = found | tasks.rows_with_own_images(file, indices)
            if self.can_withhold(file, more, len(indices)):
                found = more
        return found

    def restore(self, environment: "Environment", config: EnvironmentConfig) -> None:
        """Gives a newly built environment the split and the task ids that it had before."""
        train, held_out = environment.train_tasks, environment.eval_tasks
        for store in {each.store for each in (train, held_out) if isinstance(each, TaskList)}:
            self._restore_ids(config.label, store)
        if not isinstance(config, RowsConfig) or config.eval:
            return
        if (
            isinstance(train, TaskList)
            and (earlier := self.earlier(config.label)) != NO_EARLIER_SPLIT
        ):
            sides = split_tasks(train.store, config, earlier)
            environment.train_tasks, environment.eval_tasks = sides

    def _restore_ids(self, environment: str, store: RowStore) -> None:
        if known := self.followed.positions.get(positions_key(environment, store.split)):
            present = set(store.content_ids)
            ids = max(known, key=lambda ids: (ids == store.content_ids, len(present & set(ids))))
            store.old_positions = {number: position for position, number in enumerate(ids)}


def _load_record(folder: "RunFolder", reads_hub: bool, last_stage: str = "") -> SplitRecord | None:
    """A run's record, with only the stages that have taken a step, up to `last_stage`."""
    if not (folder.path / SPLITS_FILE).exists() and "preflight" not in folder.finished_jobs():
        return None
    if not (record := SplitRecord.load(folder)):
        record = _PositionalRun(folder, reads_hub).record()
    started = [BASE_MODEL, *dict.fromkeys(line["stage"] for line in folder.results.metrics())]
    if last_stage and last_stage in started:
        started = started[: started.index(last_stage) + 1]
    return replace(record, trained={n: rows for n, rows in record.trained.items() if n in started})


class _PositionalRun:
    """Reconstructs the record of a run from before splits were recorded.

    Such a run split its rows by position, and used positions as task ids."""

    def __init__(self, folder: "RunFolder", reads_hub: bool) -> None:
        self._folder, self._reads_hub, self._run = folder, reads_hub, folder.run()
        self._inputs = self._run.get("first_inputs", self._run)
        self._record = SplitRecord()

    def record(self) -> SplitRecord:
        """Raises `InputError` if the rows that the run split are no longer available."""
        from orchestrator.environments.evaluation_sets import environment_of_set

        snapshot, snapshots = self._inputs["config_snapshot"], self._folder.snapshots
        text = snapshots.get(snapshot).decode() if snapshots.has(snapshot) else None
        config = Config.model_validate(tomllib.loads(text or self._folder.saved_config()))
        for view in config.views:
            first = next(iter(view.settings.environment), None)
            named = (environment_of_set(each, first) for each in view.settings.evaluation.sets)
            for environment in (*view.settings.environment, *named):
                if isinstance(environment, RowsConfig):
                    self._environment(environment, view)
            if isinstance(view.spec, RowDataSettings):
                self._stage_rows(view.spec, view.name)
        return self._record

    def _environment(self, config: RowsConfig, view: ResolvedStage) -> None:
        columns, fingerprint = config.expected_columns(), row_fingerprint
        if isinstance(config, PromptedConfig):
            builder = PromptBuilder(config.prompt, config.system, config.continue_final_message)
            fingerprint = partial(prompt_fingerprint, prompt_builder=builder)
        for side, source in (("train", config.train), ("eval", config.eval)):
            is_split = not config.eval
            if not (store := self._read(source, side, columns, fingerprint, is_required=is_split)):
                continue
            known = self._record.positions.setdefault(positions_key(config.label, side), [])
            known += [store.content_ids] * (store.content_ids not in known)
            split = Split(range(len(store)), ())
            if is_split:
                split = split_by_position(
                    _positional_identities(store, config), int(config.held_out or 0)
                )
            self._add(
                store,
                split,
                config.label,
                view.name,
                side == "train" and view.spec.samples_rollouts,
            )

    def _stage_rows(self, stage: RowDataSettings, name: str) -> None:
        kind = stage.row_kind
        if store := self._read(stage.data, kind.name, ["messages"], kind.fingerprint, True):
            prompts = store.fingerprints.column("prompt")
            count = validation_size(stage, len(set(prompts)))
            split = split_by_position(prompts, count) if count else Split(range(len(store)), ())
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
        fingerprint: Fingerprinter,
        is_required: bool,
    ) -> RowStore | None:
        if source is None or (isinstance(source, HubData) and not self._reads_hub):
            return None
        with self._original(source) as original:
            store = RowStore(RowReader(original, columns), side, fingerprint) if original else None
        hub_hash = self._inputs.get("hub_hashes", {}).get(str(source))
        if store and hub_hash in (None, hub_hash and store.checksum()):
            return store
        if is_required:
            raise InputError(
                f"{source} has changed or gone since the run in {self._folder.path}, which has no "
                "snapshot of it, so the rows that it held out are not known; put back the rows "
                "that it was trained with"
            )
        return None

    @contextmanager
    def _original(self, source: str | HubData) -> Iterator[Path | HubData | None]:
        """Yields the data as the run read it: its snapshot, or a file with the same checksum."""
        if isinstance(source, HubData):
            yield source
            return
        checksum, folder = self._inputs["data_hashes"].get(source), self._folder
        if checksum and folder.snapshots.has(checksum):
            with TemporaryDirectory(prefix="rlrun-rows-") as scratch:
                link = Path(scratch, Path(source).name)  # the suffix decides the format
                link.symlink_to(folder.snapshots.path(checksum).absolute())
                yield link
            return
        moved = folder.path / os.path.relpath(source, self._run["folder"])
        present = [path for path, own in self._run["data_hashes"].items() if own == checksum]
        places = [Path(source), moved, *map(Path, present)]
        yield next((p for p in places if p.is_file() and files.sha256(p) == checksum), None)


def _positional_identities(store: RowStore, config: RowsConfig) -> Sequence[int]:
    """A number for each row, equal for the rows that such a run kept on the same side."""
    if isinstance(config, PromptedConfig):
        return store.fingerprints.column("prompt")
    rows = (task.row for task in TaskList.whole(store))
    cells = (sorted((k, repr(row[k])) for k in row if k not in ID_COLUMNS) for row in rows)
    return array("q", (hash(repr(each)) for each in cells))
