"""Reads a build context: the hash of its content, and the images that its Dockerfile names."""

import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.sandbox.dockerfile import parse_dockerfile

DOCKERFILE = "Dockerfile"
DOCKER_HUB = "docker.io"
SOURCE_OPTION = re.compile(r"--(?:mount=(?:\S*,)?)?from=([^,\s]+)")
IMAGE_NAME = re.compile(r"[A-Za-z0-9]([\w.:/@-]*\w)?")


def context_hash(folder: Path) -> str:
    """Covers every name, mode and link and all content, but no times and not the folder's place."""
    if not (folder / DOCKERFILE).is_file():
        raise InputError(f"{folder} has no {DOCKERFILE}")
    digest = hashlib.sha256()
    try:
        for path in sorted(_entries(folder)):
            mode, content = path.lstat().st_mode, b""
            if stat.S_ISLNK(mode):
                content = os.fsencode(path.readlink())
            if stat.S_ISREG(mode) or path == folder / DOCKERFILE:
                with path.open("rb") as file:
                    content += hashlib.file_digest(file, "sha256").digest()
            digest.update(repr((os.fsencode(path.relative_to(folder)), mode, content)).encode())
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}") from None
    return digest.hexdigest()[:32]


def _entries(folder: Path) -> Iterator[Path]:
    unread = [folder]
    while unread:
        for path in unread.pop().iterdir():
            yield path
            if path.is_dir() and not path.is_symlink():
                unread.append(path)


def named_images(dockerfile: str) -> list[str]:
    """The images that a build starts or copies from. What cannot be understood is left out, for
    the build to judge."""
    arguments: dict[str, str] = {}
    stages: list[str] = []
    images = []
    for each in parse_dockerfile(dockerfile.removeprefix("\ufeff").replace("\r\n", "\n")):
        words = each.arguments.split()
        options = list(takewhile(lambda word: word.startswith("--"), words))
        sources, stage = [], None
        with suppress(ValueError):
            match each.keyword:
                case "ARG" if not stages:
                    arguments |= (word.partition("=")[::2] for word in each.words(arguments))
                case "FROM" if rest := words[len(options) :]:
                    sources, stage = [rest[0]], "".join(rest[2:3]).lower()
                case "COPY" | "RUN":
                    sources = [found[1] for found in map(SOURCE_OPTION.match, options) if found]
            for name in (each.value(source, arguments) for source in sources):
                is_stage = name.lower() in ("scratch", *stages) or name.isdigit()
                if IMAGE_NAME.fullmatch(name) and not is_stage:
                    images.append(name)
        if stage is not None:
            stages.append(stage)
    return list(dict.fromkeys(images))


def full_name(image: str) -> str:
    """Docker takes a name without a registry for one on Docker Hub. podman refuses it, or asks."""
    first, slash, _ = image.partition("/")
    if not slash:
        return f"{DOCKER_HUB}/library/{image}"
    is_registry = "." in first or ":" in first or first == "localhost"
    return image if is_registry else f"{DOCKER_HUB}/{image}"
