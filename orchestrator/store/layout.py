"""The format of a run folder, and the names of what is in it."""

import os
import re
from datetime import datetime
from itertools import chain, count
from pathlib import Path

from orchestrator.errors import InputError

FORMAT = 1
RUNS = Path("runs")
RUN_FILE, LOCK_FILE = "run.json", "run.lock"
GENERATION_FILE = "generation.json"
"""Beside the rows that a stage has generated: what it sampled, kept and dropped."""
SPLITS_FILE, SLICES_FILE = "splits.json", "slices.json"
IMAGE_FILES_FILE = "image_files.json"
MORE_ROOM_FILE = "more_room.jsonl"
IMAGES_FOLDER = "images"
"""It is not among the `RUN_CONTENTS`, which a run may refuse or delete, since `--run-dir` may be a
project that has a folder of this name."""
ADAPTER_QUANTIZATION_FILE = "quantization_config.json"
VERSIONS_KEPT = 2
"""Of the weights for replicas. One that restarts during a sync loads the older version."""
RUN_SUBFOLDERS = (
    "rollouts",
    "checkpoints",
    "stages",
    "model",
    "exports",
    "inputs",
    "snapshots",
    "logs",
    "superseded",
    "published",
)
WEIGHT_FOLDERS = {"model": 0, "stages": 1, "exports": 1, "checkpoints": 2}
"""The folders of a run that hold weights, and how many levels below each the weights are."""
RUN_CONTENTS = (
    RUN_FILE, "config.toml", "plan.json", "metrics.jsonl", "evaluations.jsonl", "summary.json",
    "report.md", "report.html", *RUN_SUBFOLDERS, "tensorboard", "wandb", SPLITS_FILE, LOCK_FILE,
    SLICES_FILE, MORE_ROOM_FILE, IMAGE_FILES_FILE,
)  # fmt: skip


def require_known_format(number: object, path: Path) -> None:
    if not isinstance(number, int) or number < 1:
        raise InputError(f"{path} is not rlrun's, or is damaged: it states no `format`")
    if number > FORMAT:
        raise InputError(
            f"{path} has format {number}, which a newer rlrun wrote; this one reads up to "
            f"format {FORMAT}, so upgrade it"
        )


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def steps_in(folder: Path) -> dict[int, Path]:
    """The `step-N` entries of a folder, by ascending step."""
    matches = ((re.fullmatch(r"step-(\d+)(\.jsonl)?", p.name), p) for p in folder.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def new_folder(name: str) -> Path:
    """Creates a folder under `runs/`, named after the run and the time."""
    slug = re.sub(r"[^\w.]+", "-", name).strip("-.")[:40] or "run"
    stem = f"{slug}-{datetime.now():%Y%m%d-%H%M%S}"
    RUNS.mkdir(exist_ok=True)
    numbers = count(2)
    path = RUNS / stem
    while True:
        try:
            path.mkdir()
        except FileExistsError:
            path = RUNS / f"{stem}-{next(numbers)}"
        else:
            return path


def superseded_path(run: Path, path: Path) -> Path:
    """An unused path under `superseded/` for something that the run replaces but the user may still
    want. Its parent folder is created."""
    first = run / "superseded" / path.relative_to(run)
    first.parent.mkdir(parents=True, exist_ok=True)
    numbered = (first.with_name(f"{first.name}.{number}") for number in count(2))
    return next(place for place in chain([first], numbered) if not place.exists())


def run_that_made(model: str) -> tuple[Path | None, str]:
    """The run folder that holds these weights, and their stage unless they are the final ones."""
    parts = Path(model).parts if Path(model).is_absolute() else ()
    for name, depth in WEIGHT_FOLDERS.items():
        place = len(parts) - depth - 1
        if place > 0 and parts[place] == name and Path(*parts[:place], RUN_FILE).is_file():
            return Path(*parts[:place]), parts[place + 1] if depth else ""
    return None, ""


def run_that_saved(config_file: Path) -> Path | None:
    is_saved = config_file.name == "config.toml" and (config_file.parent / RUN_FILE).is_file()
    return config_file.parent if is_saved else None


def is_adapter_folder(folder: Path) -> bool:
    """Whether a folder of saved weights holds a LoRA adapter, and not a whole model."""
    return (folder / "adapter_config.json").is_file()


def needs_quantized_base(adapter_folder: Path) -> bool:
    """Whether an adapter was trained with `model.quantization`."""
    return os.path.isfile(adapter_folder / ADAPTER_QUANTIZATION_FILE)  # noqa: PTH113 (never raises)
