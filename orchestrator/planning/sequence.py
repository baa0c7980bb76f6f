"""The jobs of a run, in order. Each training stage is measured before and after."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from orchestrator.config.run import Config
from orchestrator.config.staged import Staged
from orchestrator.config.stages import SftStage
from orchestrator.planning.facts import Facts
from orchestrator.planning.placement import rl_place, sampling_place, training_place
from orchestrator.planning.plan import Job
from orchestrator.planning.yardsticks import name_sets
from orchestrator.wording import counted

PREFLIGHT = Job(
    "preflight", "preflight", "check the data, graders and tokenizer before weights load", "the CPU"
)


def evaluation_jobs(config: Config, facts: Facts) -> tuple[Job, ...]:
    """Every stage's sets, on `model.base`."""
    sequence = _Sequence(config, facts)
    run, *stages = config.views
    sequence.measure("evaluate", run)
    for staged in stages:
        sequence.measure(f"{staged.name}-before", staged)
    return tuple(sequence.jobs)


def stage_jobs(config: Config, facts: Facts) -> tuple[Job, ...]:
    sequence, run, stages = _Sequence(config, facts), config.views[0], config.staged
    for index, staged in enumerate(stages):
        later = stages[index + 1 :]
        if staged.trains:
            next_training = next((each for each in later if each.trains), None)
            sequence.measure("evaluate-before", run)
            sequence.measure(f"{staged.name}-before", staged)
            sequence.train(staged, next_training)
            evaluations = list(takewhile(lambda each: each.stage.kind == "evaluate", later))
            suffix = f"-{staged.name}" if next_training else ""
            sequence.measure(f"evaluate-after{suffix}", run, leave_to=evaluations)
            sequence.measure(f"{staged.name}-after", staged, leave_to=evaluations)
        elif staged.stage.kind == "evaluate":
            sequence.measure(staged.name, staged)
        else:
            sequence.export(staged)
    if config.evaluation.gate:  # where nothing is trained, its set may not have been measured
        sequence.measure("evaluate-after", run)
    return tuple(sequence.jobs)


class _Sequence:
    def __init__(self, config: Config, facts: Facts) -> None:
        self.jobs = [PREFLIGHT]
        self._facts = facts
        self._names = name_sets(config)
        self._trained: Job | None = None
        self._measured: set[str] = set()

    def measure(
        self, name: str, staged: Staged[Config], leave_to: Iterable[Staged[Config]] = ()
    ) -> None:
        """No set is measured twice on the same weights."""
        covered = self._measured.union(*(self._names[each.name].values() for each in leave_to))
        sets = {label: own for label, own in self._names[staged.name].items() if own not in covered}
        if sets:
            self._measured.update(sets.values())
            description = f"{self._weights(staged)} on {', '.join(sets.values())}"
            place = sampling_place(staged.config, self._facts.device(staged.config))
            self._add(name, "evaluate", description, place, staged, sets=sets)

    def train(self, staged: Staged[Config], following: Staged[Config] | None) -> None:
        config, stage, lora = staged.config, staged.stage, staged.config.model.lora
        trained = "a LoRA adapter" if lora else "all weights"
        device, length = self._facts.device(config), counted(config.training.steps, "step")
        if isinstance(stage, SftStage):
            length = counted(stage.epochs, "epoch") if stage.epochs else length
            description = f"{length} on {trained}, {counted(stage.batch_size, 'row')} a step"
            place = training_place(config, device)
        else:
            rollout, place = config.rollout, rl_place(config, device)
            description = (
                f"{length} of {config.algorithm.name} on {trained}, "
                f"{counted(rollout.prompts_per_step, 'prompt')} x {rollout.group_size} samples"
            )
        if config.evaluation.every:
            description += f", evaluating every {config.evaluation.every}"
        # An adapter is of use only on `model.base`, and to a stage that can go on with it.
        is_on_base = self._trained is None or self._trained.saves_adapter
        saves_adapter = bool(
            lora and is_on_base and (not following or following.config.model.lora == lora)
        )
        if lora and not saves_adapter:
            description += ", then merged"
        steps, sets = self._facts.steps(staged), self._names[staged.name]
        details = {"steps": steps, "sets": sets, "saves_adapter": saves_adapter}
        self._add(staged.name, stage.kind, description, place, staged, **details)
        self._trained, self._measured = self.jobs[-1], set()

    def export(self, staged: Staged[Config]) -> None:
        description = f"{self._weights(staged)} as one folder, with a model card"
        self._add(staged.name, "export", description, "the CPU", staged)

    def _weights(self, staged: Staged[Config]) -> str:
        return f"the weights of {self._trained.name}" if self._trained else staged.config.model.base

    def _add(
        self,
        name: str,
        kind: Any,
        description: str,
        place: str,
        staged: Staged[Config],
        **more: Any,
    ) -> None:
        weights = self._trained.name if self._trained else None
        after = (self.jobs[-1].name,)
        self.jobs.append(Job(name, kind, description, place, after, staged.name, weights, **more))
