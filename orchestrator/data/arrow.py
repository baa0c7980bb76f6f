"""Turns the Arrow tables that Parquet files and hub data sets come as into plain rows."""

import base64
import datetime
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from orchestrator.data.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    FileMessage,
    RawRow,
    UnreadableFileError,
)

BATCH_ROWS = 256


def _plain(value: object) -> str:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return str(value)  # a decimal keeps its places


ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain)


def read_batches(batches: Iterable[Any]) -> Iterator[RawRow]:
    number = 0
    for batch in batches:
        names = batch.schema.names
        for name, count in Counter(names).items():
            if count > 1:
                raise UnreadableFileError(
                    None, f"{count} columns are named `{name:.60}`; rename one"
                )
        for values in zip(*map(_values, batch.columns), strict=True):
            number += 1
            text = ENCODER.encode(dict(zip(names, values, strict=True)))
            yield (
                FileMessage(number, TOO_LARGE) if len(text) > MAX_ROW_CHARACTERS else (number, text)
            )


def _values(column: Any) -> list[Any]:
    if pa.types.is_float32(column.type):  # widened directly, 0.1 would be 0.10000000149011612
        column = column.cast(pa.string()).cast(pa.float64())
    return list(column.to_pylist(maps_as_pydicts="strict"))
