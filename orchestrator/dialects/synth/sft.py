"""Translates an SFT file, which describes one supervised stage."""

from math import prod

from orchestrator.dialects.key_map import KeyMap, is_count, keys_in
from orchestrator.dialects.synth import training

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
IGNORED = {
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


def translate_sft(key_map: KeyMap) -> None:
    key_map.expect_job_kind("algorithm.type", "offline")
    key_map.expect_job_kind("algorithm.method", "sft", "supervised_finetune")
    training.translate_model(key_map, "job.model")
    training.translate_adapter(key_map, MODES)
    _modalities(key_map)
    key_map.put("stages", [{"kind": "sft"}])
    key_map.sources["stages"] = "job"
    if paths := key_map.given("job.data", "job.data_path"):
        key_map.put(f"{STAGE}.data", key_map.first_of(f"{STAGE}.data", paths, "warning"))
    key_map.copy(f"{STAGE}.epochs", "hyperparameters.n_epochs", default=1)
    for native, key in MAPPED.items():
        key_map.copy(native, key)
    for reason, keys in IGNORED.items():
        key_map.ignore(keys, reason)
    _batch(key_map)
    _precision(key_map)
    _validation(key_map)
    training.translate_compute(key_map)


def _modalities(key_map: KeyMap) -> None:
    listed = key_map.get(key := "job.modalities")
    if isinstance(listed, list) and all(each in ("text", "image", "vision") for each in listed):
        key_map.ignore(key, "the model is trained on whatever text and images the rows have")
    else:
        key_map.warn_ignored([key], "models are given only text and images", "list only those")


def _devices(key_map: KeyMap) -> int:
    key = "hyperparameters.world_size"
    machine = key_map.given("compute.gpu_count", "compute.nodes")
    gpus = prod(filter(is_count, machine.values()))
    world = key_map.count(key)
    if world and is_count(machine.get("compute.gpu_count")) and world != gpus:
        message = f"is {world}, but [compute] has {gpus} GPUs in all; make them equal"
        key_map.report(key, message, related=machine, unless_set=["compute.gpu_count"])
    return world or gpus


def _batch(key_map: KeyMap) -> None:
    native = f"{STAGE}.batch_size"
    whole, per_device, plain, accumulation, world = keys_in(
        ["hyperparameters"],
        "global_batch per_device_batch batch_size gradient_accumulation_steps world_size",
    )
    counts = {
        key: n for key in (whole, per_device, plain, accumulation) if (n := key_map.count(key))
    }
    devices = _devices(key_map)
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
            key_map.report(key, message, related=related, unless_set=[native])
    if counts:
        key_map.put(native, next(iter(totals.values()), size), *counts, *key_map.given(world))
    key_map.ignore(world, "[compute] gives the number of GPUs")


def _precision(key_map: KeyMap) -> None:
    bf16, fp16 = keys_in([PARALLELISM], "bf16 fp16")
    wants_bf16, wants_fp16 = key_map.boolean(bf16), key_map.boolean(fp16)
    if wants_bf16 or (wants_bf16 is False and not wants_fp16):
        key_map.put("model.dtype", "bfloat16" if wants_bf16 else "float32", bf16)
    if wants_bf16 and wants_fp16:
        message = f"is true, and so is `{bf16}`; choose one"
        key_map.report(fp16, message, related=[bf16], unless_set=["model.dtype"])
    reason = "training is in bfloat16 or float32"
    if wants_fp16 and not wants_bf16:
        key_map.warn_ignored([fp16], reason, "use `bf16`", unless_set=["model.dtype"])
    key_map.ignore([bf16, fp16], reason)


def _validation(key_map: KeyMap) -> None:
    native, path = f"{STAGE}.validation_data", "data.validation_path"
    enabled, strategy, every = keys_in([VALIDATION], "enabled evaluation_strategy eval_steps")
    best = keys_in([VALIDATION], "save_best_model_at_end load_best_model_at_end")
    ranking = keys_in([VALIDATION], "metric_for_best_model greater_is_better")
    keys = [path, enabled, strategy, every, *best, *ranking]
    if key_map.boolean(enabled) is False or key_map.get(strategy) == "no":
        key_map.ignore(keys, "validation is switched off")
    elif key_map.copy(native, path) is None and not key_map.is_overridden(native):
        key_map.ignore(keys, f"there is no `{path}` to validate on")
    else:
        key_map.link(native, *key_map.given(enabled))
        key_map.copy("evaluation.every", every)
        key_map.warn_ignored(
            [strategy], "validation is timed in steps", 'write "steps"', neutral=["steps"]
        )
        kept = "the last weights are kept, not the best"
        key_map.warn_ignored(best, kept, "set it to false", neutral=[False])
        key_map.ignore(ranking, kept)
        return
    if not key_map.is_overridden(native):
        key_map.put(f"{STAGE}.validation_rows", 0)
