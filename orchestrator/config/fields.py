"""Looks up keys in the Pydantic models, including those of every built-in kind."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, cast, get_args

from orchestrator.config.keys import Parts, without_indices
from orchestrator.config.kind import ByKind, PluginLoader, kind_of
from orchestrator.config.run import Config
from orchestrator.config.section import Section
from orchestrator.config.stages import StageConfig

Schema = type[Section]


def sections_in(annotation: Any) -> Iterator[Schema]:
    """The classes of the tables that a field accepts. This imports their kinds."""
    arguments = get_args(annotation)
    if by_kind := next((each for each in arguments if isinstance(each, ByKind)), None):
        yield from by_kind.classes
    elif isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    else:
        for argument in arguments:
            yield from sections_in(argument)


def sections_at(
    location: Iterable[str | int], load_plugin: PluginLoader | None = None
) -> list[Schema]:
    """The classes that a table may have. As in the location of a Pydantic error, a list's index
    may be followed by the item's kind."""
    sections: list[Schema] = [Config]
    for part in map(str, location):
        if of_kind := [section for section in sections if kind_of(section) == part]:
            sections = of_kind
        elif ":" in part and sections:
            sections = [cast(Schema, load_plugin(part)) if load_plugin else StageConfig]
        elif not part.isdecimal() and not part.startswith("<"):
            fields = (each.model_fields[part] for each in sections if part in each.model_fields)
            sections = [inner for field in fields for inner in sections_in(field.annotation)]
    return sections


@cache
def all_keys() -> tuple[Parts, ...]:
    """Every key that a config can have, without list indices."""

    def within(section: Schema, outer: Parts) -> Iterator[Parts]:
        for name, field in section.model_fields.items():
            yield (*outer, name)
            for inner in sections_in(field.annotation):
                yield from within(inner, (*outer, name))

    return tuple(dict.fromkeys(within(Config, ())))


def takes_fractions(parts: Parts) -> bool:
    """Whether the key accepts a float."""

    def mentions_float(annotation: Any) -> bool:
        return annotation is float or any(map(mentions_float, get_args(annotation)))

    fields = (section.model_fields.get(parts[-1]) for section in sections_at(parts[:-1]))
    return any(field and mentions_float(field.annotation) for field in fields)


def is_native_key(parts: Parts) -> bool:
    """Whether the key is one of rlrun's. Only its first two names are compared, since some tables
    accept any key below those."""
    names = without_indices(parts)
    return names[:2] in all_keys() or names[:1] == ("tags",)
