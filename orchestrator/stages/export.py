"""The `export` stage: writes the weights so far as a standalone model."""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AfterValidator

from orchestrator.config.checks import CheckContext, Purpose
from orchestrator.config.issues import Issue
from orchestrator.config.model import Quantization
from orchestrator.config.section import Product, TrainedModelSource
from orchestrator.config.settings import Settings
from orchestrator.config.traits import Trait
from orchestrator.redaction import redact
from orchestrator.stages.base import StandaloneStage

if TYPE_CHECKING:
    import torch

    from orchestrator.models.source import ModelSource
    from orchestrator.models.text_model import Model
    from orchestrator.planning.plan import Job
    from orchestrator.rollout.chat_templates import Renderer
    from orchestrator.stages.resources import Resources

log = logging.getLogger(__name__)

MIN_KEPT_SHARE = 0.95
"""An adapter is merged in float32 if rounding would keep less than this share of its update."""

SENTENCEPIECE_FILE = "tokenizer.model"
MAX_REPO_NAME = 96
REPO_ID = re.compile(
    rf"(?!.*(--|\.\.|\.git$))\b[\w.-]+\b/\b[\w.-]{{1,{MAX_REPO_NAME}}}\b", re.ASCII
)


def _repo_id(value: str) -> str:
    if not REPO_ID.fullmatch(value):
        raise ValueError(
            f'must look like "owner/name", where the name has up to {MAX_REPO_NAME} letters, '
            "digits, underscores, and single dashes or dots between those"
        )
    return value


def own_repository(shared: str, run: str) -> str:
    """Names a repository for a sweep's trial or a fork, whose push would replace another run's
    model. The hub allows fewer characters than a run's name has, so a hash keeps them apart."""
    owner, name = shared.split("/")
    ending = f"-{hashlib.sha256(os.fsencode(run)).hexdigest()[:6]}"
    name = re.sub(r"\W{2,}|[^\w.]", "-", f"{name}-{run}", flags=re.ASCII)
    return f"{owner}/{name[: MAX_REPO_NAME - len(ending)].rstrip('.-')}{ending}"


class ExportStage(StandaloneStage):
    """Writes the weights so far to `exports/`, with LoRA merged, a tokenizer and a model card."""

    kind: Literal["export"]
    source: TrainedModelSource | None = None
    """The model to export, as `stage:NAME`. Default: the latest policy or, if no stage has trained
    that, the latest reward model."""
    push_to_hub: Annotated[Annotated[str, AfterValidator(_repo_id)] | None, Trait.OPERATIONAL] = (
        None
    )
    """A repository on the Hugging Face hub, as `owner/name`, that gets the export when the run's
    jobs are done, unless it misses a gate. The token is `HF_TOKEN`, or that of `hf auth login`."""
    private: Annotated[bool, Trait.OPERATIONAL] = True
    """Whether that repository must be private. A missing one is created accordingly."""

    exports = True
    unused_sections = ("algorithm", "environment", "rollout", "training", "evaluation", "sandbox")

    def check(self, context: CheckContext) -> Iterator[Issue]:
        if self.needs.models and context.purpose is Purpose.TRAIN:
            yield context.error(".source", 'must name an earlier stage, as in "stage:NAME"')
        if not (self.push_to_hub or self.private):
            message = "has no effect without `push_to_hub`; set that, or remove this"
            yield context.warning(".private", message, ".push_to_hub")
        if self.push_to_hub and self.push_to_hub.lower() == context.settings.model.base.lower():
            message = "would replace the run's own base model; name another repository"
            yield context.error(".push_to_hub", message, "model.base")

    def describe(self, settings: Settings, weights: str) -> str:
        pushed = f", pushed to {self.push_to_hub}" + " (private)" * self.private
        return f"{weights} as one folder, with a model card" + pushed * bool(self.push_to_hub)

    async def run(self, job: "Job", resources: "Resources") -> None:
        from orchestrator.models.saving import save_model
        from orchestrator.reporting.markdown import render_model_card
        from orchestrator.stages.outputs import new_output, output_folder

        made_by, weights = resources.plan.job_named(job.weights), resources.initial_weights(job)
        is_policy = made_by is None or made_by.produces is Product.POLICY
        resources.progress.begin_activity("loading weights")
        quantization = resources.settings.model.quantization
        model, note = load_merged(weights, resources.dtype, quantization, is_policy)
        resources.progress.begin_activity("saving the weights")
        with new_output(job, resources.plan, resources.folder) as draft:
            save_model(model, draft)
            if is_policy:
                save_tokenizer(resources.renderer, resources.base, draft)
            else:  # It must keep the template and the padding that it was trained with.
                weights.tokenizer().save_pretrained(draft)
            card = render_model_card(resources.folder, resources.run.written_config, job.weights)
            save_card(card, note, draft)
            # The folder then also gets the files that the user had added, which are not pushed.
            own = sorted(f.relative_to(draft).as_posix() for f in draft.rglob("*") if f.is_file())
        resources.folder.record_export(job.name, {"files": own})
        log.info("exported to %s", output_folder(job, resources.folder))


def load_merged(
    weights: "ModelSource",
    dtype: "torch.dtype",
    quantization: Quantization | None,
    is_policy: bool = True,
) -> "tuple[Model, str]":
    """Loads the weights onto the CPU as a plain model. Also returns a note on its precision, if the
    card needs one."""
    import torch

    from orchestrator.models.loading import load_model, load_value_model
    from orchestrator.models.merging import merge_adapter, share_kept_by_rounding
    from orchestrator.models.quantization import dequantize
    from orchestrator.models.text_model import unwrap_peft

    load, note = load_model if is_policy else load_value_model, ""
    model = load(weights, torch.device("cpu"), dtype, quantization)
    dequantize(unwrap_peft(model))
    if weights.is_adapter:
        if dtype != torch.float32 and (kept := share_kept_by_rounding(model)) < MIN_KEPT_SHARE:
            dtype = torch.float32
            note = (
                f"The weights are in float32, because rounding them to bfloat16 keeps only "
                f"{kept:.0%} of the adapter's update. Load them in float32, also in a server "
                "that would choose a smaller type, or use the adapter on its base model."
            )
            log.warning("%s", note)
        model = merge_adapter(model.float())  # so that the sum is rounded at most once
    return model.to(dtype), note


def save_card(card: str, note: str, folder: Path) -> None:
    if note:
        card = f"{card.rstrip()}\n\n## Precision\n\n{note}\n"
    (folder / "README.md").write_bytes(redact(card).encode(errors="backslashreplace"))


def save_tokenizer(renderer: "Renderer", base: "ModelSource", folder: Path) -> None:
    """Also writes what llama.cpp's converter reads, and `transformers` has no need to save."""
    renderer.save(folder)
    tokenizer, path = renderer.tokenizer, folder / "tokenizer_config.json"
    config = json.loads(path.read_bytes())
    if vocabulary := base.find_file(SENTENCEPIECE_FILE):
        shutil.copyfile(vocabulary, folder / SENTENCEPIECE_FILE)
        added = tokenizer.added_tokens_decoder.items()
        config["added_tokens_decoder"] = {number: token.__getstate__() for number, token in added}
    # llama.cpp ignores generation_config.json, so a new end of turn would not stop it.
    end, declared = renderer.format.answer_end, {*base.declared_eos_ids(), tokenizer.eos_token_id}
    is_new = tokenizer.get_added_vocab().get(end) not in {None, *declared}
    if is_new and "eos_token" not in str(tokenizer.chat_template):
        config["eos_token"] = end
    path.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
