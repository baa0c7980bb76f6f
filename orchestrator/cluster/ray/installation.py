"""Whether a node has the software that the run's own process has. It is run there as a program."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import orchestrator
from orchestrator.store.provenance import versions

MUST_AGREE = ("rlrun", "python", "torch", "transformers", "peft")
SOURCE = "source"


def installation() -> dict[str, str]:
    """Two clones have one version number, so the source counts too."""
    digest = hashlib.sha256()
    for file in sorted(Path(orchestrator.__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return versions() | {SOURCE: digest.hexdigest()}


def differences(theirs: dict[str, str], ours: dict[str, str]) -> Iterator[str]:
    for name in MUST_AGREE:
        if theirs.get(name) != ours.get(name):
            yield f"{name} is {theirs.get(name, 'missing')} there and {ours.get(name)} here"
    if theirs.get("rlrun") == ours.get("rlrun") and theirs[SOURCE] != ours[SOURCE]:
        yield "rlrun's source differs from that here"


if __name__ == "__main__":
    print(json.dumps(installation()))
