"""Calls the user's `map` on rows, as `datasets.Dataset.map` would."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Self

from orchestrator.data.image_loading import read_once
from orchestrator.data.python import describe_user_error, seeded_generators
from orchestrator.data.readers import RowSource
from orchestrator.data.rows import ABSENT, MalformedRowError, Row, parse_row, row_to_json
from orchestrator.data.run_images import current_images, require_own_file
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.images.values import image_source
from orchestrator.plugins import load_function
from orchestrator.records import Image


class RowMapper(ExitStack):
    """One pass of the function over the rows of a source. Use it in a `with` block."""

    def __init__(self, import_path: str, columns: Iterable[str], source: RowSource) -> None:
        """`columns` are those of all the rows. A row gets null for each one that it lacks."""
        super().__init__()
        self.name = import_path.rpartition(":")[2]
        self.written: set[str] = set()
        """The columns that the function has added or changed in any row."""
        self._function, self._nulls = load_function(import_path), dict.fromkeys(columns)
        images, self._source = current_images(), source
        self._folders, self._gives_pil_images = images.folders_of(source), images.rules.shows_images
        self._takes_index = _takes_index(self._function)
        self._async: tuple[ThreadPoolExecutor, asyncio.Runner] | None = None

    def __enter__(self) -> Self:
        self.enter_context(seeded_generators())
        return self

    def apply(self, text: str, index: int, origin: str) -> str | None:
        """Takes a row as JSON and returns it as JSON, or None if it is dropped."""
        beat()
        row = Row(self._nulls | parse_row(text))
        if self._gives_pil_images and '"bytes"' in text:
            row.update({name: self._with_pil_images(value) for name, value in row.items()})
        try:
            result = self._function(row, index) if self._takes_index else self._function(row)
            if inspect.isawaitable(result):
                result = self._wait_for(result)
        except (Exception, SystemExit) as error:
            reason = describe_user_error(error)
            raise InputError(f"{origin}: the map `{self.name}` raised {reason}") from None
        if result is None:
            return None
        if not isinstance(result, Mapping):
            raise InputError(
                f"{origin}: the map `{self.name}` returned {result!r:.60}; it must return a dict "
                "of columns, or None to drop the row"
            )
        try:
            mapped = row_to_json({**row, **result})
            after = parse_row(mapped)
        except MalformedRowError as error:
            raise InputError(f"{origin}: after the map `{self.name}`, {error}") from None
        before = self._nulls | parse_row(text)  # the function may have changed `row` in place
        self.written.update(key for key in after if after[key] != before.get(key, ABSENT))
        return mapped

    def _with_pil_images(self, value: Any) -> Any:
        """Decodes what `datasets` would. A faulty image is reported if the function keeps it."""
        if isinstance(value, list):
            return list(map(self._with_pil_images, value))
        if not isinstance(value, dict) or value.keys() != {"bytes", "path"}:
            return value
        try:
            source = image_source(value, self._folders)
            require_own_file(self._source, source, self._folders)
            image = source if isinstance(source, Image) else read_once(source)
        except InputError:
            return value
        from orchestrator.images.pil import StoredImage

        picture = StoredImage.of(image)
        picture.stored = value
        return picture

    def _wait_for(self, result: Awaitable[Any]) -> Any:
        """Rows are read inside the run's event loop, so this needs a loop in another thread."""

        async def wait() -> Any:
            return await result

        if not self._async:
            self._async = self.enter_context(ThreadPoolExecutor(1)), asyncio.Runner()
            self.callback(self._async[0].submit, self._async[1].close)
        thread, runner = self._async
        return thread.submit(runner.run, wait()).result()


def _takes_index(function: Callable[..., Any]) -> bool:
    """Whether the function was written for `with_indices=True`."""
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return True
    except ValueError:  # some built-in functions have no signature
        pass
    return False
