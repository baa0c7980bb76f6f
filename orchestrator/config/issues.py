"""Problems in a config: an `Issue` names a key, and a `Diagnostic` names a file and a line."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from orchestrator.errors import InputError

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Issue:
    """Something wrong with a config, or worth knowing about it, at a key."""

    key: str
    """The key to point at. An environment always has its index: `environment.0.train`."""
    message: str
    """What is wrong, a semicolon, and how to fix it."""
    severity: Severity = "error"
    """A note is not a problem. It says what was not checked, or what this version cannot run."""
    related: tuple[str, ...] = ()
    """The other keys that it depends on. If one of those is invalid, the issue is dropped."""
    file: str | None = None
    """Set if the problem is in a data file rather than in the config."""
    line: int | None = None
    blocks_launch: bool = False
    """For a warning or a note: the config can be validated and planned, but not launched."""


SET_OPTION = "--set"
VAR_OPTION = "--var"
ESCAPES = str.maketrans({"\n": "\\n", "\t": "\\t"})
MAX_SHOWN_CHARACTERS = 160
# The error about a line that contains a secret must not copy the secret into a log.
SECRET = re.compile(
    r"""(?i)((?:api[_-]?key\w*|(?:\b|hf_|auth_|access_)token|secret|password|authorization)["']?\s*=\s*["']?)[^"']+"""
    r"|(://[^/:@\s]*:)[^/\s]+(?=@)"
)


class Location(NamedTuple):
    """A line of a file, or an option on the command line."""

    file: str
    line: int | None = None
    source: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    @property
    def excerpt(self) -> str:
        """The line as it is shown: shortened, and without anything that looks like a secret."""
        source = self.source.strip()
        shown = SECRET.sub(r"\1\2***", source[: 2 * MAX_SHOWN_CHARACTERS])
        return shown[:MAX_SHOWN_CHARACTERS] + "..." * (len(source) > MAX_SHOWN_CHARACTERS)


@dataclass(frozen=True)
class Diagnostic:
    """An issue at a file and line, printed as a compiler would print it."""

    location: Location
    key: str
    message: str
    severity: Severity = "error"
    related: tuple[Location, ...] = field(default=(), compare=False)
    blocks_launch: bool = False
    is_unwritten: bool = field(default=False, compare=False)
    """Whether the key is not written at all, so that a file that extends this one might supply
    it."""

    @property
    def statement(self) -> str:
        return f"{self.key}: {self.message}" if self.key else self.message

    def __str__(self) -> str:
        # Line breaks are escaped, so that no tool reads quoted text as another diagnostic.
        lines = [f"{self.location}: {self.severity}: {self.statement}".translate(ESCAPES)]
        for each in dict.fromkeys((self.location, *self.related)):
            if self.severity != "note" and (source := each.excerpt):
                elsewhere = f"    (in {each.file})" if each.file != self.location.file else ""
                lines.append(f"{each.line or '':>5} | {source}{elsewhere}")
        return "\n".join(lines)


class ConfigError(InputError):
    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = tuple(diagnostics)
        super().__init__("\n".join(map(str, self.diagnostics)))
