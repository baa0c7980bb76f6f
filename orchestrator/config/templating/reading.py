"""A template as a config file."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from orchestrator.config.files import ConfigFile
from orchestrator.config.issues import ConfigError, Location
from orchestrator.config.keys import Parts, leaves
from orchestrator.config.section import SourcedStr
from orchestrator.config.templating.faults import explain
from orchestrator.config.templating.filling import fill
from orchestrator.config.templating.fragments import Fragment, Origin
from orchestrator.config.templating.limits import budgeted
from orchestrator.config.templating.sandbox import FETCH
from orchestrator.config.templating.sources import Sources
from orchestrator.config.toml_syntax import parse_toml


@dataclass
class RenderedFile(ConfigFile):
    sources: Sources
    origins: list[Origin]
    """Of each line of the text."""

    @cached_property
    def data(self) -> dict[str, Any]:
        data = super().data
        if len(self.sources.texts) > 1:
            for parts, value in leaves(data):
                if isinstance(value, SourcedStr):
                    value.folder = self.folder_of(parts).absolute()
        return data

    @cached_property
    def variables(self) -> frozenset[str]:
        return self.sources.survey()

    @property
    def paths(self) -> list[Path]:
        return list(map(Path, self.sources.texts))

    def folder_of(self, parts: Parts) -> Path:
        return Path(self.place(parts).file).parent

    def _at(self, line: int) -> Location:
        return self.sources.place(*self.origins[line - 1])


def read_template(path: Path, variables: Mapping[str, Any]) -> RenderedFile:
    sources = Sources(path)
    try:
        text, origins = _render(sources, variables)
    except Exception as error:  # an expression can raise anything
        raise ConfigError([explain(error, sources, variables)]) from None
    return RenderedFile(path, text, parse_toml(text), sources, origins)


def included_files(path: Path, variables: Mapping[str, Any]) -> set[str]:
    """The real paths of all that it includes or imports, even if it has a fault."""
    try:
        sources = Sources(path)
    except ConfigError:
        return set()
    with suppress(Exception):  # only a rendering shows the names that are worked out
        _render(sources, variables)
    sources.survey()
    return {os.path.realpath(file) for file in sources.texts} - {os.path.realpath(path)}


def _render(sources: Sources, variables: Mapping[str, Any]) -> tuple[str, list[Origin]]:
    token = FETCH.set(sources.fetch)
    try:
        with budgeted():
            output = sources.fetch(sources.main).render(variables)
            return fill(cast(Fragment, output), sources.main)
    finally:
        FETCH.reset(token)
