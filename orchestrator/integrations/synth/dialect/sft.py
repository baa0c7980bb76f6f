"""Translates an SFT file, which describes one supervised stage."""

from math import prod

from orchestrator.integrations.synth.dialect import training
from orchestrator.integrations.synth.dialect.key_map import KeyMap, is_count, keys_in

STAGE = "stages.0"
PARALLELISM, VALIDATION = "hyperparameters.parallelism", "training.validation"
MODES: training.Modes = {
    "algorithm.variety": {"fft": "full", "lora": "lora", "qlora": "qlora"},
    "training.mode": {
        **dict.fromkeys(["full_finetune", "full", "fft"], "full"),
        **dict.fromkeys(["sft_offline", "sft"]),
        "lora": "lora",
        "qlora": "qlora",
    },
    "hyperparameters.train_kind": {"fft": "full", "peft": "lora", "lora": "lora"},
}
MAPPED = {
    f"{STAGE}.max_tokens": "hyperparameters.sequence_length",
    f"{STAGE}.warmup_ratio": "hyperparameters.warmup_ratio",
    "training.learning_rate": "hyperparameters.learning_rate",
    "training.weight_decay": "hyperparameters.weight_decay",
    "training.gradient_checkpointing": f"{PARALLELISM}.activation_checkpointing",
}
DISMISSED = {
    "only synth-ai's hosted service reads it": [
        "job.poll_seconds",
        *keys_in(["data.topology"], "container_count gpu_type gpu_count nodes"),
    ],
    "it is only a description": ["job.description"],
    "the trainer chooses how to spread the work over the GPUs": keys_in(
        [PARALLELISM],
        "use_deepspeed deepspeed_stage fsdp tensor_parallel_size pipeline_parallel_size",
    ),
}


def translate_sft(ledger: KeyMap) -> None:
    ledger.expect("algorithm.type", "offline")
    ledger.expect("algorithm.method", "sft", "supervised_finetune")
    training.translate_model(ledger, "job.model")
    training.translate_adapter(ledger, MODES)
    ledger.forgo(["job.modalities"], "models are given text only", idle=[["text"]])
    ledger.put("stages", [{"kind": "sft"}])
    ledger.sources["stages"] = "job"
    if paths := ledger.given("job.data", "job.data_path"):
        ledger.put(f"{STAGE}.data", ledger.choose(f"{STAGE}.data", paths, "warning"))
    ledger.take(f"{STAGE}.epochs", "hyperparameters.n_epochs", default=1)
    for native, key in MAPPED.items():
        ledger.take(native, key)
    for reason, keys in DISMISSED.items():
        ledger.dismiss(keys, reason)
    _batch(ledger)
    _precision(ledger)
    _validation(ledger)
    training.translate_compute(ledger)


def _devices(ledger: KeyMap) -> int:
    key = "hyperparameters.world_size"
    machine = ledger.given("compute.gpu_count", "compute.nodes")
    gpus = prod(filter(is_count, machine.values()))
    world = ledger.count(key)
    if world and is_count(machine.get("compute.gpu_count")) and world != gpus:
        message = f"is {world}, but [compute] has {gpus} GPUs in all; make them equal"
        ledger.report(key, message, related=machine, settled_by=["compute.gpu_count"])
    return world or gpus


def _batch(ledger: KeyMap) -> None:
    native = f"{STAGE}.batch_size"
    whole, per_device, plain, accumulation, world = keys_in(
        ["hyperparameters"],
        "global_batch per_device_batch batch_size gradient_accumulation_steps world_size",
    )
    counts = {
        key: n for key in (whole, per_device, plain, accumulation) if (n := ledger.count(key))
    }
    devices = _devices(ledger)
    rows, repeats = counts.get(per_device) or counts.get(plain, 1), counts.get(accumulation, 1)
    size = rows * repeats * devices
    # `batch_size` is per device, unless `per_device_batch` is there to say otherwise.
    totals = {key: counts[key] for key in (whole, plain) if key in counts}
    if totals.get(plain) == rows:
        del totals[plain]
    is_spelt_out = accumulation in counts and (per_device in counts or plain in counts)
    for key, total in totals.items():
        if total != size if is_spelt_out else total % size:
            message = (
                f"is {total}, but {rows} per device x {repeats} accumulation steps x {devices} "
                f"devices is {size}; make them equal, or keep only one"
            )
            related = [other for other in counts if other != key]
            ledger.report(key, message, related=related, settled_by=[native])
    if counts:
        ledger.put(native, next(iter(totals.values()), size), *counts, *ledger.given(world))
    ledger.dismiss(world, "[compute] gives the number of GPUs")


def _precision(ledger: KeyMap) -> None:
    bf16, fp16 = keys_in([PARALLELISM], "bf16 fp16")
    wants_bf16, wants_fp16 = ledger.switch(bf16), ledger.switch(fp16)
    if wants_bf16 or (wants_bf16 is False and not wants_fp16):
        ledger.put("model.dtype", "bfloat16" if wants_bf16 else "float32", bf16)
    if wants_bf16 and wants_fp16:
        message = f"is true, and so is `{bf16}`; choose one"
        ledger.report(fp16, message, related=[bf16], settled_by=["model.dtype"])
    reason = "training is in bfloat16 or float32"
    if wants_fp16 and not wants_bf16:
        ledger.forgo([fp16], reason, "use `bf16`", settled_by=["model.dtype"])
    ledger.dismiss([bf16, fp16], reason)


def _validation(ledger: KeyMap) -> None:
    native, path = f"{STAGE}.validation_data", "data.validation_path"
    enabled, strategy, every = keys_in([VALIDATION], "enabled evaluation_strategy eval_steps")
    best = keys_in([VALIDATION], "save_best_model_at_end load_best_model_at_end")
    ranking = keys_in([VALIDATION], "metric_for_best_model greater_is_better")
    keys = [path, enabled, strategy, every, *best, *ranking]
    if ledger.switch(enabled) is False or ledger.get(strategy) == "no":
        ledger.dismiss(keys, "validation is switched off")
    elif ledger.take(native, path) is None and not ledger.is_overridden(native):
        ledger.dismiss(keys, f"there is no `{path}` to validate on")
    else:
        ledger.credit(native, *ledger.given(enabled))
        ledger.take("evaluation.every", every)
        ledger.forgo([strategy], "validation is timed in steps", 'write "steps"', idle=["steps"])
        kept = "the last weights are kept, not the best"
        ledger.forgo(best, kept, "set it to false", idle=[False])
        ledger.dismiss(ranking, kept)
        return
    if not ledger.is_overridden(native):
        ledger.put(f"{STAGE}.validation_rows", 0)
