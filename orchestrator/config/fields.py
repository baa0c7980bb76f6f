"""Looks keys up in the schemas."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel

from orchestrator.config.keys import Parts, without_indices
from orchestrator.config.run import Config

Schema = type[BaseModel]


def sections_in(annotation: Any) -> Iterator[Schema]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def kind_of(section: Schema) -> str | None:
    field = section.model_fields.get("kind")
    return get_args(field.annotation)[0] if field else None


def sections_at(location: Iterable[str | int]) -> list[Schema]:
    """What a table may be. As in Pydantic's errors, a kind may follow a list's name."""
    sections: list[Schema] = [Config]
    for part in location:
        if of_kind := [section for section in sections if kind_of(section) == part]:
            sections = of_kind
        elif isinstance(part, str) and not part.isdecimal() and not part.startswith("<"):
            fields = (s.model_fields[part] for s in sections if part in s.model_fields)
            sections = [inner for field in fields for inner in sections_in(field.annotation)]
    return sections


@cache
def all_keys() -> tuple[Parts, ...]:
    """Without the numbers of list items."""

    def within(section: Schema, outer: Parts) -> Iterator[Parts]:
        for name, field in section.model_fields.items():
            yield (*outer, name)
            for inner in sections_in(field.annotation):
                yield from within(inner, (*outer, name))

    return tuple(dict.fromkeys(within(Config, ())))


def takes_fractions(parts: Parts) -> bool:
    def mentions_float(annotation: Any) -> bool:
        return annotation is float or any(map(mentions_float, get_args(annotation)))

    fields = (section.model_fields.get(parts[-1]) for section in sections_at(parts[:-1]))
    return any(field and mentions_float(field.annotation) for field in fields)


def is_native_key(parts: Parts) -> bool:
    """Judged by its first two names, since a table such as `tags` takes any key below that."""
    names = without_indices(parts)
    return names[:2] in all_keys() or names[:1] == ("tags",)
