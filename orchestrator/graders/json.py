"""The `json` grader: the reply must be JSON that fits a schema or equals the gold answer."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from pydantic import JsonValue

from orchestrator.config.checks import CheckContext
from orchestrator.config.graders import GraderConfig
from orchestrator.config.issues import Issue
from orchestrator.config.section import Text
from orchestrator.errors import InputError
from orchestrator.graders.base import Grader
from orchestrator.graders.gold import (
    gold_value,
    require_empty_reply_fails,
    require_gold_passes,
)
from orchestrator.graders.json_schema import JsonSchema, is_among
from orchestrator.records import Attempt, Grade, Task

if TYPE_CHECKING:
    from orchestrator.sandbox.pool import SandboxPool


FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class JsonGraderConfig(GraderConfig):
    """Scores 1 if the reply is one JSON value that fits the schema and equals the gold answer."""

    kind: Literal["json"]
    json_schema: dict[str, JsonValue] | None = None
    """A JSON Schema, written as a table."""
    answer: Text | None = None
    """A column that the reply must equal as JSON."""

    tells_unreadable = True

    def check(self, context: CheckContext) -> Iterator[Issue]:
        if self.json_schema and (error := _schema_error(json.dumps(self.json_schema))):
            yield context.error(".json_schema", error)

    def check_gold(self, task: Task, column: str) -> None:
        gold_value(task, column)

    def build(self, sandboxes: "SandboxPool") -> "JsonGrader":
        return JsonGrader(self)


class JsonGrader(Grader):
    def __init__(self, config: JsonGraderConfig) -> None:
        self._answer = config.answer
        self._wants_string = (config.json_schema or {}).get("type") == "string"
        self._schema = JsonSchema(config.json_schema or {})

    def check(self, task: Task) -> None:
        if self._answer:
            gold_value(task, self._answer)

    async def self_test(self, task: Task) -> None:
        if not (column := self._answer):
            return
        gold = gold_value(task, column)
        reply = json.dumps(gold)
        if not self._wants_string:  # then a gold that is JSON text stands for its value
            with suppress(TypeError, ValueError, RecursionError):
                reply = json.dumps(json.loads(gold), allow_nan=False)
        await require_gold_passes(self, task, column, reply)
        await require_empty_reply_fails(self, task, column)

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        golds = _gold_candidates(gold_value(task, self._answer)) if self._answer else []
        reply = attempt.answer
        if fenced := FENCED.fullmatch(reply):
            reply = fenced[1]
        try:
            value = parse_json(reply)
            violation = self._schema.violation(value)
        except (ValueError, RecursionError) as error:
            return Grade.unreadable(f"not JSON: {error}")
        except TimeoutError as error:
            return Grade.failed(f"{error} on this reply")
        if violation:
            return Grade.unreadable(violation)
        if golds and not is_among(value, golds):
            return Grade(0.0, detail="differs from the gold answer")
        return Grade(1.0)


@lru_cache(maxsize=64)
def _schema_error(schema: str) -> str | None:
    """Cached, since checking a schema is slow and the configs in a folder tend to share one."""
    try:
        JsonSchema(json.loads(schema))
    except InputError as error:
        return str(error)
    return None


def _gold_candidates(gold: Any) -> list[Any]:
    """A gold column holds either the value or its JSON text."""
    try:
        return [gold, parse_json(gold)]
    except (TypeError, ValueError, RecursionError):
        return [gold]


def parse_json(text: str) -> Any:
    return json.loads(text, parse_float=_finite, parse_constant=_refuse_constant)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is too large a number")
    return number


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")
