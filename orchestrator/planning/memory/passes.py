"""The memory of a trainer's forward and backward passes."""

from orchestrator.models.pass_memory import PassMemory
from orchestrator.planning.memory.trainer_state import trainer_state
from orchestrator.planning.memory.vision import encoding, tower_in_pass
from orchestrator.planning.memory.workload import Bytes, Workload


def largest_pass(work: Workload) -> Bytes:
    """What one rank needs on top of its state. Its models take turns."""
    tokens = forward_tokens(work)
    passes = [backward_pass(each, tokens) for each in work.trained]
    if not work.reference_gpus:
        passes += [_forward_pass(each, tokens, each.shards) for each in work.frozen]
    return max(passes, key=Bytes.total)


def backward_pass(model: Workload, tokens: int) -> Bytes:
    memory = _pass_memory(model)
    logits = memory.logits(max(model.reply_tokens, tokens - model.prompt_tokens))
    return Bytes(
        gradients=_gradients(model) + memory.head_gradient,
        activations=memory.activations(tokens, model.prompt_tokens + model.reply_tokens),
        logits=logits + memory.entropy_chunk * model.has_entropy_bonus,
        tower=tower_in_pass(model, tokens),
    )


def _forward_pass(model: Workload, tokens: int, shards: int) -> Bytes:
    longest = model.prompt_tokens + model.reply_tokens
    return Bytes(
        weights=model.model_bytes if shards > 1 and model.full_sharding is False else 0,
        activations=_pass_memory(model).forward_activations(tokens, longest),
        logits=_pass_memory(model).logits(tokens),
        tower=encoding(model),
    )


def frozen_rank(work: Workload) -> Bytes:
    """One of the GPUs that the frozen models have to themselves."""
    tokens, weights, passes = forward_tokens(work), 0, []
    for model in work.frozen or [work]:
        shards = 1 if model.is_quantized else max(1, work.reference_gpus)
        weights += model.model_bytes // shards
        passes.append(_forward_pass(model, tokens, shards))
    return Bytes(weights=weights) + max(passes, key=Bytes.total)


def layer_activations(work: Workload) -> int:
    """The bytes that one layer keeps of one token for the backward pass."""
    return _pass_memory(work).layer_activations


def micro_batch_tokens(work: Workload) -> int:
    """The setting, or else what the trainer will choose."""
    if work.micro_batch_tokens:
        return work.micro_batch_tokens
    models, longest = work.trained or [work], work.prompt_tokens + work.reply_tokens
    beside = work.grader_bytes("training" if work.is_split else "all")
    held = (trainer_state(work) + beside).total() + max(map(_gradients, models))
    spare = work.device.capacity - held if work.device.capacity else None
    return min(_pass_memory(each).default_tokens(longest, spare) for each in models)


def forward_tokens(work: Workload) -> int:
    """The tokens in the largest forward pass. One sequence is never split."""
    per_rank = work.update_tokens // max(1, work.training_gpus)
    return max(work.prompt_tokens + work.reply_tokens, min(micro_batch_tokens(work), per_rank))


def _gradients(work: Workload) -> int:
    shape, shards = work.shape, work.shards
    gradients = 4 * work.trained_parameters // shards
    if shards > 1 and not work.lora_rank:  # FSDP's buffers for the largest unit
        gradients += 8 * max(shape.layer_parameters, shape.embedding_parameters)
    if shards > 1 and work.full_sharding is False:  # kept whole between the passes
        gradients += work.model_bytes + 4 * work.trained_parameters
    return gradients


def _pass_memory(work: Workload) -> PassMemory:
    return PassMemory(
        work.shape,
        work.path,
        work.device_type,
        work.dtype_bytes,
        has_lora=bool(work.lora_rank),
        has_linear_head=True,
        has_wrapped_head=work.has_wrapped_head,
        has_value_head=work.has_value_head,
        gradient_checkpointing=work.gradient_checkpointing,
    )
