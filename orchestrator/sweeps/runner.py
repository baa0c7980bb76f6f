"""Runs a sweep from start to finish. Run again on the same folder, it does only what is left."""

import json
import logging
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator.cluster.ray.cluster import list_ray_nodes
from orchestrator.config.run import Config
from orchestrator.errors import InputError, describe_error
from orchestrator.launch.relocation import find_moved_inputs, overrides_for_moves
from orchestrator.launch.run import require_tools
from orchestrator.planning.plan import Plan
from orchestrator.planning.sweep_trials import Trial
from orchestrator.progress import LOG_INTERVAL_S
from orchestrator.reporting.comparison import ComparedRun
from orchestrator.reporting.summary import run_status, summarize
from orchestrator.reporting.sweeps import (
    can_rank,
    conclude_sweep,
    confirmation_score,
    ranked_settings,
)
from orchestrator.reporting.text import finding_line, verdict_lines
from orchestrator.store import files
from orchestrator.store.files import explaining_write_errors
from orchestrator.store.inputs import data_files
from orchestrator.store.permissions import restrict_folder
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.sweep_folder import SweepFolder
from orchestrator.sweeps.early_stopping import Curve, CurveReader, losing_step
from orchestrator.sweeps.pools import LocalPool, SlurmPool
from orchestrator.sweeps.preparation import PreparedSweep
from orchestrator.sweeps.search import Proposals
from orchestrator.sweeps.slots import TrialSlot
from orchestrator.sweeps.trial_folders import open_trial, record_inputs, require_unchanged
from orchestrator.validation.runner import plan_or_raise, validate_config
from orchestrator.wording import counted

log = logging.getLogger(__name__)


def run_sweep(prepared: PreparedSweep, run_dir: Path | None) -> tuple[SweepFolder, dict[str, Any]]:
    """Runs the trials that are not yet done, and returns the sweep's folder and its summary."""
    for config, _ in prepared.planned.values():
        require_tools(config)
    slots = [] if prepared.is_for_slurm else prepared.slots(list_ray_nodes)
    folder = SweepFolder.claim(prepared.sweep.name, run_dir)
    try:
        with explaining_write_errors(folder.path):
            if not folder.record()["trials"]:
                configs = (config for config, _ in prepared.planned.values())
                data = {file for config in configs for file in data_files(config)}
                sources = [*prepared.sweep.document.paths, *sorted(data)]
                restrict_folder(folder.path, sources, [folder.lock.file.name])
            runner = SweepRunner(prepared, folder, slots)
            log.info("sweep folder: %s", folder.path)
            try:
                runner.run()
            except (KeyboardInterrupt, InputError):
                if not folder.submitted_runs():
                    conclude_sweep(folder, "interrupted")
                log.info("to continue, run the same command with --run-dir %s", folder.path)
                raise
            return folder, conclude_sweep(folder, "finished")
    finally:
        folder.lock.release()


def _pool_for(
    prepared: PreparedSweep, folder: SweepFolder, slots: list[TrialSlot]
) -> LocalPool | SlurmPool:
    if prepared.is_for_slurm:
        return SlurmPool(prepared.sweep.name, folder, prepared.max_queued, prepared.is_adaptive)
    return LocalPool(slots)


class SweepRunner:
    """Starts trials as the pool has room, stops those that are losing, and records each one's
    end."""

    def __init__(
        self, prepared: PreparedSweep, folder: SweepFolder, slots: list[TrialSlot]
    ) -> None:
        self._prepared, self._folder = prepared, folder
        self._config, self._objective = prepared.sweep.config, prepared.objective
        self._pool = _pool_for(prepared, folder, slots)
        self._trials: dict[str, Trial] = {}
        self._queue = deque[Trial]()
        self._reader = CurveReader(self._objective)
        self._curves: dict[str, Curve] = {}
        self._errors: dict[str, str] = {}
        record = folder.record()
        self._stopped = {t["name"]: t["stopped_at"] for t in record["trials"] if t["stopped_at"]}
        self._inputs = dict(record["inputs"])
        self._proposals = Proposals(self._config.search, prepared.sweep.space, record["proposals"])
        self._add(self._proposals.trials() if self._config.search else prepared.known_trials())
        if dropped := [t["name"] for t in record["trials"] if t["name"] not in self._trials]:
            count = counted(len(dropped), "trial")
            log.warning("%s, such as %s, are no longer in the sweep, nor ranked", count, dropped[0])
        self._save()
        for report in (folder.summary, folder.page, folder.best):  # left by an earlier end
            report.unlink(missing_ok=True)
        folder.shared.mkdir(exist_ok=True)

    def run(self) -> None:
        with self._pool:
            self._run_trials()
            self._confirm()

    def _run_trials(self) -> None:
        last_report = time.monotonic()
        while self._queue or self._pool.is_busy or self._proposals.has_more:
            for name in self._pool.reap():
                self._report_end(name)
            if self._pool.free and not self._queue and self._proposals.has_more:
                self._add(self._proposals.next(self._scores()))
                self._save()
            elif self._pool.free and self._queue:
                self._start(self._queue.popleft())
            else:
                self._stop_losers()
                self._pool.pause()
            if time.monotonic() - last_report > LOG_INTERVAL_S:
                last_report = time.monotonic()
                for name, trial in self._pool.trials.items():
                    status = run_status(trial.folder)
                    job = status["job"] or status["slurm"] or "starting"
                    log.info(
                        "%s: %s, step %s/%s", name, job, status["step"], status["steps"] or "?"
                    )

    def _add(self, trials: Iterable[Trial]) -> None:
        """Queues the trials. A setting that is proposed again is not run again."""
        for trial in (each for each in trials if each.name not in self._trials):
            self._trials[trial.name] = trial
            try:
                config, _ = self._prepared.plan(trial)
            except InputError as error:
                self._reject(trial.name, error)
                continue
            require_unchanged(self._folder.trial(trial.name), config)
            record_inputs(config, self._inputs)
            self._queue.append(trial)

    def _start(self, trial: Trial) -> None:
        folder = self._folder.trial(trial.name)
        if self._pool.adopt(trial.name, folder):
            log.info("%s: already submitted", trial.name)
        elif folder.lock.owner():  # an earlier sweep's process is saving, or a user resumed it
            self._queue.append(trial)
            self._pool.pause()
        elif folder.exists() and (folder.status() == "succeeded" or trial.name in self._stopped):
            self._curves[trial.name] = self._reader.read(folder)
            log.info("%s: already done", trial.name)
        elif trial.control_of and (step := self._stopped.get(trial.control_of)):
            self._stopped[trial.name], self._curves[trial.name] = step, {}
            self._save()
            log.info("%s: skipped, since the real trial was stopped early", trial.name)
        else:
            config, plan = self._prepared.plan(trial)
            record_inputs(config, self._inputs)
            self._launch(trial.name, folder, config, plan)

    def _launch(self, name: str, folder: RunFolder, config: Config, plan: Plan) -> None:
        verb = "resumed" if folder.exists() else "started"
        sources = [self._prepared.sweep.path, *self._prepared.sweep.document.paths]
        try:
            with open_trial(folder, self._folder, sources, config, plan) as run:
                self._pool.start(name, run)
            log.info("%s: %s", name, verb)
        except InputError as error:
            self._reject(name, error)
            self._save()

    def _reject(self, name: str, error: InputError) -> None:
        self._errors[name] = describe_error(error)
        log.warning("%s cannot be run: %s", name, error)

    def _report_end(self, name: str) -> None:
        folder = self._folder.trial(name)
        self._curves[name] = self._reader.read(folder)
        status, objective = folder.status(), self._objective
        done = f"{len(self._curves) + len(self._errors)}/{self._prepared.count}"
        if status == "succeeded":
            run, summary, result = ComparedRun(name, folder, objective), summarize(folder), ""
            if run.scores_by_step:
                result = f", {objective.metric} {run.last.value:.4g}"
                if unscored := run.last.unscored:
                    result += f" with {counted(unscored, 'rollout')} unscored"
            log.info("%s: succeeded%s (%s)", name, result, done)
            for line in verdict_lines(summary):
                log.info("%s: %s", name, line)
            for finding in summary["findings"]:
                log.warning("%s: %s", name, finding_line(finding))
        elif name in self._stopped and self._trials[name].control_of:
            log.info("%s: stopped early, with the real trial (%s)", name, done)
        elif name in self._stopped:
            log.info("%s: stopped early, behind at step %d (%s)", name, self._stopped[name], done)
        else:
            cause = folder.run().get("error") or f"see {folder.console}"
            log.warning("%s: %s: %s (%s)", name, status, cause, done)

    def _stop_losers(self) -> None:
        if not (rule := self._config.early_stopping):
            return
        running = self._pool.trials
        curves = self._curves | {
            name: self._reader.poll(each.folder) for name, each in running.items()
        }
        curves = {name: own for name, own in curves.items() if not self._trials[name].control_of}
        for name, trial in running.items():
            setting, real = self._trials[name].setting, self._trials[name].control_of
            others = (c for other, c in curves.items() if self._trials[other].setting != setting)
            # A control is meant to be behind, and is of no use once its real trial has stopped.
            step = self._stopped.get(real) if real else losing_step(curves[name], others, rule)
            if step and not trial.is_stopping:
                status = run_status(trial.folder)
                if status["step"] != status["steps"]:  # at the last step, stopping saves nothing
                    self._stopped[name] = step
                    self._save()
                    trial.stop()

    def _scores(self) -> dict[str, float | None]:
        finished = {
            name: curve[max(curve)]
            for name, curve in self._curves.items()
            if curve and self._folder.trial(name).has_succeeded()
        }
        ended = (*self._curves, *self._errors)
        return {name: finished.get(name) for name in ended if not self._is_control(name)}

    def _is_control(self, name: str) -> bool:
        return name in self._trials and self._trials[name].control_of is not None

    def _confirm(self) -> None:
        """Evaluates the winner on tasks that were not used to pick it."""
        settings = ranked_settings(self._folder)
        used = max((len(run.tasks) for each in settings for run in each.runs), default=0)
        candidates = {each.setting for each in self._trials.values() if not each.control_of}
        was_picked = can_rank(settings) and len(candidates) > 1
        for run in settings[0].runs if was_picked else ():
            folder = self._folder.confirmation(run.name)
            if self._pool.adopt(f"confirming {run.name}", folder):
                continue
            while not self._pool.free or folder.lock.owner():
                self._pause()
            if confirmation_score(self._folder, run) is None and (
                planned := plan_confirmation(run, used)
            ):
                files.remove(folder.path)
                self._launch(f"confirming {run.name}", folder, *planned)
        while self._pool.is_busy:
            self._pause()

    def _pause(self) -> None:
        self._pool.pause()
        list(self._pool.reap())

    def _save(self) -> None:
        trials = [
            asdict(trial)
            | {"stopped_at": self._stopped.get(name), "refusal": self._errors.get(name)}
            for name, trial in self._trials.items()
        ]
        self._folder.update(
            name=self._prepared.sweep.name,
            status="running",
            objective=self._objective.model_dump(),
            trials=trials,
            proposals=self._proposals.settings,
            inputs=self._inputs,
        )


def plan_confirmation(run: ComparedRun, used: int) -> tuple[Config, Plan] | None:
    """Plans an evaluation on the objective's set after its first `used` tasks, if any are left."""
    if not run.objective.can_confirm:
        return None
    trial, label, config = run.folder, run.set_name, Config.model_validate(run.document)
    if label not in config.set_names or (run.has_trained and not trial.model.is_dir()):
        return None
    named = [each.name for each in config.evaluation.sets]
    removed = ["stages", "evaluation.gate", "tracking"]
    changes: dict[str, Any]
    if label in named:
        number = named.index(label)
        changes = {f"evaluation.sets.{number}.skip": config.evaluation.sets[number].skip + used}
    else:
        changes = {"evaluation.skip": config.evaluation.skip + used}
        removed.append("evaluation.sets")
    if run.has_trained:
        changes["model.base"] = str(trial.model)
        removed.append("model.revision")
    overrides = overrides_for_moves(run.document, find_moved_inputs(trial))
    overrides += [f"{key}=" for key in removed]
    overrides += [
        f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in changes.items()
    ]
    try:
        return plan_or_raise(validate_config(trial.config, overrides, "eval"))
    except InputError:
        return None
