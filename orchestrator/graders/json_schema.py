"""Checks a value against a JSON Schema, within a time limit and without fetching anything."""

import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import regex

from orchestrator.errors import InputError
from orchestrator.graders.regex import PATTERN_TIMEOUT_S

if TYPE_CHECKING:
    from jsonschema import ValidationError

CHECK_CPU_S = 5.0
"""Under a recursive `anyOf`, the work grows exponentially with the value's depth."""

_deadline: ContextVar[float] = ContextVar("deadline")


class JsonSchema:
    """jsonschema is slow to import, so it is imported only for a schema that is used."""

    def __init__(self, schema: dict[str, Any]) -> None:
        """Raises `InputError` if the schema is not valid."""
        from jsonschema import Draft202012Validator, SchemaError
        from jsonschema.validators import validator_for
        from referencing import Registry

        try:
            draft: Any = Draft202012Validator
            if isinstance(schema.get("$schema"), str):
                draft = validator_for(schema, default=draft)
            draft.check_schema(schema)
            _require_references(schema)
        except (SchemaError, ValueError, OverflowError, TypeError, AttributeError) as error:
            reason = error.message if isinstance(error, SchemaError) else error
            raise InputError(f"`json_schema` is not a JSON Schema: {reason}") from None
        # An empty registry never fetches a `$ref`.
        self._validator = _with_own_keywords(draft)(schema, registry=Registry())

    def violation(self, value: Any) -> str | None:
        """Says where and how the value first breaks the schema. Raises `TimeoutError`."""
        _deadline.set(time.thread_time() + CHECK_CPU_S)
        found = next(self._validator.iter_errors(value), None)
        return f"{found.json_path}: {found.message:.200}" if found else None


def _require_references(schema: dict[str, Any]) -> None:
    """The library follows a `$ref` only once a value reaches it. A mistyped one would then fail
    just the replies that have the right form. `REGISTRY` has the drafts' own schemas."""
    from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
    from referencing import Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012, specification_with

    draft = specification_with(schema.get("$schema", ""), default=DRAFT202012)
    pending, seen = [(schema, REGISTRY.resolver_with_root(draft.create_resource(schema)))], set()
    for part, resolver in pending:  # the list grows
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        # The library takes the lists in an older draft's `dependencies` for subschemas.
        inner = Resource.from_contents(part, default_specification=draft).subresources()
        schemas = (each for each in inner if isinstance(each.contents, dict))
        pending += [(each.contents, resolver.in_subresource(each)) for each in schemas]
        if isinstance(target := part.get("$ref"), str):
            try:
                found = resolver.lookup(target)
            except (Unresolvable, ValueError, TypeError, AttributeError):
                raise InputError(
                    f"`json_schema` cannot be applied: the `$ref` {target!r:.200} leads to nothing "
                    "within it, and none is fetched"
                ) from None
            pending.append((found.contents, found.resolver))  # it may be under any key


def is_among(value: Any, others: list[Any]) -> bool:
    """Compares as JSON does: 1 equals 1.0, but not true."""
    from jsonschema import Draft202012Validator

    return bool(Draft202012Validator({"enum": others}).is_valid(value))


def _with_own_keywords(draft: Any) -> Any:
    from jsonschema import ValidationError
    from jsonschema.validators import extend, validator_for

    def multiple_of(_: object, step: float, value: Any, __: object) -> Iterator[ValidationError]:
        """Divides in decimal. In binary, 19.99 is not a multiple of 0.01."""
        if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
            yield ValidationError(f"{value!r} is not a multiple of {step}")

    def pattern(_: object, wanted: str, value: Any, __: object) -> Iterator[ValidationError]:
        if isinstance(value, str) and not _matches(wanted, value):
            yield ValidationError(f"{value!r} does not match {wanted!r}")

    def additional_properties(validator: Any, rule: Any, value: Any, schema: Any) -> Any:
        """Lists the keys that `patternProperties` covers, so the library searches for none."""
        covered = {key: True for key, _ in _matching_keys(schema.get("patternProperties"), value)}
        listed = {"properties": schema.get("properties", {}) | covered}
        return draft.VALIDATORS["additionalProperties"](validator, rule, value, listed)

    def evolve(validator: Any, **changes: Any) -> Any:
        """The library calls this for each subschema that it enters. At a `$schema`, which a `$ref`
        to the root meets again, it would go back to its own keywords."""
        _require_time()
        if validator_for(schema := changes.get("schema", {}), default=extended) is draft:
            changes["schema"] = {key: part for key, part in schema.items() if key != "$schema"}
        return plain_evolve(validator, **changes)

    keywords = {
        "multipleOf": multiple_of,
        "pattern": pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": additional_properties,
    }
    extended = extend(draft, keywords)  # type: ignore[no-untyped-call]
    plain_evolve: Callable[..., Any] = extended.evolve
    extended.evolve = evolve
    return extended


def _pattern_properties(
    validator: Any, patterns: dict[str, Any], value: Any, _: object
) -> Iterator["ValidationError"]:
    for key, pattern in _matching_keys(patterns, value):
        yield from validator.descend(value[key], patterns[pattern], path=key, schema_path=pattern)


def _matching_keys(patterns: dict[str, Any] | None, value: Any) -> Iterator[tuple[str, str]]:
    keys = value if isinstance(value, dict) else ()
    return ((key, pattern) for pattern in patterns or () for key in keys if _matches(pattern, key))


def _matches(pattern: str, text: str) -> bool:
    """The standard library's `re` has no timeout, and stops every other thread while it runs."""
    _require_time()
    try:
        return bool(regex.search(pattern, text, timeout=PATTERN_TIMEOUT_S))
    except TimeoutError:
        raise TimeoutError(f"a `pattern` took more than {PATTERN_TIMEOUT_S:g} s") from None


def _require_time() -> None:
    if time.thread_time() > _deadline.get():
        raise TimeoutError(f"checking the schema took more than {CHECK_CPU_S:g} s")
