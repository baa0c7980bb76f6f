"""A sampling request, and how its next token is drawn."""

import asyncio
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from orchestrator.errors import RunError
from orchestrator.inference.engine import EpisodeCache, Sample, SamplingParams
from orchestrator.records import FinishReason

Detokenize = Callable[[Sequence[int]], str]
Tokens = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class WeightsTag:
    """Identifies one engine's weights between two updates. It is compared by identity, because a
    version number can recur."""

    version: int


@dataclass
class Request:
    """One call of `sample`, from its arrival to its result."""

    prompt: Tokens
    params: SamplingParams
    rng: random.Random
    result: asyncio.Future[Sample]
    cache: EpisodeCache | None
    on_token: Callable[[int], None] | None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    weights: WeightsTag | None = None
    """The weights that drew the first token, which are the oldest that the reply used."""

    @property
    def is_open(self) -> bool:
        """Whether the request has not yet finished, failed or been cancelled."""
        return not self.result.done()

    def append(self, token: int, logprob: float) -> None:
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        if self.on_token and self.is_open:
            with forwarding_errors([self]):
                self.on_token(token)

    def finish_reason(self, detokenize: Detokenize) -> FinishReason | None:
        if self.token_ids[-1] in self.params.stop_token_ids:
            return "stop"
        for stop in self.params.stop:
            # A token has at least one byte. The extra token preserves a word's leading space.
            if stop in detokenize(self.token_ids[-len(stop.encode()) - 1 :]):
                return "stop"
        return "length" if len(self.token_ids) >= self.params.max_new_tokens else None


@contextmanager
def forwarding_errors(requests: Iterable[Request]) -> Iterator[None]:
    """Passes an exception from the block to the callers of these requests, instead of raising
    it."""
    try:
        yield
    except Exception as error:
        fail(requests, error)


def fail(requests: Iterable[Request], error: Exception) -> None:
    for request in requests:
        if request.is_open:
            request.result.set_exception(error)


def pick_tokens(
    logits: Tensor, temperatures: Tensor, top_ps: Tensor, uniforms: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns a token and its logprob for each row, drawn with that row's own number in [0, 1).

    Inverse transform sampling needs one random number for a token, where `multinomial` needs one
    for each entry of the vocabulary. It also keeps a row's draw independent of the other rows.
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
