"""Which replica a request goes to."""

from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager

MAX_AFFINITIES = 65_536


class Router:
    """It goes by the order of its calls alone, so the same requests take the same routes."""

    def __init__(self, replicas: int, max_affinities: int = MAX_AFFINITIES) -> None:
        self._loads = [0] * replicas
        self._homes: OrderedDict[str, int] = OrderedDict()
        self._max_affinities = max_affinities

    @contextmanager
    def route(self, affinity: str, avoided: Collection[int] = ()) -> Iterator[int]:
        """A replica's number, which bears the load until the block ends."""
        everyone = range(len(self._loads))
        number = self._homes.pop(affinity, None)
        if number is None or (number in avoided and len(avoided) < len(everyone)):
            number = min(everyone, key=lambda each: (each in avoided, self._loads[each]))
        if affinity:
            self._homes[affinity] = number
            if len(self._homes) > self._max_affinities:
                self._homes.popitem(last=False)
        self._loads[number] += 1
        try:
            yield number
        finally:
            self._loads[number] -= 1

    def forget(self) -> None:
        self._homes.clear()
