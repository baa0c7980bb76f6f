"""A config's values before validation: a file over its bases, and `--set` on top.
It can say where each value was written."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import filterfalse, islice, pairwise
from pathlib import Path
from typing import Any, Self

from orchestrator.config.fields import is_native_key
from orchestrator.config.files import (
    ConfigFile,
    is_template,
    normalize_path,
    plain_name,
    read_config_text,
)
from orchestrator.config.issues import ConfigError, Diagnostic, Issue, Location
from orchestrator.config.keys import Parts, existing_prefix, is_within, join_key, split_key
from orchestrator.config.merging import merge_documents
from orchestrator.config.overrides import Override, TemplateVariables, is_variable
from orchestrator.config.registry import DETECT_DIALECT, TRANSLATE_DIALECT, load_kind
from orchestrator.config.toml_syntax import parse_toml
from orchestrator.errors import InputError, did_you_mean_file
from orchestrator.text_files import open_text

MAX_EXTENDS = 16
KIND_KEYS = (("environment", "kind"), ("environment", "0", "kind"))
PRESET_PARTS = ("advantage", "loss", "ratio", "aggregation")


def read_config_file(path: Path, variables: Mapping[str, Any] | None = None) -> ConfigFile:
    if is_template(path):
        from orchestrator.config.templating.rendering import read_template  # imports Jinja

        return read_template(path, variables or {})
    text = read_config_text(path)
    return ConfigFile(path, text, parse_toml(text))


def read_extends_chain(path: Path, variables: Mapping[str, Any] | None = None) -> list[ConfigFile]:
    """The file, then the one that it extends, and so on."""
    chain = [read_config_file(path, variables)]
    while "extends" in (child := chain[-1]).data:
        if not isinstance(name := child.data["extends"], str):
            child.refuse(("extends",), 'must be the path of one file, such as "base.toml"')
        base = normalize_path(child.folder_of(("extends",)) / name)
        if not os.path.isfile(base):  # noqa: PTH113 (never raises)
            fix = did_you_mean_file(base) or "; name a config by its path from this file's folder"
            child.refuse(("extends",), f"there is no file {base}{fix}")
        if any(base.samefile(file.path) for file in chain):
            circle = " -> ".join(str(path) for path in (*(file.path for file in chain), base))
            child.refuse(("extends",), f"goes in a circle (a cycle: {circle}); remove one link")
        if len(chain) == MAX_EXTENDS:
            child.refuse(("extends",), f"a chain may have at most {MAX_EXTENDS} files")
        chain.append(read_config_file(base, variables))
    return chain


@dataclass
class ConfigDocument:
    files: list[ConfigFile]
    data: dict[str, Any] = field(default_factory=dict)
    dialect: str | None = None
    sources: dict[Parts, Parts] = field(default_factory=dict)
    """In a translated document, the key of the file that each value came from."""
    overrides: list[Override] = field(default_factory=list)
    source_overrides: list[Override] = field(default_factory=list)
    faults: list[Diagnostic] = field(default_factory=list)
    doubtful: frozenset[str] = frozenset()
    """The keys that those faults already cover."""

    @classmethod
    def read(cls, path: Path, overrides: Sequence[str] = ()) -> Self:
        """Raises `ConfigError` only where there is nothing to go on with."""
        variables = TemplateVariables.among(overrides)
        document = cls(read_extends_chain(path, variables.values))
        document.faults += variables.unused(document.files)
        document.faults += [fault for file in document.files for fault in file.syntax_faults()]
        for child, base in pairwise(document.files):
            if load_kind(DETECT_DIALECT)(base.data):
                child.refuse(
                    ("extends",), f"names a synth-ai file; first `rlrun import {base.path}`"
                )
        for file in reversed(document.files):
            document.data = merge_documents(document.data, file.data)
        document.data.pop("extends", None)
        pending = []
        for text in filterfalse(is_variable, overrides):
            try:
                pending.append(Override.read(text))
            except ConfigError as error:
                document.faults += error.diagnostics
        if dialect := load_kind(DETECT_DIALECT)(document.files[0].data):
            pending = document._translate(dialect, pending)
        document.data.setdefault("name", plain_name(path).stem[:200] or "run")
        document.overrides = document._apply(pending)
        return document

    @property
    def paths(self) -> list[Path]:
        """Of every file that it was read from."""
        return [path for file in self.files for path in file.paths]

    @property
    def is_damaged(self) -> bool:
        """Whether lines had to be left out."""
        return any(file.parsed.faults for file in self.files)

    def diagnose(self, finding: Issue) -> Diagnostic:
        """Points at the finding's key or, where that is left to its default, at a related one."""
        located = [self._locate(split_key(key)) for key in (finding.key, *finding.related)]
        nearest, key, is_written = located[0]
        # A related table stands for any of its keys, and its header shows nothing.
        shown = [nearest] * is_written + [
            place for place, related, is_there in located[1:] if is_there and "." in related
        ]
        if finding.file:
            place, shown = _data_place(finding.file, finding.line), []
        elif finding.severity == "note" and not finding.blocks_launch:
            place = Location(str(self.files[0].path))
        else:
            place = shown[0] if shown else nearest
        return Diagnostic(
            place,
            key,
            finding.message,
            finding.severity,
            related=tuple(shown),
            blocks_launch=finding.blocks_launch,
            is_left_out=not is_written,
        )

    def place(self, parts: Parts) -> Location:
        return self._locate(parts)[0]

    def relabelled_preset(self) -> str | None:
        """The preset whose every part is spelled out, as in a run's own config, where a later
        file or `--set` changes nothing but the name."""
        final = self.data.get("algorithm")
        for file in self.files:
            own = file.data.get("algorithm")
            if isinstance(own, dict) and isinstance(final, dict) and "name" in own:
                is_same = all(key in own and own[key] == final.get(key) for key in PRESET_PARTS)
                if is_same and own["name"] != final.get("name"):
                    return str(own["name"])
        return None

    def _translate(self, dialect: str, overrides: list[Override]) -> list[Override]:
        """Returns the overrides that are for the result."""

        native = [each for each in overrides if is_native_key(each.parts)]
        self.overrides = self._apply([each for each in overrides if each not in native])
        translation = load_kind(TRANSLATE_DIALECT)(
            self.data, dialect, [join_key(each.parts) for each in native]
        )
        self.faults += map(self.diagnose, translation.issues)
        self.source_overrides, self.overrides = self.overrides, []
        self.data, self.dialect = {"model": {}} | translation.native, dialect
        self.doubtful = translation.reported_keys
        if any(each.parts in KIND_KEYS for each in native):  # the task app's keys go with it
            self.data.pop("environment", None)
        self.sources = {split_key(k): split_key(v) for k, v in translation.sources.items()}
        return native

    def _apply(self, overrides: list[Override]) -> list[Override]:
        applied = []
        for override in overrides:
            try:
                applied.append(override.apply(self.data))
            except ConfigError as error:
                self.faults += error.diagnostics
        return applied

    def _locate(self, parts: Parts) -> tuple[Location, str, bool]:
        """The nearest place, the key as the user would spell it, and whether it is written."""
        if parts[:2] == ("environment", "0") and not isinstance(self.data.get(parts[0]), list):
            parts = parts[:1] + parts[2:]
        present = existing_prefix(self.data, parts)
        if place := _overridden_at(self.overrides, present):
            return place, join_key(parts), present == parts
        if self.dialect:
            return self._locate_source(parts)
        # The merged value is that of the first file that has the key at all.
        if file := next((file for file in self.files if file.has(present)), None):
            return file.place(present), join_key(parts), present == parts
        creator = next((o for o in self.overrides if is_within(o.parts, present)), None)
        return creator.place if creator else self.files[0].place(()), join_key(parts), False

    def _locate_source(self, parts: Parts) -> tuple[Location, str, bool]:
        outers = (parts[:length] for length in range(len(parts), 0, -1))
        mapped = next((outer for outer in outers if outer in self.sources), ())
        source = self.sources.get(mapped, ())
        key = join_key(source if mapped == parts else parts)
        if place := _overridden_at(self.source_overrides, source):
            return place, key, True
        present = existing_prefix(self.files[0].data, source)
        return self.files[0].place(present), key, bool(source) and present == source


def _overridden_at(overrides: list[Override], parts: Parts) -> Location | None:
    return next((o.place for o in reversed(overrides) if is_within(parts, o.parts)), None)


def _data_place(file: str, line: int | None) -> Location:
    source = ""
    with suppress(InputError, ValueError), open_text(Path(file)) as text:  # it may be binary
        source = next(islice(text, line - 1, None), "") if line else ""
    return Location(file.removeprefix(f"{Path.cwd()}{os.sep}"), line, source)
