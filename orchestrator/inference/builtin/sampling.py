"""A sampling request, and how its next token is drawn."""

import asyncio
import math
import random
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from orchestrator.errors import RunError
from orchestrator.heartbeat import beat
from orchestrator.inference.builtin import gpu_memory
from orchestrator.inference.builtin.logprobs import score_tokens
from orchestrator.inference.engine import EpisodeCache, Sample, SamplingParams
from orchestrator.models.device import upload
from orchestrator.models.vision.keys import Keys
from orchestrator.records import FinishReason, ImageSpan

Detokenize = Callable[[Sequence[int]], str]
Tokens = Keys
"""Token ids, but for each placeholder a key of its image. So no cache can confuse two images."""

WEIGHT_UNITS = 2.0**52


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
    images: Sequence[ImageSpan]
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    weights: WeightsTag | None = None
    """The weights that drew the first token, which are the oldest that the reply used."""

    @property
    def is_open(self) -> bool:
        """Whether the request has not yet finished, failed or been cancelled."""
        return not self.result.done()

    @property
    def context(self) -> Tokens:
        """The tokens that the next one follows."""
        return (*self.prompt, *self.token_ids) if self.token_ids else self.prompt

    @property
    def remaining_tokens(self) -> int:
        return self.params.max_new_tokens - len(self.token_ids)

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
        traceback.clear_frames(error.__traceback__)  # or their tensors would live as long as it
        fail(requests, error)


def fail(requests: Iterable[Request], error: Exception) -> None:
    for request in requests:
        if request.is_open:
            request.result.set_exception(error)


class BatchSampler:
    """Draws the next tokens of one list of requests, whose settings it keeps on the device."""

    def __init__(
        self, requests: Sequence[Request], device: torch.device, banned_ids: Tensor | None
    ) -> None:
        self.requests, self._banned_ids = requests, banned_ids
        temperatures = [float(request.params.temperature) for request in requests]
        top_ps = [float(request.params.top_p) for request in requests]
        self._temperatures = upload(temperatures, device)
        self._top_ps = upload(top_ps, device) if min(top_ps) < 1 else None
        self._any_greedy, self._all_greedy = not all(temperatures), not any(temperatures)

    def sample(self, logits: Tensor, weights: WeightsTag, detokenize: Detokenize) -> list[int]:
        """Adds a token to each request, and returns the rows that it finished. `tokens` then has
        the new tokens on the device."""
        picked = self._pick(logits)
        self.tokens = picked[0].long()
        tokens, logprobs = picked.tolist()  # the host's one wait for the device
        if any(map(math.isnan, logprobs)):  # the softmax spreads a NaN over its row
            raise RunError("the model's output is not finite; lower training.learning_rate")
        finished = []
        for row, request in enumerate(self.requests):
            request.weights = request.weights or weights
            if record := request.params.record:
                rows = slice(row, row + 1)
                record.tokens += score_tokens(
                    logits[rows], self.tokens[rows], record.alternatives, self._banned_ids
                )
            request.append(int(tokens[row]), logprobs[row])
            if request.is_open and (reason := request.finish_reason(detokenize)):
                version = request.weights.version
                request.result.set_result(
                    Sample(request.token_ids, request.logprobs, reason, version)
                )
                finished.append(row)
        beat()
        return finished

    def _pick(self, logits: Tensor) -> Tensor:
        """Returns the tokens and the logprobs in one tensor. float32 holds any token id exactly."""
        uniforms = upload([request.rng.random() for request in self.requests], logits.device)
        size, parts = max(1, gpu_memory.SAMPLED_LOGITS // logits.shape[1]), []
        for start in range(0, len(logits), size):
            rows = slice(start, start + size)
            tokens, logprobs = pick_tokens(
                logits[rows],
                self._temperatures[rows],
                None if self._top_ps is None else self._top_ps[rows],
                None if self._all_greedy else uniforms[rows],
                self._any_greedy,
                self._banned_ids,
            )
            parts.append(torch.stack([tokens.float(), logprobs]))
        return torch.cat(parts, 1)


def pick_tokens(
    logits: Tensor,
    temperatures: Tensor,
    top_ps: Tensor | None,
    uniforms: Tensor | None,
    any_greedy: bool = True,
    banned_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns a token and its logprob for each row, drawn with that row's own number in [0, 1).
    `top_ps` may be None if all are 1, and `uniforms` if every row is greedy. The caller says so,
    because reading the tensors would make the host wait. Neither top-p nor `banned_ids` changes a
    logprob.

    Inverse transform sampling needs one random number for a token, where `multinomial` needs one
    for each entry of the vocabulary. It also keeps a row's draw independent of the other rows.
    """
    greedy = temperatures == 0
    logprobs = (logits.float() / temperatures.masked_fill(greedy, 1.0)[:, None]).log_softmax(-1)
    allowed = logprobs if banned_ids is None else logprobs.index_fill(-1, banned_ids, -math.inf)
    if uniforms is None:
        tokens = allowed.argmax(-1)
    else:
        # Normalized again, since the banned ids may have had nearly all the probability.
        weights = allowed.exp() if banned_ids is None else allowed.softmax(-1)
        tokens = _draw(weights if top_ps is None else _nucleus(weights, top_ps), uniforms)
        if any_greedy:
            tokens = allowed.argmax(-1).where(greedy, tokens)
    return tokens, logprobs.gather(-1, tokens[:, None]).squeeze(-1)


def _nucleus(probabilities: Tensor, top_ps: Tensor) -> Tensor:
    ranked, order = probabilities.sort(dim=-1, descending=True, stable=True)
    beyond = (ranked.cumsum(-1) - ranked >= top_ps[:, None]) & (top_ps < 1)[:, None]
    return probabilities.scatter(-1, order, ranked.masked_fill(beyond, 0.0))


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    # A GPU adds in parallel. Its floating-point sums could rise at a token that has no weight, and
    # that token could be drawn. Integers add up exactly.
    cumulative = (weights if weights.is_cpu else (weights * WEIGHT_UNITS).long()).cumsum(-1)
    total = cumulative[:, -1:]
    # Strictly below the total, or rounding could pick a token that has no weight.
    highest = total.nextafter(torch.zeros_like(total)) if weights.is_cpu else total - 1
    targets = torch.minimum((uniforms[:, None] * total).to(total.dtype), highest)
    tokens = torch.searchsorted(cumulative, targets, right=True).squeeze(-1)
    return tokens.clamp_(max=weights.shape[1] - 1)  # a row of NaNs can end beyond the vocabulary
