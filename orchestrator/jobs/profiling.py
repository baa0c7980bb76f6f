"""Records the step that `training.profile_step` names."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

from orchestrator.models.profiling import profiled
from orchestrator.planning.placement import trains_in_driver
from orchestrator.stages.resources import Resources


def profile_folder(workspace: Resources, stage: str) -> Path:
    return workspace.folder.logs / f"profile-{stage}-{workspace.config.training.profile_step}"


def profiled_if_due(workspace: Resources, stage: str, step: int) -> AbstractContextManager[None]:
    """A trainer in other processes takes the profile itself."""
    if step != workspace.config.training.profile_step or not trains_in_driver(workspace.config):
        return nullcontext()
    on_writing = partial(workspace.progress.begin_activity, "writing the profile")
    return profiled(step, profile_folder(workspace, stage), workspace.device, on_writing)
