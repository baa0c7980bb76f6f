"""Reads the rows that the user's Python gives, from a function or a variable."""

import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from orchestrator.data.rows import (
    FileMessage,
    MalformedRowError,
    RawRow,
    UnreadableFileError,
    list_names,
    row_to_json,
)
from orchestrator.errors import describe_error, user_traceback
from orchestrator.plugins import load_object
from orchestrator.plugins.importing import with_plain_names


def read_python(import_path: str) -> Iterator[RawRow]:
    value: Any = load_object(import_path)
    try:
        with seeded_generators():
            if callable(value) and not isinstance(value, Iterable):
                value = value()
            elif isinstance(value, Iterator):
                raise MalformedRowError("an iterator can be read only once; name a list")
            for number, row in enumerate(as_rows(value), start=1):
                try:
                    yield number, row_to_json(row)
                except MalformedRowError as error:
                    yield FileMessage(number, str(error))
    except MalformedRowError as error:
        raise UnreadableFileError(None, str(error)) from None
    except (Exception, SystemExit) as error:
        raise UnreadableFileError(None, f"it raised {describe_user_error(error)}") from None


def as_rows(value: Any) -> Iterable[Mapping[str, Any]]:
    """The rows of a `datasets.Dataset`, a table of pandas, Polars or Arrow, or an iterable."""
    match type(value).__module__.partition(".")[0], type(value).__name__:
        case "pandas", "DataFrame":
            return list(value.to_dict("records"))
        case "polars", "DataFrame":
            return list(value.to_dicts())
        case "pyarrow", "Table" | "RecordBatch":
            return list(value.to_pylist())
        case "datasets", "Dataset" if value.format["type"] is None:
            return _without_decoding(value)
    if isinstance(value, Mapping):
        raise MalformedRowError(
            f"this is a {type(value).__name__} of {list_names(list(map(str, value)))}; "
            "give the rows of one split, in a variable of their own such as "
            '`train_rows = dataset["train"]`'
        )
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise MalformedRowError(f"this is {value!r:.40}; give a Dataset or a list of dicts")
    return value


def _without_decoding(dataset: Any) -> Iterable[Mapping[str, Any]]:
    """Its images then come as their files, which need not be encoded again."""
    import datasets

    def undecoded(feature: Any) -> Any:
        if isinstance(feature, datasets.Image) and not feature.mode:
            return replace(feature, decode=False)
        inner = getattr(feature, "feature", None)
        return replace(feature, feature=undecoded(inner)) if inner else feature

    for name, feature in dataset.features.items():
        if (plain := undecoded(feature)) != feature:
            dataset = dataset.cast_column(name, plain)
    rows: Iterable[Mapping[str, Any]] = dataset
    return rows


@contextmanager
def seeded_generators() -> Iterator[None]:
    """Makes code that shuffles with the global generators give the same rows every time.

    The run's seed is not used, since the tasks and their split do not depend on it."""
    numpy = sys.modules.get("numpy")
    state, numpy_state = random.getstate(), numpy and numpy.random.get_state()
    random.seed(0)
    if numpy:
        numpy.random.seed(0)
    try:
        yield
    finally:
        random.setstate(state)
        if numpy:
            numpy.random.set_state(numpy_state)


def describe_user_error(error: BaseException) -> str:
    return with_plain_names(f"{describe_error(error)}\n{user_traceback(error)}".rstrip())
