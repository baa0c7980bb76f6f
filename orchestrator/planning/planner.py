"""Config to plan. It reads no files and needs no torch."""

from collections.abc import Iterable
from dataclasses import replace

from orchestrator.config.run import Config
from orchestrator.planning.facts import Facts
from orchestrator.planning.memory import estimate
from orchestrator.planning.plan import Disk, Job, Outline, Plan
from orchestrator.planning.seating import samples_in_driver
from orchestrator.planning.sequence import evaluation_jobs, stage_jobs
from orchestrator.planning.workload import Workload
from orchestrator.planning.yardsticks import name_sets
from orchestrator.store.layout import VERSIONS_KEPT

# A saved rollout: its fields, then ids and text; a reply also has a mask, logprobs and its turn.
ROLLOUT_BYTES, PROMPT_TOKEN_BYTES, REPLY_TOKEN_BYTES = 600, 9, 38


def make_plan(config: Config, facts: Facts, trains: bool) -> Plan:
    jobs = stage_jobs(config, facts) if trains else evaluation_jobs(config, facts)
    names, views = name_sets(config), {view.name: view.config for view in config.views}
    outlines = (Outline(each.name, each.stage.kind, names[each.name]) for each in config.staged)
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


def _with_evaluations(plan: Plan, job: Job, config: Config, facts: Facts) -> Plan:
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
    disk = plan.disk or Disk()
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
    options = [plan.memory, estimate(work) if job.trains or not plan.trains else ()]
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
