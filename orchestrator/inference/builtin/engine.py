import asyncio
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from orchestrator.heartbeat import beat
from orchestrator.inference.builtin.decoders import (
    Decoder,
    PaddedDecoder,
    PlainDecoder,
    cache_can_be_shared,
)
from orchestrator.inference.builtin.linear import suited_layers, weights_first
from orchestrator.inference.builtin.sampling import pick_tokens
from orchestrator.inference.protocol import EpisodeCache, Sample, SamplingParams
from orchestrator.models.architecture import is_maskable
from orchestrator.models.loading import Model
from orchestrator.records import FinishReason

Detokenize = Callable[[Sequence[int]], str]


@dataclass
class Request:
    prompt: tuple[int, ...]
    params: SamplingParams
    rng: random.Random
    result: asyncio.Future[Sample]
    on_token: Callable[[int], None] | None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def finish_reason(self, detokenize: Detokenize) -> FinishReason | None:
        if self.token_ids[-1] in self.params.stop_token_ids:
            return "stop"
        for stop in self.params.stop:
            # A token is at least a byte; one more keeps the space that starts a word.
            if stop in detokenize(self.token_ids[-len(stop.encode()) - 1 :]):
                return "stop"
        return "length" if len(self.token_ids) >= self.params.max_new_tokens else None


class BuiltinEngine:
    """Decodes together the requests that arrive in one turn of the event loop.

    It computes on the loop's own thread and yields between tokens, because a second thread
    would bring a second pool of math threads to compete for the cores. No cache outlives its
    batch, so none can be stale.
    """

    def __init__(self, model: Model, detokenize: Detokenize, version: int = 0) -> None:
        self._model = model
        self._detokenize = detokenize
        self._version = version
        self._use_cache = is_maskable(model) or cache_can_be_shared(model)
        self._linear_layers = suited_layers(model)
        self._waiting: list[Request] = []
        self._servers: set[asyncio.Task[None]] = set()
        self._busy = asyncio.Lock()
        self._awake = asyncio.Event()
        self._awake.set()

    async def sample(
        self,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        affinity: str = "",
        cache: EpisodeCache | None = None,
        on_token: Callable[[int], None] | None = None,
    ) -> Sample:
        result = asyncio.get_running_loop().create_future()
        if not self._waiting:
            server = asyncio.create_task(self._serve_waiting())
            self._servers.add(server)
            server.add_done_callback(self._servers.discard)
        rng = random.Random(params.seed)
        self._waiting.append(Request(tuple(prompt_ids), params, rng, result, on_token))
        sample: Sample = await result
        return sample

    async def publish(self, weights: Mapping[str, Tensor], version: int) -> None:
        async with self._busy:
            parameters = dict(self._model.named_parameters())
            for name, weight in weights.items():
                if weight is not parameters[name]:  # a colocated trainer shares the model
                    parameters[name].detach().copy_(weight.detach())
            self._version = version

    async def sleep(self) -> None:
        self._awake.clear()
        async with self._busy:
            torch.cuda.empty_cache()

    async def wake(self) -> None:
        self._awake.set()

    async def _serve_waiting(self) -> None:
        await self._awake.wait()
        async with self._busy:
            requests, self._waiting = self._waiting, []
            try:
                for decoder, batch in self._batches(requests):
                    await self._generate(decoder, batch)
            except Exception as error:
                for request in requests:
                    if not request.result.done():
                        request.result.set_exception(error)

    def _batches(self, requests: list[Request]) -> Iterator[tuple[Decoder, list[Request]]]:
        if is_maskable(self._model):
            yield PaddedDecoder(self._model), requests
            return
        for length in sorted({len(request.prompt) for request in requests}):
            batch = [request for request in requests if len(request.prompt) == length]
            yield PlainDecoder(self._model, self._use_cache), batch

    async def _generate(self, decoder: Decoder, running: list[Request]) -> None:
        prompts = {
            prompt: row for row, prompt in enumerate(dict.fromkeys(r.prompt for r in running))
        }
        with torch.no_grad():
            rows = self._tensor([prompts[request.prompt] for request in running])
            logits = decoder.prefill(list(prompts))[rows]
            decoder.select(rows)
        while True:
            self._extend(running, logits)
            beat()
            await asyncio.sleep(0)
            unfinished = [row for row, request in enumerate(running) if not request.result.done()]
            if not unfinished:
                return
            with torch.no_grad(), weights_first(self._linear_layers, len(unfinished)):
                if len(unfinished) < len(running):
                    decoder.select(self._tensor(unfinished))
                    running = [running[row] for row in unfinished]
                logits = decoder.advance(self._tensor([r.token_ids[-1] for r in running]))

    def _extend(self, running: list[Request], logits: Tensor) -> None:
        tokens, logprobs = pick_tokens(
            logits,
            temperatures=self._tensor([float(r.params.temperature) for r in running]),
            top_ps=self._tensor([float(r.params.top_p) for r in running]),
            uniforms=self._tensor([r.rng.random() for r in running]),
        )
        for request, token, logprob in zip(
            running, tokens.tolist(), logprobs.tolist(), strict=True
        ):
            request.token_ids.append(token)
            request.logprobs.append(logprob)
            if request.on_token and not request.result.cancelled():
                request.on_token(token)
            reason = request.finish_reason(self._detokenize)
            if reason and not request.result.cancelled():
                sample = Sample(request.token_ids, request.logprobs, reason, self._version)
                request.result.set_result(sample)

    def _tensor(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, device=self._model.device)
