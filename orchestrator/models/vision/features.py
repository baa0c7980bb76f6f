"""Keeps what vision towers have made of images, so that each is encoded once."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from functools import partial
from threading import Lock

import torch
from torch import Tensor

from orchestrator.models.device import upload
from orchestrator.models.sharded_weights import is_sharded
from orchestrator.models.text_model import Model
from orchestrator.models.vision.cache_size import feature_cache_bytes
from orchestrator.models.vision.tower import encode_image, fingerprint, trains_tower
from orchestrator.progress import LOG_INTERVAL_S
from orchestrator.records import Image
from orchestrator.runtime.hardware import memory_bytes
from orchestrator.wording import counted

log = logging.getLogger(__name__)

Encode = Callable[[Image], Tensor]


class FeatureCache:
    """It is in host memory, and drops what was used least recently, but never its newest entry."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._features: OrderedDict[tuple[str, str], Tensor] = OrderedDict()
        self._bytes, self._lock = 0, Lock()
        self._encoded, self._seconds, self._logged_seconds = 0, 0.0, 0.0

    def get(self, model: Model, tower: str, image: Image) -> Tensor:
        """`tower` is the model's fingerprint."""
        key = tower, image.sha256
        with self._lock:
            if key not in self._features:
                started = time.monotonic()
                # A trainer could not use a tensor that was made in a sampler's inference mode.
                with torch.inference_mode(False), torch.no_grad():
                    self._features[key] = encode_image(model, image).cpu()
                self._bytes += self._features[key].nbytes
                self._log_progress(time.monotonic() - started)
            self._features.move_to_end(key)
            while self._bytes > self.max_bytes and len(self._features) > 1:
                self._bytes -= self._features.popitem(last=False)[1].nbytes
            return upload(self._features[key], model.device)

    def _log_progress(self, seconds: float) -> None:
        """No rollout ends before its batch's images are encoded, which takes minutes on a CPU."""
        self._encoded += 1
        self._seconds += seconds
        if self._seconds - self._logged_seconds >= LOG_INTERVAL_S / 2:
            self._logged_seconds = self._seconds
            images, each = counted(self._encoded, "image"), self._seconds / self._encoded
            log.info("the vision tower has encoded %s so far, in %.2f s each", images, each)

    def clear(self) -> None:
        with self._lock:
            self._features.clear()
            self._bytes = 0


cache = FeatureCache(feature_cache_bytes(memory_bytes()))
"""A process's sampler, trainer, reference and evaluations share it while their towers are equal."""


def forget_features() -> None:
    cache.clear()


def encoder_for(model: Model) -> Encode:
    """For one pass. It takes features from the cache, unless they need a gradient."""
    # FSDP changes the weights that it gathers without torch counting that.
    if (torch.is_grad_enabled() or is_sharded(model)) and trains_tower(model):
        return partial(encode_image, model)
    return partial(cache.get, model, fingerprint(model))


class TowerBackward:
    """Lets the passes of an update share the graph of an image, as they must when a group is too
    large for one. The gradient of its features adds up, and goes through the tower once."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._held: dict[Image, tuple[Tensor, Tensor]] = {}

    def encode(self, image: Image) -> Tensor:
        if image not in self._held:
            features = encode_image(self._model, image)
            self._held[image] = features, features.detach().requires_grad_()
        return self._held[image][1]

    def finish(self, still_needed: Collection[Image]) -> None:
        for image in [each for each in self._held if each not in still_needed]:
            features, detached = self._held.pop(image)
            if detached.grad is not None:
                features.backward(detached.grad)
