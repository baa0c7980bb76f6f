"""Reads and writes safetensors files one tensor at a time.

The library's `save_file` first copies all tensors from the GPU to the host, and its default reader
keeps everything that it has read mapped in memory.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from orchestrator.heartbeat import beat

FetchTensor = Callable[[str], Tensor]
"""Returns a tensor's values, given its name."""

# This is the library's order, which keeps every tensor aligned.
DTYPES = {
    torch.int64: "I64",
    torch.float64: "F64",
    torch.complex64: "C64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int16: "I16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_tensors(
    tensors: Mapping[str, Tensor],
    file: Path | str,
    metadata: Mapping[str, str] | None = None,
    fetch: FetchTensor | None = None,
) -> None:
    """Writes the same bytes as `safetensors.torch.save_file`. With `fetch`, `tensors` supplies only
    the shapes and dtypes."""
    names = sorted(tensors, key=lambda name: (list(DTYPES).index(tensors[name].dtype), name))
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {
            "dtype": DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (start, end),
        }
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    with Path(file).open("wb") as output:
        output.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            values = fetch(name) if fetch else tensors[name]
            flat = values.detach().to("cpu", tensors[name].dtype).contiguous().view(-1)
            output.write(flat.view(torch.uint8).numpy().data)
            beat()


def read_tensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    with safe_open(file, framework="pt", backend="pread") as tensors:
        for name in tensors.offset_keys():
            yield name, tensors.get_tensor(name)
            beat()


def tensor_shapes(file: Path) -> dict[str, tuple[int, ...]]:
    with safe_open(file, framework="pt", backend="pread") as tensors:
        return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.offset_keys()}
