"""Coroutines side by side."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """If one task raises, the others are cancelled and closed before it is raised on."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__


async def map_concurrently(
    work: Callable[[Item], Awaitable[Result]], items: Iterable[Item], width: int
) -> list[Result]:
    """In the order of the items, of which at most `width` are under way at once."""
    results: dict[int, Result] = {}
    pending = enumerate(items)

    async def take_turns() -> None:
        for index, item in pending:
            results[index] = await work(item)

    async with task_group() as group:
        for _ in range(width):
            group.create_task(take_turns())
    return [results[index] for index in range(len(results))]
