"""Loads the models of a job's graders and fixed seats, where the plan has counted them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from orchestrator.errors import require_extra
from orchestrator.graders.local_models import COMMITS, LocalModels
from orchestrator.planning.plan import Job
from orchestrator.stages.resources import Resources


@asynccontextmanager
async def grader_models(job: Job, resources: Resources) -> AsyncIterator[None]:
    """They load before the policy, since its passes and its KV cache take the memory that is left.
    Preflight loads them as it starts the environments."""
    has_any = any(view.settings.local_models() for view in resources.run.config.views)
    models = LocalModels.of_run(resources.folder, _device(resources) if has_any else "cpu")
    async with models.shared():
        if job.kind == "evaluate" or resources.resolved.grades:
            for _, grader, _ in resources.settings.grader_models():
                if not resources.run.awaits(grader.needs):
                    resources.progress.begin_activity("loading weights")
                    await grader.build(resources.sandboxes).start()
            for key, player, _ in resources.settings.seat_models():
                if job.kind != "preflight" and (job.sets or not key.endswith(".opponent")):
                    resources.progress.begin_activity("loading weights")
                    resources.fixed_players.local(player)
        _record_commits(models, resources)
        yield
        _record_commits(models, resources)


def _device(resources: Resources) -> str:
    require_extra("train", "torch", "transformers", "peft")  # an endpoint's evaluation may lack it
    from orchestrator.models.device import has_own_memory

    return "cuda" if has_own_memory(resources.device) else "cpu"


def _record_commits(models: LocalModels, resources: Resources) -> None:
    if models.commits != resources.folder.run().get(COMMITS, {}):
        resources.folder.update_run(**{COMMITS: models.commits})
