"""The model's own logprobs of given tokens, with the likeliest alternatives to each."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from orchestrator.inference.engine import ScoredToken
from orchestrator.models.device import upload
from orchestrator.models.text_model import Model, unwrap_peft

LOGITS_AT_ONCE = 2**24


def score_tokens(
    logits: Tensor, tokens: Tensor, alternatives: int, banned_ids: Tensor | None = None
) -> list[ScoredToken]:
    """Each token is scored by the row of logits at its position. No banned id is an alternative."""
    logprobs = logits.float().log_softmax(-1)
    own = logprobs.gather(-1, tokens[:, None]).squeeze(-1)
    allowed = logprobs.shape[-1]
    if banned_ids is not None:
        logprobs = logprobs.index_fill(-1, banned_ids, -math.inf)
        allowed -= len(banned_ids)
    best, ids = logprobs.topk(min(alternatives, allowed))
    others = (
        tuple(zip(*row, strict=True)) for row in zip(ids.tolist(), best.tolist(), strict=True)
    )
    return list(map(ScoredToken, tokens.tolist(), own.tolist(), others))


@torch.no_grad()
def score_prompt(model: Model, prompt: Sequence[int], alternatives: int) -> list[ScoredToken]:
    """Scores each token but the first, which follows nothing."""
    ids, scored = upload(list(prompt), model.device), list[ScoredToken]()
    for logits in _logits_in_chunks(model, ids[None, :-1]) if len(prompt) > 1 else ():
        start = len(scored) + 1
        scored += score_tokens(logits, ids[start : start + len(logits)], alternatives)
    return scored


def _logits_in_chunks(model: Model, ids: Tensor) -> Iterator[Tensor]:
    """A long prompt's logits can take more memory than the model. So the head's input is held back,
    and then given to it piece by piece, each within a pass over one token. That keeps whatever the
    model does after its head, such as scaling."""
    head, held = unwrap_peft(model).get_output_embeddings(), list[Tensor]()

    def hold_back(_: object, inputs: tuple[Tensor]) -> Tensor:
        held.append(inputs[0])
        return inputs[0][:, :1]

    with head.register_forward_pre_hook(hold_back):
        logits = model(input_ids=ids, use_cache=False).logits[0]
    if not held:  # the model uses its head's weights without calling it
        yield logits
        return
    for piece in held[0].split(max(1, LOGITS_AT_ONCE // logits.shape[-1]), dim=1):
        with head.register_forward_pre_hook(lambda _, __, piece=piece: piece):
            logits = model(input_ids=ids[:, :1], use_cache=False).logits[0]
        yield logits
