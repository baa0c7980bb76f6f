import torch
from torch import Tensor

from orchestrator.errors import RunError


def pick_tokens(
    logits: Tensor, temperatures: Tensor, top_ps: Tensor, uniforms: Tensor
) -> tuple[Tensor, Tensor]:
    """One token and its logprob per row, each decided by that row's own number in [0, 1).

    Inverting the distribution needs one random number a token where `multinomial` needs one
    per word of the vocabulary, and no row's draw depends on its neighbours.
    """
    greedy = temperatures == 0
    logprobs = (logits.float() / temperatures.masked_fill(greedy, 1.0)[:, None]).log_softmax(-1)
    if logprobs[:, 0].isnan().any():  # the softmax spreads a NaN over its row
        raise RunError("the model's output is not finite; lower training.learning_rate")
    tokens = logprobs.argmax(-1) if greedy.any() else None
    if tokens is None or not greedy.all():
        drawn = _draw(_nucleus(logprobs.exp(), top_ps), uniforms)
        tokens = drawn if tokens is None else tokens.where(greedy, drawn)
    return tokens, logprobs.gather(-1, tokens[:, None]).squeeze(-1)


def _nucleus(probabilities: Tensor, top_ps: Tensor) -> Tensor:
    if (top_ps == 1).all():
        return probabilities
    ranked, order = probabilities.sort(dim=-1, descending=True, stable=True)
    beyond = (ranked.cumsum(-1) - ranked >= top_ps[:, None]) & (top_ps < 1)[:, None]
    return probabilities.scatter(-1, order, ranked.masked_fill(beyond, 0.0))


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    cumulative = weights.cumsum(-1)
    total = cumulative[:, -1:]
    # Strictly below the total, or rounding could pick a token that has no weight.
    targets = torch.minimum(uniforms[:, None] * total, total.nextafter(torch.zeros_like(total)))
    return torch.searchsorted(cumulative, targets, right=True).squeeze(-1)
