"""What went wrong in a rendering, at the template's own line."""

import re
from collections.abc import Iterable
from traceback import walk_tb

from jinja2 import TemplateError, TemplateSyntaxError, UndefinedError

from orchestrator.config.issues import Diagnostic, Location
from orchestrator.config.templating.fragments import PlacedError
from orchestrator.config.templating.sources import Sources
from orchestrator.errors import closest_match, describe_error

UNDEFINED = re.compile(r"'(\w+)' is undefined")
UNCLOSED = re.compile(r"Unexpected end of template.* needs to be closed is '(\w+)'")
ASSIGNED = re.compile(r"\{%[-+]?\s*+(?:set|for)\s++(\w++)")
KEY = re.compile(r"(?:^|[{,.])[ \t]*+(\w++)[ \t]*+=[ \t]*+[\"'\[]", re.MULTILINE)
ROW_KEYS = frozenset({"prompt", "system", "rubric", "chat_template"})
RAW_HINT = "put it between {% raw %} and {% endraw %}"
MAX_CALLERS = 3


def explain(error: Exception, sources: Sources, given: Iterable[str]) -> Diagnostic:
    place, *callers = _places(error, sources)
    if isinstance(error, UndefinedError) and (undefined := UNDEFINED.fullmatch(str(error))):
        message = _undefined(undefined[1], place, sources, given)
    elif isinstance(error, TemplateSyntaxError) and (block := UNCLOSED.match(str(error.message))):
        message = f"not valid Jinja (`{block[1]}` is never closed); add {{% end{block[1]} %}}"
    elif isinstance(error, TemplateSyntaxError):
        message = f"not valid Jinja ({str(error.message).rstrip('.')})"
        message += f"; if this is meant as text or for a row, {RAW_HINT}" * _is_row(place, sources)
    elif isinstance(error, RecursionError):
        message = "this nests too deeply; does a macro, a loop or a file refer to itself?"
    else:
        message = str(error) if isinstance(error, TemplateError) else describe_error(error)
    return Diagnostic(place, "", message, related=tuple(callers[:MAX_CALLERS]))


def _places(error: Exception, sources: Sources) -> list[Location]:
    """The innermost first. Jinja puts the template's lines into the traceback."""
    lines = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    if isinstance(error, PlacedError):
        lines.append(error.origin)
    elif isinstance(error, TemplateSyntaxError):
        lines.append((str(error.filename or error.name), error.lineno))
    known = [sources.place(*each) for each in reversed(lines) if each[0] in sources.texts]
    return list(dict.fromkeys(known)) or [Location(sources.main)]


def _undefined(name: str, place: Location, sources: Sources, given: Iterable[str]) -> str:
    fix = f"give it with --var {name}=VALUE, or write {{{{ {name} | default(...) }}}}"
    if meant := closest_match(name, given, cutoff=0.7):
        fix += f" (there is a --var `{meant}`)"
    elif meant := closest_match(
        name, set(ASSIGNED.findall(sources.texts[place.file])) - {name}, 0.7
    ):
        fix = f"if you did not mean `{meant}`, {fix}"
    if place.source.lstrip().startswith("#"):
        fix += "; Jinja reads TOML comments too, but not {# its own #}"
    elif _is_row(place, sources):
        fix = f"if it is a column of a row, {RAW_HINT}; otherwise {fix}"
    return f"`{name}` is undefined; {fix}"


def _is_row(place: Location, sources: Sources) -> bool:
    """Whether the line has, or goes on from, a key that is itself a template over a row."""
    for line in reversed(sources.texts[place.file].split("\n")[: place.line or 0]):
        if keys := KEY.findall(line):
            is_open = line == place.source or '"""' in line or "'''" in line
            return is_open and not ROW_KEYS.isdisjoint(keys)
    return False
