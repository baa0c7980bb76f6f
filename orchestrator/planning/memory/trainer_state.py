"""The memory that a trainer rank holds for a whole stage: its weights and optimizer state."""

from orchestrator.config.training import OFFLOAD_BUCKET_PARAMETERS
from orchestrator.planning.memory.workload import Bytes, Workload


def trainer_state(work: Workload) -> Bytes:
    """What one trainer rank holds for the whole stage."""
    shape, shards, trained = work.shape, work.shards, work.trained_models
    # With LoRA, a frozen model is the trained one with its adapter switched off.
    frozen = 0 if work.lora_rank or work.reference_gpus else work.frozen_models
    adapters = trained * 4 * work.adapter_parameters
    weights = (work.model_bytes * (trained + frozen) + adapters) // shards
    if shards > 1:  # FSDP gathers the current layer and the next one in full
        weights += (2 * shape.layer_parameters + shape.embedding_parameters) * work.dtype_bytes
        if work.dtype == "bfloat16" and not work.lora_rank:  # the shard is the master copy
            weights -= trained * work.model_bytes // shards
    return Bytes(
        weights=weights, optimizer=(trained * work.optimizer_bytes - work.offloaded_bytes) // shards
    )


def offloaded_bucket(work: Workload) -> int:
    """The part of an offloaded optimizer's state that is on one GPU during an update."""
    shards, count = work.shards, work.trained_parameters
    largest = 0 if work.lora_rank else work.shape.largest_tensor // shards
    bucket = min(count, max(OFFLOAD_BUCKET_PARAMETERS, largest))
    return bucket * (12 if work.dtype == "bfloat16" and not work.lora_rank else 8)
