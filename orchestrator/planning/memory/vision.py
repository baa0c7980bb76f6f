"""The memory that images take outside the decoder. Every size is in bytes."""

import math

from orchestrator.models.vision.cache_size import feature_cache_bytes
from orchestrator.planning.memory.workload import Bytes, Workload


def encoding(work: Workload) -> int:
    """Images go through the tower one at a time, and without gradients so do its layers."""
    tower = work.shape.vision
    numbers = 8 * tower.width + (2 + tower.is_gated) * tower.mlp_width
    return _patches(work) * numbers * work.dtype_bytes + _pixel_values(work)


def tower_in_pass(work: Workload, tokens: int) -> int:
    """A trained tower keeps each layer's input for every image in a pass of this many tokens, and
    computes one layer again at a time, with its gradients."""
    if not (work.images and work.trains_vision):
        return encoding(work)
    tower = work.shape.vision
    kept = _patches(work) * (tower.layers + 2) * tower.width * work.dtype_bytes
    count = max(work.images.in_prompt, tokens // work.images.tokens)
    return count * (kept + _pixel_values(work)) + 2 * encoding(work)


def image_cache(work: Workload) -> Bytes:
    """The features that a process keeps of the images that it has met, in host memory. A trained
    tower makes new ones at each step."""
    if not work.images:
        return Bytes()
    limit = feature_cache_bytes(work.host_memory if work.device.is_gpu else work.device.capacity)
    count = math.inf if work.trains_vision else work.distinct_images or math.inf
    each = work.images.tokens * work.shape.hidden * work.dtype_bytes
    return Bytes(image_cache=int(min(limit, count * each)))


def _patches(work: Workload) -> int:
    side = work.shape.vision.patch_side
    return work.images.pixels // side**2 if work.images and side else 0


def _pixel_values(work: Workload) -> int:
    """Three channels in float32."""
    return 12 * work.images.pixels if work.images else 0
