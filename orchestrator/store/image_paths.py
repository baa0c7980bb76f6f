"""Gives images to users and to other programs as paths, in the content parts of transformers."""

import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from orchestrator.images.nested import with_image_paths
from orchestrator.records import Image
from orchestrator.store.files import explaining_write_errors
from orchestrator.store.images import FILE_NAME, ImageFolder
from orchestrator.text_files import write_new_file


def rollout_with_paths(rollout: dict[str, Any]) -> dict[str, Any]:
    """For a rollout that was read from a run folder, whose images are files there."""
    return rollout | {"messages": with_image_paths(rollout["messages"], lambda each: each.source)}


def stored_relative_to(rows_folder: Path, images: ImageFolder) -> Callable[[Image], str]:
    """A `path_of` that stores each image, and gives its path from the folder of the rows."""

    def path_of(image: Image) -> str:
        images.add([image])
        return os.path.relpath(images.path(image), rows_folder)

    return path_of


def images_beside(rows: Path) -> ImageFolder:
    """Where the images of rows go when those leave the run, so that they can be used without it."""
    return ImageFolder(rows.with_name(f"{rows.stem}-images"))


def write_rows_with_images(file: Path, rows: list[dict[str, Any]]) -> None:
    """Writes a new JSON Lines file and the images beside it, or else leaves nothing."""
    images = images_beside(file)
    try:
        with explaining_write_errors(file.parent):
            written = with_image_paths(rows, stored_relative_to(file.parent, images))
        write_new_file(file, "".join(f"{json.dumps(row)}\n" for row in written))
    except BaseException:
        images.discard()
        raise


def moved_rows(
    rows: Path, images: ImageFolder, target: ImageFolder
) -> Iterator[tuple[bytes, list[Image]]]:
    """Yields each line as it must be in a file beside the folder `target`, and its images."""
    old = re.escape(os.path.relpath(images.folder, rows.parent))
    path = re.compile(f'"{old}/({FILE_NAME.pattern})"'.encode())

    def moved(found: re.Match[bytes]) -> bytes:
        return json.dumps(f"{target.folder.name}/{found[1].decode()}").encode()

    with rows.open("rb") as lines:
        for line in lines:
            named = (images.named(found[1].decode()) for found in path.finditer(line))
            yield path.sub(moved, line), list(filter(None, named))
