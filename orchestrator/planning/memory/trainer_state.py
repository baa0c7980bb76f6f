"""The memory that a trainer rank holds for a whole stage: its weights and optimizer state."""

from orchestrator.config.training import OFFLOAD_BUCKET_PARAMETERS
from orchestrator.planning.memory.workload import Bytes, Workload


def trainer_state(work: Workload) -> Bytes:
    """What one trainer rank holds for the whole stage."""
    models = [*work.trained, *([] if work.reference_gpus else work.frozen)]
    # FSDP gathers the current layer and the next one in full.
    gathered = (
        (2 * each.shape.layer_parameters + each.shape.embedding_parameters) * each.dtype_bytes
        for each in models
        if each.shards > 1
    )
    optimizer = sum(each.optimizer_bytes for each in work.trained) - work.offloaded_bytes
    return Bytes(
        weights=sum(map(_weights, models)) + max(gathered, default=0),
        optimizer=optimizer // work.shards,
    )


def _weights(model: Workload) -> int:
    if not model.trains:
        return model.model_bytes // model.shards
    if model.shards > 1 and model.dtype == "bfloat16" and not model.lora_rank:
        return 0  # the shard is the master copy, which counts as the optimizer's
    return (model.model_bytes + 4 * model.adapter_parameters) // model.shards


def offloaded_bucket(work: Workload) -> int:
    """The part of one model's offloaded optimizer state that is on one GPU during an update."""
    shards, count = work.shards, work.trained_parameters
    largest = 0 if work.lora_rank else work.shape.largest_tensor // shards
    bucket = min(count, max(OFFLOAD_BUCKET_PARAMETERS, largest))
    return bucket * (12 if work.dtype == "bfloat16" and not work.lora_rank else 8)
