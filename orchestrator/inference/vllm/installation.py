"""Finds the `vllm` program, which lives in an environment of its own."""

import os
import re
import shutil
import sys
from pathlib import Path

from orchestrator.errors import InputError

OLDEST, NEWEST = (0, 32), (0, 35)
REQUIREMENT = f"vllm>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"

_INSTALL = (
    "It needs an older transformers than training does, so give it an environment of its own: "
    f"`pipx install '{REQUIREMENT}'`, or put another environment's `vllm` on PATH"
)


def find_vllm() -> Path:
    """Beside this Python, or else on PATH. Raises `InputError` if it is missing or unsupported."""
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if not (found := shutil.which("vllm", path=folders)):
        raise InputError(f"topology.engine: vLLM is not installed. {_INSTALL}")
    program = Path(found).absolute()
    if (release := _release(program)) and not OLDEST <= release <= NEWEST:
        raise InputError(
            f"topology.engine: {program} is vLLM {release[0]}.{release[1]}, which is not "
            f"supported. {_INSTALL}"
        )
    return program


def _release(program: Path) -> tuple[int, int] | None:
    """Unknown for a wrapper script. `vllm --version` would import torch, and may need a GPU."""
    for record in program.resolve().parent.parent.glob("lib/python*/*-packages/vllm-*.dist-info"):
        if match := re.match(r"vllm-(\d+)\.(\d+)", record.name):
            return int(match[1]), int(match[2])
    return None
