"""Renders a template into a config file, and reports errors at the template's own lines.

Jinja's sandbox does not limit time or memory, and one operation such as `"x" * 10**10` cannot be
interrupted from Python. So each rendering runs in a forked process, which the kernel limits.
"""

import os
import pickle
import re
import resource
import signal
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from traceback import walk_tb
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, UndefinedError

from orchestrator.config.files import ConfigFile
from orchestrator.config.issues import ConfigError, Diagnostic, Location
from orchestrator.config.keys import Parts, leaves
from orchestrator.config.section import SourcedStr
from orchestrator.config.templating.jinja import TemplateLoader
from orchestrator.config.templating.output import Origin, OutputError, fragment_to_toml
from orchestrator.config.toml_syntax import parse_toml
from orchestrator.errors import InputError, closest_match, describe_error

MAX_CPU_S = 2
MAX_MEMORY_MB = 256
KILL_AFTER_S = 10
"""For an operation that never returns to the interpreter, and so cannot be stopped at its line."""
RUNAWAY = (
    f"a template may use at most {MAX_CPU_S} s of CPU time and {MAX_MEMORY_MB} MiB of memory; "
    "use shorter loops and smaller values"
)

UNDEFINED = re.compile(r"'(\w+)' is undefined")
UNCLOSED = re.compile(r"Unexpected end of template.* needs to be closed is '(\w+)'")
ASSIGNED = re.compile(r"\{%[-+]?\s*+(?:set|for)\s++(\w++)")
KEY = re.compile(r"(?:^|[{,.])[ \t]*+(\w++)[ \t]*+=[ \t]*+[\"'\[]", re.MULTILINE)
ROW_TEMPLATE_KEYS = frozenset({"prompt", "system", "rubric", "chat_template"})
RAW_HINT = "put it between {% raw %} and {% endraw %}"
MAX_CALLERS = 3

Rendering = tuple[str, list[Origin]] | Diagnostic
"""The TOML with the origin of each of its lines, or the error."""

MAX_CACHED = 256
_CACHE: dict[tuple[str, str], tuple[dict[str, str], Rendering]] = {}
"""By a template's path and variables: the source of its files, and what they rendered to."""


@dataclass
class RenderedFile(ConfigFile):
    loader: TemplateLoader
    origins: list[Origin]
    """For each line of the TOML, the line of the template that produced it."""

    @cached_property
    def data(self) -> dict[str, Any]:
        data = super().data
        if len(self.loader.texts) > 1:
            for parts, value in leaves(data):
                if isinstance(value, SourcedStr):
                    value.folder = self.folder_of(parts).absolute()
        return data

    @cached_property
    def variables(self) -> frozenset[str]:
        return self.loader.find_variables()

    @property
    def paths(self) -> list[Path]:
        return list(map(Path, self.loader.texts))

    def folder_of(self, parts: Parts) -> Path:
        return Path(self.location(parts).file).parent

    def _at(self, line: int) -> Location:
        return self.loader.location(*self.origins[line - 1])


def read_template(path: Path, variables: Mapping[str, Any]) -> RenderedFile:
    loader = TemplateLoader(path)
    rendering = _render_cached(loader, variables)
    if isinstance(rendering, Diagnostic):
        raise ConfigError([rendering])
    text, origins = rendering
    return RenderedFile(path, text, parse_toml(text), loader, origins)


def included_files(path: Path, variables: Mapping[str, Any]) -> set[str]:
    """The real paths of the files that a template includes or imports, even if it has errors."""
    try:
        loader = TemplateLoader(path)
    except ConfigError:
        return set()
    _render_in_child(loader, variables)  # finds the files whose names are computed
    loader.find_variables()  # finds those in branches that were not taken
    return {os.path.realpath(file) for file in loader.texts} - {os.path.realpath(path)}


def _render_cached(loader: TemplateLoader, variables: Mapping[str, Any]) -> Rendering:
    """A fork takes milliseconds, and a sweep's trials render the same thing many times over."""
    key = loader.main, repr(variables)
    if (cached := _CACHE.get(key)) and loader.reload(cached[0]):
        return cached[1]
    rendering = _render_in_child(loader, variables)
    if not (isinstance(rendering, Diagnostic) or loader.missed_a_file):
        if len(_CACHE) >= MAX_CACHED:
            _CACHE.clear()
        _CACHE[key] = dict(loader.texts), rendering
    return rendering


def _render_in_child(loader: TemplateLoader, variables: Mapping[str, Any]) -> Rendering:
    """Also adds the files that the child loaded to `loader`."""
    reader, writer = os.pipe()
    # Python warns that a fork may deadlock on another thread's lock. The alarm would end that.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            os.close(reader)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(KILL_AFTER_S)
            with os.fdopen(writer, "wb") as pipe:
                pickle.dump((_render(loader, variables), loader.texts, loader.missed_a_file), pipe)
        finally:
            os._exit(0)
    os.close(writer)
    rendering: Rendering
    try:
        with os.fdopen(reader, "rb") as answer:
            rendering, loader.texts, loader.missed_a_file = pickle.load(answer)
    except (EOFError, pickle.UnpicklingError):
        rendering = Diagnostic(Location(loader.main), "", RUNAWAY)
    finally:
        with suppress(ChildProcessError):  # the caller may ignore SIGCHLD, which reaps at once
            os.waitpid(child, 0)
    return rendering


def _render(loader: TemplateLoader, variables: Mapping[str, Any]) -> Rendering:
    try:
        with _limited():
            return fragment_to_toml(loader.render(dict(variables)), loader.main)
    except Exception as error:  # an expression can raise anything
        return _explain(error, loader, variables)


@contextmanager
def _limited() -> Iterator[None]:
    """Counts CPU time, so that a busy machine fails no template. Only Linux limits memory."""

    def stop(*_: object) -> NoReturn:
        raise InputError(RUNAWAY)

    before = resource.getrlimit(resource.RLIMIT_AS)
    with suppress(OSError, ValueError):  # there is no /proc, or a lower limit is in force
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + MAX_MEMORY_MB * 2**20, before[1]))
    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)


def _explain(error: Exception, loader: TemplateLoader, given: Iterable[str]) -> Diagnostic:
    location, *callers = _locations(error, loader)
    if isinstance(error, UndefinedError) and (undefined := UNDEFINED.fullmatch(str(error))):
        message = _explain_undefined(undefined[1], location, loader, given)
    elif isinstance(error, TemplateSyntaxError) and (block := UNCLOSED.match(str(error.message))):
        message = f"not valid Jinja (`{block[1]}` is never closed); add {{% end{block[1]} %}}"
    elif isinstance(error, TemplateSyntaxError):
        message = f"not valid Jinja ({str(error.message).rstrip('.')})"
        if _is_in_row_template(location, loader):
            message += f"; if this is meant as text or for a row, {RAW_HINT}"
    elif isinstance(error, RecursionError):
        message = "this nests too deeply; does a macro, a loop or a file refer to itself?"
    elif isinstance(error, MemoryError):
        message = RUNAWAY
    elif isinstance(error, OverflowError) and "MAX_RANGE" in str(error):
        message = "a `range` may have at most 100,000 numbers"
    else:
        message = str(error) if isinstance(error, TemplateError) else describe_error(error)
    return Diagnostic(location, "", message, related=tuple(callers[:MAX_CALLERS]))


def _locations(error: Exception, loader: TemplateLoader) -> list[Location]:
    """The template lines that Jinja has put into the traceback, innermost first."""
    lines = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    if isinstance(error, OutputError):
        lines.append(error.origin)
    elif isinstance(error, TemplateSyntaxError):
        lines.append((str(error.filename or error.name), error.lineno))
    known = [loader.location(*each) for each in reversed(lines) if each[0] in loader.texts]
    return list(dict.fromkeys(known)) or [Location(loader.main)]


def _explain_undefined(
    name: str, location: Location, loader: TemplateLoader, given: Iterable[str]
) -> str:
    fix = f"give it with --var {name}=VALUE, or write {{{{ {name} | default(...) }}}}"
    assigned = set(ASSIGNED.findall(loader.texts[location.file])) - {name}
    if meant := closest_match(name, given, cutoff=0.7):
        fix += f" (there is a --var `{meant}`)"
    elif meant := closest_match(name, assigned, cutoff=0.7):
        fix = f"if you did not mean `{meant}`, {fix}"
    if location.source.lstrip().startswith("#"):
        fix += "; Jinja reads TOML comments too, but not {# its own #}"
    elif _is_in_row_template(location, loader):
        fix = f"if it is a column of a row, {RAW_HINT}; otherwise {fix}"
    return f"`{name}` is undefined; {fix}"


def _is_in_row_template(location: Location, loader: TemplateLoader) -> bool:
    """Whether the line belongs to a key such as `prompt`, whose value is itself Jinja."""
    for line in reversed(loader.texts[location.file].split("\n")[: location.line or 0]):
        if keys := KEY.findall(line):
            is_open = line == location.source or '"""' in line or "'''" in line
            return is_open and not ROW_TEMPLATE_KEYS.isdisjoint(keys)
    return False
