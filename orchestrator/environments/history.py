"""What earlier runs held out and trained on, as far as it binds this one."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.environments.base import RowsConfig
from orchestrator.environments.dataset import split_tasks
from orchestrator.environments.fingerprints import Fingerprints
from orchestrator.environments.protocol import Environment
from orchestrator.environments.split import NO_EARLIER, Earlier
from orchestrator.environments.split_record import BASE_MODEL, SplitRecord, file_name
from orchestrator.environments.task_list import RowStore, TaskList
from orchestrator.errors import InputError
from orchestrator.store.layout import RUN_FILE, SPLITS_FILE
from orchestrator.store.run_folder import RunFolder

WEIGHT_FOLDERS = {"model": 0, "stages": 1, "exports": 1, "checkpoints": 2}
"""In a run folder, with how far below each the weights lie."""


@dataclass(frozen=True)
class History:
    own: SplitRecord = field(default_factory=SplitRecord)
    """Of this run before it was resumed, with the base model's training under `BASE_MODEL`."""
    followed: SplitRecord = field(default_factory=SplitRecord)
    """Of the run whose split this one keeps: itself, or else the run that its config or its model
    came from."""
    doubt: str | None = None
    """Why it is not known what the base model was trained on, if a run made it."""

    @classmethod
    def of(
        cls, config_file: Path, model: str, run: RunFolder | None = None, reads_hub: bool = True
    ) -> "History":
        """Raises `InputError` if this run, or that of the config, has lost its record."""
        if run and (own := _record(run, reads_hub)):
            return cls(own, own)
        maker, stage = _maker_of(model)
        made = doubt = None
        try:
            made = maker and _record(RunFolder.open(maker), reads_hub, stage)
        except InputError as error:
            doubt = f"its overlap with the evaluation is not checked, since {error}"
        is_saved = config_file.name == "config.toml" and (config_file.parent / RUN_FILE).is_file()
        followed = _record(RunFolder.open(config_file.parent), reads_hub) if is_saved else None
        own = SplitRecord()
        if made:
            own.trained[BASE_MODEL] = Fingerprints(chain(*made.trained.values()))
            # Its ids are not taken over, so that two models' evaluations can be paired.
            followed = followed or replace(made, positions={})
        return cls(own, followed or SplitRecord(), doubt)

    def earlier(self, name: str) -> Earlier:
        return Earlier(self.followed.held_out.get(name), self._trained)

    @property
    def _trained(self) -> tuple[Fingerprints, ...]:
        return tuple(dict.fromkeys([*self.own.trained.values(), *self.followed.trained.values()]))

    def can_withhold(
        self, file: Fingerprints, indices: Collection[int], training_rows: int
    ) -> bool:
        """Whether leaving these rows out of training would keep them unseen, and leave others."""
        if not 0 < len(indices) < training_rows:
            return False
        rows = {row.row for row in file.at(indices)}
        return all(rows.isdisjoint(trained.column("row")) for trained in self._trained)

    def restore(self, environment: Environment, config: EnvironmentConfig) -> None:
        """Gives a newly built environment the split and the ids that it had before."""
        train, held_out = environment.train_tasks, environment.eval_tasks
        for store in {each.store for each in (train, held_out) if isinstance(each, TaskList)}:
            self._restore_ids(config.label, store)
        if not isinstance(config, RowsConfig) or config.eval:
            return
        if isinstance(train, TaskList) and (earlier := self.earlier(config.label)) != NO_EARLIER:
            sides = split_tasks(train.store, config, earlier)
            environment.train_tasks, environment.eval_tasks = sides

    def _restore_ids(self, environment: str, store: RowStore) -> None:
        if known := self.followed.positions.get(file_name(environment, store.split)):
            present = set(store.content_ids)
            ids = max(known, key=lambda ids: (ids == store.content_ids, len(present & set(ids))))
            store.old_positions = {number: position for position, number in enumerate(ids)}


def _record(folder: RunFolder, reads_hub: bool, last_stage: str = "") -> SplitRecord | None:
    """With only the stages that have taken a step, up to `last_stage`."""
    if not (folder.path / SPLITS_FILE).exists() and "preflight" not in folder.finished_jobs():
        return None
    if not (record := SplitRecord.load(folder)):
        from orchestrator.environments.positional_runs import work_out_record  # seldom needed

        record = work_out_record(folder, reads_hub)
    begun = [BASE_MODEL, *dict.fromkeys(line["stage"] for line in folder.results.metrics())]
    if last_stage and last_stage in begun:
        begun = begun[: begun.index(last_stage) + 1]
    return replace(record, trained={n: rows for n, rows in record.trained.items() if n in begun})


def _maker_of(model: str) -> tuple[Path | None, str]:
    """The run that holds these weights and, unless they are its last, the stage that made them."""
    parts = Path(model).parts if Path(model).is_absolute() else ()
    for name, depth in WEIGHT_FOLDERS.items():
        place = len(parts) - depth - 1
        if place > 0 and parts[place] == name and Path(*parts[:place], RUN_FILE).is_file():
            return Path(*parts[:place]), parts[place + 1] if depth else ""
    return None, ""
