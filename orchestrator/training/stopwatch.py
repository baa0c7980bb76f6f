"""Where a step's time goes."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.profiler import record_function


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._inside: Counter[str] = Counter()
        self._entered: dict[str, tuple[float, record_function]] = {}
        self.reset()

    def reset(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._started = self._now()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """A phase runs while any task is inside it. A profile shows it under its name."""
        if not self._inside[name]:
            self._entered[name] = self._now(), record_function(name).__enter__()
        self._inside[name] += 1
        try:
            yield
        finally:
            self._inside[name] -= 1
            if not self._inside[name]:
                since, label = self._entered.pop(name)
                self._seconds[name] += self._now() - max(since, self._started)
                label.__exit__(None, None, None)

    def phases(self, *names: str) -> dict[str, float]:
        """Since the reset."""
        now = self._now()
        running = {name: now - max(at, self._started) for name, (at, _) in self._entered.items()}
        return {f"{name}_seconds": self._seconds[name] + running.get(name, 0) for name in names}

    def metrics(self, *names: str) -> dict[str, float]:
        return self.phases(*names) | {"step_seconds": self._now() - self._started}

    def _now(self) -> float:
        if self._device.type == "cuda":  # or work that is queued would count for the next phase
            torch.cuda.synchronize(self._device)
        return time.perf_counter()
