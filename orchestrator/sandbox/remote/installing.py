"""Shell scripts that add to an image on a service. They have a network, and run no model's code."""

import hashlib
import shlex

from orchestrator.errors import InputError
from orchestrator.sandbox.requirements.files import portable_requirements
from orchestrator.sandbox.spec import SandboxSpec

INSTALL_PYTHON = (
    "if command -v apt-get; then apt-get update && "
    "DEBIAN_FRONTEND=noninteractive apt-get install -y python3 python3-venv; "
    "elif command -v apk; then apk add python3; "
    "elif command -v dnf; then dnf install -y python3; "
    "else echo 'the image has none of apt-get, apk and dnf'; false; fi"
)


def environment_folder(spec: SandboxSpec) -> str | None:
    """Where the spec's requirements are installed, if it has any."""
    if spec.requirements is None:
        return None
    return f"/opt/rlrun/{content_hash(spec.requirements)}"


def install_requirements(spec: SandboxSpec, python: str) -> str | None:
    """One line, which may be run again. Like every backend's environment, this one has pytest."""
    if not (folder := environment_folder(spec)):
        return None
    try:
        text = portable_requirements(spec.requirements or "")
    except ValueError as error:
        raise InputError(f"the requirements cannot be installed on a service: {error}") from None
    lines = shlex.join(text.splitlines() or [""])
    pip = "bin/python -m pip install --disable-pip-version-check --no-input -q"
    steps = [
        "umask 022",
        f"{shlex.quote(python)} -m venv --system-site-packages {folder}",
        f"cd {folder}",
        f"printf '%s\\n' {lines} > requirements.txt",
        f"{pip} -r requirements.txt",
        f"{{ bin/python -c 'import pytest' 2>/dev/null || {pip} pytest; }}",
    ]
    return " && ".join(steps)


def content_hash(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:20]
