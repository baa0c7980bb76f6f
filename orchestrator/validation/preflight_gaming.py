"""Warns at a launch if replies that solve nothing are paid as well as a real answer."""

import logging
import time
from functools import partial

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.environments.base import Environment
from orchestrator.gaming.exploits import Exploit
from orchestrator.gaming.scoring import Scorer
from orchestrator.gaming.search import QUICK_EFFORT, Search, is_costly, task_pool
from orchestrator.graders.environment import EnvironmentGraders
from orchestrator.records import Task
from orchestrator.runtime.rehearsal import rehearse
from orchestrator.stages.resources import Resources
from orchestrator.validation.held_out import Jobs, samples_tasks

log = logging.getLogger(__name__)

TIMEOUT_S = 2.0
"""For all environments together, so it is the most that a launch is delayed by."""


async def warn_of_gameable_rewards(jobs: Jobs) -> None:
    """Leaves out the rewards that are costly to call, and calls the others only in a rehearsal."""
    tried: set[Environment] = set()
    seconds_left = TIMEOUT_S
    for job, resources in jobs:
        settings = resources.settings
        if not samples_tasks(job, resources) or not resources.stage.trains_on_rewards(settings):
            continue
        for config, environment in zip(settings.environment, resources.environments, strict=True):
            is_free = config.has_rewards and not is_costly(config)
            if not is_free or environment in tried or not environment.train_tasks:
                continue
            tried.add(environment)
            renderer = None if settings.topology.is_remote else resources.renderer
            scorer = Scorer(
                environment, settings, resources.episode_limits(settings.rollout), renderer
            )
            pool = task_pool(environment.train_tasks)
            search = partial(_search, config, scorer, pool, resources)
            started = time.monotonic()
            exploits = await rehearse(search, seconds_left) or []
            seconds_left -= time.monotonic() - started
            for worst in exploits[:1]:
                log.warning(
                    "the reward of `%s` pays for %s. %s `rlrun probe` says more.",
                    environment.name,
                    worst.description,
                    worst.evidence,
                )


async def _search(
    config: EnvironmentConfig, scorer: Scorer, pool: list[Task], resources: Resources
) -> list[Exploit]:
    environment = scorer.environment
    environment.train_tasks, environment.eval_tasks = pool, []
    if config.graders:  # the threads and workers of the run's own graders are not in the fork
        environment.graders = EnvironmentGraders(config, environment, resources.sandboxes)
    search = Search(config, scorer, pool, effort=QUICK_EFFORT)
    await search.run()
    return search.exploits
