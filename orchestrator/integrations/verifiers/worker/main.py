"""Loads a package and runs its episodes, many at once.

Each line on the channel is JSON. The first is a `LoadRequest`, answered with `tasks` or an `error`.
A line with `side` and `row` comes before that for each task. Afterwards, a line with `id`, `task`,
`seed` and `chat` starts an episode, and `id` alone cancels it. Each episode is answered once, with
its `id` and `grade`.

If the answer has `awaits_group`, the episode is kept until a line has its seed in `forget`. A line
with `id` and the seeds of a `group` is answered with `grades`.
"""

import asyncio
import importlib
import json
import os
import random
import shutil
import signal
import socket
import sys
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from orchestrator.environments.base import ChatEndpointInfo
from orchestrator.errors import InputError, describe_error, user_traceback
from orchestrator.images.values import is_pil_image
from orchestrator.integrations.verifiers.worker.package import LoadRequest, Package, image_url
from orchestrator.records import Grade
from orchestrator.runtime.shutdown import exit_with_parent

MAX_OUTPUT_BYTES = 16 * 2**20
MAX_KEPT_EPISODES = 2**16
"""An episode that is only replayed belongs to no group, so nothing asks to forget it."""


def main(descriptor: int, parent: int, scratch: str) -> None:
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    exit_with_parent(parent)
    try:
        # Before there is a loop, since a package may start one of its own while it loads.
        request = LoadRequest(**json.loads(channel.makefile("rb").readline()))
        package = _load(request)
        for side, tasks in package.tasks.items():
            for task in tasks:
                channel.sendall(_row_line(side, package.content(task), request.has_graders))
        asyncio.run(_serve(package, channel.dup()))
    except Exception as error:
        channel.sendall(_line(error=_explain(error)))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)  # rlrun may have been killed


def _load(request: LoadRequest) -> Package:
    _require("verifiers", "verifiers")
    _seed_generators()
    takes_function = hasattr(importlib.import_module("verifiers"), "load_environment")
    takes_taskset = _is_installed("verifiers.v1.configs.env")
    source = b""
    if not _is_installed(f"verifiers.v1.tasksets.{request.module}"):
        _require(request.module, request.package)
        source = _source(request.module)
    has_function, has_taskset = b"load_environment" in source, b"Taskset" in source
    if has_function and not has_taskset and not takes_function:
        fix = _pip("verifiers==0.1.14")
        raise InputError(f"its `load_environment` is for an older verifiers; {fix}")
    if has_taskset and not has_function and not takes_taskset:
        raise InputError(f"its `Taskset` is for a newer verifiers; {_pip('-U verifiers')}")
    if takes_function and (has_function or not takes_taskset):
        from orchestrator.integrations.verifiers.worker.legacy import LegacyPackage

        return LegacyPackage(request)
    from orchestrator.integrations.verifiers.worker.taskset import TasksetPackage

    return TasksetPackage(request)


def _source(module: str) -> bytes:
    """Reads the module, since importing it with the wrong verifiers fails with an unclear error."""
    spec = find_spec(module)
    return Path(spec.origin).read_bytes() if spec and spec.has_location and spec.origin else b""


def _is_installed(module: str) -> bool:
    with suppress(ModuleNotFoundError):
        return find_spec(module) is not None
    return False


def _require(module: str, package: str) -> None:
    if not _is_installed(module):
        fix = f"run `prime env install {package}` there" if "/" in package else _pip(package)
        raise InputError(f"{sys.executable} has no module `{module}`; {fix}")


def _pip(requirement: str) -> str:
    return f"run `{sys.executable} -m pip install {requirement}`"


def _seed_generators() -> None:
    """Makes a package that samples or shuffles its tasks give the same ones in every run."""
    random.seed(0)
    if _is_installed("numpy"):
        importlib.import_module("numpy").random.seed(0)


def _explain(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    if type(error).__name__ == "ValidationError" and hasattr(error, "errors"):
        return "; ".join(f"`{'.'.join(map(str, e['loc']))}`: {e['msg']}" for e in error.errors())
    return describe_error(error)


async def _serve(package: Package, channel: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)
    running: dict[int, asyncio.Task[dict[str, Any]]] = {}
    kept: dict[int, Any] = {}

    def start(number: int, work: Coroutine[Any, Any, dict[str, Any]]) -> None:
        running[number] = asyncio.create_task(work)
        running[number].add_done_callback(partial(answer, number))

    def answer(number: int, work: asyncio.Task[dict[str, Any]]) -> None:
        cancelled = {"grade": asdict(Grade.error("it was cancelled"))}
        writer.write(_line(id=number, **cancelled if work.cancelled() else work.result()))
        del running[number]
        _drop_old_output()

    async def run_episode(task: Any, seed: int, chat: ChatEndpointInfo) -> dict[str, Any]:
        try:
            grade, state = await package.run_episode(task, chat)
        except Exception as error:
            grade, state = Grade.error(describe_error(error), user_traceback(error)), None
        if state is not None:
            kept.pop(seed, None)
            kept[seed] = state
            if len(kept) > MAX_KEPT_EPISODES:
                del kept[next(iter(kept))]
        return {"grade": asdict(grade.if_finite()), "awaits_group": state is not None}

    async def grade_group(seeds: list[int]) -> dict[str, Any]:
        """Gives no grade to an episode that it does not have, as after a restart."""
        states = {seed: kept[seed] for seed in seeds if seed in kept}
        grades = await package.grade_group(list(states.values())) if states else []
        return {"grades": dict(zip(states, map(asdict, grades), strict=True))}

    async with package.serving():
        digests = {side: list(map(package.digest, tasks)) for side, tasks in package.tasks.items()}
        writer.write(_line(tasks=digests))
        while line := await reader.readline():
            match json.loads(line):
                case {"id": number, "task": [side, index], "seed": seed, "chat": chat}:
                    task = package.tasks[side][index]
                    start(number, run_episode(task, seed, ChatEndpointInfo(**chat)))
                case {"id": number, "group": seeds}:
                    start(number, grade_group(seeds))
                case {"forget": seeds}:
                    for seed in seeds:
                        kept.pop(seed, None)
                case {"id": number} if number in running:
                    running[number].cancel()


def _drop_old_output() -> None:
    """The worker's output is held in memory, and only its last lines are ever read."""
    if os.fstat(2).st_size > MAX_OUTPUT_BYTES:
        os.ftruncate(2, 0)
        os.lseek(2, 0, os.SEEK_SET)


def _row_line(side: str, row: dict[str, Any], has_graders: bool) -> bytes:
    """Only graders read a row's images, which are slow to encode."""

    def as_text(value: object) -> str | None:
        if not has_graders and (is_pil_image(value) or isinstance(value, bytes)):
            return None
        return image_url(value) or str(value)

    return f"{json.dumps({'side': side, 'row': row}, default=as_text)}\n".encode()


def _line(**message: object) -> bytes:
    return f"{json.dumps(message, default=str)}\n".encode()
