"""`--var name=value`, which travels among the overrides as `var.name=value`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from orchestrator.config.diagnostics import VAR_OPTION, ConfigError, Diagnostic, Place
from orchestrator.config.files import ConfigFile, is_template
from orchestrator.config.keys import VAR_PREFIX
from orchestrator.config.overrides import Override
from orchestrator.errors import did_you_mean


def is_variable(override: str) -> bool:
    return override.startswith(VAR_PREFIX)


@dataclass(frozen=True)
class Variables:
    given: dict[str, Override]

    @classmethod
    def among(cls, overrides: Sequence[str]) -> Self:
        """The last for a name wins. Raises `ConfigError`, as nothing can be rendered without."""
        read = [_read(text) for text in overrides if is_variable(text)]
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
                override.written_at or _place(override.text), VAR_PREFIX + name, message
            )


def _read(text: str) -> Override:
    name, equals, _ = text.removeprefix(VAR_PREFIX).partition("=")
    if not equals or not name.strip().isidentifier():
        message = "write it as name=value, with a name of letters, digits and _"
        raise ConfigError([Diagnostic(_place(text), "", message)])
    try:
        return Override.read(text)
    except ConfigError as error:
        raise ConfigError(replace(d, place=_place(text)) for d in error.diagnostics) from None


def _place(text: str) -> Place:
    return Place(VAR_OPTION, None, text.removeprefix(VAR_PREFIX))
