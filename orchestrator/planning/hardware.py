"""The devices that a plan is made for."""

import re
from typing import NamedTuple

GIB = 2**30
# Roughly what a process can use of each: less than the label, where ECC or the driver takes some.
GPU_GIB = {
    "T4": 14.5, "V100": 15.7, "L4": 22, "A10": 22, "A10G": 22, "3090": 23.6, "4090": 23.6,
    "A5000": 23.6, "5090": 31.3, "A40": 44.3, "L40": 44.3, "L40S": 44.3, "A6000": 47.4,
    "A100": 79, "H100": 79, "H800": 79, "H20": 95, "GH200": 94.5, "H200": 139, "B200": 178,
    "MI300X": 191,
}  # fmt: skip
USABLE_SHARE = 0.985


class Device(NamedTuple):
    name: str
    is_gpu: bool
    capacity: int | None = None
    """In bytes."""


def named_gpu(name: str) -> Device:
    """A size in the name wins, as in A100-SXM4-40GB."""
    words = re.split(r"[^A-Z0-9]+", name.upper().replace("RTX", " "))
    size = next((GPU_GIB[word] for word in words if word in GPU_GIB), None)
    if stated := re.search(r"(?<![A-Z\d])(\d{1,4}) ?GI?B", name.upper()):
        size = int(stated[1]) * USABLE_SHARE
    return Device(name, is_gpu=True, capacity=int(size * GIB) if size else None)
