"""Reads a requirements file, and those that it includes, into one text that stands alone.

That text has no comments, one option or requirement on each line, and absolute paths. So it means
the same in any folder, and a change to a comment or a line ending builds nothing again.

pip's own parser is private, and takes a third of a second to import.
"""

import getopt
import os
import re
import shlex
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from orchestrator.errors import InputError
from orchestrator.redaction import learn_secret, redact
from orchestrator.text_files import open_text

MAX_CHARACTERS = 2**24
MAX_FILES = 64
CONSTRAINTS = "# The lines below are constraints."
"""Separates the requirements from the lines of files that were included with `-c`."""

SHORT_OPTIONS = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-f": "--find-links",
    "-i": "--index-url",
    "-C": "--config-settings",
}
WITH_VALUES = """requirement constraint editable find-links index-url extra-index-url trusted-host
    no-binary only-binary use-feature all-releases only-final hash config-settings"""
FLAGS = ("no-index", "pre", "prefer-binary", "require-hashes")
ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
OTHER_FORMATS = {
    r"uv\.lock": "uv export --no-emit-project -o requirements.txt",
    r"poetry\.lock": "poetry export -o requirements.txt",
    r"pdm\.lock": "pdm export -o requirements.txt",
    r"Pipfile(\.lock)?": "pipenv requirements > requirements.txt",
    r"pyproject\.toml|setup\.(py|cfg)": "pip-compile -o requirements.txt",
    r".*\.ya?ml": "pip list --format=freeze > requirements.txt",
}

COMMENT = re.compile(r"(^|\s+)#.*")
LOGIN = re.compile(r"\w+://[^\s/]+@[^\s/]*")
VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
URL = re.compile(r"[a-z][a-z0-9+]+:(//|/|\.)", re.IGNORECASE)
REQUIREMENT = re.compile(
    r"(?P<name>\w[\w.-]*\s*(\[[^]]*\])?\s*@\s*)?(?P<place>.*?)(?P<extras>\[[^]]*\])?\s*"
    r"(?:;(?P<marker>[^;]*['\"][^;]*))?"
)


@dataclass
class Requirements:
    lines: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    """The files that were read."""
    packages: list[Path] = field(default_factory=list)
    """The wheels, archives and source folders of this machine that it installs."""
    searched: list[Path] = field(default_factory=list)
    """The folders of this machine in which pip is told to look for packages."""

    @property
    def text(self) -> str:
        constraints = [CONSTRAINTS, *self.constraints] if self.constraints else []
        return "".join(f"{line}\n" for line in (*self.lines, *constraints))


def read_requirements(file: Path, within: Path | None = None) -> Requirements:
    """Raises `InputError` with the line at fault. It reads no file outside `within`."""
    reader = _Reader(within)
    reader.read_file(file, reader.result.lines)
    return reader.result


def parse_requirements(text: str, folder: Path, within: Path | None = None) -> Requirements:
    """Like `read_requirements`, with paths relative to `folder`. It also takes its own `text`."""
    reader = _Reader(within)
    lines, _, constraints = text.removeprefix("\ufeff").partition(CONSTRAINTS)
    reader.read_text(lines, folder, "line ", reader.result.lines)
    reader.read_text(constraints, folder, "constraint ", reader.result.constraints)
    return reader.result


def without_logins(text: str) -> str:
    """Also hides the short passwords, and the tokens in place of a user, that `redact` leaves."""
    return redact(re.sub(r"(?<=://)[^\s/]+@", "****@", text))


class _Reader:
    def __init__(self, within: Path | None) -> None:
        self.result, self._within = Requirements(), within
        self._reading: list[Path] = []

    def read_file(self, file: Path, into: list[str]) -> None:
        real = Path(os.path.realpath(file))
        if self._within and not real.is_relative_to(os.path.realpath(self._within)):
            raise InputError(f"{file} is outside {self._within}; move it there")
        if real in self._reading:
            raise InputError(f"{file} includes itself")
        if len(self.result.files) >= MAX_FILES:
            raise InputError(f"more than {MAX_FILES} files are included")
        if not os.path.isfile(file):  # noqa: PTH113 (never raises)
            raise InputError(f"there is no file {file}")
        for pattern, command in OTHER_FORMATS.items():
            if re.fullmatch(pattern, file.name):
                raise InputError(f"{file} is not a requirements file; make one with `{command}`")
        self.result.files.append(real)
        with open_text(file) as opened:
            text = opened.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{file} is longer than {MAX_CHARACTERS:,} characters")
        for address in LOGIN.findall(text):
            if not VARIABLE.search(address):
                learn_secret("sandbox.requirements", address, is_marked=False)
        self._reading.append(real)
        if file.suffix == ".toml":
            self.read_text(_from_pylock(text, file), file.parent, f"{file}, package ", into)
        else:
            self.read_text(text, file.parent, f"{file}:", into)
        self._reading.pop()

    def read_text(self, text: str, folder: Path, label: str, into: list[str]) -> None:
        for number, line in _logical_lines(text):
            try:
                self._read_line(line, folder, into)
            except (InputError, ValueError, getopt.GetoptError) as error:
                raise InputError(without_logins(f"{label}{number}: {error}")) from None

    def _read_line(self, line: str, folder: Path, into: list[str]) -> None:
        requirement, *rest = re.split(r"(?:^|\s+)(?=-(?!\s))", line, maxsplit=1)
        options = _options("".join(rest))
        if requirement:
            if other := {name for name, _ in options} - {"--hash", "--config-settings"}:
                raise ValueError(f"{min(other)} needs a line of its own")
            own = (_written(*option) for option in options)
            into.append(" ".join([self._requirement(requirement, folder), *own]))
            return
        for name, value in options:
            if name in ("--requirement", "--constraint"):
                if not (file := _local_path(value, folder)):
                    raise ValueError(f"{value} could change unnoticed; include a copy of it")
                self.read_file(file, self.result.constraints if name == "--constraint" else into)
            elif name == "--editable":  # nothing can be edited in a read-only environment
                into.append(self._requirement(value, folder))
            elif name in ("--hash", "--config-settings"):
                raise ValueError(f"{name} belongs to a package; end the line before it with `\\`")
            elif name.endswith(("-links", "-url")) and (path := _local_path(value, folder)):
                self.result.searched.append(_existing(path))
                self.result.lines.append(_written(name, path.as_uri()))
            else:
                self.result.lines.append(_written(name, value))

    def _requirement(self, written: str, folder: Path) -> str:
        parts = REQUIREMENT.fullmatch(written)
        assert parts
        name, place, extras, marker = parts.group("name", "place", "extras", "marker")
        is_path = place.startswith((".", "~")) or "/" in place or place.endswith(ARCHIVES)
        if not (name or is_path or VARIABLE.search(written)):
            _check_syntax(written)
        elif path := _local_path(place, folder):
            if Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(path)):
                raise ValueError(
                    f"`{place}` is the project's own folder, and tests would import that copy and "
                    "not the model's; remove the line, and list the project's dependencies"
                )
            self.result.packages.append(_existing(path))
            # pip takes extras after a path, but not after a URL.
            place = f"{path}{extras}" if extras else path.as_uri()
            return f"{name or ''}{place}" + (f" ; {marker.strip()}" if marker else "")
        return written


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Joins the lines that end in a backslash, and drops comments. Yields each with its number."""
    joined, first = "", 0
    for number, line in enumerate([*text.splitlines(), ""], start=1):
        first, line = first or number, COMMENT.sub("", line).rstrip()
        joined += line.removesuffix("\\")
        if not line.endswith("\\"):
            if joined.strip():
                yield first, joined.strip()
            joined, first = "", 0


def _options(text: str) -> list[tuple[str, str]]:
    short = "".join(f"{letter[1]}:" for letter in SHORT_OPTIONS)
    long = [*(f"{name}=" for name in WITH_VALUES.split()), *FLAGS]
    # `shlex` is slow, and a lock file may have thousands of hashes.
    words = shlex.split(text) if re.search(r"""['"\\]""", text) else text.split()
    options, others = getopt.getopt(words, short, long)
    if others:
        raise ValueError(f"`{others[0]:.60}` follows an option; quote a path that has spaces")
    return [(SHORT_OPTIONS.get(name, name), value) for name, value in options]


def _written(name: str, value: str) -> str:
    return name if name[2:] in FLAGS else f"{name}={shlex.quote(value)}"


def _local_path(place: str, folder: Path) -> Path | None:
    if VARIABLE.search(place):
        return None
    if place.startswith("file:"):
        place = unquote(urlsplit(place).path)
    elif URL.match(place) or place.startswith("git+"):
        return None
    return Path(os.path.abspath(folder / os.path.expanduser(place)))  # noqa: PTH100, PTH111


def _existing(path: Path) -> Path:
    if not os.path.exists(path):  # noqa: PTH110 (never raises)
        raise ValueError(
            f"{path} does not exist. A relative path starts at the file that names it; if `pip "
            "freeze` wrote this one, use `pip list --format=freeze`"
        )
    return path


@lru_cache(maxsize=2**14)  # the rows of a data set mostly share their lines
def _check_syntax(requirement: str) -> None:
    from packaging.requirements import InvalidRequirement, Requirement  # few configs need it

    try:
        Requirement(requirement)
    except InvalidRequirement:
        raise ValueError(
            f"{without_logins(requirement)!r:.80} is not a requirement; write one on each line, "
            "like `numpy==2.1.0`"
        ) from None


def _from_pylock(text: str, file: Path) -> str:
    """The requirements that a `pylock.toml` stands for, with one line for each package."""
    try:
        lock = tomllib.loads(text)
        if not lock["lock-version"].startswith("1."):
            raise InputError(f"{file}: only version 1 of `pylock.toml` can be read")
        packages = lock.get("packages", [])
        indexes = sorted({each["index"] for each in packages if each.get("index")})
        lines = [_locked_package(each, file) for each in packages]
        return "\n".join([*lines, *(_written("--extra-index-url", each) for each in indexes)])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{file} is neither a requirements file nor a `pylock.toml`") from None


def _locked_package(package: dict[str, Any], file: Path) -> str:
    name, marker = package["name"], package.get("marker", "")
    others = (package[key] for key in ("sdist", "archive") if key in package)
    archives = [*package.get("wheels", ()), *others]
    if not archives or re.search(r"\bin (extras|dependency_groups)\b", marker):
        raise InputError(
            f"{file}: `{name}` comes from a folder or a repository, or depends on a choice of "
            "extras or groups; export the lock as a requirements.txt"
        )
    if len(archives) == 1 and not package.get("index"):
        pinned = f"{name} @ {archives[0].get('path') or archives[0]['url']}"
    else:
        pinned = f"{name}=={package['version']}"
    hashes = (f"--hash=sha256:{each['hashes']['sha256']}" for each in archives)
    return " ".join([pinned + f" ; {marker}" * bool(marker), *hashes])
