"""Finds the images in a folder that has a subfolder for each class."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from orchestrator.images.formats import SUFFIX

ROWS_FILE = re.compile(r".*\.(parquet|arrow|jsonl?|[ct]sv|gz)", re.IGNORECASE)
SPLIT_NAME = re.compile(r"train(ing)?|test(ing)?|val(id|idation)?|dev|eval", re.IGNORECASE)
SAMPLED_NAMES = 100


def has_class_folders(folder: Path) -> bool:
    """Not if it holds files of rows, or if its subfolders are splits. A class may be a `train`."""
    _, inner, own = next(os.walk(folder), ("", [], []))
    classes = _visible(inner)
    if any(map(ROWS_FILE.fullmatch, own)) or all(map(SPLIT_NAME.fullmatch, classes)):
        return False
    try:
        samples = [_first_names(folder / name) for name in classes]
    except OSError:
        return False
    if any(ROWS_FILE.fullmatch(name) for names in samples for name in names):
        return False
    return sum(any(map(_is_image, names)) for names in samples) > 1


def class_images(folder: Path) -> Iterator[Path]:
    """Yields each image's path from the folder, in order."""
    for name in _visible(next(os.walk(folder), ("", [], []))[1]):
        for place, inner, own in os.walk(folder / name):
            inner[:] = _visible(inner)
            yield from (Path(place, n).relative_to(folder) for n in _visible(own) if _is_image(n))


def _first_names(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return _visible(each.name for each in islice(entries, SAMPLED_NAMES))


def _visible(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith((".", "__")))


def _is_image(name: str) -> bool:
    return bool(SUFFIX.fullmatch(Path(name).suffix))
