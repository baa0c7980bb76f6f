"""Checks that a node has the same software as the driver. Each node runs this as a program."""

import hashlib
import json
import re
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import orchestrator
from orchestrator.errors import InputError, missing_extra
from orchestrator.store.provenance import versions

MUST_AGREE = ("rlrun", "python", "torch", "transformers", "peft")
SOURCE = "source"
OLDEST_RAY = (2, 52)


def require_ray() -> None:
    """An older Ray ignores the token, so anyone who reaches its ports could run code."""
    if find_spec("ray") is None:
        raise missing_extra("ray", "ray")
    try:
        version = metadata.version("ray")
    except metadata.PackageNotFoundError:  # it runs from its source
        version = import_module("ray").__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_RAY:
        oldest = ".".join(map(str, OLDEST_RAY))
        raise InputError(
            f"Ray {version} is too old: only {oldest} and later can keep others out of a cluster "
            f"with a token; run `pip install 'ray>={oldest}'`"
        )


def installed_software() -> dict[str, str]:
    """The package versions, and a hash of rlrun's source, since two clones share a version
    number."""
    digest = hashlib.sha256()
    for file in sorted(Path(orchestrator.__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return versions() | {SOURCE: digest.hexdigest()}


def software_differences(theirs: dict[str, str], ours: dict[str, str]) -> Iterator[str]:
    for name in MUST_AGREE:
        if theirs.get(name) != ours.get(name):
            yield f"{name} is {theirs.get(name, 'missing')} there and {ours.get(name)} here"
    if theirs.get("rlrun") == ours.get("rlrun") and theirs[SOURCE] != ours[SOURCE]:
        yield "rlrun's source differs from that here"


if __name__ == "__main__":
    print(json.dumps(installed_software()))
