"""Sets a trial's peak memory beside the plan's estimate, and finds settings that would lower it."""

from dataclasses import replace
from typing import Any

from orchestrator.planning.memory.estimate import estimate_memory
from orchestrator.planning.memory.suggestions import suggest_settings
from orchestrator.planning.memory.workload import Workload
from orchestrator.probe.stage import StageProbe
from orchestrator.training.peak_memory import PeakMemory, peak_memory
from orchestrator.training.trainer import Trainer
from orchestrator.wording import size

NEARLY_FULL = 0.95
SAVINGS = (0.25, 0.1)
"""The shares of the plan's estimate that a suggestion tries to save, the larger first."""
GENERAL_ADVICE = "Use a smaller model, shorter sequences, or more memory."


async def measure_peak(stage: StageProbe, policy: Trainer) -> PeakMemory:
    """That of the fullest GPU. Ranks on CPUs share a machine with each other and the driver."""
    ranks = await policy.peak_memory()
    if policy.local_model is None and not policy.is_on_gpu:
        driver = peak_memory(stage.resources.device)
        return driver._replace(peak_bytes=sum(each.peak_bytes for each in (driver, *ranks)))
    return max(ranks, key=lambda each: each.peak_bytes / (each.capacity_bytes or 1))


def check_memory(stage: StageProbe, measured: PeakMemory) -> dict[str, int | None]:
    """Reports memory that is nearly full, and returns the figures."""
    (peak, capacity), work = measured, _workload(stage)
    planned = estimate_memory(work)[0].peak_bytes if work else None
    evidence = f"Memory peaked at {size(peak)}" + (f" of {size(capacity)}" if capacity else "")
    evidence += f", where the plan allows for {size(planned)}." if planned else "."
    if stage.has_own_hardware and capacity and peak > NEARLY_FULL * capacity:
        evidence += " A step with longer sequences may run out."
        advice, suggested = _remedy(work)
        stage.report("low_memory", "Memory is nearly full", evidence, advice, suggested=suggested)
    else:
        stage.lines.append(evidence)
    return {"peak_memory_bytes": peak, "planned_memory_bytes": planned, "memory_bytes": capacity}


def report_out_of_memory(stage: StageProbe, activity: str) -> None:
    if not stage.has_own_hardware:
        stage.not_probed.append("This machine has too little memory for a trial update.")
        return
    evidence = f"The trial update ran out of memory while {activity}."
    if work := _workload(stage):
        evidence += f" The plan allows for {size(estimate_memory(work)[0].peak_bytes)}."
    advice, suggested = _remedy(work)
    title = "Training runs out of memory"
    stage.report("out_of_memory", title, evidence, advice, stops=True, suggested=suggested)


def _workload(stage: StageProbe) -> Workload | None:
    """With what the plan has decided for the job, which the trial's trainers follow."""
    job, work = stage.job, Workload.of(stage.resources.resolved, stage.inputs, trains=True)
    if work is None or not stage.has_own_hardware:
        return None
    return replace(work, full_sharding=job.full_sharding, offload_optimizer=job.offloads_optimizer)


def _remedy(work: Workload | None) -> tuple[str, dict[str, Any]]:
    """The plan may have expected the job to fit, so this asks how it would fit a smaller device.
    Settings of the sampler are left out, since it was the trainer that needed the memory."""
    if work is None:
        return GENERAL_ADVICE, {}
    work = replace(work, sampling=(), samples_rollouts=False, has_paged_cache=False)
    planned = estimate_memory(work)[0].peak_bytes
    for saving in SAVINGS:
        room = min(int((1 - saving) * planned), work.device.capacity or planned)
        smaller = replace(work, device=work.device._replace(capacity=room))
        for settings, quantized in suggest_settings(smaller, ()):
            if not quantized:
                saved = (
                    f"By the plan's estimate, these settings save {size(planned - room)} or more"
                )
                return f"{saved}. Probe again with them.", dict(settings)
    return GENERAL_ADVICE, {}
