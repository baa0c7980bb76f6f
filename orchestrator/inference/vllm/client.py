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

from orchestrator.config.vllm import MIN_TEMPERATURE
from orchestrator.errors import RunError
from orchestrator.inference.engine import EpisodeCache, NewWeights, Sample, SamplingParams
from orchestrator.inference.vllm.api import (
    HEALTH_TIMEOUT_S,
    NoRouteError,
    ServedVersion,
    ServerGoneError,
    VllmApi,
    completion_request,
    read_sample,
    was_aborted,
)
from orchestrator.records import ModelInput


class SamplingGate:
    def __init__(self) -> None:
        self._open, self._empty = asyncio.Event(), asyncio.Event()
        self._open.set()
        self._empty.set()
        self._users: Counter[str] = Counter()

    def open(self) -> None:
        self._open.set()

    async def shut(self) -> None:
        """Holds new samples, and waits for those under way, each of which has a deadline."""
        self._open.clear()
        await self._empty.wait()

    async def wait(self) -> None:
        while not self._open.is_set():  # it may have shut again before this task's turn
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


NAME_PREFIX = "rlrun-"
RESET_PAUSES_S = (0.0, 0.05, 0.2, 1.0)


def unique_weights_name(version: int) -> str:
    """Never used before: cached prefixes go by name, and a resumed run repeats its versions."""
    return f"{NAME_PREFIX}{version}-{secrets.token_hex(4)}"


async def was_reloaded(server: VllmApi) -> bool:
    """Whether an earlier run has replaced the weights that the server started with."""
    try:
        return str(await server.get("/weight_info", "weight_version")).startswith(NAME_PREFIX)
    except NoRouteError:
        return False


async def load_adapter(server: VllmApi, folder: Path, name: str) -> None:
    await server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
    match await server.get("/v1/models", "data"):
        case [*cards] if any(isinstance(card, dict) and card.get("id") == name for card in cards):
            return
    raise RunError(f"{server.url} does not list the adapter that it was given, from {folder}")


async def unload_adapter(server: VllmApi, name: str) -> None:
    """A failure costs only a name, and the next sample finds out if the server is gone."""
    with suppress(RunError):
        await server.post("/v1/unload_lora_adapter", {"lora_name": name}, HEALTH_TIMEOUT_S)


async def reload_weights(server: VllmApi, folder: Path, label: str) -> None:
    try:
        await server.post("/pause?mode=wait")
        # First, so that a later run knows even of a reload that broke off.
        is_labelled = await _label(server, label)
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        await server.post("/collective_rpc", reload)
        await _reset_prefix_cache(server)
    except BaseException:
        with suppress(RunError):
            await server.post("/resume", timeout_s=HEALTH_TIMEOUT_S)
        raise
    await server.post("/resume")
    if await server.is_halted():
        raise RunError(f"{server.url} stays paused after an update of its weights")
    if is_labelled and await server.get("/weight_info", "weight_version") != label:
        raise RunError(f"{server.url} reports other weights than it was given, from {folder}")


async def _label(server: VllmApi, label: str) -> bool:
    """A server that is attached to may lack this endpoint."""
    try:
        await server.post("/update_weight_version", {"new_version": label})
    except NoRouteError:
        return False
    return True


async def _reset_prefix_cache(server: VllmApi) -> None:
    for pause_s in RESET_PAUSES_S:  # it fails while blocks are still held
        await asyncio.sleep(pause_s)
        match await server.post("/reset_prefix_cache"):
            case {"success": True}:
                return
    raise RunError(
        f"{server.url} can't reset its prefix cache, and would sample from the old weights' "
        "keys and values; is something else using it?"
    )


# Ids that every model has, in an order that leaves it unsure of the next.
PROBE_PROMPT = (7, 3, 9)


async def check_logprobs(server: VllmApi, served: ServedVersion) -> None:
    """Near temperature 0 the likeliest token is all but certain."""

    async def logprob(temperature: float) -> float:
        params = SamplingParams(max_new_tokens=1, temperature=temperature)
        reply = await server.complete(completion_request(served.model, PROBE_PROMPT, params))
        return read_sample(reply, served, PROBE_PROMPT, params).logprobs[0]

    plain, sharpened = await logprob(0.0), await logprob(MIN_TEMPERATURE)
    if plain < math.log(0.99) and math.isclose(plain, sharpened, rel_tol=0.05):
        raise RunError(
            f"{server.url} gives logprobs from before the temperature; restart it with "
            "--logprobs-mode processed_logprobs"
        )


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
        self._server = VllmApi(url, key, connections, timeout_s, is_direct)
        self.url, self.name, self.max_model_len = self._server.url, "", sys.maxsize
        self.has_known_weights = True
        """False after an update that failed or was another run's, until a full one."""
        self._served = ServedVersion("", None, version)
        self._adapters: set[str] = set()
        self._deferred: list[tuple[Path, int]] = []
        self._turns, self._gate = asyncio.Semaphore(connections), SamplingGate()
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
        self.has_known_weights = not (was_halted or await was_reloaded(self._server))

    async def check_logprobs(self) -> None:
        """For a server that rlrun did not start, and a temperature other than 1."""
        await check_logprobs(self._server, self._served)

    async def is_alive(self) -> bool:
        return await self._server.is_alive()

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
        """`hints` are further fields of the request. `on_token` is called once it is whole."""
        prompt_ids = prompt.text_token_ids("the vLLM client")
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

    async def update_weights(self, weights: NewWeights, version: int) -> None:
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
            await unload_adapter(self._server, self._adapters.pop())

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
        name = unique_weights_name(version)
        if _is_adapter(folder):
            await load_adapter(self._server, folder, name)
            self._adapters.add(name)
            self._served = ServedVersion(name, self._served.label, version)
        else:
            await self._gate.shut()
            self.has_known_weights = False
            await reload_weights(self._server, folder, name)
            self._served, self.has_known_weights = ServedVersion(self.name, name, version), True
        await self._unload_unused()

    async def _unload_unused(self) -> None:
        unused = {n for n in self._adapters - {self._served.model} if not self._gate.is_used(n)}
        self._adapters -= unused
        for name in unused:
            await unload_adapter(self._server, name)

    async def _wake_server(self) -> None:
        await self._server.post("/wake_up")
        if await self._server.is_halted():
            raise RunError(f"{self.url} stays asleep after it was woken")


def _is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()
