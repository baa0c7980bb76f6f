"""Turns a config into a plan: the jobs in order, and what they will cost."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.run import Config
from orchestrator.config.stages import SftStage
from orchestrator.planning.eval_sets import result_set_names
from orchestrator.planning.inputs import PlanInputs
from orchestrator.planning.memory import Workload, estimate_memory
from orchestrator.planning.placement import (
    describe_rollout_training,
    describe_sampling,
    describe_training,
    samples_in_driver,
)
from orchestrator.planning.plan import DiskEstimate, Job, Plan, StageOutline
from orchestrator.store.layout import VERSIONS_KEPT
from orchestrator.wording import counted

PREFLIGHT = Job(
    "preflight", "preflight", "check the data, graders and tokenizer before weights load", "the CPU"
)


def evaluation_jobs(config: Config, facts: PlanInputs) -> tuple[Job, ...]:
    """Every stage's sets, on `model.base`."""
    sequence = _JobList(config, facts)
    run, *stages = config.views
    sequence.measure("evaluate", run)
    for staged in stages:
        sequence.measure(f"{staged.name}-before", staged)
    return tuple(sequence.jobs)


def stage_jobs(config: Config, facts: PlanInputs) -> tuple[Job, ...]:
    sequence, run, stages = _JobList(config, facts), config.views[0], config.staged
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


class _JobList:
    def __init__(self, config: Config, facts: PlanInputs) -> None:
        self.jobs = [PREFLIGHT]
        self._facts = facts
        self._names = result_set_names(config)
        self._trained: Job | None = None
        self._measured: set[str] = set()

    def measure(
        self,
        name: str,
        staged: ResolvedStage,
        leave_to: Iterable[ResolvedStage] = (),
    ) -> None:
        """No set is measured twice on the same weights."""
        covered = self._measured.union(*(self._names[each.name].values() for each in leave_to))
        sets = {label: own for label, own in self._names[staged.name].items() if own not in covered}
        if sets:
            self._measured.update(sets.values())
            description = f"{self._weights(staged)} on {', '.join(sets.values())}"
            place = describe_sampling(staged.config, self._facts.device(staged.config))
            self._add(name, "evaluate", description, place, staged, sets=sets)

    def train(self, staged: ResolvedStage, following: ResolvedStage | None) -> None:
        config, stage, lora = staged.config, staged.stage, staged.config.model.lora
        trained = "a LoRA adapter" if lora else "all weights"
        device, length = self._facts.device(config), counted(config.training.steps, "step")
        if isinstance(stage, SftStage):
            length = counted(stage.epochs, "epoch") if stage.epochs else length
            description = f"{length} on {trained}, {counted(stage.batch_size, 'row')} a step"
            place = describe_training(config, device)
        else:
            rollout, place = config.rollout, describe_rollout_training(config, device)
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

    def export(self, staged: ResolvedStage) -> None:
        description = f"{self._weights(staged)} as one folder, with a model card"
        self._add(staged.name, "export", description, "the CPU", staged)

    def _weights(self, staged: ResolvedStage) -> str:
        return f"the weights of {self._trained.name}" if self._trained else staged.config.model.base

    def _add(
        self,
        name: str,
        kind: Any,
        description: str,
        place: str,
        staged: ResolvedStage,
        **more: Any,
    ) -> None:
        weights = self._trained.name if self._trained else None
        after = (self.jobs[-1].name,)
        self.jobs.append(Job(name, kind, description, place, after, staged.name, weights, **more))


# A saved rollout: its fields, then ids and text; a reply also has a mask, logprobs and its turn.
ROLLOUT_BYTES, PROMPT_TOKEN_BYTES, REPLY_TOKEN_BYTES = 600, 9, 38


def make_plan(config: Config, facts: PlanInputs, trains: bool) -> Plan:
    jobs = stage_jobs(config, facts) if trains else evaluation_jobs(config, facts)
    names, views = result_set_names(config), {view.name: view.config for view in config.views}
    outlines = (
        StageOutline(each.name, each.stage.kind, names[each.name]) for each in config.staged
    )
    plan = Plan(config.name, jobs, tuple(outlines) if trains else ())
    for job in jobs[1:]:
        settings, own_facts = views[job.stage], facts.of_stage(job.stage)
        plan = _with_evaluations(_with_training(plan, job, settings), job, settings, own_facts)
        if work := Workload.of(settings, own_facts, job.trains):
            plan = _with_resources(plan, job, settings, work)
    if plan.disk:
        plan = replace(plan, disk=replace(plan.disk, rollout_bytes=_rollout_bytes(plan)))
    return plan


def _with_training(plan: Plan, job: Job, config: Config) -> Plan:
    if not job.trains:
        return plan
    rollouts = (job.steps or 0) * config.rollout.batch_size * (job.kind == "rl")
    updates = config.training.updates_per_step if job.kind == "rl" else 1
    saves = _saves(job, config)
    return replace(
        plan,
        training_rollouts=plan.training_rollouts + rollouts,
        max_completion_tokens=plan.max_completion_tokens
        + rollouts * config.max_turns * config.rollout.max_new_tokens,
        optimizer_steps=_total([plan.optimizer_steps, job.steps and job.steps * updates]),
        checkpoints=_total([plan.checkpoints, saves]),
        checkpoints_kept=_total(
            [plan.checkpoints_kept, saves and min(saves, config.training.keep_checkpoints)]
        ),
    )


def _saves(job: Job, config: Config) -> int | None:
    """Without those that the clock or a best score brings."""
    every = config.training.checkpoint_every
    return job.steps and -(-job.steps // every) if every else 1


def _with_evaluations(plan: Plan, job: Job, config: Config, facts: PlanInputs) -> Plan:
    plan = replace(plan, prompt_tokens=max(plan.prompt_tokens, facts.prompt_tokens(config)))
    rounds = _rounds(job, config) if job.sets else 0
    rollouts, tokens = [plan.evaluation_rollouts], [plan.max_evaluation_tokens]
    sizes = dict(zip(config.set_names, facts.set_sizes(config), strict=True))
    for tasks, samples, max_new_tokens in (sizes[label] for label in job.sets if rounds):
        rollouts.append(tasks and rounds * tasks * samples)
        tokens.append(tasks and rounds * tasks * samples * config.max_turns * max_new_tokens)
    return replace(
        plan,
        evaluations=plan.evaluations + rounds,
        evaluation_rollouts=_total(rollouts),
        max_evaluation_tokens=_total(tokens),
    )


def _rounds(job: Job, config: Config) -> int:
    every = config.evaluation.every
    return 1 if not job.trains else (job.steps - 1) // every if every and job.steps else 0


def _with_resources(plan: Plan, job: Job, config: Config, work: Workload) -> Plan:
    disk = plan.disk or DiskEstimate()
    if job.trains or job.kind == "export":
        saved = work.trained_bytes if job.saves_adapter else work.model_bytes
        disk = replace(disk, model_bytes=disk.model_bytes + saved)
    if job.trains:
        has_best = config.evaluation.every is not None
        kept = config.training.keep_checkpoints + 1
        at_once = min((_saves(job, config) or kept) + _rounds(job, config), kept + has_best)
        published = 0 if samples_in_driver(config) else VERSIONS_KEPT * work.trained_bytes
        passing = at_once * work.state_bytes + published
        disk = replace(disk, checkpoint_bytes=disk.checkpoint_bytes + passing)
    # An evaluation needs less than the training beside it, and that is what a user should see.
    options = [plan.memory, estimate_memory(work) if job.trains or not plan.trains else ()]
    memory = max(options, key=lambda roles: max((each.peak_bytes for each in roles), default=0))
    path = work.path if job.trains or not plan.path else plan.path
    return replace(plan, parameters=work.shape.parameters, path=path, memory=memory, disk=disk)


def _rollout_bytes(plan: Plan) -> int:
    rollouts = plan.training_rollouts + (plan.evaluation_rollouts or 0)
    replies = plan.max_completion_tokens + (plan.max_evaluation_tokens or 0)
    prompt_bytes = ROLLOUT_BYTES + plan.prompt_tokens * PROMPT_TOKEN_BYTES
    return rollouts * prompt_bytes + replies * REPLY_TOKEN_BYTES


def _total(counts: Iterable[int | None]) -> int | None:
    known = list(counts)
    return None if None in known else sum(filter(None, known))
