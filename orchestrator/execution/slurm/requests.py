"""Divides a plan into batch jobs, and works out what each asks SLURM for."""

import math
from dataclasses import dataclass, field, replace
from itertools import groupby

from orchestrator.config.directives import Directive, seconds_in
from orchestrator.config.gpu_type import GpuType
from orchestrator.config.placement import ComputeConfig, SlurmConfig
from orchestrator.config.rules.slurm import CPU_OPTIONS, MEMORY_OPTIONS
from orchestrator.config.run import Config
from orchestrator.planning.demand import gpus_per_node
from orchestrator.planning.plan import Job, Plan
from orchestrator.planning.seating import samples_in_driver, seating

USUAL_NOTICE_S = 300
CPUS_PER_GPU = 4
PROCESS_GIB = {"cpu": 1, "gpu": 6}
# In bytes for each parameter: a copy on its way to a GPU, and a checkpoint that is gathered.
LOADED, GATHERED = 2, 12
HEADROOM = 1.5


@dataclass(frozen=True)
class Request:
    """Equal ones can share a job or an array, with the larger estimates."""

    directives: tuple[Directive, ...]
    setup: str | None
    starts_ray: bool
    cpus: int = field(compare=False)
    memory_mib: int = field(compare=False)

    def covering(self, other: "Request") -> "Request":
        cpus, memory = max(self.cpus, other.cpus), max(self.memory_mib, other.memory_mib)
        return replace(self, cpus=cpus, memory_mib=memory)

    @property
    def options(self) -> list[Directive]:
        given = {each.name for each in self.directives}
        cpus = [Directive("cpus-per-task", str(self.cpus))] * given.isdisjoint(CPU_OPTIONS)
        memory = [Directive("mem", f"{self.memory_mib}M")] * given.isdisjoint(MEMORY_OPTIONS)
        return [*cpus, *memory, *self.directives]


@dataclass(frozen=True)
class Part:
    """The jobs of a plan that one batch job carries out."""

    stage: str
    jobs: tuple[Job, ...]
    request: Request

    def joined(self, later: "Part") -> "Part":
        main, other = (self, later) if self.stage else (later, self)
        return Part(main.stage, (*self.jobs, *later.jobs), main.request.covering(other.request))


def parts_of(config: Config, plan: Plan) -> list[Part]:
    """One for each stage. The run's own evaluations join a stage that has their hardware."""
    views, parts = {view.name: view.config for view in config.views}, list[Part]()
    for stage, jobs in groupby(plan.in_order()[1:], lambda job: job.stage):
        part = Part(stage, tuple(jobs), _request(views[stage], plan))
        if parts and _may_join(parts[-1].stage, stage, views):
            part = parts.pop().joined(part)
        parts.append(part)
    return [p if p.stage and plan.stages else replace(p, stage=p.jobs[0].name) for p in parts]


def _may_join(earlier: str, later: str, views: dict[str, Config]) -> bool:
    if earlier and later:
        return earlier == later
    run, stage = views[""].compute, views[earlier or later].compute
    has_gpus = run.gpu_count in (None, stage.gpu_count) and run.gpu_type in (None, stage.gpu_type)
    return has_gpus and run.nodes == stage.nodes


def _request(config: Config, plan: Plan) -> Request:
    compute, slurm = config.compute, config.compute.slurm or SlurmConfig()
    gpus = gpus_per_node(config)
    limit_s = (seconds_in(slurm.time) if slurm.time else None) or math.inf
    notice_s = slurm.notice_s or math.ceil(min(USUAL_NOTICE_S, limit_s / 4))
    given = [Directive.read(text) for text in slurm.directives]
    own = {
        "nodes": str(compute.nodes),
        "ntasks-per-node": "1",
        "gres": _gres(compute, gpus) if all(each.name != "gres" for each in given) else None,
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
        "signal": f"B:USR1@{notice_s}",
    }
    processes = _processes(config, gpus)
    return Request(
        (*(Directive(name, value) for name, value in own.items() if value), *given),
        slurm.setup,
        starts_ray=config.topology.type == "multi_node",
        cpus=max(2, processes, CPUS_PER_GPU * gpus),
        memory_mib=1024 * _memory_gib(config, plan, gpus, processes),
    )


def _gres(compute: ComputeConfig, gpus: int) -> str | None:
    words = GpuType.read(compute.gpu_type or "").words
    model = [word.lower() for word in words if not word.isalpha()][:1]
    return ":".join(["gpu", *model, str(gpus)]) if gpus else None


def _processes(config: Config, gpus: int) -> int:
    """On the fullest node, with the run's own."""
    if samples_in_driver(config) or config.topology.is_remote:
        return 1
    seats = seating(config, gpus)
    everyone = (*seats.replicas, *seats.trainers, *seats.reference)
    return 1 + max(
        sum(max(seat.processes, len(seat.gpus)) for seat in everyone if seat.node == node)
        for node in range(config.compute.nodes)
    )


def _memory_gib(config: Config, plan: Plan, gpus: int, processes: int) -> int:
    if gpus:
        gathered = GATHERED * (plan.trains and not config.model.lora)
        model = (plan.parameters or 0) * (LOADED * processes + gathered)
    else:
        model = max((each.peak_bytes for each in plan.memory), default=0)
    helpers = 1 + config.topology.type.startswith("multi")  # the graders, and Ray
    runtime = (processes + helpers) * PROCESS_GIB["gpu" if gpus else "cpu"]
    return runtime + math.ceil(HEADROOM * model / 2**30)
