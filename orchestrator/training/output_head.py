"""Gets a model's final hidden states in place of its logits, so that those can be computed in
chunks. Its own forward pass would hold all of them, which can take more memory than its layers."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from orchestrator.errors import describe_error
from orchestrator.models.device import upload
from orchestrator.models.fused.linear import Projection, projection_of
from orchestrator.models.lora import CastingLinear, TrainedTokens
from orchestrator.models.sharded_weights import with_full_weights
from orchestrator.models.text_model import Model, has_value_head, output_head
from orchestrator.training.chunked_logprobs import LogitTransform

log = logging.getLogger(__name__)

# A soft cap leaves the first as it is, and turns the second into the cap itself.
SMALL_LOGIT, LARGE_LOGIT = 2.0**-20, 2.0**40
LARGEST_TESTED_LOGIT = 100.0


def values_from_hidden(model: Model, hidden: Tensor) -> Tensor:
    """Applies a value head in float32, because bfloat16 would round close values to the same."""
    values: Tensor = hidden.float() @ _unwrapped(output_head(model)).weight[0].float()
    return values


def head_projection(model: Model) -> Projection:
    """The weights of a head for which `logit_transform` found a result, with peft's changes."""
    head = _unwrapped(output_head(model))
    if isinstance(head, TrainedTokens):
        base: Any = head.base_layer
        rows = head.trainable_tokens_delta[head.active_adapters[0]].to(base.weight.dtype)
        return Projection(base.weight.index_copy(0, head.indices, rows), base.bias)
    return projection_of(head) or Projection(head.weight, head.bias)


def _unwrapped(head: Any) -> Any:
    if isinstance(head, ModulesToSaveWrapper):
        return head.modules_to_save[head.active_adapters[0]]
    return head.token_adapter if isinstance(head, TrainableTokensWrapper) else head


def _is_linear(head: Any) -> bool:
    layer = _unwrapped(head)
    if isinstance(layer, TrainedTokens) or projection_of(layer):
        layer = getattr(layer, "base_layer", layer)
    is_patched = any("forward" in vars(each) for each in head.modules())
    return type(layer) in (nn.Linear, CastingLinear) and not is_patched


def final_hidden_states(model: Model, forward: Callable[[], object]) -> Tensor:
    """Returns the head's input during `forward`. An LM head itself gets only the first token."""
    seen: list[Tensor] = []

    def intercept(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        seen.append(inputs[0])
        return (inputs[0] if has_value_head(model) else inputs[0][:, :1]).detach()

    with output_head(model).register_forward_pre_hook(intercept):
        forward()
    (hidden,) = seen
    return hidden


@torch.no_grad()
def logit_transform(model: Model) -> LogitTransform | None:
    """Finds out what the model does to its head's output, by putting known values in its place.
    Returns None unless the head is a linear layer, followed by at most a scale and a soft
    cap. Each family has its own names for those in its config, so that is not read."""
    if has_value_head(model):
        return LogitTransform()
    head = output_head(model)
    if not _is_linear(head):
        return None
    words = next(each.out_features for each in head.modules() if isinstance(each, nn.Linear))
    tested = torch.linspace(-LARGEST_TESTED_LOGIT, LARGEST_TESTED_LOGIT, words)
    rows = [torch.full_like(tested, SMALL_LOGIT), torch.full_like(tested, LARGE_LOGIT), tested]
    outputs = torch.stack(rows)[None]
    logits = with_full_weights(model, lambda: _logits_given(model, outputs))
    if logits.shape != outputs.shape:
        return None
    small, large, logits = logits[0].float().cpu()
    scale, cap = float(small[0]) / SMALL_LOGIT, float(large[0])
    transform = LogitTransform(scale, cap if cap < scale * LARGE_LOGIT / 2 else None)
    is_exact = torch.allclose(transform.apply_(tested), logits, rtol=1e-4, atol=1e-4)
    return transform if is_exact and scale > 0 else None


def _logits_given(model: Model, outputs: Tensor) -> Tensor:
    """The model's logits if its head gives these outputs. They are empty if the model does not
    apply its head once, to the hidden state of each token."""
    ids, results = upload(torch.zeros(outputs.shape[:2]), model.device, torch.long), []
    try:
        with output_head(model).register_forward_hook(lambda *_: upload(outputs, model.device)):
            hidden = final_hidden_states(
                model, lambda: results.append(model(input_ids=ids, use_cache=False).logits)
            )
    except Exception as error:  # an unknown architecture may use its head in any way
        log.debug("the model's head cannot be intercepted: %s", describe_error(error))
        return torch.empty(0)
    return results[0] if hidden.shape[:-1] == ids.shape else torch.empty(0)
