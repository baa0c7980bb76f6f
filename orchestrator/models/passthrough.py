"""What a checkpoint holds that `transformers` does not load, and that is saved again:
its processor's settings, with the pixel budget, and tensors such as the layers for speculative
decoding."""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from safetensors import safe_open
from torch import Tensor

from orchestrator.models.source import ModelSource
from orchestrator.models.tensor_files import tensor_shapes
from orchestrator.models.text_model import Model, is_multimodal, unwrap_peft
from orchestrator.models.vision.processor_settings import PROCESSOR_FILES, read_settings

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
ATTRIBUTE = "passthrough"


@dataclass(frozen=True)
class Passthrough:
    """It outlives the checkpoint's folder. The tensors are mapped from their files, so they take no
    memory until they are saved."""

    files: dict[str, bytes] = field(default_factory=dict)
    candidates: dict[str, Tensor] = field(default_factory=dict)
    """The tensors that the model would not miss. Its patterns for those may match others too."""
    stored_names: frozenset[str] = frozenset()

    def __deepcopy__(self, _: object) -> Self:
        return self

    def tensors_beside(self, saved: Collection[str]) -> dict[str, Tensor]:
        """The tensors that a model loses if it saves those in `saved`. If it saves under other
        names than it was stored under, they cannot be told from old copies of its weights."""
        if 2 * len(self.stored_names.intersection(saved)) < len(saved):
            return {}
        weights = tuple(saved)  # a quantized weight was stored in parts that extend its name
        return {
            name: each for name, each in self.candidates.items() if not name.startswith(weights)
        }

    def write_files(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).write_bytes(content)


def passthrough(model: Model) -> Passthrough:
    found: Passthrough = vars(unwrap_peft(model)).get(ATTRIBUTE, Passthrough())
    return found


def keep_passthrough(model: Any, source: ModelSource, unexpected: Iterable[str]) -> None:
    """`unexpected` are the tensors that `transformers` reported as left over. It leaves out those
    that the model's class expects to be."""
    paths = map(source.find_file, PROCESSOR_FILES if is_multimodal(model) else ())
    files = {path.name: path.read_bytes() for path in paths if path}
    if files and source.max_pixels and (settings := read_settings(source.find_file)):
        files |= settings.with_budget(source.max_pixels).changed_files()
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), *map(re.escape, unexpected)]
    stored: set[str] = set()
    candidates = {}
    for file in _tensor_files(source.base) if patterns else ():
        stored.update(names := tensor_shapes(file))
        with safe_open(file, framework="pt") as tensors:
            for name in filter(re.compile("|".join(patterns)).search, names):
                candidates[name] = tensors.get_tensor(name)
    vars(model)[ATTRIBUTE] = Passthrough(files, candidates, frozenset(stored))


def _tensor_files(source: ModelSource) -> list[Path]:
    if not (config := source.find_file("config.json")):
        return []
    if (single := config.with_name(WEIGHTS_FILE)).is_file():
        return [single]
    if not (index := config.with_name(INDEX_FILE)).is_file():
        return []
    shards = set(json.loads(index.read_bytes())["weight_map"].values())
    return [config.parent / name for name in sorted(shards)]
