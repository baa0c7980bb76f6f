"""The first check: what this machine has, and how fast its GPU can be."""

import platform
import subprocess
from contextlib import suppress
from importlib import metadata

from tests.gpu.check.runner import ROOT

PACKAGES = ("torch", "triton", "transformers", "peft", "bitsandbytes", "trl", "accelerate")


def describe(context):
    found = {name: _version(name) for name in PACKAGES}
    commit = _output("git", "describe", "--always", "--dirty")
    context.record("versions", {"rlrun": commit, "python": platform.python_version(), **found})
    import torch

    if not context.rehearsal and not torch.cuda.is_available():
        advice = "to try the checks on the CPU, add --rehearse"
        context.require(False, f"torch {torch.__version__} sees no GPU here; {advice}")
        return
    context.record("card", None if context.rehearsal else _card(torch))
    try:
        from tests.gpu.check.setup import Setup
    except ModuleNotFoundError as error:
        advice = "install rlrun[train], or bring the wheels that `make gpu-kit` gathers"
        context.require(False, f"{error}; {advice}")
        return
    with Setup(context) as setup:
        context.record("ceilings", _ceilings(torch, setup))
        setup.saved_model("qwen3")


def _card(torch):
    properties = torch.cuda.get_device_properties(0)
    free, total = torch.cuda.mem_get_info()
    return {
        "name": properties.name,
        "capability": f"{properties.major}.{properties.minor}",
        "total_gb": total / 1e9,
        "free_gb": free / 1e9,
        "driver": _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
    }


def _ceilings(torch, setup):
    """Training is bound by the first, and decoding by the second."""
    size, repeats = setup.sizes.matrix, 20
    a, b = torch.randn(2, size, size, device=setup.device, dtype=torch.bfloat16)

    def rate(operation):
        operation()
        return repeats / setup.seconds(lambda: [operation() for _ in range(repeats)])

    return {
        "bfloat16_tflops": 2 * size**3 * rate(lambda: a @ b) / 1e12,
        "memory_gb_per_second": 2 * a.nbytes * rate(lambda: a.copy_(b)) / 1e9,
    }


def _version(name):
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(name)


def _output(*command):
    """Its first line, or None if the command is missing or fails."""
    with suppress(OSError, subprocess.SubprocessError):
        text = subprocess.check_output(command, cwd=ROOT, stderr=subprocess.DEVNULL, timeout=10)
        return text.decode().partition("\n")[0]
