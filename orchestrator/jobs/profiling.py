"""Records the step that `training.profile_step` names."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

from orchestrator.models.profiling import profiled
from orchestrator.planning.placement import trains_in_driver
from orchestrator.stages.resources import Resources


def profile_folder(resources: Resources, stage: str) -> Path:
    return resources.folder.logs / f"profile-{stage}-{resources.config.training.profile_step}"


def profiled_if_due(resources: Resources, stage: str, step: int) -> AbstractContextManager[None]:
    """A trainer in other processes takes the profile itself."""
    if step != resources.config.training.profile_step or not trains_in_driver(resources.config):
        return nullcontext()
    on_writing = partial(resources.progress.begin_activity, "writing the profile")
    return profiled(step, profile_folder(resources, stage), resources.device, on_writing)
