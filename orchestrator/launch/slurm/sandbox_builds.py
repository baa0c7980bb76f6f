"""Builds what sandboxes need before a submission, since compute nodes may have no network."""

import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from itertools import chain

from orchestrator.config.run import Config
from orchestrator.config.settings import Settings
from orchestrator.errors import InputError
from orchestrator.runtime.concurrency import map_concurrently
from orchestrator.runtime.signals import run_async
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.sandbox.requirements.build import BUILDS_AT_ONCE
from orchestrator.sandbox.spec import DEFAULT_SPEC, SandboxSpec

log = logging.getLogger(__name__)

ON_THE_NODES = ("local", "subprocess", "container")


def build_for_nodes(config: Config) -> None:
    """Raises `InputError` if the config's own requirements cannot be installed. Other failures are
    left to preflight, which may leave the row out, or find a container runtime on its node."""
    users = (view.settings for view in config.views if view.settings.table_needs.sandbox)
    distinct = {repr((each.sandbox, each.environment)): each for each in users}
    for settings in distinct.values():
        if settings.sandbox.backend in ON_THE_NODES:
            run_async(_build_all(settings))


async def _build_all(settings: Settings) -> None:
    pool, failures = SandboxPool(settings.sandbox), list[str]()
    origins = {spec: origin async for spec, origin in _specs_of_tasks(settings, pool)}
    if pool.backend != "container":
        await pool.build()
    elif settings.sandbox.image:
        origins[DEFAULT_SPEC] = "sandbox.image"

    async def build(spec: SandboxSpec) -> None:
        try:
            await pool.build(spec)
        except InputError as error:
            failures.append(f"{origins[spec]}: {error}")

    await map_concurrently(build, origins, BUILDS_AT_ONCE)
    if failures:
        log.warning(
            "%d of %d sandboxes could not be built here, so the nodes will try; %s",
            *(len(failures), len(origins), failures[0]),
        )


async def _specs_of_tasks(
    settings: Settings, pool: SandboxPool
) -> AsyncIterator[tuple[SandboxSpec, str]]:
    for config in settings.environment:
        # The user's code may work only on a node, and an earlier stage's rows do not exist yet.
        if config.uses_sandbox and not (config.needs.import_paths or config.needs.outputs):
            environment = config.build(pool)
            for task in chain(environment.train_tasks, environment.eval_tasks):
                with suppress(InputError):  # preflight names the row
                    for spec in await environment.sandbox_specs(task):
                        yield spec, task.origin
