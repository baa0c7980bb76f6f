"""Samples from, and updates the weights of, one server that speaks vLLM's API."""

import asyncio
import math
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from orchestrator.errors import RunError
from orchestrator.inference.engine import EpisodeCache, NewWeights, Sample, SamplingParams
from orchestrator.inference.server import ServerGoneError
from orchestrator.inference.vllm.api import (
    HEALTH_TIMEOUT_S,
    NoRouteError,
    ServedVersion,
    VllmApi,
    completion_request,
    read_sample,
    was_aborted,
)
from orchestrator.inference.vllm.command import MIN_TEMPERATURE
from orchestrator.records import ModelInput
from orchestrator.store.layout import is_adapter_folder

NAME_PREFIX = "rlrun-"
RESET_PAUSES_S = (0.0, 0.05, 0.2, 1.0)

# Ids that every model has, in an order that leaves it unsure of the next.
PROBE_PROMPT = (7, 3, 9)

CALL_TIMEOUT_S = 7 * 86_400.0
"""In effect there is none, since a run watches the server's progress instead."""

MAX_ABORTS = 3


class VllmClient:
    """A `ServerClient` for vLLM, and for `rlrun serve`, which has the same API."""

    def __init__(
        self,
        url: str,
        key: str,
        connections: int,
        version: int = 0,
        timeout_s: float = CALL_TIMEOUT_S,
        is_direct: bool = False,
    ) -> None:
        """`version` is that of the weights that the server started with."""
        self._api = VllmApi(url, key, connections, timeout_s, is_direct)
        self.url, self.name, self.max_model_len = self._api.url, "", sys.maxsize
        self.has_known_weights = True
        self._served = ServedVersion("", None, version)
        self._adapters: set[str] = set()
        self._deferred: list[tuple[Path, int]] = []
        self._slots, self._gate = asyncio.Semaphore(connections), SamplingGate()
        self._update_lock = asyncio.Lock()
        self._is_asleep = self._is_closed = False

    async def start(self) -> None:
        match await self._api.get("/v1/models", "data"):
            case [{"id": str(name)} as card, *_]:  # adapters come after the base model
                self.name, self._served = name, ServedVersion(name, None, self._served.version)
            case _:
                raise RunError(f"{self.url} lists no model; is it a vLLM server?")
        if isinstance(length := card.get("max_model_len"), int):
            self.max_model_len = length
        if was_halted := await self._api.is_halted():  # a deep sleep discards the weights
            await self._wake_server()
        self.has_known_weights = not (was_halted or await _was_reloaded(self._api))

    async def check_logprobs(self) -> None:
        await _check_logprobs(self._api, self._served)

    async def is_alive(self) -> bool:
        return await self._api.is_alive()

    async def has_shut_down(self, timeout_s: float) -> bool:
        return await self._api.has_shut_down(timeout_s)

    async def token_counts(self, timeout_s: float) -> object:
        return await self._api.token_counts(timeout_s)

    async def sample(
        self,
        prompt: ModelInput,
        params: SamplingParams,
        affinity: str = "",
        cache: EpisodeCache | None = None,
        on_token: Callable[[int], None] | None = None,
        *,
        hints: Mapping[str, Any] | None = None,
    ) -> Sample:
        """`hints` are added to the request. `on_token` is called once the reply is complete."""
        prompt_ids = prompt.text_token_ids("the vLLM client")
        if len(prompt_ids) + params.max_new_tokens > self.max_model_len:
            raise RunError(
                f"a prompt of {len(prompt_ids)} tokens and a reply of {params.max_new_tokens} "
                f"don't fit the context of {self.url}, which is {self.max_model_len}; raise its "
                "--max-model-len, or lower rollout.max_total_tokens"
            )
        async with self._slots:  # taken before the gate, so that an update need not wait for it
            sample = await self._sample(prompt_ids, params, hints or {})
        await self._unload_unused()
        if on_token:
            for token in sample.token_ids:
                on_token(token)
        return sample

    async def update_weights(self, weights: NewWeights, version: int) -> None:
        """While the server sleeps, the folder is not read until `wake`."""
        if not isinstance(weights, Path):
            raise TypeError("a server takes its weights from a folder")
        folder = weights.absolute()
        async with self._update_lock:
            if self._is_asleep:  # an adapter leaves the full weights before it in place
                kept = [each for each in self._deferred if not is_adapter_folder(each[0])]
                self._deferred = [*(kept if is_adapter_folder(folder) else ()), (folder, version)]
                return
            try:
                await self._load(folder, version)
            finally:
                self._gate.open()

    async def sleep(self) -> None:
        async with self._update_lock:
            if not self._is_asleep:
                self._is_asleep = True
                await self._gate.close()
                await self._api.post("/sleep?level=1")

    async def wake(self) -> None:
        async with self._update_lock:
            if self._is_asleep:
                await self._wake_server()
                while self._deferred:
                    await self._load(*self._deferred[0])
                    del self._deferred[0]
                self._is_asleep = False
                self._gate.open()

    async def unload_adapters(self) -> None:
        while self._adapters:
            await _unload_adapter(self._api, self._adapters.pop())

    async def close(self) -> None:
        """Leaves the server running. Samples that are waiting fail with `ServerGoneError`."""
        self._is_closed = True
        self._gate.open()
        await self._api.close()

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
                reply = await self._api.complete({**hints, **request})
            if not was_aborted(reply):
                return read_sample(reply, served, prompt, params)
        raise ServerGoneError(f"{self.url} aborted a request {MAX_ABORTS} times")

    async def _load(self, folder: Path, version: int) -> None:
        name = _unique_weights_name(version)
        if is_adapter_folder(folder):
            await _load_adapter(self._api, folder, name)
            self._adapters.add(name)
            self._served = ServedVersion(name, self._served.label, version)
        else:
            await self._gate.close()
            self.has_known_weights = False
            await _reload_weights(self._api, folder, name)
            self._served, self.has_known_weights = ServedVersion(self.name, name, version), True
        await self._unload_unused()

    async def _unload_unused(self) -> None:
        unused = {n for n in self._adapters - {self._served.model} if not self._gate.is_used(n)}
        self._adapters -= unused
        for name in unused:
            await _unload_adapter(self._api, name)

    async def _wake_server(self) -> None:
        await self._api.post("/wake_up")
        if await self._api.is_halted():
            raise RunError(f"{self.url} stays asleep after it was woken")


class SamplingGate:
    """Keeps samples from overlapping with changes to the server."""

    def __init__(self) -> None:
        self._open, self._empty = asyncio.Event(), asyncio.Event()
        self._open.set()
        self._empty.set()
        self._users: Counter[str] = Counter()

    def open(self) -> None:
        self._open.set()

    async def close(self) -> None:
        """Holds back new samples, and waits for those in flight."""
        self._open.clear()
        await self._empty.wait()

    async def wait(self) -> None:
        while not self._open.is_set():  # it may have closed again before this task's turn
            await self._open.wait()

    @contextmanager
    def using(self, model: str) -> Iterator[None]:
        self._users[model] += 1
        self._empty.clear()
        try:
            yield
        finally:
            self._users -= Counter([model])
            if not self._users:
                self._empty.set()

    def is_used(self, model: str) -> bool:
        return model in self._users


def _unique_weights_name(version: int) -> str:
    """vLLM caches prefixes by name, and a resumed run repeats versions, so names must not
    repeat."""
    return f"{NAME_PREFIX}{version}-{secrets.token_hex(4)}"


async def _was_reloaded(api: VllmApi) -> bool:
    """Whether an earlier run has replaced the weights that the server started with."""
    try:
        return str(await api.get("/weight_info", "weight_version")).startswith(NAME_PREFIX)
    except NoRouteError:
        return False


async def _load_adapter(api: VllmApi, folder: Path, name: str) -> None:
    await api.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
    match await api.get("/v1/models", "data"):
        case [*cards] if any(isinstance(card, dict) and card.get("id") == name for card in cards):
            return
    raise RunError(f"{api.url} does not list the adapter that it was given, from {folder}")


async def _unload_adapter(api: VllmApi, name: str) -> None:
    """A failure is harmless here, and the next sample will find out if the server is gone."""
    with suppress(RunError):
        await api.post("/v1/unload_lora_adapter", {"lora_name": name}, HEALTH_TIMEOUT_S)


async def _reload_weights(api: VllmApi, folder: Path, label: str) -> None:
    try:
        await api.post("/pause?mode=wait")
        # First, so that a later run knows even of a reload that broke off.
        is_labelled = await _label(api, label)
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        await api.post("/collective_rpc", reload)
        await _reset_prefix_cache(api)
    except BaseException:
        with suppress(RunError):
            await api.post("/resume", timeout_s=HEALTH_TIMEOUT_S)
        raise
    await api.post("/resume")
    if await api.is_halted():
        raise RunError(f"{api.url} stays paused after an update of its weights")
    if is_labelled and await api.get("/weight_info", "weight_version") != label:
        raise RunError(f"{api.url} reports other weights than it was given, from {folder}")


async def _label(api: VllmApi, label: str) -> bool:
    """Returns False if the server lacks this route, as an attached one may."""
    try:
        await api.post("/update_weight_version", {"new_version": label})
    except NoRouteError:
        return False
    return True


async def _reset_prefix_cache(api: VllmApi) -> None:
    for pause_s in RESET_PAUSES_S:  # it fails while blocks are still held
        await asyncio.sleep(pause_s)
        match await api.post("/reset_prefix_cache"):
            case {"success": True}:
                return
    raise RunError(
        f"{api.url} cannot reset its prefix cache, and would sample from the old weights' "
        "keys and values; is something else using it?"
    )


async def _check_logprobs(api: VllmApi, served: ServedVersion) -> None:
    """By default, vLLM's logprobs are from before the temperature. If they are from after it, the
    likeliest token is all but certain near temperature 0."""

    async def logprob(temperature: float) -> float:
        params = SamplingParams(max_new_tokens=1, temperature=temperature)
        reply = await api.complete(completion_request(served.model, PROBE_PROMPT, params))
        return read_sample(reply, served, PROBE_PROMPT, params).logprobs[0]

    plain, sharpened = await logprob(0.0), await logprob(MIN_TEMPERATURE)
    if plain < math.log(0.99) and math.isclose(plain, sharpened, rel_tol=0.05):
        raise RunError(
            f"{api.url} gives logprobs from before the temperature; restart it with "
            "--logprobs-mode processed_logprobs"
        )
