"""Starts the actor of a node, calls it, and notices when it is lost. In the agent."""

import asyncio
import itertools
import json
import os
import shlex
import subprocess
import sys
from functools import cache
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.cluster.ray import installation
from orchestrator.cluster.ray.frames import LostError
from orchestrator.cluster.ray.node import Porter
from orchestrator.cluster.ray.variables import import_path
from orchestrator.cluster.service import python_module
from orchestrator.errors import InputError
from orchestrator.sandbox.protocol import last_line

PULSE_S = 1.0
SILENCE_DEADLINE_S = 60.0
LOOK_DEADLINE_S = 120.0
MAX_CALLS = 100_000
SAME_SOFTWARE = f"every node needs the same software at {sys.executable}"


class Actor:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._numbers = itertools.count()
        self._watching = asyncio.create_task(self._watch())

    async def call(self, request: bytes) -> bytes:
        if self._watching.done():
            raise LostError(self._watching.result())
        number = next(self._numbers)
        reply = asyncio.ensure_future(self._handle.call.remote(number, request))
        try:
            await asyncio.wait([reply, self._watching], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._handle.cancel.remote(number)
            raise
        if not reply.done():
            raise LostError(self._watching.result())
        try:
            return bytes(reply.result())
        except RayError as error:
            ray.kill(self._handle)  # one that was only out of reach must not go on
            raise LostError(_cause(error)) from None

    async def _watch(self) -> str:
        """Ray notices a dead node, but not a frozen actor."""
        try:
            while True:
                await asyncio.wait_for(self._handle.pulse.remote(), SILENCE_DEADLINE_S)
                await asyncio.sleep(PULSE_S)
        except (TimeoutError, RayError) as error:
            ray.kill(self._handle)
            return _cause(error)


async def start_actor(group: Any, number: int, name: str) -> Actor:
    """Under the run's own interpreter, which need not be the one that Ray was started with."""
    place = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=number)
    await _check_installation(place, name)
    porter: Any = ray.remote(Porter)
    handle = porter.options(
        num_cpus=0,
        num_gpus=group.bundle_specs[number].get("GPU", 0),
        max_concurrency=MAX_CALLS,
        scheduling_strategy=place,
        runtime_env={"py_executable": shlex.quote(sys.executable), "env_vars": import_path()},
    ).remote()
    try:
        await handle.pulse.remote()
    except RayError as error:
        raise InputError(f"{name} could not start rlrun's actor: {_cause(error)}") from None
    return Actor(handle)


async def _check_installation(place: PlacementGroupSchedulingStrategy, name: str) -> None:
    command, variables = python_module(installation.__name__), import_path()

    def look() -> tuple[int, bytes]:
        """Nested, so that it travels whole to a node that may lack rlrun."""
        try:
            done = subprocess.run(
                command, env=os.environ | variables, capture_output=True, timeout=LOOK_DEADLINE_S
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return 1, str(error).encode()
        return done.returncode, done.stderr if done.returncode else done.stdout

    task: Any = ray.remote(look)
    try:
        code, said = await task.options(num_cpus=0, scheduling_strategy=place).remote()
    except RayError as error:
        raise LostError(f"{name} was lost: {_cause(error)}") from None
    if code:
        raise InputError(f"{name} can't run rlrun ({last_line(said)}); {SAME_SOFTWARE}")
    theirs = json.loads(said.splitlines()[-1])
    if faults := ", ".join(installation.differences(theirs, _our_installation())):
        raise InputError(f"on {name}, {faults}; {SAME_SOFTWARE}")


_our_installation = cache(installation.installation)


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"it did not answer for {SILENCE_DEADLINE_S:g} s"
    if isinstance(error, ActorUnavailableError):
        return "the connection to its actor broke"
    return last_line(str(error).encode()).strip()[:300]
