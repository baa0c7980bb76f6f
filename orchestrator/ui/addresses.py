"""The addresses of the pages, and what a request asks for."""

import math
from collections.abc import Collection
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlencode

from orchestrator.errors import InputError
from orchestrator.ui.caching import TimeLimit
from orchestrator.wording import either

# A folder's name may be any bytes, and a task's id any text.
ERRORS = "surrogatepass"


class NotFoundError(InputError):
    pass


class BadRequestError(InputError):
    pass


def url(page: str, name: str | None = None, /, **query: Any) -> str:
    path = f"/{page}" if name is None else f"/{page}/{encoded(name)}"
    given = {key: value for key, value in query.items() if value not in (None, "", [])}
    return f"{path}?{urlencode(given, doseq=True, safe='/', errors=ERRORS)}" if given else path


def encoded(name: str) -> str:
    """A name that a browser keeps as it is, in a path or as the value of a field."""
    return quote(name, safe="/=,", errors=ERRORS)


class Request:
    """Its `name` is only ever looked up among the folders that were found, and never opened."""

    def __init__(self, target: str, limit: TimeLimit) -> None:
        path, _, query = target.partition("?")
        self.page, _, name = path.removeprefix("/").partition("/")
        self.limit = limit
        try:
            self.name = unquote(name, errors=ERRORS)
            self.query = parse_qs(query, errors=ERRORS)
        except UnicodeError:
            raise BadRequestError("the address is not valid UTF-8") from None

    def text(self, key: str) -> str:
        return (self.query.get(key) or [""])[-1]

    def choice(self, key: str, choices: Collection[str]) -> str:
        if (value := self.text(key)) and value not in choices:
            raise BadRequestError(f"`{key}` must be {either(choices)}")
        return value

    def names(self, key: str) -> list[str]:
        """The values of a field that were `encoded`."""
        try:
            return [unquote(each, errors=ERRORS) for each in self.query.get(key, ())]
        except UnicodeError:
            raise BadRequestError(f"`{key}` is not valid UTF-8") from None

    def number(self, key: str) -> float | None:
        try:
            value = float(text) if (text := self.text(key)) else None
        except ValueError:
            value = math.nan
        if value is not None and not math.isfinite(value):
            raise BadRequestError(f"`{key}` must be a number")
        return value

    def count(self, key: str) -> int | None:
        value = self.number(key)
        return None if value is None else min(max(0, int(value)), 10**12)

    def with_query(self, **changes: Any) -> str:
        """The address of the same page with these values changed."""
        return url(self.page, self.name or None, **(self.query | changes))
