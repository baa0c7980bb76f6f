"""Follows a Dockerfile that only sets a folder and copies files, for a backend without images."""

import posixpath
import re
import tarfile
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from orchestrator.environments.harbor.files import TaskError, paths_below, read_text
from orchestrator.environments.harbor.tasks import TaskImage
from orchestrator.sandbox.dockerfile import Instruction, filled_in

USE_CONTAINER = 'set sandbox.backend to "container"'
DEFAULT_WORKDIR = "/app"
BASE_VARIABLES = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
WITHOUT_EFFECT = ("CMD", "ENTRYPOINT", "EXPOSE", "LABEL", "MAINTAINER", "SHELL", "STOPSIGNAL")
SYSTEM_FOLDER = re.compile(
    r"/(usr(/local|/share)?|etc|var)?|(/usr(/local)?)?/(s?bin|lib(32|64)?)(/.*)?|/(dev|proc|sys)(/.*)?"
)
SHARED_PARENTS = ("usr", "etc", "var")
"""A task can have a new folder below these, but not the whole of one."""


@dataclass(frozen=True)
class Copy:
    source: Path | bytes
    mode: int | None = None


@dataclass
class Layout:
    """What the Dockerfile adds to its base image."""

    workdir: str = DEFAULT_WORKDIR
    variables: dict[str, str] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)
    """The folders that have to be writable."""
    files: dict[str, Copy] = field(default_factory=dict)
    """By absolute path. Folders and links are among them."""

    def add_folder(self, path: str) -> None:
        if SYSTEM_FOLDER.fullmatch(path):
            raise ValueError(f"{path} is the system's, and is read-only")
        top = PurePosixPath(path).parts[1]
        self.folders |= {path, path if top in SHARED_PARENTS else f"/{top}"}


def layout_of(image: TaskImage, task: Path) -> Layout:
    """Raises `TaskError`, with the line, if the Dockerfile does anything else."""
    if image.dockerfile is None:
        raise TaskError(f"it needs the image {image.settings.docker_image}; {USE_CONTAINER}")
    builder = _Builder(image, task)
    for instruction in image.dockerfile:
        try:
            builder.follow(instruction)
        except ValueError as error:
            reason = f"its Dockerfile needs an image at {instruction}" + f" ({error})" * bool(
                error.args
            )
            raise TaskError(f"{reason}; {USE_CONTAINER}") from None
    layout = builder.layout
    layout.workdir = _joined(layout.workdir, image.settings.workdir or ".")
    try:
        layout.add_folder(layout.workdir)
    except ValueError as error:
        raise TaskError(f"its working folder needs an image ({error}); {USE_CONTAINER}") from None
    return layout


class _Builder:
    def __init__(self, image: TaskImage, task: Path) -> None:
        self.layout, self._context = Layout(), image.folder
        self._arguments: dict[str, str] = {}
        self._outer_arguments: dict[str, str] | None = None
        """Those that were declared before FROM, once that has been passed."""
        self._has_workdir = False
        ignore_file = image.folder / ".dockerignore"
        rules = _ignore_rules(read_text(ignore_file, task) if ignore_file.exists() else "")
        paths = (path.relative_to(image.folder) for path in paths_below(image.folder))
        self._paths = [
            path
            for path in paths
            if path.parts[0] not in image.withheld and not _is_ignored(path.as_posix(), rules)
        ]

    def follow(self, instruction: Instruction) -> None:
        """Raises `ValueError`, with a reason if the instruction alone does not show it."""
        layout, text = self.layout, instruction.arguments
        known = self._arguments | BASE_VARIABLES | layout.variables
        match instruction.keyword:
            case "FROM" if self._outer_arguments is None:
                self._outer_arguments, self._arguments = self._arguments, {}
            case "FROM":
                raise ValueError("it has several stages")
            case "ARG":
                for name, equals, value in (w.partition("=") for w in instruction.words(known)):
                    if equals or name in (self._outer_arguments or {}):
                        self._arguments[name] = (
                            value if equals else (self._outer_arguments or {})[name]
                        )
            case "ENV":
                layout.variables |= _assignments(instruction, known)
            case "WORKDIR":
                parent = layout.workdir if self._has_workdir else "/"
                layout.workdir = _joined(parent, instruction.value(text, known))
                self._has_workdir = True
                if not SYSTEM_FOLDER.fullmatch(layout.workdir):
                    layout.add_folder(layout.workdir)
            case "VOLUME":
                for path in instruction.words(known):
                    layout.add_folder(_joined("/", path))
            case "COPY" | "ADD":
                self._copy(instruction, known)
            case "USER" if set(instruction.value(text, known).split(":")) <= {"root", "0"}:
                pass
            case keyword if keyword not in WITHOUT_EFFECT:
                raise ValueError

    def _copy(self, instruction: Instruction, known: dict[str, str]) -> None:
        words, mode = instruction.words(known), None
        while words and words[0].startswith("--"):
            flag, _, value = words.pop(0).partition("=")
            if flag == "--chmod" and re.fullmatch("[0-7]{3,4}", value):
                mode = int(value, 8) & 0o777
            elif flag not in ("--chown", "--link"):
                raise ValueError(f"it uses {flag}")
        if len(words) < 2:
            raise ValueError("it lacks a source or a destination")
        target = _joined(self.layout.workdir, words[-1])
        sources = [each for word in words[:-1] for each in self._sources(word, instruction, known)]
        is_folder = len(sources) > 1 or posixpath.basename(words[-1]) in ("", ".", "..")
        is_folder |= self._is_folder(target)
        for name, source in sources:
            if isinstance(source, Path) and source.is_dir():
                self._copy_folder(source, target, mode)
                continue
            may_unpack = instruction.keyword == "ADD"
            if may_unpack and isinstance(source, Path) and tarfile.is_tarfile(source):
                raise ValueError("it unpacks an archive")
            path = posixpath.join(target, name) if is_folder else target
            self.layout.add_folder(posixpath.dirname(path))
            self.layout.files[path] = Copy(source, mode)

    def _is_folder(self, path: str) -> bool:
        layout = self.layout
        below = (*layout.files, *(f"{each}/" for each in (*layout.folders, layout.workdir)))
        is_system = path in ("/tmp", "/root", "/home", "/opt") or SYSTEM_FOLDER.fullmatch(path)
        return bool(is_system) or any(each.startswith(f"{path}/") for each in below)

    def _copy_folder(self, source: Path, target: str, mode: int | None) -> None:
        folder = source.relative_to(self._context)
        if target != "/":
            self.layout.add_folder(target)
        for path in self._paths:
            if folder in path.parents:
                place = posixpath.join(target, path.relative_to(folder).as_posix())
                self.layout.files[place] = Copy(self._context / path, mode)
                if target == "/":
                    is_folder = (self._context / path).is_dir()
                    self.layout.add_folder(place if is_folder else posixpath.dirname(place))

    def _sources(
        self, word: str, instruction: Instruction, known: dict[str, str]
    ) -> list[tuple[str, Path | bytes]]:
        """The name and the content of everything that a word stands for."""
        for heredoc in instruction.heredocs:
            if word.startswith("<<") and word.lstrip("<-") == heredoc.name:
                text = heredoc.text if heredoc.is_quoted else filled_in(heredoc.text, known)
                return [(heredoc.name, text.encode())]
        if "://" in word or word.startswith("git@"):
            raise ValueError("it downloads")
        if not (relative := _joined("/", word).lstrip("/")):
            return [("", self._context)]
        pattern = re.compile(_as_regex(relative))
        found = [p for p in self._paths if str(p) == relative or pattern.fullmatch(str(p))]
        if not found and not re.search(r"[*?]", word):
            raise TaskError(f"its Dockerfile copies {word} at {instruction}, which is not there")
        sources: list[tuple[str, Path | bytes]] = []
        for path in found:
            # Docker follows a link that is named, but only within the folder that it builds from.
            if not (real := (self._context / path).resolve()).is_relative_to(self._context) or (
                real.relative_to(self._context) not in self._paths
            ):
                raise TaskError(f"its Dockerfile copies {path}, a link to something it may not see")
            sources.append((path.name, real))
        return sources


def _assignments(instruction: Instruction, known: dict[str, str]) -> dict[str, str]:
    name, rest, *_ = [*instruction.arguments.split(maxsplit=1), "", ""]
    if "=" not in name:
        return {name: instruction.value(rest, known)}
    pairs = [word.partition("=") for word in instruction.words(known)]
    if not all(name and equals for name, equals, _ in pairs):
        raise ValueError("each variable must be written as NAME=value")
    return {name: value for name, _, value in pairs}


def _joined(folder: str, path: str) -> str:
    return "/" + posixpath.normpath(posixpath.join(folder, path)).lstrip("/")


def _ignore_rules(text: str) -> list[tuple[re.Pattern[str], bool]]:
    """Each pattern of a `.dockerignore`, and whether what it matches is left out."""
    rules = []
    for line in map(str.strip, text.splitlines()):
        if line and not line.startswith("#"):
            path = _joined("/", line.removeprefix("!").strip()).lstrip("/")
            rules.append((re.compile(f"{_as_regex(path)}(/.*)?"), not line.startswith("!")))
    return rules


def _is_ignored(path: str, rules: list[tuple[re.Pattern[str], bool]]) -> bool:
    return next((ignores for rule, ignores in reversed(rules) if rule.fullmatch(path)), False)


def _as_regex(pattern: str) -> str:
    """Only `**` matches across a slash."""
    wildcards = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}

    def translate(found: re.Match[str]) -> str:
        piece = found[0]
        if len(piece) > 2 and piece.startswith("["):
            try:
                return re.compile(piece).pattern
            except re.error:
                pass
        return wildcards.get(piece) or re.escape(piece)

    return re.sub(r"\*\*/?|\[\^?[\w.-]+\]|.", translate, pattern)
