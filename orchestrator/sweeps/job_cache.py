"""Keys that are equal when jobs of different trials would do the same work."""

import hashlib
from typing import Any

from orchestrator.config.run import Config
from orchestrator.config.stages import STAGE_SECTIONS
from orchestrator.planning.eval_sets import set_definitions
from orchestrator.planning.plan import Job, Plan


def job_keys(config: Config, plan: Plan) -> dict[str, str]:
    """For the jobs that evaluate or train. A file counts by its path: a sweep sees to it that
    its files don't change."""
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
        own = config.stages[0].model_dump(exclude={"name", *STAGE_SECTIONS})
        own["training"] = config.training.model_dump(exclude={"updates_per_step"})
    every = config.evaluation.every
    midway = every and _evaluation(job, config)
    return job.name, config.seed, config.model.lora, job.saves_adapter, own, every, midway


def _evaluation(job: Job, config: Config) -> tuple[Any, ...]:
    sets = [(job.sets[label], each) for label, each in set_definitions(config) if label in job.sets]
    seeds = [each.seed(config.seed) for _, each in config.evaluation.measurements()]
    return sets, seeds, config.sandbox, config.rollout.concurrency, config.rollout.timeout_s
