"""Which GPUs a run finds, given what nvidia-smi prints."""

import os
import subprocess
import sys

import pytest

from orchestrator.cluster.base import DeviceAssignment
from orchestrator.cluster.local import LocalCluster, LocalHost
from orchestrator.config.compute import GpuType
from orchestrator.config.run import Config
from orchestrator.errors import InputError
from orchestrator.planning.machine import gpu_ids, visible_gpus
from orchestrator.stages.devices import assign_devices
from tests.configs import write

NVIDIA_SMI = """
    #!/bin/sh
    if [ "$1" = -L ]; then
        echo 'GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aa)'
        echo '  MIG 3g.20gb     Device  0: (UUID: MIG-11)'
        echo '  MIG 1g.5gb      Device  1: (UUID: MIG-22)'
        echo 'GPU 1: Tesla T4 (UUID: GPU-bb)'
    else
        echo '0, GPU-aa, [Insufficient Permissions], NVIDIA A100-SXM4-40GB'
        echo '1, GPU-bb, 15360, Tesla T4'
    fi
"""


@pytest.fixture
def sliced(tmp_path, monkeypatch):
    write(tmp_path / "nvidia-smi", NVIDIA_SMI).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, {"MIG-11": 20, "MIG-22": 5, "GPU-bb": 15}),
        ("MIG-22,MIG-11", {"MIG-22": 5, "MIG-11": 20}),
        ("1,0", {"1": 15, "0": 20}),
        ("MIG-33", {}),
    ],
)
def test_a_mig_slice_is_a_gpu_with_its_own_memory(sliced, monkeypatch, visible, expected):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = zip(gpu_ids(), visible_gpus(), strict=True)
    assert [(name, round(gpu.capacity / 2**30)) for name, gpu in found] == list(expected.items())


def test_a_gpu_type_may_name_a_slice():
    described = "NVIDIA A100-SXM4-40GB MIG 3g.20gb", int(19.5 * 2**30)
    names = "A100", "A100 3g.20gb", "A100 MIG 1g.5gb", "A100 40GB"
    assert [GpuType.read(n).describes(*described) for n in names] == [True, True, False, False]


def test_a_trainer_cannot_span_slices():
    (stage,) = Config(model={"base": "a/b"}, compute={"gpu_count": 2}).views
    with pytest.raises(InputError, match="MIG slices"):
        assign_devices(stage, LocalCluster(["MIG-11", "MIG-22"]))


def test_the_driver_and_its_children_number_gpus_as_nvidia_smi_does(monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    program = (
        "import atexit, os; atexit.register(lambda: print(os.environ['CUDA_DEVICE_ORDER']))\n"
        "from orchestrator.__main__ import main; main()"
    )
    shown = subprocess.check_output([sys.executable, "-c", program, "--version"], text=True)
    child = DeviceAssignment(LocalHost(["0"]), ("0",)).variables
    assert shown.split()[-1] == child["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
