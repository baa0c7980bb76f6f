"""Samples from, and updates the weights of, one server that speaks vLLM's API."""

import asyncio
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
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
from orchestrator.inference.vllm.banned_tokens import sample_without
from orchestrator.inference.vllm.images import (
    ImagesByUpload,
    ImageSender,
    ImagesInRequest,
    changes_tower,
)
from orchestrator.inference.vllm.probes import check_adapter, check_logprobs
from orchestrator.models.vision.processor import Processor
from orchestrator.records import ModelInput
from orchestrator.store.layout import is_adapter_folder

NAME_PREFIX = "rlrun-"
RESET_PAUSES_S = (0.0, 0.05, 0.2, 1.0)

CALL_TIMEOUT_S = 7 * 86_400.0
"""In effect there is none, since a run watches the server's progress instead."""

MAX_ABORTS = 3

PAUSE_WHEN_IDLE = "/pause?mode=wait"
# Clearing the cache would make the server compute every reply under way again.
PAUSE_IN_FLIGHT = "/pause?mode=keep&clear_cache=false"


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
        probe_folder: Path | None = None,
        processor: Processor | None = None,
    ) -> None:
        """`version` is that of the weights that the server started with. Given a `probe_folder`
        that the server can read, it checks that the server applies the first adapter. The
        `processor` is that of a model that sees."""
        self._api = VllmApi(url, key, connections, timeout_s, is_direct)
        self.url, self.name, self.max_model_len = self._api.url, "", sys.maxsize
        self.has_known_weights = True
        self._served = ServedVersion("", None, version)
        self._probe_folder = probe_folder
        self._images: ImageSender = ImagesInRequest(self._api, processor)
        self._banned = processor.token_ids if processor else frozenset()
        self._is_vllm_with_tower, self._has_image_features = processor is not None, False
        self._tower_adapter: str | None = None
        """The name of the latest adapter, if vLLM would show it images through the base's tower."""
        self._adapters: set[str] = set()
        self._has_had_adapter = False
        self._labels: list[str] = []
        self._full_weights: tuple[Path, int] | None = None
        self._deferred: list[tuple[Path, int]] = []
        self._slots, self._gate = asyncio.Semaphore(connections), SamplingGate()
        self._update_lock = asyncio.Lock()
        self._is_asleep = self._has_discarded_weights = self._is_closed = False

    async def start(self) -> None:
        match await self._api.get("/v1/models", "data"):
            case [{"id": str(name)} as card, *_]:  # adapters come after the base model
                self.name, self._served = name, ServedVersion(name, None, self._served.version)
            case _:
                raise RunError(f"{self.url} lists no model; is it a vLLM server?")
        if isinstance(length := card.get("max_model_len"), int):
            self.max_model_len = length
        if card.get("owned_by") == "rlrun":  # its engine bans the vision tokens by itself
            self._images, self._banned = ImagesByUpload(self._api), frozenset()
            self._is_vllm_with_tower = False
        if was_halted := await self._api.is_halted():  # a deep sleep discards the weights
            await self._wake_server()
        self.has_known_weights = not (was_halted or await _was_reloaded(self._api))

    async def check_logprobs(self) -> None:
        await check_logprobs(self._api, self._served)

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
        if len(prompt) + params.max_new_tokens > self.max_model_len:
            raise RunError(
                f"a prompt of {len(prompt)} tokens and a reply of {params.max_new_tokens} "
                f"don't fit the context of {self.url}, which is {self.max_model_len}; lower "
                "rollout.max_total_tokens to that, or give the server more memory, and if you "
                "started it, a larger --max-model-len"
            )
        async with self._slots:  # taken before the gate, so that an update need not wait for it
            if banned := self._banned - params.stop_token_ids:
                sample = await sample_without(banned, self._sample, prompt, params)
            else:
                sample = await self._sample(prompt, params, hints or {})
        await self._unload_unused()
        if on_token:
            for token in sample.token_ids:
                on_token(token)
        return sample

    async def update_weights(self, weights: NewWeights, version: int) -> None:
        """Replies under way continue, and keep the version that they began with. While the server
        sleeps, the folder is not read until `wake`."""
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
        """Full weights are about to be replaced, so level 2 discards them and saves two copies. An
        adapter needs its base model back, as does a server that has had no update."""
        async with self._update_lock:
            if self._is_asleep:
                return
            self._is_asleep = True
            await self._gate.drain()
            if self._full_weights and not self._has_had_adapter:
                # They are loaded again only if no others have come by the time that it wakes.
                self._has_discarded_weights, self._deferred = True, [self._full_weights]
            await self._api.post(f"/sleep?level={2 if self._has_discarded_weights else 1}")

    async def wake(self) -> None:
        async with self._update_lock:
            if not self._is_asleep:
                return
            if self._has_discarded_weights:
                # The KV cache comes last, which leaves the reload its memory.
                await self._api.post("/wake_up?tags=weights")
                await self._replace_weights(*self._deferred[0])
                await self._wake_server("/wake_up?tags=kv_cache")
                self._has_discarded_weights = False
                del self._deferred[0]
            else:
                await self._wake_server()
            while self._deferred:
                await self._load(*self._deferred[0])
                del self._deferred[0]
            self._is_asleep = False
            self._gate.open()

    async def unload_adapters(self) -> None:
        while self._adapters:
            await self._api.unload_adapter(self._adapters.pop())

    async def close(self) -> None:
        """Leaves the server running. Samples that are waiting fail with `ServerGoneError`."""
        self._is_closed = True
        self._gate.open()
        await self._api.close()

    async def _sample(
        self, prompt: ModelInput, params: SamplingParams, fields: Mapping[str, Any]
    ) -> Sample:
        ids = prompt.token_ids
        for _ in range(MAX_ABORTS):
            await self._gate.wait()
            if self._is_closed:
                raise ServerGoneError(f"the sampling server at {self.url} is no longer in use")
            self._require_known_weights()
            served, earlier_labels = self._served, len(self._labels)
            with self._gate.using(served.model):
                request = {**fields, **completion_request(served, ids, params)}
                if prompt.images:
                    if served.model == self._tower_adapter:
                        raise RunError(
                            "vLLM would leave out this adapter's layers in the vision tower; first "
                            'merge it with a stage of kind `export`, or use engine = "builtin"'
                        )
                    self._has_image_features = self._is_vllm_with_tower
                    reply = await self._images.complete(request, prompt)
                else:
                    reply = await self._api.complete(request)
            self._require_known_weights()  # an update may have failed in the middle of the reply
            if not was_aborted(reply):
                return read_sample(reply, served, ids, params, self._labels[earlier_labels:])
        raise ServerGoneError(f"{self.url} aborted a request {MAX_ABORTS} times")

    def _require_known_weights(self) -> None:
        if not self.has_known_weights:
            raise RunError(
                f"{self.url} may hold other weights than this run's, since an update failed or an "
                "earlier run has used it; restart it"
            )

    async def _load(self, folder: Path, version: int) -> None:
        await (self._add_adapter if is_adapter_folder(folder) else self._reload)(folder, version)
        await self._unload_unused()

    async def _add_adapter(self, folder: Path, version: int) -> None:
        if self._probe_folder and not self._has_had_adapter:
            await check_adapter(self._api, self._served, folder, self._probe_folder)
        name, current = _unique_weights_name(version), self._served.model
        if self._is_vllm_with_tower and await asyncio.to_thread(changes_tower, folder):
            self._tower_adapter = name
        await self._api.load_adapter(name, folder, current if current in self._adapters else None)
        self._adapters.add(name)
        self._has_had_adapter = True
        self._served = replace(self._served, model=name, version=version)

    async def _reload(self, folder: Path, version: int) -> None:
        """Pauses the server for as long as it takes to replace its full weights."""
        self._gate.close()
        # A reload makes the server forget its adapters. vLLM's workers also forget their images'
        # features, and only a pause that clears the caches tells its scheduler so.
        if self._adapters or self._has_image_features:
            await self._gate.drain()
        is_idle = self._gate.is_empty
        try:
            await self._api.post(PAUSE_WHEN_IDLE if is_idle else PAUSE_IN_FLIGHT)
            await self._replace_weights(folder, version)
            if is_idle:  # our own requests are salted, but those of the server's next user are not
                await _reset_prefix_cache(self._api)
            await self._api.post("/resume")
            if await self._api.is_halted():
                raise RunError(f"{self.url} stays paused after an update of its weights")
        except BaseException:
            self.has_known_weights = False
            with suppress(RunError):
                await self._api.post("/resume", timeout_s=HEALTH_TIMEOUT_S)
            raise

    async def _replace_weights(self, folder: Path, version: int) -> None:
        """The server must not be sampling."""
        label = _unique_weights_name(version)
        self._labels.append(label)
        # First, so that a later run knows even of a reload that broke off.
        is_labelled = await _label(self._api, label)
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        await self._api.post("/collective_rpc", reload)
        if is_labelled and await self._api.get("/weight_info", "weight_version") != label:
            raise RunError(f"{self.url} reports other weights than it was given, from {folder}")
        self._served, self.has_known_weights = ServedVersion(self.name, label, version), True
        self._full_weights = folder, version

    async def _unload_unused(self) -> None:
        unused = {n for n in self._adapters - {self._served.model} if not self._gate.is_used(n)}
        self._adapters -= unused
        for name in unused:
            await self._api.unload_adapter(name)

    async def _wake_server(self, path: str = "/wake_up") -> None:
        await self._api.post(path)
        if await self._api.is_halted():
            raise RunError(f"{self.url} stays asleep after it was woken")


class SamplingGate:
    """Holds back new samples while the server changes, and counts those in flight."""

    def __init__(self) -> None:
        self._open, self._empty = asyncio.Event(), asyncio.Event()
        self._open.set()
        self._empty.set()
        self._users: Counter[str] = Counter()

    def open(self) -> None:
        self._open.set()

    def close(self) -> None:
        self._open.clear()

    async def drain(self) -> None:
        """Closes the gate, and waits for the samples in flight."""
        self.close()
        await self._empty.wait()

    @property
    def is_empty(self) -> bool:
        return not self._users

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
