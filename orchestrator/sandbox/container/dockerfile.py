"""Reads a build context: the hash of its content, and the images that its Dockerfile names."""

import hashlib
import os
import re
import shlex
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from orchestrator.errors import InputError

DOCKERFILE = "Dockerfile"
DOCKER_HUB = "docker.io"
COMMENT_OR_BLANK = re.compile(r"(?m)^[ \t]*(#.*)?\n")
CONTINUATION = re.compile(r"\\[ \t]*\n")
VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})")
SOURCE_OPTION = re.compile(r"--(?:mount=(?:\S*,)?)?from=([^,\s]+)")
IMAGE_NAME = re.compile(r"[A-Za-z0-9][\w.:/@-]*")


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
    text = COMMENT_OR_BLANK.sub("", dockerfile.removeprefix("\ufeff").replace("\r\n", "\n"))
    arguments: dict[str, str] = {}
    stages: list[str] = []
    images, heredoc_end = [], None

    def expanded(word: str) -> str:
        return VARIABLE.sub(lambda use: arguments.get(use[1] or use[2]) or use[3] or "$", word)

    for line in CONTINUATION.sub("", text).split("\n"):
        if heredoc_end:  # Python's `from x import y` is no instruction
            heredoc_end = None if line.strip() == heredoc_end else heredoc_end
            continue
        instruction, *words = line.split() or [""]
        options = [word for word in words if word.startswith("--")]
        sources, stage = [], None
        match instruction.upper():
            case "ARG" if not stages:
                with suppress(ValueError):
                    for name, _, value in (each.partition("=") for each in shlex.split(line)[1:]):
                        arguments[name] = expanded(value)
            case "FROM" if rest := words[len(options) :]:
                sources, stage = [rest[0].strip("\"'")], "".join(rest[2:3]).lower()
            case "COPY" | "RUN":
                leading = [word for n, word in enumerate(options) if words[n] == word]
                sources = [found[1] for word in leading if (found := SOURCE_OPTION.match(word))]
                if found := re.search(r"(?<!<)<<-?[\"']?([A-Za-z_]\w*)", line):
                    heredoc_end = found[1] if f"\n{found[1]}" in text else None
        for name in map(expanded, sources):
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
