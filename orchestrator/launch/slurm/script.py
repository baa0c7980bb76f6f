"""Divides a plan into SLURM batch jobs, works out what each requests, and writes its script."""

import math
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

import jinja2

import orchestrator
from orchestrator.bundled import TEMPLATES
from orchestrator.config.compute import (
    CPU_OPTIONS,
    MEMORY_OPTIONS,
    SbatchOption,
    SlurmConfig,
    slurm_time_seconds,
)
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.run import Config
from orchestrator.config.settings import Settings
from orchestrator.launch.slurm.downloads import uses_hub
from orchestrator.planning.placement import gpus_per_node, place_processes, samples_in_driver
from orchestrator.planning.plan import Job, Plan
from orchestrator.store.inputs import input_files, model_folders

DEFAULT_NOTICE_S = 300
CPUS_PER_GPU = 4
PROCESS_GIB = {"cpu": 1, "gpu": 6}
HEADROOM = 1.5

NEEDS_NO_QUOTES = re.compile(r"[\w@%+=:,./-]+", re.ASCII)


@dataclass(frozen=True)
class SlurmRequest:
    """Two requests are equal if they differ only in the estimates. They can then share a job or an
    array, which gets the larger estimates."""

    directives: tuple[SbatchOption, ...]
    setup: str | None
    starts_ray: bool
    cpus: int = field(compare=False)
    memory_mib: int = field(compare=False)
    gpu_type: str | None = None
    """The config's name for the GPUs, if `--gres` still lacks the cluster's."""

    def covering(self, other: "SlurmRequest") -> "SlurmRequest":
        cpus, memory = max(self.cpus, other.cpus), max(self.memory_mib, other.memory_mib)
        return replace(self, cpus=cpus, memory_mib=memory)

    @property
    def options(self) -> list[SbatchOption]:
        given = {each.name for each in self.directives}
        cpus = [SbatchOption("cpus-per-task", str(self.cpus))] * given.isdisjoint(CPU_OPTIONS)
        memory = [SbatchOption("mem", f"{self.memory_mib}M")] * given.isdisjoint(MEMORY_OPTIONS)
        return [*cpus, *memory, *self.directives]


@dataclass(frozen=True)
class BatchJobPlan:
    """The jobs of a plan that one batch job runs."""

    stage: str
    jobs: tuple[Job, ...]
    request: SlurmRequest

    def joined(self, later: "BatchJobPlan") -> "BatchJobPlan":
        main, other = (self, later) if self.stage else (later, self)
        return BatchJobPlan(
            main.stage, (*self.jobs, *later.jobs), main.request.covering(other.request)
        )


def plan_batch_jobs(config: Config, plan: Plan) -> list[BatchJobPlan]:
    """One batch job for each stage. The evaluations of the run's own sets join a neighbouring stage
    if it has the hardware for them."""
    settings, batch_jobs = {view.name: view.settings for view in config.views}, list[BatchJobPlan]()
    for stage, jobs in groupby(plan.in_order()[1:], lambda job: job.stage):
        batch_job = BatchJobPlan(stage, tuple(jobs), _request(config.stage_named(stage), plan))
        if batch_jobs and _may_join(batch_jobs[-1].stage, stage, settings):
            batch_job = batch_jobs.pop().joined(batch_job)
        batch_jobs.append(batch_job)
    return [p if p.stage and plan.stages else replace(p, stage=p.jobs[0].name) for p in batch_jobs]


def _may_join(earlier: str, later: str, settings: dict[str, Settings]) -> bool:
    if earlier and later:
        return earlier == later
    run, stage = settings[""].compute, settings[earlier or later].compute
    has_gpus = run.gpu_count in (None, stage.gpu_count) and run.gpu_type in (None, stage.gpu_type)
    return has_gpus and run.nodes == stage.nodes


def _request(stage: ResolvedStage, plan: Plan) -> SlurmRequest:
    config = stage.settings
    compute, slurm = config.compute, config.compute.slurm or SlurmConfig()
    gpus = gpus_per_node(config)
    limit_s = (slurm_time_seconds(slurm.time) if slurm.time else None) or math.inf
    notice_s = slurm.notice_s or math.ceil(min(DEFAULT_NOTICE_S, limit_s / 4))
    given = [SbatchOption.read(text) for text in slurm.directives]
    has_gres = any(each.name == "gres" for each in given)
    gres = ":".join(filter(None, ("gpu", slurm.gres_type, str(gpus))))
    own = {
        "nodes": str(compute.nodes),
        "ntasks-per-node": "1",
        "gres": gres if gpus and not has_gres else None,
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
        "signal": f"B:USR1@{notice_s}",
    }
    processes = _processes(stage, gpus)
    return SlurmRequest(
        (*(SbatchOption(name, value) for name, value in own.items() if value), *given),
        slurm.setup,
        starts_ray=config.topology.type == "multi_node",
        cpus=max(2, processes, CPUS_PER_GPU * gpus),
        memory_mib=1024 * _memory_gib(stage, plan, gpus, processes),
        gpu_type=compute.gpu_type if own["gres"] and not slurm.gres_type else None,
    )


def _processes(stage: ResolvedStage, gpus: int) -> int:
    """The number of processes on the fullest node, including the driver."""
    config = stage.settings
    if samples_in_driver(config) or config.topology.is_remote:
        return 1
    placement = place_processes(stage, gpus)
    slots = (*placement.replicas, *placement.trainers, *placement.reference)
    return 1 + max(
        sum(max(slot.processes, len(slot.gpus)) for slot in slots if slot.node == node)
        for node in range(config.compute.nodes)
    )


def _memory_gib(stage: ResolvedStage, plan: Plan, gpus: int, processes: int) -> int:
    config = stage.settings
    if gpus:
        model = max(job.host_bytes for job in plan.jobs if job.stage == stage.name)
    else:
        model = max((each.peak_bytes for each in plan.memory), default=0)
    helpers = 1 + config.topology.type.startswith("multi")  # the graders, and Ray
    runtime = (processes + helpers) * PROCESS_GIB["gpu" if gpus else "cpu"]
    return runtime + math.ceil(HEADROOM * model / 2**30)


def render_script(
    request: SlurmRequest,
    configs: Sequence[Config],
    folders: Sequence[Path],
    downloads: Iterable[Path],
    is_array: bool = False,
) -> str:
    """Task N of an array executes the run in `folders[N]`. Every value that came from the user is
    quoted."""
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    jinja.filters |= {"shell": quote_for_shell, "sbatch": quote_for_sbatch}
    inputs = [path for config in configs for path in _inputs(config)]
    return jinja.get_template("slurm.sh.j2").render(
        request=request,
        python=sys.executable,
        folders=folders,
        is_array=is_array,
        shared=dict.fromkeys([sys.executable, *orchestrator.__path__, *inputs, *downloads]),
        is_offline=any(map(uses_hub, configs)),
    )


def _inputs(config: Config) -> list[Path]:
    paths = [*input_files(config), *map(Path, (config.model.base, *model_folders(config)))]
    return [path for path in paths if path.is_absolute() and os.access(path, os.R_OK)]


def quote_for_shell(value: str | Path) -> str:
    """sbatch refuses a script that contains a carriage return, so unprintable text is
    hex-escaped."""
    text = str(value)
    if text.replace("\n", "").replace("\t", "").isprintable():
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"


def quote_for_sbatch(directive: SbatchOption) -> str:
    """sbatch parses its `#SBATCH` lines itself, and understands only quotes and backslashes."""
    if directive.value is None or NEEDS_NO_QUOTES.fullmatch(directive.value):
        return str(directive)
    escaped = re.sub(r"""(["'\\#])""", r"\\\1", directive.value)
    return f'--{directive.name}="{escaped}"'


def log_pattern(folder: Path, name: str) -> str:
    """The value for `--output`. `name` may contain SLURM's `%a`. A backslash anywhere in the path
    turns off all such patterns."""
    text = str(folder)
    literal = text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")
    return f"{literal}/{name}"


def log_file(folder: Path, name: str, task: int) -> Path:
    """The file to which `log_pattern` sends an array task's output."""
    return folder / (name if "\\" in str(folder) else name.replace("%a", str(task)))
