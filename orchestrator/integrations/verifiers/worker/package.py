"""What the worker needs of a package, whichever convention it follows."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

from orchestrator.environments.base import ChatEndpointInfo
from orchestrator.errors import InputError
from orchestrator.records import Grade

LABELS = frozenset({"idx", "id", "name", "example_id"})
DISABLED_URL = "rlrun://no-hosted-inference"
"""Replaces the default hosted endpoints. No client can open it."""


@dataclass(frozen=True)
class LoadRequest:
    """The package to load, and its settings."""

    package: str
    module: str
    arguments: dict[str, Any]
    eval_arguments: dict[str, Any]
    env: dict[str, Any]
    max_tasks: int | None
    task_limit: int

    def take(self, tasks: Iterable[Any]) -> list[Any]:
        taken = list(islice(tasks, self.max_tasks or self.task_limit + 1))
        if len(taken) > self.task_limit:
            raise InputError(f"it has more than {self.task_limit:,} tasks; set `max_tasks`")
        return taken


class Package(ABC):
    tasks: dict[str, list[Any]]
    """Under `train` and `eval`. Either may be empty."""

    def serving(self) -> AbstractAsyncContextManager[object]:
        return nullcontext()

    @abstractmethod
    def content(self, task: Any) -> dict[str, Any]: ...

    @abstractmethod
    async def run_episode(self, task: Any, chat: ChatEndpointInfo) -> Grade: ...

    def digest(self, task: Any) -> int:
        """Equal for tasks that differ only in their ids or names."""
        content = {key: value for key, value in self.content(task).items() if key not in LABELS}
        text = json.dumps(content, default=repr)
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])
