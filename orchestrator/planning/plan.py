from dataclasses import asdict, dataclass
from graphlib import TopologicalSorter
from typing import Any, Literal

from orchestrator.planning.memory import Memory


@dataclass(frozen=True)
class Job:
    name: str
    kind: Literal["preflight", "evaluate", "rl", "sft"]
    description: str
    placement: str
    depends_on: tuple[str, ...] = ()
    weights: Literal["base", "trained"] = "base"
    """What it starts from: `model.base`, or the run's `model/`."""
    step: int = 0
    """How many training steps those weights have had."""


@dataclass(frozen=True)
class Disk:
    model_bytes: int
    checkpoint_bytes: int
    """While a new checkpoint is written, the oldest is still there."""
    rollout_bytes: int
    """If every reply runs to its limit."""

    @property
    def total_bytes(self) -> int:
        return self.model_bytes + self.checkpoint_bytes + self.rollout_bytes


@dataclass(frozen=True)
class Plan:
    """A figure is None where it depends on data or a model that is not at hand."""

    name: str
    jobs: tuple[Job, ...]
    training_rollouts: int = 0
    """Without those that dynamic sampling adds."""
    max_completion_tokens: int = 0
    optimizer_steps: int | None = 0
    evaluations: int = 0
    evaluation_rollouts: int | None = 0
    max_evaluation_tokens: int | None = 0
    prompt_tokens: int = 0
    """The longest prompt that the estimates assume."""
    checkpoints: int | None = 0
    checkpoints_kept: int | None = 0
    parameters: int | None = None
    disk: Disk | None = None
    memory: tuple[Memory, ...] = ()
    notices: tuple[str, ...] = ()

    @property
    def trains(self) -> bool:
        return any(job.kind in ("rl", "sft") for job in self.jobs)

    def in_order(self) -> list[Job]:
        by_name = {job.name: job for job in self.jobs}
        sorter = TopologicalSorter({job.name: job.depends_on for job in self.jobs})
        return [by_name[name] for name in sorter.static_order()]

    def to_json(self) -> dict[str, Any]:
        peak = max((each.peak_bytes for each in self.memory), default=None)
        return asdict(self) | {"peak_memory_bytes": peak}
