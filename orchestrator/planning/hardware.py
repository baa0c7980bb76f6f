"""The devices that a plan is made for."""

from typing import NamedTuple

from orchestrator.config.gpu_type import GpuType

GIB = 2**30
# Roughly what a process can use of each: less than the label, where ECC or the driver takes some.
GPU_GIB = {
    "T4": 14.5, "V100": 15.7, "L4": 22, "A10": 22, "A10G": 22, "3090": 23.6, "4090": 23.6,
    "A5000": 23.6, "5090": 31.3, "A40": 44.3, "L40": 44.3, "L40S": 44.3, "A6000": 47.4,
    "A100": 79, "H100": 79, "H800": 79, "H20": 95, "GH200": 94.5, "H200": 139, "B200": 178,
    "MI300X": 191,
}  # fmt: skip
WITHOUT_BFLOAT16 = frozenset({"T4", "V100", "V100S", "P100", "P40", "1080", "2080"})
USABLE_SHARE = 0.985


class Device(NamedTuple):
    name: str
    is_gpu: bool
    capacity: int | None = None
    """In bytes."""

    @property
    def has_bfloat16(self) -> bool:
        return self.is_gpu and WITHOUT_BFLOAT16.isdisjoint(GpuType.read(self.name).words)


def named_gpu(name: str) -> Device:
    """A size in the name wins, as in A100-SXM4-40GB."""
    words, stated = GpuType.read(name)
    known = next((GPU_GIB[word] for word in words if word in GPU_GIB), 0)
    size = stated * USABLE_SHARE if stated else known
    return Device(name, is_gpu=True, capacity=int(size * GIB) or None)
