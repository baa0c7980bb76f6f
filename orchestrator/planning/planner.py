"""Turns a config into a plan: the jobs in order, and what they will cost.

Planning reads no files and does not import torch. It knows a kind of stage only by what its
`StageConfig` declares.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.run import Config
from orchestrator.config.settings import Settings
from orchestrator.config.stages import SampledTasks
from orchestrator.planning.eval_sets import result_set_names, stages_that_grade
from orchestrator.planning.images import ImageEstimate
from orchestrator.planning.inputs import PlanInputs
from orchestrator.planning.memory.estimate import (
    MemoryEstimate,
    estimate_memory,
    with_offloading_decided,
)
from orchestrator.planning.memory.host import host_memory
from orchestrator.planning.memory.sharding import with_sharding_chosen
from orchestrator.planning.memory.workload import Workload
from orchestrator.planning.placement import describe_sampling, describe_training, samples_in_driver
from orchestrator.planning.plan import DiskEstimate, Job, Plan, StageOutline
from orchestrator.store.layout import VERSIONS_KEPT

PREFLIGHT = Job(
    "preflight", "preflight", "check the data, graders and tokenizer before weights load", "the CPU"
)
# The size of a saved rollout. A prompt token takes its id and its text. A reply token also takes
# its mask, its logprob and its share of the turn.
ROLLOUT_BYTES, PROMPT_TOKEN_BYTES, REPLY_TOKEN_BYTES = 800, 9, 38


def make_plan(config: Config, inputs: PlanInputs, trains: bool) -> Plan:
    """Without `trains`, the plan only evaluates `model.base`, on the sets of every stage."""
    jobs = _training_jobs(config, inputs) if trains else _evaluation_jobs(config, inputs)
    names = result_set_names(config)
    outlines = (
        StageOutline(
            s.name,
            s.spec.kind,
            names[s.name],
            s.spec.produces,
            s.spec.curves,
            s.spec.figures,
            s.is_control,
        )
        for s in config.resolved_stages
    )
    plan = Plan(config.name, jobs, tuple(outlines) if trains else ())
    plan = replace(plan, images=_costliest_images(inputs.for_stage(job.stage) for job in jobs[1:]))
    for job in jobs[1:]:
        stage, own_inputs = config.stage_named(job.stage), inputs.for_stage(job.stage)
        if job.trains:
            plan = _add_training(plan, job, stage)
        elif job.produces and (sampled := own_inputs.sampled_tasks(stage)):
            plan = _add_generation(plan, sampled, stage.settings)
        plan = _add_evaluations(plan, job, stage.settings, own_inputs)
        if work := Workload.of(stage, own_inputs, job.trains):
            work = with_offloading_decided(with_sharding_chosen(work))
            plan = _add_memory_and_disk(plan, job, stage, work)
    if plan.disk:
        plan = replace(plan, disk=replace(plan.disk, rollout_bytes=_rollout_bytes(plan)))
    return plan


def _costliest_images(stages: Iterable[PlanInputs]) -> ImageEstimate | None:
    found = (each for own in stages for each in (own.prompt_images, own.row_images) if each)
    return max(found, key=lambda each: each.prompt_tokens, default=None)


def _evaluation_jobs(config: Config, inputs: PlanInputs) -> tuple[Job, ...]:
    jobs = _JobList(config, inputs)
    run, *stages = config.views
    jobs.evaluate("evaluate", run)
    for stage in (each for each in stages if not each.uses_other_model):
        jobs.evaluate(f"{stage.name}-before", stage)
    return tuple(jobs.jobs)


def _training_jobs(config: Config, inputs: PlanInputs) -> tuple[Job, ...]:
    """Each stage that trains the policy is evaluated before and after, on the run's sets and on
    its own."""
    jobs, run, stages = _JobList(config, inputs), config.views[0], config.resolved_stages
    for index, stage in enumerate(stages):
        later = stages[index + 1 :]
        if stage.trains_policy:
            jobs.evaluate("evaluate-before", run)
            jobs.evaluate(f"{stage.name}-before", stage)
            jobs.train(stage, later)
            evaluations = list(takewhile(_only_evaluates, later))
            suffix = f"-{stage.name}" if any(each.trains_policy for each in later) else ""
            jobs.evaluate(f"evaluate-after{suffix}", run, leave_to=evaluations)
            jobs.evaluate(f"{stage.name}-after", stage, leave_to=evaluations)
        elif stage.trains:
            jobs.train(stage, later)
        elif stage.spec.produces:
            jobs.sample(stage)
        elif stage.spec.exports:
            jobs.export(stage)
        else:
            jobs.evaluate(stage.name, stage)
    if config.evaluation.gate:  # if no stage trains, the gate's set has not been evaluated yet
        jobs.evaluate("evaluate-after", run)
    final = jobs.latest_model
    return tuple(replace(job, output="model") if job is final else job for job in jobs.jobs)


def _only_evaluates(stage: ResolvedStage) -> bool:
    return not stage.spec.produces and not stage.spec.exports


class _JobList:
    """Appends jobs, and keeps track of the latest policy and the sets evaluated on it."""

    def __init__(self, config: Config, inputs: PlanInputs) -> None:
        self.jobs = [PREFLIGHT]
        self._inputs = inputs
        self._set_names = result_set_names(config)
        self._policy: Job | None = None
        self._evaluated: set[str] = set()
        self._waiting: deque[Job] = deque()
        """Evaluations whose grader a later stage trains. They keep their order, since the first
        set to be evaluated is the one that the verdict leads with."""

    @property
    def latest_model(self) -> Job | None:
        """The latest policy or, if none has been trained, the latest model of another kind."""
        return self._policy or next((job for job in reversed(self.jobs) if job.trains), None)

    def evaluate(
        self, name: str, stage: ResolvedStage, leave_to: Iterable[ResolvedStage] = ()
    ) -> None:
        """Skips the sets that were already evaluated on these weights, and those that a stage in
        `leave_to` is about to evaluate. If none remain, no job is added."""
        skipped = self._evaluated.union(*(self._set_names[s.name].values() for s in leave_to))
        sets = {k: v for k, v in self._set_names[stage.name].items() if v not in skipped}
        if not sets:
            return
        self._evaluated.update(sets.values())
        description = f"{_describe_weights(self._policy, stage)} on {', '.join(sets.values())}"
        placement = describe_sampling(stage.settings, self._inputs.device(stage.settings))
        job = Job(name, "evaluate", description, placement, stage=stage.name, sets=sets)
        inputs = _graded_by(stage, sets)
        self._waiting.append(replace(job, weights=_name(self._policy), inputs=inputs))
        self._add_ready_evaluations()

    def train(self, stage: ResolvedStage, later: list[ResolvedStage]) -> None:
        settings, lora = stage.settings, stage.settings.model.lora
        adapter = "a QLoRA adapter" if settings.model.quantization else "a LoRA adapter"
        description = stage.spec.describe(settings, adapter if lora else "all weights")
        description += ", with shuffled rewards" * stage.is_control
        own = self._set_names[stage.name] if stage.trains_policy else {}
        sets = {k: v for k, v in own.items() if self._have_run(_graded_by(stage, [k]))}
        if settings.evaluation.every:
            description += f", evaluating every {settings.evaluation.every}"
        # An adapter stays separate only if it applies to `model.base`.
        is_on_base = self._policy is None or self._policy.saves_adapter
        saves_adapter = bool(lora and is_on_base and _may_keep_adapter(stage, later))
        if lora and not saves_adapter:
            description += ", then merged"
        job = self._add_stage(
            stage,
            description,
            describe_training(stage, self._inputs.device(settings)),
            self._policy,
            graders=_graded_by(stage, sets) if settings.evaluation.every else (),
            steps=self._inputs.count_steps(stage),
            sets=sets,
            saves_adapter=saves_adapter,
            full_sharding=settings.full_sharding is not False,
        )
        if stage.trains_policy:
            self._policy, self._evaluated = job, set()

    def sample(self, stage: ResolvedStage) -> None:
        """Adds a stage that makes something with the policy, and trains nothing."""
        settings, weights = stage.settings, None if stage.uses_other_model else self._policy
        description = stage.spec.describe(settings, _describe_weights(weights, stage))
        placement = describe_sampling(settings, self._inputs.device(settings))
        self._add_stage(stage, description, placement, weights)

    def export(self, stage: ResolvedStage) -> None:
        named = {each.stage for each in stage.consumes.values()}
        model = next((job for job in self.jobs if job.name in named), self.latest_model)
        description = stage.spec.describe(stage.settings, _describe_weights(model, stage))
        self._add_stage(stage, description, "the CPU", model)

    def _add_stage(
        self,
        stage: ResolvedStage,
        description: str,
        placement: str,
        weights: Job | None,
        graders: Iterable[str] = (),
        **details: Any,
    ) -> Job:
        spec, inputs = stage.spec, [*(each.stage for each in stage.consumes.values()), *graders]
        job = self._add(
            Job(
                stage.name,
                spec.kind,
                description,
                placement,
                stage=stage.name,
                weights=_name(weights),
                trains=spec.trains,
                produces=spec.produces,
                inputs=tuple(dict.fromkeys(inputs)),
                output=f"{'exports' if spec.exports else 'stages'}/{stage.name}",
                **details,
            )
        )
        self._add_ready_evaluations()
        return job

    def _add_ready_evaluations(self) -> None:
        while self._waiting and self._have_run(self._waiting[0].inputs):
            self._add(self._waiting.popleft())

    def _have_run(self, names: Iterable[str]) -> bool:
        return {job.name for job in self.jobs}.issuperset(names)

    def _add(self, job: Job) -> Job:
        self.jobs.append(replace(job, depends_on=(self.jobs[-1].name,)))
        return self.jobs[-1]


def _may_keep_adapter(stage: ResolvedStage, later: list[ResolvedStage]) -> bool:
    """A policy's adapter stays separate if the stages that start from it can continue with it.
    Other models are merged, so that any library loads them, unless 4 bits would lose the update."""
    model = stage.settings.model
    if not stage.trains_policy:
        return bool(model.quantization)
    for each in later:
        if each.trains and each.settings.model.train_vision and not model.train_vision:
            return False  # this adapter has no layers in the tower
        if each.trains_policy:
            return each.settings.model.lora == model.lora
        if each.trains and (own := each.settings.model.lora) and own != model.lora:
            return False
    return True


def _graded_by(stage: ResolvedStage, sets: Iterable[str]) -> tuple[str, ...]:
    producers = stages_that_grade(stage.settings)
    return tuple(dict.fromkeys(name for label in sets for name in producers[label]))


def _describe_weights(job: Job | None, stage: ResolvedStage) -> str:
    return f"the weights of {job.name}" if job else stage.settings.model.base


def _name(job: Job | None) -> str | None:
    return job.name if job else None


def _add_training(plan: Plan, job: Job, stage: ResolvedStage) -> Plan:
    settings, training = stage.settings, stage.settings.training
    samples = stage.spec.samples_rollouts
    per_step = settings.rollout.batch_size * settings.policy_seat_count
    rollouts = job.steps and job.steps * per_step if samples else 0
    updates_per_step = training.updates_per_step if samples else 1
    tokens = rollouts and rollouts * settings.max_turns * settings.rollout.max_new_tokens
    saved = _count_checkpoints(job, settings)
    kept = saved and min(saved, training.keep_checkpoints)
    return replace(
        plan,
        training_rollouts=_total([plan.training_rollouts, rollouts]),
        max_completion_tokens=_total([plan.max_completion_tokens, tokens]),
        optimizer_steps=_total([plan.optimizer_steps, job.steps and job.steps * updates_per_step]),
        checkpoints=_total([plan.checkpoints, saved]),
        checkpoints_kept=_total([plan.checkpoints_kept, kept]),
    )


def _add_generation(plan: Plan, sampled: SampledTasks, settings: Settings) -> Plan:
    rollouts = sampled.tasks and sampled.tasks * sampled.group_size * settings.policy_seat_count
    tokens = rollouts and rollouts * settings.max_turns * settings.rollout.max_new_tokens
    return replace(
        plan,
        generated_rollouts=_total([plan.generated_rollouts, rollouts]),
        max_generated_tokens=_total([plan.max_generated_tokens, tokens]),
    )


def _add_evaluations(plan: Plan, job: Job, settings: Settings, inputs: PlanInputs) -> Plan:
    count = _count_evaluations(job, settings) if job.sets else 0
    rollouts, tokens = [plan.evaluation_rollouts], [plan.max_evaluation_tokens]
    sizes = dict(zip(settings.set_names, inputs.set_sizes(settings), strict=True))
    seats = {each.label: each.policy_seat_count for each in settings.environment}
    for label, size in ((label, sizes[label]) for label in job.sets if count):
        episodes = size.tasks and count * size.tasks * size.samples * seats.get(label, 1)
        rollouts.append(episodes)
        tokens.append(episodes and episodes * settings.max_turns * size.max_new_tokens)
    return replace(
        plan,
        prompt_tokens=max(plan.prompt_tokens, inputs.prompt_tokens(settings)),
        evaluations=plan.evaluations + count,
        evaluation_rollouts=_total(rollouts),
        max_evaluation_tokens=_total(tokens),
    )


def _add_memory_and_disk(plan: Plan, job: Job, stage: ResolvedStage, work: Workload) -> Plan:
    settings, disk = stage.settings, plan.disk or DiskEstimate()
    if job.trains or job.kind == "export":
        saved = work.policy.trained_bytes if job.saves_adapter else work.policy.unquantized_bytes
        disk = replace(disk, model_bytes=disk.model_bytes + saved)
    if job.trains:
        # The oldest checkpoint is removed only after a new one is written, and the best is kept.
        limit = settings.training.keep_checkpoints + 1
        written = (_count_checkpoints(job, settings) or limit) + _count_evaluations(job, settings)
        # The best by validation loss may be another than the best by held-out reward.
        has_two = job.sets and (stage.spec.validation_set or stage.spec.figures)
        at_once = min(written, limit + bool(settings.evaluation.every) * (1 + bool(has_two)))
        for_sampler = 0 if samples_in_driver(settings) else VERSIONS_KEPT * work.trained_bytes
        total = disk.checkpoint_bytes + at_once * work.checkpoint_bytes + for_sampler
        disk = replace(disk, checkpoint_bytes=total)
    # An evaluation needs less memory than training does, but a teacher may need more.
    counts = job.produces or not plan.trains
    memory = _larger(plan.memory, estimate_memory(work) if counts else ())
    path = work.path if job.trains or not plan.path else plan.path
    host_bytes = host_memory(work, stage) if work.device.is_gpu else 0
    sized = replace(
        job,
        full_sharding=bool(work.full_sharding),
        offloads_optimizer=bool(work.offload_optimizer),
        host_bytes=host_bytes,
    )
    plan = replace(plan, jobs=tuple(sized if each is job else each for each in plan.jobs))
    parameters = (stage.uses_other_model and plan.parameters) or work.shape.parameters
    return replace(plan, parameters=parameters, path=path, memory=memory, disk=disk)


def _larger(*jobs: tuple[MemoryEstimate, ...]) -> tuple[MemoryEstimate, ...]:
    """The estimate of the job with the highest peak. The same servers work for all the jobs, so
    they get the smallest share that any of them leaves."""
    memory = max(jobs, key=lambda roles: max((each.peak_bytes for each in roles), default=0))
    shares = [each.sampler_share for roles in jobs for each in roles if each.sampler_share]
    if not (memory and shares):
        return memory
    return (replace(memory[0], sampler_share=min(shares)), *memory[1:])


def _count_checkpoints(job: Job, settings: Settings) -> int | None:
    """It leaves out those that are saved on a timer, or for a new best score."""
    every = settings.training.checkpoint_every
    return job.steps and -(-job.steps // every) if every else 1


def _count_evaluations(job: Job, settings: Settings) -> int:
    """For a training job, the evaluations between its first step and its last."""
    if not job.trains:
        return 1
    every = settings.evaluation.every
    return (job.steps - 1) // every if every and job.steps else 0


def _rollout_bytes(plan: Plan) -> int:
    counts = plan.training_rollouts, plan.generated_rollouts, plan.evaluation_rollouts
    tokens = plan.max_completion_tokens, plan.max_generated_tokens, plan.max_evaluation_tokens
    rollouts, reply_tokens = sum(filter(None, counts)), sum(filter(None, tokens))
    prompt_bytes = ROLLOUT_BYTES + plan.prompt_tokens * PROMPT_TOKEN_BYTES
    return rollouts * prompt_bytes + reply_tokens * REPLY_TOKEN_BYTES


def _total(counts: Iterable[int | None]) -> int | None:
    """The sum, or None if any of the counts is unknown."""
    known = list(counts)
    return None if None in known else sum(filter(None, known))
