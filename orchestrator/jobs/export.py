"""Writes the weights so far as a model that needs nothing else."""

import logging

import torch

from orchestrator.jobs.outputs import new_output, output_folder
from orchestrator.jobs.workspace import Workspace
from orchestrator.models.loading import merged, save_model
from orchestrator.planning.plan import Job
from orchestrator.reporting.markdown import render_model_card

log = logging.getLogger(__name__)


async def run(job: Job, workspace: Workspace) -> None:
    # Merged in float32, so that the sum is rounded only once.
    exact = torch.float32 if workspace.weights_of(job).is_adapter else workspace.dtype
    model = merged(workspace.load_weights(job, torch.device("cpu"), exact))
    workspace.progress.begin_activity("saving the weights")
    with new_output(job, workspace.plan, workspace.folder) as draft:
        save_model(model.to(workspace.dtype), draft)
        workspace.chat.tokenizer.save_pretrained(draft)
        card = render_model_card(workspace.folder, workspace.run_config, job.name)
        (draft / "README.md").write_text(card, encoding="utf-8", errors="backslashreplace")
    log.info("exported to %s", output_folder(job, workspace.plan, workspace.folder))
