"""What the probe has sampled and found for one job of the plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.settings import Settings
from orchestrator.environments.base import Environment
from orchestrator.planning.inputs import PlanInputs
from orchestrator.planning.plan import Job
from orchestrator.records import Group, Rollout, Task
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.runner import RolloutRunner
from orchestrator.stages.resources import Resources


@dataclass(frozen=True)
class ProbeFinding:
    """A finding as the report has them, with what it means for the verdict."""

    kind: str
    stage: str | None
    """None for an evaluation under the run's own settings."""
    environment: str | None
    title: str
    evidence: str
    advice: str
    stops: bool
    suggested: dict[str, Any]
    """Values for `--set`, by the keys that the config's file has."""


@dataclass
class Sample:
    """Groups of rollouts from one environment, or from one evaluation set."""

    environment: Environment
    config: EnvironmentConfig | None
    """None for a set that `[[evaluation.sets]]` names."""
    limits: EpisodeLimits
    group_size: int
    table: str = "rollout"
    """The key of the table that its limits come from."""
    tasks: list[Task] = field(default_factory=list)
    """Each group's task. Without a model, the tasks that would have been sampled."""
    groups: list[Group] = field(default_factory=list)
    """Their rewards lack the overlong penalty, since to avoid that solves no task."""
    seconds: float = 0.0
    """The time that it took to sample and grade the groups."""
    with_room: "Sample | None" = None
    """Some of the tasks whose replies were cut off, sampled again with a higher limit."""

    @property
    def name(self) -> str:
        return self.environment.name

    @property
    def is_training(self) -> bool:
        return self.table == "rollout"

    @property
    def rollouts(self) -> list[Rollout]:
        return [rollout for group in self.groups for rollout in group.rollouts]


@dataclass
class StageProbe:
    """What each of the probe's checks is given, and adds its results to."""

    job: Job
    """It starts from the base model, whatever the plan says."""
    resources: Resources
    has_own_weights: bool
    """False if an earlier stage will train the weights, and the base model only stands in."""
    has_own_hardware: bool
    """False if this machine stands in for the config's cluster or GPUs."""
    inputs: PlanInputs = field(default_factory=PlanInputs)
    """What the plan knew of the stage's model, data and device."""
    steps: int = 0
    scale: float = 1.0
    """How many times the default effort to spend."""
    runner: RolloutRunner | None = None
    samples: list[Sample] = field(default_factory=list)
    findings: list[ProbeFinding] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    """For the JSON."""
    lines: list[str] = field(default_factory=list)
    """Sentences for the text."""
    not_probed: list[str] = field(default_factory=list)

    @property
    def settings(self) -> Settings:
        return self.resources.settings

    @property
    def stops(self) -> bool:
        return any(each.stops for each in self.findings)

    def report(
        self,
        kind: str,
        title: str,
        evidence: str,
        advice: str,
        *,
        stops: bool = False,
        environment: str | None = None,
        suggested: Mapping[str, Any] | None = None,
    ) -> None:
        """`suggested` has the keys of `Settings`. Those that the stage overrides become its own."""
        written_key = self.resources.resolved.written_key
        written = {written_key(key): value for key, value in (suggested or {}).items()}
        stage = self.job.stage or None
        self.findings.append(
            ProbeFinding(kind, stage, environment, title, evidence, advice, stops, written)
        )
