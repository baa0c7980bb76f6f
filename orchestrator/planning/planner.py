"""Config to plan. It reads no files and needs no torch."""

import math
from dataclasses import replace

from orchestrator.config.run import Config
from orchestrator.planning.facts import Facts
from orchestrator.planning.memory import estimate
from orchestrator.planning.placement import rl_place, sampling_place, training_place
from orchestrator.planning.plan import Disk, Job, Plan
from orchestrator.planning.workload import Workload
from orchestrator.wording import counted

PREFLIGHT = Job(
    "preflight", "preflight", "check the data, graders and tokenizer before weights load", "the CPU"
)
# A saved rollout: its fields, then ids and text; a reply also has a mask, logprobs and its turn.
ROLLOUT_BYTES, PROMPT_TOKEN_BYTES, REPLY_TOKEN_BYTES = 600, 9, 38


def make_plan(config: Config, facts: Facts, trains: bool) -> Plan:
    if not trains:
        jobs = (PREFLIGHT, _evaluate("evaluate", config, facts))
        plan = Plan(config.name, jobs, evaluations=1)
    else:
        plan = _fine_tuning(config, facts) if config.stages else _reinforcement(config, facts)
    plan = _with_evaluation_budget(plan, config, facts)
    if work := Workload.of(config, facts, trains):
        plan = replace(
            plan, parameters=work.shape.parameters, memory=estimate(work), disk=_disk(plan, work)
        )
    return plan


def _reinforcement(config: Config, facts: Facts) -> Plan:
    rollout, steps, every = config.rollout, config.training.steps, config.evaluation.every
    description = (
        f"{counted(steps, 'step')} of {config.algorithm.name} on {_trained(config)}, "
        f"{counted(rollout.prompts_per_step, 'prompt')} x {rollout.group_size} samples"
    )
    if every:
        description += f", evaluating every {every}"
    before = _evaluate("evaluate-before", config, facts)
    rl = Job("rl", "rl", description, rl_place(config, facts.device(config)), (before.name,))
    rollouts = steps * rollout.batch_size
    plan = Plan(
        config.name,
        (PREFLIGHT, before, rl, _evaluate_again(before, rl, steps)),
        training_rollouts=rollouts,
        max_completion_tokens=rollouts * config.max_turns * rollout.max_new_tokens,
        optimizer_steps=steps * config.training.updates_per_step,
        evaluations=2 + ((steps - 1) // every if every else 0),
    )
    return _with_checkpoints(plan, config, steps)


def _fine_tuning(config: Config, facts: Facts) -> Plan:
    before = [_evaluate("evaluate-before", config, facts)] if config.set_names else []
    jobs, place = [PREFLIGHT, *before], training_place(config, facts.device(config))
    total: int | None = 0
    for number, stage in enumerate(config.stages):
        rows = facts.rows.get(f"stages.{number}.data")
        steps: int | None = config.training.steps
        length = counted(config.training.steps, "step")
        if stage.epochs:
            steps = stage.epochs * math.ceil(rows / stage.batch_size) if rows else None
            length = counted(stage.epochs, "epoch")
        description = f"{length} on {_trained(config)}, {counted(stage.batch_size, 'row')} a step"
        name = f"sft-{number + 1}" if number else "sft"
        jobs.append(Job(name, "sft", description, place, (jobs[-1].name,)))
        total = None if total is None or steps is None else total + steps
    jobs += [_evaluate_again(first, jobs[-1], total or 0) for first in before]
    plan = Plan(config.name, tuple(jobs), optimizer_steps=total, evaluations=2 * len(before))
    return _with_checkpoints(plan, config, total)


def _trained(config: Config) -> str:
    return "a LoRA adapter" if config.model.lora else "all weights"


def _evaluate(name: str, config: Config, facts: Facts) -> Job:
    description = f"{config.model.base} on {', '.join(config.set_names)}"
    place = sampling_place(config, facts.device(config))
    return Job(name, "evaluate", description, place, (PREFLIGHT.name,))


def _evaluate_again(before: Job, training: Job, step: int) -> Job:
    description = "the saved model on the same tasks"
    return Job(
        "evaluate-after",
        "evaluate",
        description,
        before.placement,
        (training.name,),
        "trained",
        step,
    )


def _with_checkpoints(plan: Plan, config: Config, steps: int | None) -> Plan:
    if not (every := config.training.checkpoint_every):
        return plan
    if steps is None:
        return replace(plan, checkpoints=None, checkpoints_kept=None)
    kept = min(steps // every, config.training.keep_checkpoints)
    return replace(plan, checkpoints=steps // every, checkpoints_kept=kept)


def _with_evaluation_budget(plan: Plan, config: Config, facts: Facts) -> Plan:
    plan = replace(plan, prompt_tokens=facts.prompt_tokens(config))
    rollouts = tokens = 0
    for tasks, samples, max_new_tokens in facts.set_sizes(config):
        if tasks is None:
            return replace(plan, evaluation_rollouts=None, max_evaluation_tokens=None)
        rollouts += plan.evaluations * tasks * samples
        tokens += plan.evaluations * tasks * samples * config.max_turns * max_new_tokens
    return replace(plan, evaluation_rollouts=rollouts, max_evaluation_tokens=tokens)


def _disk(plan: Plan, work: Workload) -> Disk:
    rollouts = plan.training_rollouts + (plan.evaluation_rollouts or 0)
    replies = plan.max_completion_tokens + (plan.max_evaluation_tokens or 0)
    at_once = min(plan.checkpoints or 0, (plan.checkpoints_kept or 0) + 1)
    return Disk(
        model_bytes=work.saved_bytes if plan.trains else 0,
        checkpoint_bytes=work.saved_bytes * at_once,
        rollout_bytes=rollouts * (ROLLOUT_BYTES + plan.prompt_tokens * PROMPT_TOKEN_BYTES)
        + replies * REPLY_TOKEN_BYTES,
    )
