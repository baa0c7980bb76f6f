"""Writes one of a run's checkpoints as a standalone model, for `rlrun export`."""

import logging
import os
from datetime import datetime
from pathlib import Path

from orchestrator.config.run import Config
from orchestrator.errors import InputError, require_extra
from orchestrator.launch.relocation import current_location
from orchestrator.reporting.best_checkpoint import choose_checkpoint
from orchestrator.reporting.markdown import render_model_card
from orchestrator.stages.export import load_merged, save_card, save_tokenizer
from orchestrator.store import files
from orchestrator.store.layout import step_name
from orchestrator.store.permissions import restrict_access
from orchestrator.store.run_folder import RunFolder

log = logging.getLogger(__name__)


def export_checkpoint(path: Path, step: int | None, out: Path | None) -> Path:
    """Returns the new folder. It changes nothing that the run has, so the run may be live."""
    folder = RunFolder.open(path)
    checkpoint = choose_checkpoint(folder, step)
    out = (out or folder.exports / step_name(checkpoint.step)).absolute()
    if os.path.lexists(out):
        raise InputError(f"{out} exists already; name a new folder with -o")
    require_extra("train", "torch", "transformers", "peft")
    import torch

    from orchestrator.models.saving import save_model
    from orchestrator.models.source import ModelSource
    from orchestrator.rollout.chat_templates import load_renderer

    run, config = folder.run(), Config.model_validate(folder.settings())
    model = config.stage_named(checkpoint.stage.name).settings.model
    if run["model_hash"] and (moved := current_location(model.base, folder)):
        model = model.model_copy(update={"base": moved})
    jobs = {job["name"]: job for job in folder.planned()["jobs"]}
    start = base = ModelSource.of(model)
    earlier = jobs.get(jobs[checkpoint.stage.name]["weights"])
    if earlier and not earlier["saves_adapter"]:
        start = base.trained_into(folder.path / earlier["output"])  # what an adapter applies to
    dtype = getattr(torch, run["dtype"] if model.dtype == "auto" else model.dtype)

    log.info("exporting %s", checkpoint.path)
    merged, note = load_merged(start.trained_into(checkpoint.path), dtype, model.quantization)
    renderer = load_renderer(base, model, datetime.fromisoformat(run["started_at"]))
    card = render_model_card(folder, config, checkpoint.stage.name, checkpoint.step)
    with files.explaining_write_errors(out.parent), files.atomically(out) as draft:
        draft.mkdir()
        restrict_access(draft, [folder.plan])
        save_model(merged, draft)
        save_tokenizer(renderer, base, draft)
        save_card(card, note, draft)
    return out
