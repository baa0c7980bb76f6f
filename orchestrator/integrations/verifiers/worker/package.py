"""What the worker needs of a package, whichever convention it follows."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple

from orchestrator.environments.base import ChatEndpointInfo
from orchestrator.errors import InputError, describe_error
from orchestrator.images.files import as_data_url, encode_png
from orchestrator.images.formats import media_type_of
from orchestrator.images.values import is_pil_image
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
    has_graders: bool = False
    """Whether rlrun has graders for it. They may be its only reward, and may read images."""

    def take(self, tasks: Iterable[Any]) -> list[Any]:
        taken = list(islice(tasks, self.max_tasks or self.task_limit + 1))
        if len(taken) > self.task_limit:
            raise InputError(f"it has more than {self.task_limit:,} tasks; set `max_tasks`")
        return taken


class Outcome(NamedTuple):
    grade: Grade
    state: Any = None
    """What `score_group` needs of the episode, if the package has rewards for whole groups."""


class Package(ABC):
    tasks: dict[str, list[Any]]
    """Under `train` and `eval`. Either may be empty."""

    def serving(self) -> AbstractAsyncContextManager[object]:
        return nullcontext()

    @abstractmethod
    def content(self, task: Any) -> dict[str, Any]: ...

    @abstractmethod
    async def run_episode(self, task: Any, chat: ChatEndpointInfo) -> Outcome: ...

    @abstractmethod
    async def score_group(self, states: list[Any]) -> list[Grade]:
        """The rewards that compare these episodes. A state may come twice, and must not change."""

    async def grade_group(self, states: list[Any]) -> list[Grade]:
        """If the rewards fail, an episode is to blame if they fail on a group of its copies, and
        work on those of another. Copies of the others then take its place."""
        if not isinstance(whole := await self._try(states, len(states)), str):
            return whole
        alone = [await self._try([each], len(states)) for each in states]
        good = [state for state, own in zip(states, alone, strict=True) if not isinstance(own, str)]
        if not good or isinstance(rest := await self._try(good, len(states)), str):
            return [Grade.error(whole)] * len(states)
        grades = iter(rest)
        return [Grade.failed(own) if isinstance(own, str) else next(grades) for own in alone]

    async def _try(self, states: list[Any], size: int) -> list[Grade] | str:
        try:
            grades = await self.score_group(list(islice(cycle(states), size)))
        except Exception as error:
            return describe_error(error)
        causes = (each.if_finite().detail for each in grades if each.if_finite().reward is None)
        return next(causes, grades)

    def digest(self, task: Any) -> int:
        """Equal for tasks that differ only in their ids or names."""
        content = {key: value for key, value in self.content(task).items() if key not in LABELS}
        text = json.dumps(content, default=lambda value: _pixel_hash(value) or repr(value))
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])


def _pixel_hash(value: Any) -> str | None:
    """The `repr` of a PIL image has its address, and nothing of what it shows."""
    if not is_pil_image(value):
        return None
    return f"{value.size} {hashlib.sha256(value.convert('RGBA').tobytes()).hexdigest()}"


def image_url(value: Any) -> str | None:
    """A `data:` URL, if the value is a PIL image or the bytes of an image."""
    data = encode_png(value) if is_pil_image(value) else value
    if not isinstance(data, bytes) or not (media_type := media_type_of(data)):
        return None
    return as_data_url(media_type, data)
