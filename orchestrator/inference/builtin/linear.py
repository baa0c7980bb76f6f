"""A faster matrix product for the few rows of a decoding step on a CPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

# MKL computes x @ W.T at a fraction of its peak when x has few rows, and W @ x.T much nearer
# to it. Outside this range the usual order is as fast.
SUITED_ROWS = range(4, 129)


def suited_layers(model: nn.Module) -> list[nn.Linear]:
    if not torch.backends.mkl.is_available():
        return []
    return [
        layer
        for layer in model.modules()
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32
    ]


@contextmanager
def weights_first(layers: Sequence[nn.Linear], rows: int) -> Iterator[None]:
    layers = layers if rows in SUITED_ROWS else []
    for layer in layers:
        vars(layer)["forward"] = partial(_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    outputs = (layer.weight @ inputs.reshape(-1, layer.in_features).T).T.contiguous()
    if layer.bias is not None:
        outputs += layer.bias
    return outputs.view(*inputs.shape[:-1], layer.out_features)
