"""Continuous batching on a GPU: admits requests by the free pages of the KV cache.

A reply takes pages as it grows. When none is left, the newest replies are preempted: they go back
to the queue, and later compute their tokens again and continue. The oldest reply always advances,
so the engine cannot deadlock.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import Tensor

from orchestrator.errors import RunError
from orchestrator.inference.builtin import gpu_memory
from orchestrator.inference.builtin.gpu_memory import page_count
from orchestrator.inference.builtin.paged_decoder import PagedDecoder, Prefill
from orchestrator.inference.builtin.pages import PagePool, PageTable
from orchestrator.inference.builtin.prefix_sharing import CachedPrefix, cached_prefix
from orchestrator.inference.builtin.sampling import (
    BatchSampler,
    Request,
    Tokens,
    WeightsTag,
    fail,
    forwarding_errors,
)
from orchestrator.inference.builtin.scheduler import LoadedModel, Scheduler
from orchestrator.inference.builtin.token_budget import sampling_memory
from orchestrator.inference.engine import EpisodeCache
from orchestrator.models.device import free_memory

RECENT_PROMPTS = 256


@dataclass(frozen=True)
class Row:
    """Between steps, the table holds all of the request's tokens but the last that was drawn."""

    request: Request
    table: PageTable
    weights: WeightsTag
    """The weights that computed the start of the table."""

    @property
    def needs_another_page(self) -> bool:
        return self.request.remaining_tokens - 1 > self.table.room


class PagedScheduler(Scheduler):
    """The cache is allocated at the first request, and kept until `release`."""

    def __init__(self, loaded: LoadedModel, max_batch: int | None) -> None:
        super().__init__(loaded)
        self._max_batch = min(max_batch, gpu_memory.MAX_ROWS) if max_batch else None
        self._rows: list[Row] = []
        self._pool = PagePool(0)
        self._decoder: PagedDecoder | None = None
        self._can_grow = self._has_grown = False
        self._recent: OrderedDict[Tokens, CachedPrefix] = OrderedDict()
        """The latest prompts, by their tokens and by those of their first page."""
        self._sampler: BatchSampler | None = None
        """That of the last step, until the rows or their pages change."""

    @property
    def running(self) -> list[Request]:
        return [row.request for row in self._rows]

    @torch.no_grad()
    def step(self) -> None:
        self.drop_ended()
        with forwarding_errors(self.running):
            self._add_slots()
            if not (self._rows and self._decoder):
                return
            if self._sampler:
                logits = self._decoder.step_same_pages(self._sampler.tokens)
            else:
                self._sampler = self._loaded.sampler(self.running)
                tokens = [row.request.token_ids[-1] for row in self._rows]
                logits = self._decoder.step(tokens, [row.table for row in self._rows])
            self._sample(self._sampler, self._rows, logits)

    def drop_ended(self) -> None:
        if ended := [row for row in self._rows if not row.request.is_open]:
            for row in ended:
                self._pool.release(row.table)
            self._rows = [row for row in self._rows if row.request.is_open]
            self._sampler = None

    def release(self) -> None:
        self.drop_ended()
        if self._decoder:
            self._decoder.release()
        self._pool, self._decoder = PagePool(0), None
        self._recent.clear()

    def _start_queued(self) -> None:
        decoder = self._decoder or self._allocate()
        first, prompts = len(self._rows), self._place_queued()
        if rows := self._rows[first:]:
            self._sampler, requests = None, [row.request for row in rows]
            index_of = {tokens: index for index, tokens in enumerate(prompts)}
            with forwarding_errors(requests):
                try:
                    indices = [index_of[request.context] for request in requests]
                    logits = decoder.prefill(list(prompts.values()), indices)
                except Exception:
                    self._recent.clear()  # it lists tokens that were not computed
                    raise
                self._sample(self._loaded.sampler(requests), rows, logits)
        if self._queue and self._can_grow:
            self._grow()

    def _place_queued(self) -> dict[Tokens, Prefill]:
        """Gives rows to the requests at the front of the queue, and returns their distinct prompts.
        It leaves a page free for every other row that may need one, so that a request which is
        admitted is not preempted at once."""
        prompts: dict[Tokens, Prefill] = {}
        spare = sum(row.needs_another_page for row in self._rows)
        while self._queue:
            request, tokens = self._queue[0], self._queue[0].context
            if len(tokens) > self._pool.tokens and not self._can_grow:
                fail([self._queue.popleft()], self._too_long(request))
                continue
            table = prompts[tokens].table.copy() if tokens in prompts else self._cached(request)
            if not self._pool.has_room(table.new_pages(len(tokens) - len(table)) + spare, table):
                if self._rows or len(tokens) > self._pool.tokens:
                    break
                table = PageTable()  # its cached tokens are spread over too many pages
            prompts.setdefault(tokens, Prefill(tokens, len(table), table))
            self._pool.hold(table)
            self._pool.extend(table, len(tokens) - len(table))
            self._rows.append(Row(self._queue.popleft(), table, self._loaded.weights))
            self._remember(tokens, table)
            spare += request.remaining_tokens > 1
        return prompts

    def _cached(self, request: Request) -> PageTable:
        """Returns the longest start of the request that the current weights have computed."""
        tokens, weights = request.context, self._loaded.weights
        recent = (self._recent.get(key) for key in (request.prompt, _first_page(tokens)))
        tables = (
            self._pool.prefix(prefix.states, prefix.reusable_tokens(tokens))
            for prefix in (cached_prefix(request, weights), *recent)
            if prefix and prefix.weights is weights
        )
        return max(tables, key=len, default=PageTable())

    def _remember(self, tokens: Tokens, table: PageTable) -> None:
        prefix = CachedPrefix(self._loaded.weights, tokens, table.copy())
        for key in (tokens, _first_page(tokens)):
            self._recent[key] = prefix
            self._recent.move_to_end(key)
        while len(self._recent) > RECENT_PROMPTS:
            self._recent.popitem(last=False)

    def _add_slots(self) -> None:
        """Gives each row a slot for its last token, oldest first."""
        index = 0
        while index < len(self._rows):
            if not (table := self._rows[index].table).room:
                self._sampler = None
                if not self._pool.has_room(1):
                    (self._grow if self._can_grow else self._preempt_newest)()
                    continue
            self._pool.extend(table, 1)
            index += 1

    def _preempt_newest(self) -> None:
        row, self._sampler = self._rows.pop(), None
        row.request.cache = row.request.cache or EpisodeCache()
        self._save_prefix(row)  # its first pages may survive until it continues
        self._pool.release(row.table)
        self._queue.appendleft(row.request)

    def _sample(self, sampler: BatchSampler, rows: list[Row], logits: Tensor) -> None:
        for index in sampler.sample(logits, self._loaded.weights, self._loaded.detokenize):
            self._save_prefix(rows[index])

    def _save_prefix(self, row: Row) -> None:
        if cache := row.request.cache:
            cache.state = CachedPrefix(row.weights, row.request.context[:-1], row.table)

    def _allocate(self) -> PagedDecoder:
        model = self._loaded.model
        memory, free = sampling_memory(model), free_memory(model.device)
        workspace = memory.paged_workspace(self._max_batch or gpu_memory.MAX_ROWS)
        page_bytes = gpu_memory.PAGE_TOKENS * memory.cache_per_token
        affordable = int((gpu_memory.USABLE_SHARE * free - workspace) / page_bytes)
        if (most := min(affordable, gpu_memory.MAX_PAGE_READS)) < 1:
            raise RunError(
                f"the GPU has {free / 1e9:.1f} GB free, and sampling needs "
                f"{workspace / gpu_memory.USABLE_SHARE / 1e9:.1f} GB before any KV cache; "
                "free some of its memory, or use a smaller model"
            )
        pages = int(min(self._pages_needed(), most))
        self._pool, self._can_grow = PagePool(pages), pages < most
        self._decoder = PagedDecoder(model, self._pool.tokens)
        return self._decoder

    def _pages_needed(self) -> float:
        """Estimates the most that a full batch can take, from the requests that have arrived. An
        episode with more turns may reach any length."""
        if self._has_grown or any(request.cache for request in self._queue):
            return math.inf
        pages = sum(page_count(len(prompt)) for prompt in {each.prompt for each in self._queue})
        pages += sum(page_count(request.params.max_new_tokens) for request in self._queue)
        return math.ceil(pages * (self._max_batch or len(self._queue)) / len(self._queue))

    def _grow(self) -> None:
        """The estimate was too low, so from now on the cache takes all the memory that it may. The
        old one is freed first, and the running requests compute their tokens again."""
        self.drop_ended()
        while self._rows:
            self._preempt_newest()
        self._has_grown = True
        self.release()

    def _too_long(self, request: Request) -> RunError:
        return RunError(
            f"a prompt of {len(request.prompt):,} tokens and its reply of "
            f"{len(request.token_ids):,} so far do not fit in the GPU's KV cache, which has room "
            f"for {self._pool.tokens:,}; lower rollout.max_total_tokens, or free some GPU memory"
        )


def _first_page(tokens: Tokens) -> Tokens:
    return tokens[: gpu_memory.PAGE_TOKENS]
