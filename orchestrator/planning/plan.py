from dataclasses import asdict, dataclass
from graphlib import TopologicalSorter
from typing import Any, Literal


@dataclass(frozen=True)
class Job:
    name: str
    kind: Literal["preflight", "evaluate", "rl"]
    description: str
    depends_on: tuple[str, ...] = ()
    weights: Literal["base", "trained"] = "base"
    """What it starts from: `model.base`, or the run's `model/`."""
    step: int = 0
    """How many training steps those weights have had."""


@dataclass(frozen=True)
class Plan:
    name: str
    jobs: tuple[Job, ...]
    training_rollouts: int = 0
    """Without those that dynamic sampling adds."""
    max_completion_tokens: int = 0
    optimizer_steps: int = 0
    notices: tuple[str, ...] = ()

    @property
    def trains(self) -> bool:
        return any(job.kind == "rl" for job in self.jobs)

    def in_order(self) -> list[Job]:
        by_name = {job.name: job for job in self.jobs}
        sorter = TopologicalSorter({job.name: job.depends_on for job in self.jobs})
        return [by_name[name] for name in sorter.static_order()]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        width = max(len(job.name) for job in self.jobs)
        lines = [f"Plan for {self.name}"]
        for number, job in enumerate(self.in_order(), start=1):
            after = f" (after {', '.join(job.depends_on)})" if job.depends_on else ""
            lines.append(f"  {number}. {job.name:{width}}  {job.description}{after}")
        lines.append(
            f"Training: {self.training_rollouts:,} rollouts, "
            f"at most {self.max_completion_tokens:,} sampled tokens, "
            f"{self.optimizer_steps:,} optimiser steps"
        )
        return "\n".join([*lines, *(f"warning: {notice}" for notice in self.notices)])
