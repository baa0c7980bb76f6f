"""Holds the models that graders run in this process.

Each environment and evaluation set builds its own graders, and keeps them for the whole run. Their
models are loaded once for a job, and are freed when it ends.
"""

from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self, TypeVar

from orchestrator.config.compute import ComputeConfig

if TYPE_CHECKING:
    from orchestrator.runtime.user_calls import FunctionCaller
    from orchestrator.store.run_folder import RunFolder

Result = TypeVar("Result")

COMMITS = "grader_commits"
"""The key in `run.json`."""
LAST_PASS_S = 10.0
"""How long a pass is given to end, since torch may abort a process that exits during one."""

_of_job: ContextVar["LocalModels | None"] = ContextVar("local_models", default=None)


@dataclass
class LocalModels:
    device: str | None = None
    """For a grader that names none. None means a GPU if there is one."""
    now: datetime | None = None
    """The time that a chat template sees. By default, it reads the clock."""
    commits: dict[str, str] = field(default_factory=dict)
    """The commit that each revision on the hub stood for when the run first loaded it."""
    _loaded: dict[Hashable, Any] = field(default_factory=dict)
    _thread: "FunctionCaller | None" = None

    @classmethod
    def of_run(cls, folder: "RunFolder", device: str | None) -> Self:
        run = folder.run()
        return cls(device, datetime.fromisoformat(run["started_at"]), dict(run.get(COMMITS, {})))

    def get(self, key: Hashable, load: Callable[[], Result]) -> Result:
        if key not in self._loaded:
            self._loaded[key] = load()
        loaded: Result = self._loaded[key]
        return loaded

    async def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Runs the function off the event loop, on the one thread that all these models use."""
        from orchestrator.runtime.user_calls import FunctionCaller  # it imports asyncio

        self._thread = self._thread or FunctionCaller()
        result: Result = await self._thread.call(function, *arguments)
        return result

    async def close(self) -> None:
        if self._thread:
            await self._thread.abandon_stuck_call(LAST_PASS_S)
            self._thread.close()
        self._loaded.clear()

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        """In this block, every grader uses these models. They are freed at its end."""
        token = _of_job.set(self)
        try:
            yield
        finally:
            _of_job.reset(token)
            await self.close()


def device_without_policy(compute: ComputeConfig) -> str | None:
    """For a command that only grades, and so has any GPU to itself."""
    return "cpu" if compute.gpu_count == 0 else None


def models_of_job() -> LocalModels | None:
    return _of_job.get()
