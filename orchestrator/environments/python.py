"""An environment that a user has written."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from orchestrator.config.environments.python import TRAINING_SEEDS, PythonEnvironmentConfig
from orchestrator.environments.dataset import row_tasks
from orchestrator.environments.members import check_methods, refuse_misnamed_methods, tools_of
from orchestrator.environments.protocol import (
    ChatAccess,
    Environment,
    Harness,
    Opening,
    Outcome,
    Session,
)
from orchestrator.environments.returns import as_grade, as_outcome, as_prompt
from orchestrator.environments.seeds import SeedList
from orchestrator.environments.tools import Toolbox
from orchestrator.errors import InputError, describe, did_you_mean
from orchestrator.plugins import load_function
from orchestrator.processes.calls import StatefulCaller
from orchestrator.records import Grade, Message, Task, Turn

FIRST_HELD_OUT_SEED = 1_000_000
GIVEN = ("task", "seed")
LAST_CALL_S = 3.0
"""How long `close` waits behind a call that has timed out. It may be what ends that call."""


class PythonEnvironment(Environment):
    tasks_to_check = 4

    def __init__(self, config: PythonEnvironmentConfig) -> None:
        self.name, self.capacity, self._config = config.label, config.max_episodes, config
        self._factory = load_function(config.factory)
        self._wanted = _wanted_keywords(self._factory, config)
        self._is_harness = hasattr(self._factory, "run") and not hasattr(self._factory, "prepare")
        self._openings: dict[str, Opening] = {}
        if count := config.held_out_count:
            self.train_tasks = SeedList(range(TRAINING_SEEDS))
            self.eval_tasks = SeedList(range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + count))
        else:
            self.train_tasks, self.eval_tasks = row_tasks(config)

    async def rehearse(self, task: Task) -> None:
        episode = self.open(task, group_seed=0, seed=0)
        try:
            if isinstance(episode, Session):
                self._openings[task.id] = await episode.prepare()
        except Exception as error:
            raise InputError(f"{task.origin}: {self._config.factory}: {describe(error)}") from error
        finally:
            await episode.close()

    def check(self, task: Task) -> Opening | None:
        return self._openings.get(task.id)

    def open(self, task: Task, group_seed: int, seed: int) -> Session | Harness:
        # numpy takes no larger seed.
        task_seed = group_seed % 2**32 if self._config.has_rows else task.row["seed"]
        given = {"task": task.row, "seed": task_seed}
        keywords = {name: given[name] for name in self._wanted} | self._config.options
        own = _UsersObject(lambda: self._factory(**copy.deepcopy(keywords)))
        return PythonHarness(own) if self._is_harness else PythonSession(own, task)


class _UsersObject:
    def __init__(self, make: Callable[[], Any]) -> None:
        self.caller = StatefulCaller()
        self._make = make
        self.value: Any = None

    async def make(self) -> None:
        self.value = await self.caller.call(self._make)

    def has(self, method: str) -> bool:
        return callable(getattr(self.value, method, None))

    async def call(self, method: str, *arguments: Any) -> Any:
        if not self.has(method):
            raise InputError(f"the factory's {type(self.value).__name__} has no method `{method}`")
        return await self.caller.call(getattr(self.value, method), *copy.deepcopy(arguments))

    async def close(self) -> None:
        try:
            if self.has("close"):
                await self.caller.move_on(LAST_CALL_S)
                await self.call("close")
        finally:
            self.caller.close()


class PythonSession(Session):
    def __init__(self, own: _UsersObject, task: Task) -> None:
        self._own, self._task = own, task

    async def prepare(self) -> Opening:
        await self._own.make()
        check_methods(self._own.value)
        messages = as_prompt(await self._own.call("prepare"))
        self._toolbox = Toolbox(tools_of(self._own.value))
        if not self._own.has("advance") and not self._own.has("grade"):
            raise InputError("nothing gives a reward; add a method `advance` or `grade`")
        refuse_misnamed_methods(self._own.value)
        return Opening(messages, self._toolbox.schemas)

    async def advance(self, turn: Turn) -> Outcome:
        called = await self._toolbox.answer(
            turn.tool_calls, self._task, self._own.caller, self.tool_timeout_s
        )
        if not self._own.has("advance"):
            return called
        outcome = as_outcome(await self._own.call("advance", turn))
        results = [] if outcome.resets else called.observations
        return replace(
            outcome,
            observations=results + outcome.observations,
            info=called.info | outcome.info,
            tools_run=called.tools_run,
        )

    async def grade(self, messages: list[Message]) -> Grade:
        return as_grade(await self._own.call("grade", messages) if self._own.has("grade") else 0)

    async def snapshot(self) -> bytes | None:
        state = await self._own.call("snapshot") if self._own.has("snapshot") else None
        if not isinstance(state, bytes | None):
            raise InputError(f"`snapshot` returned {state!r:.80} instead of bytes")
        return state

    async def restore(self, snapshot: bytes) -> None:
        await self._own.call("restore", snapshot)

    async def close(self) -> None:
        await self._own.close()


class PythonHarness(Harness):
    def __init__(self, own: _UsersObject) -> None:
        self._own = own

    async def run(self, chat: ChatAccess) -> Grade:
        await self._own.make()
        return as_grade(await self._own.call("run", chat.url))

    async def close(self) -> None:
        await self._own.close()


def _wanted_keywords(factory: Callable[..., Any], config: PythonEnvironmentConfig) -> list[str]:
    signature = inspect.signature(factory)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    for name in config.options:
        if name in GIVEN:
            raise InputError(f"environment.options: `{name}` is given by the run; remove it")
        if name not in signature.parameters and not takes_any:
            hint = did_you_mean(name, set(signature.parameters) - set(GIVEN))
            raise InputError(f"environment.options: {config.factory} takes no `{name}`{hint}")
    wanted = [name for name in GIVEN if takes_any or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys([*wanted, *config.options]))
    except TypeError as error:
        raise InputError(
            f"{config.factory}: {error}; it is given `task`, `seed` and the environment's `options`"
        ) from None
    return wanted
