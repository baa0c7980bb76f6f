"""The `json` grader: the reply must be JSON that fits a schema or equals the gold answer."""

import json
import math
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NoReturn

import regex
from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.validators import extend, validator_for
from referencing import Registry

from orchestrator.config.graders import JsonGraderConfig
from orchestrator.errors import InputError
from orchestrator.graders.base import Grader
from orchestrator.graders.gold import gold_value
from orchestrator.graders.regex import PATTERN_TIMEOUT_S
from orchestrator.graders.thinking import after_thinking
from orchestrator.records import Attempt, Grade, Task

FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class JsonGrader(Grader):
    """The reply is one JSON value, bare or in a code fence, that fits a schema or a gold value."""

    def __init__(self, config: JsonGraderConfig) -> None:
        self._answer = config.answer
        schema = config.json_schema or {}
        validator = validator_for(schema, default=Draft202012Validator)
        try:
            validator.check_schema(schema)
        except SchemaError as error:
            raise InputError(f"`json_schema` is not a JSON Schema: {error.message}") from None
        keywords = {"multipleOf": _multiple_of, "pattern": _pattern}
        validator = extend(validator, keywords)  # type: ignore[no-untyped-call]
        self._schema = validator(schema, registry=Registry())  # empty: never fetch a `$ref`

    def check(self, task: Task) -> None:
        if self._answer:
            gold_value(task, self._answer)

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        golds = _gold_candidates(gold_value(task, self._answer)) if self._answer else []
        reply = after_thinking(attempt.completion).strip()
        if fenced := FENCED.fullmatch(reply):
            reply = fenced[1]
        try:
            value = _parse(reply)
            fault = next(self._schema.iter_errors(value), None)
        except (ValueError, RecursionError) as error:
            return Grade(0.0, detail=f"not JSON: {error}")
        except TimeoutError:
            return Grade.failed(f"a `pattern` took more than {PATTERN_TIMEOUT_S:g} s on this reply")
        if fault:
            return Grade(0.0, detail=f"{fault.json_path}: {fault.message:.200}")
        # `enum` compares as JSON does: 1 equals 1.0, but not true.
        if golds and not Draft202012Validator({"enum": golds}).is_valid(value):
            return Grade(0.0, detail="differs from the gold answer")
        return Grade(1.0)


def _multiple_of(_: object, step: float, value: Any, __: object) -> Iterator[ValidationError]:
    """In decimal, as the numbers are written: in binary, 19.99 is no multiple of 0.01."""
    if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _pattern(_: object, pattern: str, value: Any, __: object) -> Iterator[ValidationError]:
    """With a deadline, which the standard library's patterns lack."""
    if isinstance(value, str) and not regex.search(pattern, value, timeout=PATTERN_TIMEOUT_S):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _gold_candidates(gold: Any) -> list[Any]:
    """A gold column holds either the value or its JSON text."""
    try:
        return [gold, _parse(gold)]
    except (TypeError, ValueError, RecursionError):
        return [gold]


def _parse(text: str) -> Any:
    return json.loads(text, parse_float=_finite, parse_constant=_refuse_constant)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is too large a number")
    return number


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON value")
