"""Parses a Dockerfile into instructions, and their arguments into words."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

DIRECTIVE = re.compile(r"#\s*(escape|syntax|check)\s*=\s*(\S+)\s*", re.IGNORECASE)
# Quoted text is matched first, so that a `<<` inside it starts nothing.
HEREDOC = re.compile(
    r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'|(?<!\S)\d*<<(-?)\s*(["']?)([A-Za-z_][\w.-]*)\2"""
)
TAKE_HEREDOCS = ("RUN", "COPY", "ADD")
VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:(:?)([-+])((?:[^{}]|\{[^{}]*\})*))?\})")


@dataclass(frozen=True)
class Heredoc:
    name: str
    text: str
    is_quoted: bool


@dataclass(frozen=True)
class Instruction:
    line: int
    keyword: str
    """In capitals."""
    arguments: str
    heredocs: tuple[Heredoc, ...] = ()
    escape: str = "\\"

    def __str__(self) -> str:
        return f"line {self.line}, `{' '.join([self.keyword, *self.arguments.split()]):.70}`"

    def words(self, variables: Mapping[str, str]) -> list[str]:
        """The arguments without their quotes, and with their variables filled in. The JSON form
        may follow flags. Raises `ValueError`."""
        flags, bracket, rest = self.arguments.partition("[")
        if bracket and all(flag.startswith("--") for flag in flags.split()):
            with suppress(json.JSONDecodeError, RecursionError):
                listed = json.loads(bracket + rest)
                if all(isinstance(word, str) for word in listed):
                    return [*flags.split(), *(filled_in(word, variables) for word in listed)]
        return self._split(self.arguments, variables, at_spaces=True)

    def value(self, text: str, variables: Mapping[str, str]) -> str:
        """Some of the arguments as one word, which may hold spaces."""
        return "".join(self._split(text, variables, at_spaces=False))

    def _split(self, text: str, variables: Mapping[str, str], at_spaces: bool) -> list[str]:
        words: list[str] = []
        position, quote, is_between_words = 0, "", True
        while position < len(text):
            piece, following = text[position], text[position + 1 : position + 2]
            if piece.isspace() and at_spaces and not quote:
                position, is_between_words = position + 1, True
                continue
            if piece in "\"'" and quote in ("", piece):
                quote, piece = "" if quote else piece, ""
            elif quote == "'":
                pass
            elif piece == self.escape and (not quote or following in ('"', "$", self.escape)):
                position, piece = position + 1, following
            elif found := VARIABLE.match(text, position):
                position, piece = found.end() - 1, _value_of(found, variables)
            elif piece + following == "${":
                raise ValueError("only ${NAME}, ${NAME:-text} and ${NAME:+text} can be filled in")
            words += [""] * is_between_words
            words[-1] += piece
            position, is_between_words = position + 1, False
        if quote:
            raise ValueError("a quote is not closed")
        return words


def filled_in(text: str, variables: Mapping[str, str]) -> str:
    """Fills in the variables of a text in which quotes have no meaning."""
    pieces = text.split("\\$")
    return "$".join(VARIABLE.sub(lambda m: _value_of(m, variables), each) for each in pieces)


def _value_of(found: re.Match[str], variables: Mapping[str, str]) -> str:
    bare, braced, colon, operator, other = found.groups()
    value = variables.get(bare or braced)
    is_set = bool(value) if colon else value is not None
    if operator == ("+" if is_set else "-"):
        return filled_in(other, variables)
    return value or ""


def parse_dockerfile(text: str) -> list[Instruction]:
    lines, escape = text.split("\n"), "\\"
    for line in lines:
        if not (directive := DIRECTIVE.fullmatch(line)):
            break
        escape = directive[2] if directive[1].lower() == "escape" else escape
    numbered, instructions = enumerate(lines, start=1), []
    for number, line in numbered:
        if _is_blank(line):
            continue
        while line.rstrip().endswith(escape):
            following = next((each for _, each in numbered if not _is_blank(each)), "")
            line = line.rstrip().removesuffix(escape) + following
        keyword, arguments, *_ = [*line.strip().split(maxsplit=1), "", ""]
        heredocs = tuple(_heredocs(arguments, numbered)) if keyword.upper() in TAKE_HEREDOCS else ()
        instructions.append(Instruction(number, keyword.upper(), arguments, heredocs, escape))
    return instructions


def _is_blank(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def _heredocs(arguments: str, lines: Iterator[tuple[int, str]]) -> Iterator[Heredoc]:
    for strips_tabs, quote, name in HEREDOC.findall(arguments):
        text = ""
        for _, line in lines if name else ():
            if (line := line.lstrip("\t") if strips_tabs else line) == name:
                yield Heredoc(name, text, bool(quote))
                break
            text += f"{line}\n"


def last_stage(instructions: list[Instruction]) -> list[Instruction]:
    starts = [number for number, each in enumerate(instructions) if each.keyword == "FROM"]
    return instructions[max(starts, default=0) :]
