"""Tells when jobs of different runs would do the same work."""

import hashlib
from typing import Any

from orchestrator.config.run import Config
from orchestrator.config.stages import SECTIONS
from orchestrator.planning.plan import Job, Plan
from orchestrator.planning.yardsticks import definitions


def job_keys(config: Config, plan: Plan) -> dict[str, str]:
    """For the jobs that evaluate or train. Input files are taken to be the same."""
    views, keys = {view.name: view.config for view in config.views}, dict[str, str]()
    for job in plan.jobs:
        if job.trains or job.kind == "evaluate":
            own = views[job.stage]
            work = _training(job, own) if job.trains else _evaluation(job, own)
            model = own.model.model_dump(exclude={"lora"})
            whole = (job.weights and keys[job.weights], model, own.compute, own.topology, work)
            keys[job.name] = hashlib.sha256(repr(whole).encode()).hexdigest()
    return keys


def _training(job: Job, config: Config) -> tuple[Any, ...]:
    if job.kind == "rl":
        own = config.model_dump(include={"algorithm", "environment", "rollout", "sandbox"})
        own["training"] = config.training.model_dump()
    else:
        own = config.stages[0].model_dump(exclude={"name", *SECTIONS})
        own["training"] = config.training.model_dump(exclude={"updates_per_step"})
    every = config.evaluation.every
    midway = every and _evaluation(job, config)
    return job.name, config.seed, config.model.lora, job.saves_adapter, own, every, midway


def _evaluation(job: Job, config: Config) -> tuple[Any, ...]:
    """Greedy replies are the same for every seed, so then only a grader's inputs can differ."""
    sets = [(job.sets[label], each) for label, each in definitions(config) if label in job.sets]
    is_sampled = any(each.temperature for _, each in config.evaluation.measurements())
    kinds = {grader.kind for _, graders in config.grader_lists() for grader in graders}
    uses_seed = is_sampled or bool(kinds & {"property", "script"})
    limits = config.rollout.concurrency, config.rollout.timeout_s
    return sets, config.sandbox, limits, config.seed if uses_seed else None
