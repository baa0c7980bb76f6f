"""Whether the run fits in memory, and if not, with which settings it would."""

from collections.abc import Iterator

from orchestrator.config.issues import Issue
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.planning.inputs import GIB, GPU_GIB, PlanInputs
from orchestrator.planning.memory import Workload, estimate_memory, suggest_settings
from orchestrator.wording import size

GPU_TYPE = "compute.gpu_type"


def fit_findings(
    stage: ResolvedStage, facts: PlanInputs, trains: bool, parallel_sizes: tuple[int, ...]
) -> Iterator[Issue]:
    """Only warnings, since the figure is an estimate."""
    config, work = stage.settings, Workload.of(stage, facts, trains)
    if work is None:
        return
    device = work.device
    if device.capacity is None:
        if device.is_gpu:
            fix = f'add its size to the name, as in "{device.name} 48GB"'
            reason = f"this GPU is not known; {fix}" if config.compute.gpu_type else "name a GPU"
            yield Issue(GPU_TYPE, f"skipped the check of memory: {reason}", "note")
        return
    worst = max(estimate_memory(work), key=lambda memory: memory.peak_bytes)
    if worst.fits:
        return
    options = [
        " ".join(f"--set {key}={str(value).lower()}" for key, value in each.items())
        for each in suggest_settings(work, parallel_sizes)
    ]
    fix = f"it would fit with {', or with '.join(options)}"
    if not options:
        larger = (name for name, gib in GPU_GIB.items() if gib * GIB >= worst.peak_bytes)
        more = "more GPUs" + next((f", a GPU such as {name}" for name in larger), "")
        needed = more if device.is_gpu else "more memory"
        fix = f"no setting makes up for that, so it takes {needed} or a smaller model"
    yield Issue(
        GPU_TYPE if config.compute.gpu_type and device.is_gpu else "model.base",
        f"{'the run' if worst.role == 'all' else worst.role} needs an estimated "
        f"{size(worst.peak_bytes)} of memory, which does not fit in the {size(device.capacity)} "
        f"of {device.name}; {fix}",
        "warning",
        related=("model", "rollout", "training", "topology", "compute"),
    )
