"""Stand-ins for CUDA graphs on the simulated GPU.

As on CUDA, capturing fails if the host waits, and a replay repeats the captured operators on the
captured memory, without running any of the Python code around them.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.inference.builtin import compilation
from tests.gpu.simulated import GPU, describe, tensors_in


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not describe(operator).is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for operator, args, kwargs, captured in self.calls:
            result = operator(*args, **kwargs)
            for target, values in zip(tensors_in(captured), tensors_in(result), strict=True):
                if target is not values:
                    target.copy_(values)

    def pool(self):
        return None


def use_graphs(gpu, monkeypatch):
    """Returns a list that gains each graph that is captured."""
    graphs = []

    @contextmanager
    def capture(graph, pool=None, stream=None, capture_error_mode="global"):
        waits = gpu.waits.total()
        with graph:
            yield
        if gpu.waits.total() > waits:
            raise RuntimeError("operation not permitted when stream is capturing")
        graphs.append(graph)

    monkeypatch.setattr(compilation, "GRAPHED_ON", (GPU.type,))
    stand_ins = {
        "CUDAGraph": Graph,
        "graph": capture,
        "Stream": torch.cuda.current_stream,
        "stream": nullcontext,
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    return graphs
