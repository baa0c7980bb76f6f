"""Runs a probe in a temporary run folder: preflight, each stage's checks, and the verdict."""

import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from orchestrator.config.files import STANDARD_INPUT, ConfigFile
from orchestrator.config.graders import ADD_A_MEASURE
from orchestrator.errors import InputError, RunError
from orchestrator.launch.local import set_up_torch
from orchestrator.launch.run import explain_failure, new_run
from orchestrator.planning.inputs import PlanInputs
from orchestrator.planning.plan import Job
from orchestrator.plugins import frozen_plugins
from orchestrator.probe import placement
from orchestrator.probe.detectable_gain import check_held_out_pairs, check_sets
from orchestrator.probe.failures import report_failures, require_no_outage
from orchestrator.probe.figures import sample_figures
from orchestrator.probe.gaming import check_gaming
from orchestrator.probe.no_signal import lacks_signal, report_no_signal
from orchestrator.probe.sampling import collect, evaluation_samples, training_samples
from orchestrator.probe.signal import needs_signal
from orchestrator.probe.stage import ProbeFinding, Sample, StageProbe
from orchestrator.probe.target import Target
from orchestrator.probe.truncation import is_cut_short, report_truncation, sample_with_room
from orchestrator.progress import Progress
from orchestrator.runtime.hardware import gc_frozen, release_memory
from orchestrator.runtime.signals import run_async
from orchestrator.runtime.watchdog import supervised
from orchestrator.stages.base import TrainingStage
from orchestrator.stages.evaluate import open_runner
from orchestrator.stages.grader_models import grader_models
from orchestrator.stages.resources import RunResources
from orchestrator.validation.held_out import samples_tasks
from orchestrator.validation.image_rules import images_of_run
from orchestrator.validation.preflight import (
    check_disk,
    check_hub_access,
    check_rewards,
    run_preflight,
)
from orchestrator.validation.runner import plan_or_raise

log = logging.getLogger(__name__)

Check = Callable[[StageProbe], Awaitable[None]]


async def check_rollouts(stage: StageProbe) -> None:
    """Samples each environment. One that cannot be learned from stops the run only if no other one
    can, since the model would still learn from that."""
    for sample in stage.samples:
        await collect(stage, sample)
        require_no_outage(sample)
    sampled = [each for each in stage.samples if each.groups]
    # An evaluation never meets the training tasks, so those only show whether they could teach.
    used = [each for each in sampled if stage.job.produces or not each.is_training]
    plan = stage.resources.plan
    # Training is meant to change how long the replies of an evaluation are.
    limited = [each for each in used if each.is_training or not plan.trains]
    for sample in limited:
        await sample_with_room(stage, sample)
    training = [each for each in sampled if each.is_training]
    may_stop = (
        needs_signal(stage)
        and len(training) == len(stage.settings.environment)
        and all(lacks_signal(stage, each) or is_cut_short(stage, each) for each in training)
    )
    for sample in used:
        report_failures(stage, sample)
    for sample in limited:
        report_truncation(stage, sample, may_stop or not plan.stages)
    for sample in training:
        await report_no_signal(stage, sample, may_stop)
    stage.figures["environments"] = [sample_figures(stage, each) for each in sampled]


async def check_updates(stage: StageProbe) -> None:
    if stage.job.trains:  # an endpoint is probed without torch
        from orchestrator.probe.trial import check_trial

        await check_trial(stage)


WITH_SAMPLER: tuple[Check, ...] = (check_rollouts, check_gaming)
"""These run in order while the stage's runner is open, and also where no model can be loaded."""
AFTER_SAMPLER: tuple[Check, ...] = (check_updates,)
"""These load models of their own."""


def probe(
    source: Path | ConfigFile, overrides: Sequence[str], progress: Progress, scale: float = 1.0
) -> dict[str, Any]:
    """Returns the result as JSON data. Raises `InputError` for what a launch would refuse, and
    `RunError` if the probe cannot finish."""
    started, target = time.perf_counter(), Target.read(source, overrides)
    written = target.draft()
    moves = placement.local_overrides(written) if written else []
    warnings = []
    if moves:  # the config's own placement must be valid too
        as_written = target.validate("validate")
        as_written.config_or_raise()
        warnings = as_written.warnings
    validated = target.validate("probe", moves)
    config, plan = plan_or_raise(validated)
    assert written
    assert validated.draft
    is_lacking = placement.lacks_hardware(written)
    no_model = placement.why_model_cannot_run(config, plan) if is_lacking else None
    warnings = warnings if is_lacking else list(plan.notices)
    for warning in warnings:
        log.warning("%s", warning)

    path, paths = (
        source if isinstance(source, Path) else STANDARD_INPUT,
        validated.draft.document.paths,
    )
    with (
        TemporaryDirectory(prefix="rlrun-probe-", ignore_cleanup_errors=True) as scratch,
        supervised(config.compute, progress, scratch=[Path(scratch)]),
        frozen_plugins(),
        new_run(config, path, plan, Path(scratch, "run"), paths) as opened,
    ):
        if not config.topology.is_remote:
            set_up_torch(opened.folder)
        images = images_of_run(config, opened.folder)
        run = RunResources(config, plan, opened.folder, progress, images=images)
        probing = _Probing(
            run, validated.plan_inputs, scale, has_own_hardware=not moves, no_model=no_model
        )
        try:
            with gc_frozen():
                run_async(probing.run_all())
        except (InputError, RunError):
            raise
        except (Exception, SystemExit) as error:  # a user's code may raise SystemExit
            raise RunError(explain_failure(error, progress, Path(scratch))) from error

    not_probed = [*_left_out(target, bool(moves), is_lacking, no_model), *probing.not_probed]
    findings = [target.checked(each) for stage in probing.stages for each in stage.findings]
    findings = sorted(findings, key=lambda each: not each.stops)
    return {
        "verdict": "stop" if any(each.stops for each in findings) else "go",
        "findings": list(map(asdict, findings)),
        "suggested": _merged(findings),
        "stages": [_stage_result(each) for each in probing.stages if each.figures or each.lines],
        "evaluations": probing.evaluations,
        "not_probed": list(dict.fromkeys(not_probed)),
        "warnings": warnings,
        "sweep_trial": target.trial,
        "rollouts": progress.rollouts_in_all,
        "planned_rollouts": sum(
            filter(
                None, (plan.training_rollouts, plan.generated_rollouts, plan.evaluation_rollouts)
            )
        ),
        "seconds": time.perf_counter() - started,
    }


@dataclass
class _Probing:
    """Goes through the plan's jobs, with the base model in each."""

    run: RunResources
    inputs: PlanInputs
    scale: float
    has_own_hardware: bool
    no_model: str | None
    """Why the model cannot be loaded here."""
    stages: list[StageProbe] = field(default_factory=list)
    evaluations: list[dict[str, Any]] = field(default_factory=list)

    @property
    def not_probed(self) -> list[str]:
        return [sentence for stage in self.stages for sentence in stage.not_probed]

    async def run_all(self) -> None:
        run = self.run
        preflight, *jobs = run.plan.in_order()
        async with run:
            run.progress.begin_stage(preflight.name)
            async with grader_models(preflight, run.for_stage(preflight.stage)):
                # The run will have another disk, and the check of the hub creates repositories.
                # The probe has its own, fuller check of the rewards.
                without = check_disk, check_hub_access, check_rewards
                await run_preflight(preflight, run, without=without)
            for job in (job for job in jobs if job.produces):
                await self._probe(self._stage(job))
            for job in (job for job in jobs if job.kind == "evaluate" and not job.inputs):
                await self._probe(self._stage(job))
            if run.plan.trains:
                self._check_evaluations(jobs)

    def _stage(self, job: Job) -> StageProbe:
        resources, on_base = self.run.for_stage(job.stage), replace(job, weights=None)
        stage = StageProbe(on_base, resources, not job.weights, self.has_own_hardware)
        stage.inputs = self.inputs.for_stage(job.stage)
        stage.scale, spec = self.scale, resources.stage
        if job.trains and isinstance(spec, TrainingStage):
            is_known = not self.run.awaits(resources.resolved.needs)
            stage.steps = spec.schedule(resources).steps if is_known else job.steps or 0
        self.stages.append(stage)
        return stage

    def _choose_samples(self, stage: StageProbe) -> list[Sample]:
        job, resources = stage.job, stage.resources
        if job.trains and samples_tasks(job, resources):
            return training_samples(stage)
        seen = {each.environment for other in self.stages for each in other.samples}
        if samples_tasks(job, resources):
            own = training_samples(stage)
            return [e for e in own if stage.has_own_weights or e.environment not in seen]
        if job.kind != "evaluate":
            return []
        # An endpoint or a model that is only evaluated still shows what its tasks could teach.
        sets = evaluation_samples(stage)
        if not self.run.plan.stages:
            sets = [*(e for e in training_samples(stage) if e.name in job.sets), *sets]
        return [each for each in sets if each.environment not in seen]

    async def _probe(self, stage: StageProbe) -> None:
        job, resources = stage.job, stage.resources
        stage.samples = self._choose_samples(stage)
        if not (stage.samples or job.trains):
            return
        self.run.progress.begin_stage(job.name)
        log.info("probing %s", job.name)
        if not stage.has_own_weights and samples_tasks(job, resources) and stage.samples:
            stage.not_probed.append(
                f"`{job.name}` starts from weights that an earlier stage will train. The base "
                "model stood in, so its signal and pass rates were not judged."
            )
        if not self.no_model:
            await resources.check_device(job)
        async with grader_models(job, resources):
            loads = stage.samples and not self.no_model
            async with open_runner(job, resources) if loads else nullcontext() as stage.runner:
                await _run_checks(WITH_SAMPLER, stage)
            stage.runner = None
            release_memory()
            await _run_checks(() if self.no_model else AFTER_SAMPLER, stage)
        release_memory()

    def _check_evaluations(self, jobs: list[Job]) -> None:
        """A set can show a gain if it is evaluated both before and after some training."""
        weights: dict[str, set[str | None]] = {}
        for job in (job for job in jobs if job.kind == "evaluate"):
            for name in job.sets.values():
                weights.setdefault(name, set()).add(job.weights)
        due = {name for name, own in weights.items() if len(own) > 1}
        goals = len(due)
        for job in (job for job in jobs if job.kind == "evaluate"):
            if names := {label: name for label, name in job.sets.items() if name in due}:
                due -= set(names.values())
                self.evaluations += check_sets(self._stage(job), names, goals)
        last = self.run.plan.training_jobs[-1]
        if not goals:
            self.evaluations += check_held_out_pairs(stage := self._stage(last))
            if stage.resources.stage.samples_rollouts and not stage.resources.stage.figures:
                stage.report(
                    "no_measure",
                    "No measure of gain",
                    f"No evaluation has a reward that could show a gain from {last.name}.",
                    f"{ADD_A_MEASURE}.",
                )


async def _run_checks(checks: Iterable[Check], stage: StageProbe) -> None:
    for check in checks:
        await check(stage)


def _left_out(target: Target, is_moved: bool, is_lacking: bool, no_model: str | None) -> list[str]:
    sentences = []
    if no_model:
        sentences.append(
            f"No reply was sampled and no update was tried, since {no_model}. For those, run the "
            "probe on a machine with the config's GPUs."
        )
    elif is_lacking:
        sentences.append(
            "This machine lacks the config's nodes or GPUs, so the probe ran on one device with "
            "the built-in engine. The run's own engine, speed and memory were not probed."
        )
    elif is_moved:
        sentences.append("The probe ran on this machine, so the cluster was not probed.")
    if target.trial:
        sentences.append(
            f"Of the sweep's trials, only {target.trial} was probed. For another, add --set sweep= "
            "and its values."
        )
    return sentences


def _merged(findings: Iterable[ProbeFinding]) -> dict[str, Any]:
    """Environments share their limits, so the highest wins. Otherwise the first finding does."""
    merged: dict[str, Any] = {}
    for key, value in (item for each in findings for item in each.suggested.items()):
        known = merged.setdefault(key, value)
        if isinstance(known, int) and isinstance(value, int):
            merged[key] = max(known, value)
    return merged


def _stage_result(stage: StageProbe) -> dict[str, Any]:
    return {
        "name": stage.job.name,
        "kind": stage.job.kind,
        "has_own_weights": stage.has_own_weights,
        **stage.figures,
        "notes": stage.lines,
    }
