"""The size of the cache of images' features, which the plan counts without importing torch."""

MAX_FEATURE_CACHE_BYTES = 8 * 2**30
MEMORY_SHARE = 16
"""Each of eight ranks and their replicas may have a cache."""


def feature_cache_bytes(memory: int | None) -> int:
    """For one process, on a machine with this much memory."""
    return min(MAX_FEATURE_CACHE_BYTES, (memory or MAX_FEATURE_CACHE_BYTES) // MEMORY_SHARE)
