from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, TypeVar

Thing = TypeVar("Thing")


class Shared(AsyncExitStack):
    """What is costly to make is made once for all stages that ask alike, and closed at the end."""

    def __init__(self) -> None:
        super().__init__()
        self._things: dict[str, Any] = {}

    def get(self, make: Callable[[], Thing], *settings: object) -> Thing:
        if (key := repr(settings)) not in self._things:
            thing = self._things[key] = make()
            if close := getattr(thing, "close", None):
                self.push_async_callback(close)
        found: Thing = self._things[key]
        return found
