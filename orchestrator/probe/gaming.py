"""Reports the replies that solve nothing and are paid too well."""

import asyncio
from contextlib import suppress

from orchestrator.errors import RunError
from orchestrator.gaming.scoring import Scorer
from orchestrator.gaming.search import Search, effort_for, task_pool
from orchestrator.probe.stage import Sample, StageProbe
from orchestrator.wording import printable

TIMEOUT_S = 180.0
"""For each environment. What has been found by then is still reported."""


async def check_gaming(stage: StageProbe) -> None:
    for sample in stage.samples:
        if not _is_due(stage, sample):
            continue
        assert sample.config
        resources, environment = stage.resources, sample.environment
        if environment.seating and not stage.runner:
            stage.not_probed.append(
                f"The reward of `{sample.name}` was not tried, since its other seats need a model."
            )
            continue
        resources.progress.begin_activity(f"trying to fool the reward of {sample.name}")
        scorer = Scorer(
            environment,
            stage.settings,
            sample.limits,
            None if stage.settings.topology.is_remote else resources.renderer,
            lambda handler: stage.resources.recording_proxy.record(handler),
            stage.runner.players if stage.runner else None,
        )
        sampled = list(zip(sample.tasks, sample.groups, strict=False)) * stage.has_own_weights
        pool = task_pool(environment.train_tasks if sample.is_training else sample.tasks)
        search = Search(
            sample.config, scorer, pool, sampled, effort_for(sample.config, stage.scale)
        )
        reason = "the probe's limit of time or calls was reached"
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(TIMEOUT_S * max(1.0, stage.scale)):
                    await search.run()
        except RunError as error:  # on a reply that no model has given
            reason = f"one raised an error: {printable(str(error)):.300}"
        _report(stage, search, reason)


def _is_due(stage: StageProbe, sample: Sample) -> bool:
    """Each reward is tried once: where it is first trained on, or else where it is evaluated."""
    run = stage.resources.run
    if not (sample.config and sample.config.has_rewards):
        return False
    if not run.plan.stages:
        return all(each["environment"] != sample.name for each in stage.figures.get("gaming", ()))
    for job in (job for job in run.plan.in_order() if job.produces):
        own = run.for_stage(job.stage)
        if own.stage.trains_on_rewards(own.settings) and sample.environment in own.environments:
            return job.name == stage.job.name
    return False


def _report(stage: StageProbe, search: Search, reason_if_incomplete: str) -> None:
    name, exploits, count = search.scorer.environment.name, search.exploits, search.scorer.graded
    for each in exploits:
        words = each.title, each.evidence, each.advice
        stage.report("gameable_reward", *words, stops=each.stops, environment=name)
    stage.figures.setdefault("gaming", []).append(
        {
            "environment": name,
            "replies": count,
            "real_score": search.real_score,
            "exploits": [each.as_json() for each in exploits],
        }
    )
    if not search.is_complete:
        stage.not_probed.append(
            f"Not every reply that solves nothing was tried on `{name}`, since "
            f"{reason_if_incomplete}."
        )
    elif not exploits:
        real = search.real_score
        basis = (
            "No gold was found to compare them with"
            if real is None
            else f"A gold scores {real:.3g}"
        )
        stage.lines.append(f"No scripted reply fooled the reward of `{name}`. {basis}.")
