"""An `Engine` over one server: vLLM, or `rlrun serve`."""

import asyncio
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.errors import RunError
from orchestrator.inference.protocol import EpisodeCache, NewWeights, Sample, SamplingParams
from orchestrator.inference.vllm import probe, updates
from orchestrator.inference.vllm.completions import (
    ServedVersion,
    completion_request,
    read_sample,
    was_aborted,
)
from orchestrator.inference.vllm.gate import Gate
from orchestrator.inference.vllm.server import Server, ServerGoneError

MAX_ABORTS = 3


class VllmClient:
    def __init__(
        self,
        url: str,
        key: str,
        connections: int,
        version: int = 0,
        timeout_s: float = 1800.0,
        is_direct: bool = False,
    ) -> None:
        """`version` is of the weights that the server started with. `timeout_s` is for a call."""
        self._server = Server(url, key, connections, timeout_s, is_direct)
        self.url, self.name, self.max_model_len = self._server.url, "", sys.maxsize
        self.has_known_weights = True
        """False after an update that failed or was another run's, until a full one."""
        self._served = ServedVersion("", None, version)
        self._adapters: set[str] = set()
        self._deferred: list[tuple[Path, int]] = []
        self._turns, self._gate = asyncio.Semaphore(connections), Gate()
        self._changing = asyncio.Lock()
        self._is_asleep = self._is_closed = False

    async def start(self) -> None:
        """For a server that is up. One that was left asleep or paused is woken."""
        match await self._server.get("/v1/models", "data"):
            case [{"id": str(name)} as card, *_]:  # adapters come after the base model
                self.name, self._served = name, ServedVersion(name, None, self._served.version)
            case _:
                raise RunError(f"{self.url} lists no model; is it a vLLM server?")
        if isinstance(length := card.get("max_model_len"), int):
            self.max_model_len = length
        if was_halted := await self._server.is_halted():  # a deep sleep discards the weights
            await self._wake_server()
        self.has_known_weights = not (was_halted or await updates.was_reloaded(self._server))

    async def check_logprobs(self) -> None:
        """For a server that rlrun did not start, and a temperature other than 1."""
        await probe.check_logprobs(self._server, self._served)

    async def is_alive(self) -> bool:
        return await self._server.is_alive()

    async def sample(
        self,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        affinity: str = "",
        cache: EpisodeCache | None = None,
        on_token: Callable[[int], None] | None = None,
        *,
        hints: Mapping[str, Any] | None = None,
    ) -> Sample:
        """`hints` are further fields of the request. `on_token` is called once it is whole."""
        if len(prompt_ids) + params.max_new_tokens > self.max_model_len:
            raise RunError(
                f"a prompt of {len(prompt_ids)} tokens and a reply of {params.max_new_tokens} "
                f"don't fit the context of {self.url}, which is {self.max_model_len}; raise its "
                "--max-model-len, or lower rollout.max_total_tokens"
            )
        async with self._turns:  # before the gate, so that an update waits for no queue
            sample = await self._sample(prompt_ids, params, hints or {})
        await self._unload_unused()
        if on_token:
            for token in sample.token_ids:
                on_token(token)
        return sample

    async def publish(self, weights: NewWeights, version: int) -> None:
        """While the server sleeps, the folder is read only at `wake`."""
        if not isinstance(weights, Path):
            raise TypeError("a server takes its weights from a folder")
        folder = weights.absolute()
        async with self._changing:
            if self._is_asleep:  # an adapter leaves the full weights before it in place
                kept = [each for each in self._deferred if not _is_adapter(each[0])]
                self._deferred = [*(kept if _is_adapter(folder) else ()), (folder, version)]
                return
            try:
                await self._load(folder, version)
            finally:
                self._gate.open()

    async def sleep(self) -> None:
        async with self._changing:
            if not self._is_asleep:
                self._is_asleep = True
                await self._gate.shut()
                await self._server.post("/sleep?level=1")

    async def wake(self) -> None:
        async with self._changing:
            if self._is_asleep:
                await self._wake_server()
                while self._deferred:
                    await self._load(*self._deferred[0])
                    del self._deferred[0]
                self._is_asleep = False
                self._gate.open()

    async def unload_adapters(self) -> None:
        """Before `close`, for a server that goes on."""
        while self._adapters:
            await updates.unload_adapter(self._server, self._adapters.pop())

    async def close(self) -> None:
        """Leaves the server running. Samples that are held fail with `ServerGoneError`."""
        self._is_closed = True
        self._gate.open()
        await self._server.close()

    async def _sample(
        self, prompt: Sequence[int], params: SamplingParams, hints: Mapping[str, Any]
    ) -> Sample:
        for _ in range(MAX_ABORTS):
            await self._gate.wait()
            if self._is_closed:
                raise ServerGoneError(f"the sampling server at {self.url} is no longer in use")
            if not self.has_known_weights:
                raise RunError(
                    f"{self.url} may hold other weights than this run's, since an update failed "
                    "or an earlier run has used it; restart it"
                )
            served = self._served
            with self._gate.using(served.model):
                request = completion_request(served.model, prompt, params)
                reply = await self._server.complete({**hints, **request})
            if not was_aborted(reply):
                return read_sample(reply, served, prompt, params)
        raise ServerGoneError(f"{self.url} aborted a request {MAX_ABORTS} times")

    async def _load(self, folder: Path, version: int) -> None:
        name = updates.publication_name(version)
        if _is_adapter(folder):
            await updates.load_adapter(self._server, folder, name)
            self._adapters.add(name)
            self._served = ServedVersion(name, self._served.label, version)
        else:
            await self._gate.shut()
            self.has_known_weights = False
            await updates.reload_weights(self._server, folder, name)
            self._served, self.has_known_weights = ServedVersion(self.name, name, version), True
        await self._unload_unused()

    async def _unload_unused(self) -> None:
        unused = {n for n in self._adapters - {self._served.model} if not self._gate.is_used(n)}
        self._adapters -= unused
        for name in unused:
            await updates.unload_adapter(self._server, name)

    async def _wake_server(self) -> None:
        await self._server.post("/wake_up")
        if await self._server.is_halted():
            raise RunError(f"{self.url} stays asleep after it was woken")


def _is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()
