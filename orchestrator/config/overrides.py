"""Command-line overrides: `--set key=value`, and `--var name=value` for templates."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import tomli_w

from orchestrator.config.files import ConfigFile, LimitError, is_template, with_source_folder
from orchestrator.config.issues import SET_OPTION, VAR_OPTION, ConfigError, Diagnostic, Location
from orchestrator.config.keys import VAR_PREFIX, Parts, descend, join_key, split_key
from orchestrator.config.merging import merge_documents
from orchestrator.config.toml_syntax import parse_toml
from orchestrator.errors import did_you_mean


class ParsedOverride(str):
    """An override that comes from a file, such as a sweep's. It looks like the text of a `--set`,
    but its value is already parsed, and its paths are relative to that file."""

    key: str
    value: Any
    location: Location

    def __new__(cls, key: str, value: Any, location: Location) -> Self:
        given = super().__new__(cls, f"{key}={inline_toml(value)}")
        given.key, given.value, given.location = key, value, location
        return given


def inline_toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{inline_toml(k)} = {inline_toml(v)}' for k, v in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(inline_toml, value))}]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").removesuffix("\n")


class Override(NamedTuple):
    """One `--set key=value`. A value of None removes the key."""

    text: str
    parts: Parts
    value: Any
    written_at: Location | None = None

    @classmethod
    def read(cls, text: str) -> Self:
        """The value is parsed as TOML if it is valid TOML, and is otherwise a string."""
        if isinstance(text, ParsedOverride):
            return cls(text, split_key(text.key), merge_documents(None, text.value), text.location)
        key, equals, written = text.partition("=")
        override = cls(text, split_key(key), written)
        if not equals or not override.parts:
            override._refuse("write it as section.key=value")
        try:
            text.encode()
        except UnicodeError:
            override._refuse("is not valid text in this terminal's encoding")
        if not written:
            return cls(text, override.parts, None)
        parsed = parse_toml(f"value = {written}")
        is_toml = parsed.document and not parsed.errors and len(parsed.document) == 1
        value = parsed.document["value"] if parsed.document and is_toml else written
        try:
            return cls(text, override.parts, with_source_folder(value, Path.cwd(), override.parts))
        except LimitError as error:
            override._refuse(str(error))

    @property
    def location(self) -> Location:
        return self.written_at or Location(SET_OPTION, None, self.text)

    def apply(self, document: dict[str, Any]) -> "Override":
        """Sets the key in `document`, creating tables as needed. An index picks an item of a list.
        Returns the override with its key spelled as the document spells it."""
        parts = self.parts
        if parts[:2] == ("environment", "0") and isinstance(document.get("environment"), dict):
            parts = parts[:1] + parts[2:]
        node: Any = document
        spelled: list[str] = []
        for depth, part in enumerate(parts):
            key: Any = part
            if isinstance(node, list):
                if descend(node, part) is None:
                    self._refuse(
                        f"`{join_key(spelled)}` is a list of {len(node)}; "
                        "pick an item by number, from 0"
                    )
                key = int(part)
            elif not isinstance(node, dict):
                self._refuse(f"`{join_key(spelled)}` is a value, not a table")
            spelled.append(str(key))
            if self.value is None and descend(node, part) is None:
                break
            if depth == len(parts) - 1 and self.value is None:
                del node[key]
            elif depth == len(parts) - 1:
                node[key] = self.value
            else:
                node = node[key] if isinstance(node, list) else node.setdefault(key, {})
        return self._replace(parts=(*spelled, *parts[len(spelled) :]))

    def _refuse(self, message: str) -> NoReturn:
        raise ConfigError([Diagnostic(self.location, join_key(self.parts), message)])


def is_variable(override: str) -> bool:
    return override.startswith(VAR_PREFIX)


class TemplateVariables(NamedTuple):
    """The values of `--var name=value`, which are passed among the overrides as
    `var.name=value`."""

    given: dict[str, Override]

    @classmethod
    def among(cls, overrides: Sequence[str]) -> Self:
        """The last value for a name wins. Raises `ConfigError` for a malformed one, since no
        template can be rendered without it."""
        read = [_read_variable(text) for text in overrides if is_variable(text)]
        return cls({each.parts[1]: each for each in read})

    @property
    def values(self) -> dict[str, Any]:
        return {name: each.value for name, each in self.given.items() if each.value is not None}

    def unused(self, files: Sequence[ConfigFile]) -> Iterator[Diagnostic]:
        for name, override in self.given.items():
            known = {each for file in files for each in file.variables}
            if name in known:
                continue
            if any(is_template(file.path) for file in files):
                message = f"no template uses this variable{did_you_mean(name, known)}"
            else:
                message = (
                    f"{files[0].path} is plain TOML, and only a *.toml.j2 template has variables; "
                    "did you mean --set?"
                )
            yield Diagnostic(
                override.written_at or _variable_location(override.text), VAR_PREFIX + name, message
            )


def _read_variable(text: str) -> Override:
    name, equals, _ = text.removeprefix(VAR_PREFIX).partition("=")
    if not equals or not name.strip().isidentifier():
        message = "write it as name=value, with a name of letters, digits and _"
        raise ConfigError([Diagnostic(_variable_location(text), "", message)])
    try:
        return Override.read(text)
    except ConfigError as error:
        raise ConfigError(
            replace(d, location=_variable_location(text)) for d in error.diagnostics
        ) from None


def _variable_location(text: str) -> Location:
    return Location(VAR_OPTION, None, text.removeprefix(VAR_PREFIX))
