import ctypes
import gc
import sys


def release_memory() -> None:
    """glibc keeps what is freed, so the next weights would be loaded on top of it."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
