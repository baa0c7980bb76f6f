import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def release_memory() -> None:
    """glibc keeps what is freed, so the next weights would be loaded on top of it."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """Going through all that torch and transformers have imported takes a third of a second."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
