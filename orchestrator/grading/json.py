import json
import re
from typing import Any, NoReturn

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from referencing import Registry

from orchestrator.config.graders import JsonGraderConfig
from orchestrator.errors import InputError
from orchestrator.grading.gold import gold_value
from orchestrator.grading.protocol import Grader
from orchestrator.grading.thinking import after_thinking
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
        self._schema = validator(schema, registry=Registry())  # empty: never fetch a `$ref`

    def check(self, task: Task) -> None:
        if self._answer:
            gold_value(task, self._answer)

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        golds = _readings(gold_value(task, self._answer)) if self._answer else []
        reply = after_thinking(attempt.completion).strip()
        if fenced := FENCED.fullmatch(reply):
            reply = fenced[1]
        try:
            value = _parse(reply)
            fault = next(self._schema.iter_errors(value), None)
        except (ValueError, RecursionError) as error:
            return Grade(0.0, detail=f"not JSON: {error}")
        if fault:
            return Grade(0.0, detail=f"{fault.json_path}: {fault.message:.200}")
        # `enum` compares as JSON does: 1 equals 1.0, but not true.
        if golds and not Draft202012Validator({"enum": golds}).is_valid(value):
            return Grade(0.0, detail="differs from the gold answer")
        return Grade(1.0)


def _readings(gold: Any) -> list[Any]:
    """A gold column holds either the value or its JSON text."""
    try:
        return [gold, _parse(gold)]
    except (TypeError, ValueError, RecursionError):
        return [gold]


def _parse(text: str) -> Any:
    return json.loads(text, parse_constant=_refuse_constant)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON value")
