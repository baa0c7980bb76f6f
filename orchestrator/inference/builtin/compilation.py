"""`torch.compile` and CUDA graphs. Without them, launching a decoding step's kernels takes the host
several times as long as running them takes the GPU."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from orchestrator.models.self_check import outcomes, passes_self_check

COMPILED_ON = ("cuda",)
GRAPHED_ON = ("cuda",)
GRAPH_SELF_CHECK = "decoding with CUDA graphs"
MAX_RECOMPILATIONS = 64
"""For each function. Sizes that happen to be equal in one batch and not in the next cause one."""

Result = TypeVar("Result", bound=Tensor | Sequence[Tensor])


def compiled(
    function: Callable[..., Result], device: torch.device, dtype: torch.dtype
) -> Callable[..., Result]:
    """Compiles once for all layers and sizes. The function must have no side effects."""
    if device.type not in COMPILED_ON or torch._dynamo.config.disable:
        return function
    name = f"torch.compile of {function.__name__}"
    optimized = torch.compile(function, dynamic=True, fullgraph=True)

    def fast(*arguments: Any) -> Result:
        # `torch.compile` takes this limit as an argument only after torch 2.11.
        with torch._dynamo.config.patch(recompile_limit=MAX_RECOMPILATIONS):
            return optimized(*arguments)

    return lambda *arguments: _fast_or_plain(
        name, partial(fast, *arguments), partial(function, *arguments), dtype
    )


class CudaGraphs:
    """Captures a computation once for each key, and from then on replays its kernels."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def run(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """For one key, `compute` must always use the same memory, and running it twice must do no
        more than running it once. The result is valid until the next call."""
        if self._device.type not in GRAPHED_ON:
            return compute()
        if GRAPH_SELF_CHECK not in outcomes:
            # A compiled function's first result is the plain one. The layers after it would turn
            # that difference in rounding into much of the check's tolerance.
            compute()
        replay = partial(self._replay, key, compute)
        return _fast_or_plain(GRAPH_SELF_CHECK, replay, compute, self._dtype)

    def _replay(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        if key not in self._graphs:
            self._graphs[key] = self._capture(compute)
        graph, result = self._graphs[key]
        graph.replay()
        return result

    def _capture(self, compute: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self._device)
        # Only one graph runs at a time, so they all share the first one's memory.
        pool = next((other.pool() for other, _ in self._graphs.values()), None)
        stream.wait_stream(torch.cuda.current_stream())
        # This also restores the current stream, which `torch.cuda.graph` does not if it fails.
        with torch.cuda.stream(stream):
            compute()  # compiling, and cuBLAS's setup for the stream, must not be captured
            # By default a call to CUDA in any thread, such as a grader's, would end the capture.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                return graph, compute()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """There is only one, because cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def _fast_or_plain(
    name: str, fast: Callable[[], Result], plain: Callable[[], Result], dtype: torch.dtype
) -> Result:
    """Checks `fast` at its first call in this process, and again whenever it fails."""
    if name in outcomes:
        if outcomes[name]:
            return plain()
        with suppress(Exception):
            return fast()
    passes_self_check(name, lambda: _tensors(fast()), lambda: _tensors(plain()), dtype)
    return plain()


def _tensors(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result
