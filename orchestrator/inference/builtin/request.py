"""One call of `sample`, from its arrival to its result."""

import asyncio
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from orchestrator.inference.protocol import EpisodeCache, Sample, SamplingParams
from orchestrator.records import FinishReason

Detokenize = Callable[[Sequence[int]], str]
Tokens = tuple[int, ...]


@dataclass
class Request:
    prompt: Tokens
    params: SamplingParams
    rng: random.Random
    result: asyncio.Future[Sample]
    cache: EpisodeCache | None
    on_token: Callable[[int], None] | None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def is_open(self) -> bool:
        """Not yet finished, failed or cancelled."""
        return not self.result.done()

    def append(self, token: int, logprob: float) -> None:
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        if self.on_token and self.is_open:
            with failing([self]):
                self.on_token(token)

    def finish_reason(self, detokenize: Detokenize) -> FinishReason | None:
        if self.token_ids[-1] in self.params.stop_token_ids:
            return "stop"
        for stop in self.params.stop:
            # A token is at least a byte; one more keeps the space that starts a word.
            if stop in detokenize(self.token_ids[-len(stop.encode()) - 1 :]):
                return "stop"
        return "length" if len(self.token_ids) >= self.params.max_new_tokens else None


@contextmanager
def failing(requests: Iterable[Request]) -> Iterator[None]:
    """An error inside goes to the callers of these requests, and no further."""
    try:
        yield
    except Exception as error:
        for request in requests:
            if request.is_open:
                request.result.set_exception(error)
