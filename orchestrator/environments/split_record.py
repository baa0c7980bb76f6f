"""What a run held out and trained on, as its folder keeps it for the runs that follow from it."""

import json
from array import array
from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from orchestrator.environments.fingerprints import Fingerprint, Fingerprints
from orchestrator.errors import InputError
from orchestrator.store import files
from orchestrator.store.layout import SPLITS_FILE
from orchestrator.store.run_folder import RunFolder

BASE_MODEL = ""
"""In place of a stage's name: whatever made the model that the run began with."""


@dataclass
class SplitRecord:
    held_out: dict[str, Fingerprints] = field(default_factory=dict)
    """By the name of an environment, or by `validation_name`."""
    trained: dict[str, Fingerprints] = field(default_factory=dict)
    """By stage, in the order of the stages."""
    positions: dict[str, list["array[int]"]] = field(default_factory=dict)
    """For a run whose ids are positions: by `file_name`, the content ids of each such file."""

    def add_trained(self, stage: str, rows: Iterable[Fingerprint]) -> None:
        own = self.trained.setdefault(stage, Fingerprints())
        known = set(map(hash, zip(own.column("row"), own.column("prompt"), strict=True)))
        for row in rows:
            if hash((row.row, row.prompt)) not in known:
                own.append(row)

    def save(self, folder: RunFolder) -> None:
        document = {
            "held_out": {name: _text(rows.to_bytes()) for name, rows in self.held_out.items()},
            "trained": {name: _text(rows.to_bytes()) for name, rows in self.trained.items()},
            "positions": {
                name: [_text(ids.tobytes()) for ids in own] for name, own in self.positions.items()
            },
        }
        files.write_json(folder.path / SPLITS_FILE, document)

    @classmethod
    def load(cls, folder: RunFolder) -> "SplitRecord | None":
        file = folder.path / SPLITS_FILE
        try:
            document = json.loads(file.read_bytes())
            return cls(
                {name: _rows(text) for name, text in document["held_out"].items()},
                {name: _rows(text) for name, text in document["trained"].items()},
                {
                    name: [array("Q", b64decode(text)) for text in own]
                    for name, own in document["positions"].items()
                },
            )
        except FileNotFoundError:
            if not folder.run().get("has_splits"):
                return None
            problem = "is missing"
        except OSError as error:
            problem = f"can't be read ({error.strerror})"
        except (ValueError, LookupError, TypeError, AttributeError):
            problem = "is damaged"
        raise InputError(
            f"{file} {problem}, and it says which rows that run trained on; put it back, or launch "
            "a new run"
        )


def first_inputs(run: dict[str, Any]) -> dict[str, Any]:
    """For `run.json`, before a resume replaces them: the config and the data from which the split
    of a run that has no record is worked out."""
    if run.get("has_splits") or "first_inputs" in run or "preflight" not in run["finished_jobs"]:
        return {}
    keys = ("config_snapshot", "data_hashes", "hub_hashes")
    return {"first_inputs": {key: run.get(key, {}) for key in keys}}


def validation_name(stage: str) -> str:
    return f"{stage}/validation"


def file_name(environment: str, split: str) -> str:
    return f"{environment}/{split}"


def _text(content: bytes) -> str:
    return b64encode(content).decode()


def _rows(text: str) -> Fingerprints:
    return Fingerprints.from_bytes(b64decode(text))
