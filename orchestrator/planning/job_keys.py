"""Keys that are equal when jobs of different trials would do the same work, and can share it.

Run folders store the keys, so a change to what is hashed ends sharing with earlier trials.
"""

import hashlib
from typing import Any

from orchestrator.config.registry import STAGES
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.run import Config
from orchestrator.config.settings import Settings
from orchestrator.config.stages import STAGE_SECTIONS
from orchestrator.planning.eval_sets import set_definitions
from orchestrator.planning.plan import Job, Plan


def job_keys(config: Config, plan: Plan) -> dict[str, str]:
    """Returns a key for each job that produces or evaluates. A file counts by its path, since a
    sweep checks that its files do not change."""
    keys: dict[str, str] = {}
    other_models: list[str] = []
    for job in plan.jobs:
        if job.produces or job.kind == "evaluate":
            stage = config.stage_named(job.stage)
            settings = stage.settings
            work = _stage(job, stage) if job.produces else _evaluation(job, settings)
            model = settings.model.model_dump(exclude={"lora"})
            weights = job.weights and keys[job.weights]
            # The steps of other models count in the numbers of this stage's evaluations.
            earlier = [*job.inputs, *(other_models if job.trains else ())]
            whole = (weights, model, settings.compute, settings.topology, work)
            text = repr((*whole, *(keys[name] for name in earlier)))
            keys[job.name] = hashlib.sha256(text.encode()).hexdigest()
            other_models += [job.name] * (job.trains and not stage.trains_policy)
    return keys


def _stage(job: Job, stage: ResolvedStage) -> tuple[Any, ...]:
    settings, spec = stage.settings, stage.spec
    own = spec.model_dump(exclude={"name", *STAGE_SECTIONS})
    if not job.trains:
        tables = settings.model_dump(include={*STAGE_SECTIONS}.difference(spec.unused_sections))
        return job.name, settings.seed, own, tables
    # A stage from outside the package may read any of the tables.
    if spec.samples_rollouts or spec.kind not in STAGES:
        if own.keys() == {"kind"} and spec.kind in STAGES:
            own = {}
        own |= settings.model_dump(include={"algorithm", "environment", "rollout", "sandbox"})
        own["training"] = settings.training.model_dump()
    else:
        own["training"] = settings.training.model_dump(exclude={"updates_per_step"})
        if own.get("demonstrations"):
            own |= settings.model_dump(include={"environment"})
    every = settings.evaluation.every
    midway = every and _evaluation(job, settings)
    return job.name, settings.seed, settings.model.lora, job.saves_adapter, own, every, midway


def _evaluation(job: Job, settings: Settings) -> tuple[Any, ...]:
    definitions = set_definitions(settings)
    sets = [(job.sets[label], each) for label, each in definitions if label in job.sets]
    seeds = [each.seed(settings.seed) for _, each in settings.evaluation.measurements()]
    rollout = settings.rollout
    if_set = (each for each in (rollout.tool_timeout_s, rollout.deterministic) if each is not None)
    return sets, seeds, settings.sandbox, rollout.concurrency, rollout.timeout_s, *if_set
