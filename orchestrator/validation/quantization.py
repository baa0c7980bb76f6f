"""Checks QLoRA, the 8-bit optimizer, and checkpoints that are already quantized."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.issues import Issue
from orchestrator.errors import missing_extra
from orchestrator.models.families import (
    BITSANDBYTES_4BIT,
    DEQUANTIZED_FROM,
    MXFP4,
    checkpoint_quantization,
)
from orchestrator.models.shape import Architecture
from orchestrator.planning.placement import samples_in_driver
from orchestrator.store.layout import needs_quantized_base

BASE, LORA, QUANTIZATION = "model.base", "model.lora", "model.quantization"
ENGINE, OPTIMIZER = "topology.engine", "training.optimizer"
UNSET = f"remove it, as with --set {QUANTIZATION}="


def check_qlora(context: CheckContext) -> Iterator[Issue]:
    if context.settings.model.quantization:
        yield from _four_bit_issues(context, QUANTIZATION)


def _four_bit_issues(context: CheckContext, key: str) -> Iterator[Issue]:
    """`key` is the reason that the model is in 4 bits."""
    lora, topology = context.settings.model.lora, context.settings.topology
    if not (topology.engine_kind.runs_in_driver or topology.is_remote):
        yield context.error(
            key,
            f"`{topology.engine}` cannot load the same 4-bit weights, so it would sample from "
            'another model than the one that is trained and saved; use engine = "builtin"',
            ENGINE,
        )
    if not context.trains:
        return
    first = next(each for each in context.run.resolved_stages if each.trains).settings.model
    adds_tower = context.settings.model.train_vision and not first.train_vision
    if not lora:
        message = "4-bit weights cannot be trained; set model.lora to train an adapter on them"
        yield context.error(key, message, LORA)
    elif first.lora and (lora != first.lora or adds_tower):
        yield context.error(
            LORA if lora != first.lora else "model.train_vision",
            "must be the same in every training stage of a 4-bit model, because merging an "
            "adapter into 4-bit weights would round its update away",
            key,
        )


@requires(Access.FILES)
def check_quantized_checkpoint(context: CheckContext) -> Iterator[Issue]:
    model, topology = context.settings.model, context.settings.topology
    stored = checkpoint_quantization(context.model_json)
    if stored == BITSANDBYTES_4BIT:
        if not model.quantization:
            yield from _four_bit_issues(context, BASE)
        elif "'fp4'" in repr(context.model_json.get("quantization_config")):
            yield context.error(QUANTIZATION, f"the checkpoint is already in fp4; {UNSET}", BASE)
    elif stored and model.quantization:
        message = f"the checkpoint is already quantized with {stored:.40}; {UNSET}"
        yield context.error(QUANTIZATION, message, BASE)
    elif stored and stored != MXFP4 and context.trains:
        yield context.error(
            BASE,
            f"is quantized with {stored:.40}, which cannot be trained; name the unquantized model, "
            f'and to save memory set {LORA} and {QUANTIZATION} = "nf4"',
        )
    elif stored and context.trains and not model.lora and not topology.engine_kind.runs_in_driver:
        yield context.error(
            BASE,
            f"is dequantized to be trained, and `{topology.engine}` cannot load the new weights "
            f'into its quantized layers; set {LORA}, or use engine = "builtin"',
            LORA,
            ENGINE,
        )


@requires(Access.FILES)
def check_what_is_quantized(context: CheckContext) -> Iterator[Issue]:
    settings, model = context.settings, context.settings.model
    if settings.topology.is_remote:
        return
    if not model.quantization:
        is_qlora = Path(model.base).is_absolute() and needs_quantized_base(Path(model.base))
        if is_qlora and not samples_in_driver(settings):  # servers start on the base alone
            message = f'is an adapter of a 4-bit model; set {QUANTIZATION} = "nf4"'
            yield context.error(BASE, message, ENGINE, "topology.type")
    elif context.model_json.get(DEQUANTIZED_FROM):
        yield context.error(
            QUANTIZATION,
            "this model was exported from a 4-bit one, and quantizing it again would round away "
            f"what its adapter learned; {UNSET}",
            BASE,
        )
    elif (shape := Architecture(context.model_json).shape) and shape.experts > 1:
        message = "saves little here, because bitsandbytes cannot quantize a mixture's experts"
        yield context.warning(QUANTIZATION, message, BASE)


def check_optimizer(context: CheckContext) -> Iterator[Issue]:
    settings = context.settings
    if not context.trains:
        return
    ranks = max(settings.training_gpus, settings.topology.cpu_trainers)
    if settings.training.optimizer == "adamw_8bit" and ranks > 1:
        yield context.error(
            OPTIMIZER,
            f"needs a trainer of one rank, and this has {ranks}: blocks of 8-bit moments would "
            'not resume on another number of ranks. Use "adamw", whose state the ranks divide',
            *("compute.gpu_count", "topology.gpus_for_training", "topology.cpu_trainers"),
        )
    if settings.training.offload_optimizer and settings.compute.gpu_count == 0:
        message = "has no effect without a GPU; remove it"
        yield context.warning("training.offload_optimizer", message, "compute.gpu_count")


@requires(Access.MACHINE)
def check_bitsandbytes_is_installed(context: CheckContext) -> Iterator[Issue]:
    settings = context.settings
    uses = {
        QUANTIZATION: settings.model.quantization and not settings.topology.is_remote,
        BASE: checkpoint_quantization(context.model_json) == BITSANDBYTES_4BIT,
        OPTIMIZER: context.trains and settings.training.optimizer == "adamw_8bit",
    }
    key = next((key for key, is_used in uses.items() if is_used), None)
    if key and find_spec("bitsandbytes") is None:
        message = str(missing_extra("bitsandbytes", "quantization"))
        yield context.warning(key, message, blocks_launch=True)


STAGE_CHECKS = (
    check_qlora,
    check_quantized_checkpoint,
    check_what_is_quantized,
    check_optimizer,
    check_bitsandbytes_is_installed,
)
