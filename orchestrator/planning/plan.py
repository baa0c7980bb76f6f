"""A plan: the jobs of a run, and its estimated cost. It is saved as `plan.json`."""

from dataclasses import asdict, dataclass, field
from graphlib import TopologicalSorter
from itertools import takewhile
from typing import Any

from orchestrator.config.figures import Curve, Figure
from orchestrator.config.section import Product
from orchestrator.planning.images import ImageEstimate
from orchestrator.planning.memory.estimate import MemoryEstimate


@dataclass(frozen=True)
class Job:
    name: str
    kind: str
    """`preflight`, `evaluate`, or the kind of the stage that it runs."""
    description: str
    placement: str
    depends_on: tuple[str, ...] = ()
    stage: str = ""
    """The stage whose settings it runs under. Empty means the run's own settings."""
    weights: str | None = None
    """The job whose weights it starts from. None means `model.base`."""
    sets: dict[str, str] = field(default_factory=dict)
    """The sets that it evaluates: each one's name in the config, and its name in the results."""
    steps: int | None = 0
    saves_adapter: bool = False
    offloads_optimizer: bool = False
    full_sharding: bool = True
    """`topology.full_sharding`, or what the plan has chosen for it."""
    host_bytes: int = 0
    """On GPUs, the memory that its weights take on the fullest node's host."""
    trains: bool = False
    produces: Product | None = None
    inputs: tuple[str, ...] = ()
    """The jobs whose outputs it reads as `stage:NAME`."""
    output: str = ""
    """The folder that it writes, relative to the run's."""


@dataclass(frozen=True)
class StageOutline:
    """What a report needs to know about a stage."""

    name: str
    kind: str
    sets: dict[str, str]
    produces: Product | None
    curves: tuple[Curve, ...] = ()
    figures: tuple[Figure, ...] = ()
    is_control: bool = False


@dataclass(frozen=True)
class DiskEstimate:
    model_bytes: int = 0
    """The weights of every training stage, and every export."""
    checkpoint_bytes: int = 0
    """At the peak, when a new checkpoint is written and the oldest is not yet removed."""
    rollout_bytes: int = 0
    """It assumes that every reply runs to its token limit."""

    @property
    def total_bytes(self) -> int:
        return self.model_bytes + self.checkpoint_bytes + self.rollout_bytes


@dataclass(frozen=True)
class Plan:
    """A figure is None if it depends on data or a model that could not be read."""

    name: str
    jobs: tuple[Job, ...]
    stages: tuple[StageOutline, ...] = ()
    training_rollouts: int | None = 0
    """Dynamic sampling may add more."""
    max_completion_tokens: int | None = 0
    optimizer_steps: int | None = 0
    generated_rollouts: int | None = 0
    """Those that stages sample to make rows."""
    max_generated_tokens: int | None = 0
    evaluations: int = 0
    evaluation_rollouts: int | None = 0
    max_evaluation_tokens: int | None = 0
    prompt_tokens: int = 0
    """The longest prompt that the estimates assume."""
    checkpoints: int | None = 0
    checkpoints_kept: int | None = 0
    parameters: int | None = None
    path: str | None = None
    """How the model is run: `tuned` or `general`."""
    disk: DiskEstimate | None = None
    memory: tuple[MemoryEstimate, ...] = ()
    notices: tuple[str, ...] = ()
    """The warnings from validation."""
    images: ImageEstimate | None = None
    """Of the stage whose images take the most tokens."""

    @property
    def trains(self) -> bool:
        return bool(self.training_jobs)

    @property
    def training_jobs(self) -> list[Job]:
        return [job for job in self.in_order() if job.trains]

    def job_named(self, name: str | None) -> Job | None:
        return next((job for job in self.jobs if job.name == name), None)

    def before(self, job: Job) -> list[str]:
        return [each.name for each in takewhile(lambda each: each != job, self.in_order())]

    def after(self, job: Job) -> list[Job]:
        jobs = self.in_order()
        return jobs[jobs.index(job) + 1 :]

    def in_order(self) -> list[Job]:
        by_name = {job.name: job for job in self.jobs}
        sorter = TopologicalSorter({job.name: job.depends_on for job in self.jobs})
        return [by_name[name] for name in sorter.static_order()]

    @property
    def sampler_share(self) -> float | None:
        return next((each.sampler_share for each in self.memory), None)

    def to_json(self) -> dict[str, Any]:
        peak = max((each.peak_bytes for each in self.memory), default=None)
        values = asdict(self) | {"peak_memory_bytes": peak}
        return {key: value for key, value in values.items() if value or key != "images"}
