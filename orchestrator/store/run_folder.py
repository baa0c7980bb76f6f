"""A run folder: its files and checkpoints, its lock, and the status of its run."""

import hashlib
import json
import logging
import os
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Self

from orchestrator.config.keys import leaves
from orchestrator.errors import InputError
from orchestrator.slurm_client import QUEUE_CACHE_S, JobState, query_job_state, submitted_jobs
from orchestrator.store import files
from orchestrator.store.layout import (
    FORMAT,
    IMAGES_FOLDER,
    LOCK_FILE,
    RUN_CONTENTS,
    RUN_FILE,
    RUN_SUBFOLDERS,
    RUNS,
    new_folder,
    require_known_format,
    step_name,
    steps_in,
)
from orchestrator.store.lock import FileLock
from orchestrator.store.permissions import restricted_copy
from orchestrator.store.results import ResultFiles
from orchestrator.store.snapshots import Snapshots
from orchestrator.store.source_files import joint_hash

log = logging.getLogger(__name__)

CHECKPOINT_INDEX = "index.json"
CHECKPOINT_STATE = "state.json"

RunStatus = Literal["queued", "running", "succeeded", "failed", "interrupted", "killed"]
UNFINISHED = ("running", "interrupted")
REQUIRED_KEYS = ("name", "status", "config_snapshot", "finished_jobs", "resumes")


class TrainProgress(NamedTuple):
    """All that the next step depends on besides the weights and the optimizer. The learning rate
    and every random number follow from the step."""

    step: int = 0
    tasks_drawn: int = 0
    state: Mapping[str, Any] = MappingProxyType({})
    """The JSON data that the method keeps, by name."""


class CheckpointFolder:
    """The checkpoints of one stage. Each is written atomically, with checksums that show damage."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / step_name(step)

    def steps(self) -> list[int]:
        return list(steps_in(self.folder))

    @contextmanager
    def new(self, position: TrainProgress, seed: int) -> Iterator[Path]:
        """Yields an empty folder, which becomes the checkpoint when the block ends."""
        with files.atomically(self.path(position.step)) as draft:
            yield draft
            if position.state:
                files.write_text(draft / CHECKPOINT_STATE, json.dumps(position.state))
            index = {
                "format": FORMAT,
                "stage": self.folder.name,
                "step": position.step,
                "tasks_drawn": position.tasks_drawn,
                "seed": seed,
                "weights": sorted(file.name for file in draft.glob("*.safetensors")),
                "files": files.checksums(draft),
            }
            files.write_json(draft / CHECKPOINT_INDEX, index | {"checksum": _checksum(index)})

    def newest_intact(self) -> TrainProgress:
        """The progress at the newest checkpoint that matches its checksums, or step 0 if none
        does."""
        for step in reversed(self.steps()):
            if not (damage := self.find_damage(step)) and (index := self._index(step)):
                file = self.path(step) / CHECKPOINT_STATE
                state = json.loads(file.read_bytes()) if file.name in index["files"] else {}
                return TrainProgress(index["step"], index["tasks_drawn"], state)
            log.warning("%s is damaged (%s), so it is passed over", self.path(step), damage)
        return TrainProgress()

    def find_damage(self, step: int) -> str | None:
        if not (index := self._index(step)):
            return f"{CHECKPOINT_INDEX} is lost"
        return files.find_damage(self.path(step), index["files"])

    def prune(self, keep: int, best: Collection[int]) -> None:
        """Removes all but the newest `keep` checkpoints and those at the steps `best`."""
        for step in self.steps()[:-keep]:
            if step not in best:
                files.remove(self.path(step))

    def _index(self, step: int) -> dict[str, Any] | None:
        try:
            index = dict(json.loads((self.path(step) / CHECKPOINT_INDEX).read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            return None
        if index.pop("checksum", None) != _checksum(index):
            return None
        require_known_format(index["format"], self.path(step))
        return index if index["step"] == step else None


def _checksum(index: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.plan = path / "plan.json"
        self.summary = path / "summary.json"
        self.report = path / "report.md"
        self.page = path / "report.html"
        self.model = path / "model"
        self.stages = path / "stages"
        self.exports = path / "exports"
        self.inputs = path / "inputs"
        self.superseded = path / "superseded"
        self.published = path / "published"
        self.tensorboard = path / "tensorboard"
        self.wandb = path / "wandb"
        self.logs = path / "logs"
        self.log = self.logs / "run.log"
        self.console = self.logs / "console.log"
        self.refusal = self.logs / "refusal.txt"
        self.before_resume = path / ".before-resume.json"
        self.batch_jobs = self.logs / "slurm"
        self.stop_request = self.batch_jobs / "stop"
        self.lock = FileLock(path / LOCK_FILE)
        self.results = ResultFiles(path)
        self.snapshots = Snapshots(path / "snapshots")
        self.checked_jobs: set[str] = set()
        """The jobs whose files have matched their checksums since the folder was opened."""
        self._was_made_here = False
        self._run = path / RUN_FILE

    @classmethod
    def claim(cls, name: str, path: Path | None = None) -> Self:
        """Locks `path`, or a new folder under `runs/`, and refuses to overwrite other files. From
        the first `save_config` on, the folder holds a run that can be resumed."""
        try:
            folder = cls((path or new_folder(name)).absolute())
            folder._was_made_here = path is None or not path.exists()
            folder._require_free()
            folder.path.mkdir(parents=True, exist_ok=True)
            folder.lock.acquire()
        except OSError as error:
            raise InputError(
                f"cannot make the run folder {path or RUNS}: {error.strerror}"
            ) from None
        try:
            folder._require_free()  # another launch may have come and gone meanwhile
        except InputError:
            folder.lock.release()
            raise
        return folder

    @classmethod
    def open(cls, path: Path) -> Self:
        """Opens an existing run. A bare name is also looked for under `runs/`."""
        is_name = not os.path.exists(path) and os.path.exists(RUNS / path)  # noqa: PTH110
        folder = cls((RUNS / path if is_name else path).absolute())
        try:
            require_known_format(folder.run().get("format"), folder.path)
        except (FileNotFoundError, NotADirectoryError):
            reason = f"it has no {RUN_FILE}" if folder.path.exists() else "there is no such folder"
            if (folder.path / "trials").is_dir():
                reason = "it is a sweep's; name one of its trials/, or use `rlrun sweep --run-dir`"
            raise InputError(f"{path} is not a run folder: {reason}") from None
        except OSError as error:
            raise InputError(f"cannot read {folder._run}: {error.strerror}") from None
        except (ValueError, TypeError, RecursionError):
            raise InputError(f"{folder._run} is damaged: it is not a JSON object") from None
        if missing := [key for key in REQUIRED_KEYS if key not in folder.run()]:
            raise InputError(f"{folder._run} is damaged: it has no `{missing[0]}`")
        return folder

    def _require_free(self) -> None:
        if self._run.exists():
            raise InputError(
                f"{self.path} already holds a run; choose another --run-dir, or continue it with "
                "`rlrun resume`"
            )
        if (self.path / "sweep.json").exists():
            raise InputError(f"{self.path} holds a sweep; choose another --run-dir")
        # What a launch writes before it has begun, and leaves if it is killed then.
        own = (LOCK_FILE, "snapshots", "inputs") if self.lock.file.exists() else ()
        if taken := [
            name for name in RUN_CONTENTS if name not in own and (self.path / name).exists()
        ]:
            raise InputError(
                f"a run would overwrite {self.path / taken[0]}; choose another --run-dir"
            )

    def discard(self) -> None:
        """Undoes `claim`."""
        for name in RUN_CONTENTS:
            files.remove(self.path / name)
        self.results.images.discard()
        if self._was_made_here:
            with suppress(OSError):  # something else has been put in it
                self.path.rmdir()

    def own_names(self) -> tuple[str, ...]:
        """The names in the folder that hold nothing but the run's own files."""
        return (*RUN_CONTENTS, *[IMAGES_FOLDER] * self.results.images.holds_only_images())

    def recover_from_kill(self) -> None:
        """Clears away or completes the writes that a killed run left unfinished."""
        self.remove_drafts()
        self.results.drop_torn_lines()
        self.complete_config()

    def remove_drafts(self) -> None:
        drafts = [
            draft for name in RUN_SUBFOLDERS for draft in (self.path / name).rglob(files.DRAFTS)
        ]
        for name in RUN_CONTENTS:
            drafts += self.path.glob(f".{name}{files.DRAFTS[1:]}")
        for draft in (*drafts, self.published):
            with suppress(FileNotFoundError):  # the killed run's reaper is removing it too
                files.remove(draft)
        self.results.images.remove_drafts()

    def complete_config(self) -> None:
        """Writes `config.toml` if a kill interrupted `save_config`, or if it is missing."""
        if self.run()["config_is_pending"] or not self.config.exists():
            self._write_config()

    def exists(self) -> bool:
        return self._run.exists()

    def run(self) -> dict[str, Any]:
        """The content of `run.json`."""
        return dict(json.loads(self._run.read_bytes()))

    def update_run(self, **fields: Any) -> None:
        files.write_status(self._run, self.run() | fields)

    def status(self) -> RunStatus:
        """The recorded status, corrected by the lock and by SLURM's queue. A run that is recorded
        as running but has no owner was killed."""
        was_held = self.lock.owner() is not None
        may_be_queued = self.run()["status"] in UNFINISHED and not self.lock.descriptor
        job_state = self.job_state() if may_be_queued else None
        status: RunStatus = self.run()["status"]  # read after the queue, which lags
        if job_state and job_state.status != "unknown":
            return job_state.status if job_state.is_live or status == "running" else status
        is_alive = job_state or was_held or self.lock.owner()
        return status if status != "running" or is_alive else "killed"

    def job_state(self, max_age_s: float = QUEUE_CACHE_S) -> JobState | None:
        """The state of the run's SLURM jobs, or None if it has none whose end is still to be
        recorded."""
        jobs = submitted_jobs(self.run(), self.path)
        return query_job_state(jobs, self.path, max_age_s) if jobs else None

    def has_live_jobs(self) -> bool:
        job_state = self.job_state() if self.run()["status"] in UNFINISHED else None
        return job_state is not None and job_state.is_live

    def require_no_jobs(self, force: bool = False) -> None:
        """Raises `InputError` if SLURM still has jobs of this run. A queued job holds no lock, and
        the lock of a running one may not reach this machine."""
        job_state = self.job_state(0) if self.run()["status"] in UNFINISHED else None
        if job_state and job_state.status == "unknown" and not force:
            raise InputError(
                f"{job_state.description}\nIf you know that it has ended, pass --force"
            )
        if job_state and job_state.status in ("queued", "running"):
            raise InputError(
                f"{self.path} is in use: {job_state.description}; wait for it, or end it with "
                "`rlrun stop`"
            )

    def has_succeeded(self) -> bool:
        return self.exists() and self.run()["status"] == "succeeded"

    def finish(self, status: RunStatus, error: str | None = None) -> None:
        self.update_run(status=status, error=error, finished_at=utc_now())

    def remove_reports(self) -> None:
        for file in (self.report, self.page, self.summary):
            files.remove(file)

    def saved_config(self) -> str:
        """The config that the run last used, even if `config.toml` has been edited since."""
        snapshot = self.run()["config_snapshot"]
        if self.config.is_file() and files.sha256(self.config) == snapshot:
            return self.config.read_bytes().decode()  # `snapshots/` may have been left behind
        return self.snapshots.get(snapshot).decode()

    def settings(self) -> dict[str, Any]:
        return tomllib.loads(self.saved_config())

    def planned(self) -> dict[str, Any]:
        """The content of `plan.json`. A run that was killed at its very start has no jobs yet."""
        try:
            plan = dict(json.loads(self.plan.read_bytes()))
        except FileNotFoundError:
            return {"jobs": [], "stages": []}
        except (ValueError, TypeError):
            raise InputError(f"{self.plan} is damaged; `rlrun resume` rewrites it") from None
        _add_missing_outputs(plan.get("jobs", ()))
        return plan

    def plugin_files(self) -> dict[str, list[str]]:
        """For the file or module of each plug-in, its own file and then its helpers."""
        run = self.run()
        if "plugin_files" in run:
            return dict(run["plugin_files"])
        # An older run does not say whose helper a file is.
        values = {str(value) for _, value in leaves(self.settings())}
        named = {value.rpartition(":")[0] for value in values}
        code = [file for file in run["data_hashes"] if file.endswith(".py")]
        helpers = [Path(file) for file in code if file not in named and file not in values]
        return {
            file: [file, *(str(each) for each in helpers if Path(file).parent in each.parents)]
            for file in code
            if file in named
        }

    def input_hashes(self) -> dict[str, str]:
        """The hash of each file or module that the config names. A plug-in's covers its helpers."""
        run = self.run()
        hashes: dict[str, str] = run["data_hashes"] | run.get("model_hashes", {})
        if "plugin_hashes" in run:
            return hashes | dict(run["plugin_hashes"])
        plugins = self.plugin_files().items()
        return hashes | {each: joint_hash({f: hashes[f] for f in own}) for each, own in plugins}

    def save_config(self, text: str, sources: Sequence[Path] = (), /, **fields: Any) -> None:
        """Saves the config and `fields` of `run.json` together, so that no kill can make them
        disagree. The config is no more readable than its `sources`, or than it was before."""
        run: dict[str, Any] = self.run() if self._run.exists() else {"format": FORMAT}
        parent, sources = run.get("config_snapshot"), [*sources, self.config]
        snapshot = self.snapshots.put(text.encode(), self.config.name, parent, sources)
        own = {"config_snapshot": snapshot, "config_is_pending": True}
        files.write_json(self._run, run | fields | own)
        self._write_config()

    def _write_config(self) -> None:
        snapshot = self.snapshots.path(self.run()["config_snapshot"])
        with restricted_copy(self.config, [snapshot, self.config]) as draft:
            draft.write_bytes(self.saved_config().encode())
        self.update_run(config_is_pending=False)

    def finished_jobs(self) -> dict[str, dict[str, Any]]:
        return dict(self.run()["finished_jobs"])

    def finish_job(self, name: str, **record: Any) -> None:
        self.update_run(finished_jobs=self.finished_jobs() | {name: record})

    def forget_jobs(self, names: Iterable[str]) -> None:
        jobs, forgotten = self.finished_jobs(), set(names)
        if forgotten & jobs.keys():
            self.update_run(finished_jobs={k: v for k, v in jobs.items() if k not in forgotten})

    def written_exports(self) -> dict[str, dict[str, Any]]:
        """For each export, the `files` that it wrote, and the repository it was `pushed_to`."""
        exports: dict[str, dict[str, Any]] = self.run().get("exports", {})
        return exports

    def record_export(self, name: str, record: dict[str, Any]) -> None:
        self.update_run(exports=self.written_exports() | {name: record})

    def checkpoints(self, stage: str) -> CheckpointFolder:
        return CheckpointFolder(self.path / "checkpoints" / stage)


def _add_missing_outputs(jobs: Sequence[dict[str, Any]]) -> None:
    """An older plan does not say which folder a job writes. It has only these kinds of stage."""
    trained = [job for job in jobs if job.get("kind") in ("sft", "rl")]
    for job in (job for job in jobs if "output" not in job):
        if job in trained:
            job["output"] = "model" if job is trained[-1] else f"stages/{job['name']}"
        else:
            job["output"] = f"exports/{job['name']}" if job.get("kind") == "export" else ""


def utc_now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
