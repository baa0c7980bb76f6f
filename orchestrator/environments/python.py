"""The `python` environment: a class or function that the user has written."""

import copy
import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from orchestrator.config.environments.python import TRAINING_SEEDS, PythonEnvironmentConfig
from orchestrator.data.tasks import SeedList, row_tasks
from orchestrator.environments.base import (
    ChatEndpointInfo,
    Environment,
    Harness,
    InitialObservation,
    Session,
    StepResult,
)
from orchestrator.environments.observations import as_grade, as_prompt, as_step_result
from orchestrator.environments.tools import Toolbox
from orchestrator.errors import InputError, describe_error, did_you_mean
from orchestrator.plugins import load_function
from orchestrator.records import Grade, Message, Task, Turn
from orchestrator.runtime.user_calls import StatefulCaller

log = logging.getLogger(__name__)

METHOD_ARGUMENTS = {
    "prepare": (),
    "advance": ("turn",),
    "grade": ("messages",),
    "snapshot": (),
    "close": (),
}
MISTAKEN_METHOD_NAMES = {"step": "advance"} | dict.fromkeys(
    ("reward", "score", "evaluate", "get_reward", "compute_reward", "calculate_reward"), "grade"
)


def check_methods(own: object) -> None:
    kind = type(own).__name__
    methods = {
        name: each for name in METHOD_ARGUMENTS if callable(each := getattr(own, name, None))
    }
    if "prepare" not in methods:
        raise InputError(
            f"the factory's {kind} has no method `prepare`; add one to give the prompt"
        )
    for name, method in methods.items():
        _check_arguments(kind, name, method)


def tools_of(own: object) -> list[Callable[..., Any]]:
    tools = getattr(own, "tools", None) or ()
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        raise InputError(
            f"`tools` is a {type(tools).__name__}; make it a list, as in `self.tools = [self.look]`"
        )
    return list(tools)


def reject_misnamed_methods(own: object) -> None:
    """A method that was meant to give rewards, and that nothing calls, would leave them at 0."""
    kind: type = type(own)
    for name, meant in MISTAKEN_METHOD_NAMES.items():
        method = getattr(own, name, None)
        is_unused = callable(method) and not hasattr(own, meant) and method not in tools_of(own)
        if is_unused and not _is_mentioned(kind, name):
            raise InputError(
                f"{kind.__name__}.{name} is never called; rlrun calls "
                f"`{meant}({', '.join(METHOD_ARGUMENTS[meant])})`, so rename it, or call it from there"
            )


@cache
def _is_mentioned(kind: type, name: str) -> bool:
    """Whether the files that define the class use an attribute of this name. Without their source
    it is taken that they do."""
    try:
        sources = [inspect.getsource(sys.modules[each.__module__]) for each in kind.__mro__[:-1]]
    except (KeyError, OSError, TypeError):
        return True
    return any(re.search(rf"""\.{name}\b|getattr\(.*["']{name}["']""", each) for each in sources)


def _check_arguments(kind: str, name: str, method: Callable[..., Any]) -> None:
    try:
        signature = inspect.signature(method, follow_wrapped=False)  # a decorator may give more
    except ValueError:  # compiled code may have none
        return
    try:
        bound = signature.bind(*METHOD_ARGUMENTS[name])
    except TypeError:
        raise InputError(
            f"{kind}.{name} takes ({', '.join(signature.parameters)}), but is called as "
            f"`{name}({', '.join(METHOD_ARGUMENTS[name])})`; `task` and `seed` go to the factory"
        ) from None
    if name == "grade" and "completion" in bound.arguments:
        _warn_once(
            f"{kind}.grade is given the list of all messages as `completion`; a message's text "
            'is its ["content"]'
        )


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


FIRST_HELD_OUT_SEED = 1_000_000
RUN_KEYWORDS = ("task", "seed")
CLOSE_WAIT_S = 3.0
"""How long `close` waits behind a call that has timed out. It may be what ends that call."""


class PythonEnvironment(Environment):
    tasks_to_check = 4

    def __init__(self, config: PythonEnvironmentConfig) -> None:
        self.name, self.capacity, self._config = config.label, config.max_episodes, config
        self._factory = load_function(config.factory)
        self._wanted = _wanted_keywords(self._factory, config)
        self._is_harness = hasattr(self._factory, "run") and not hasattr(self._factory, "prepare")
        self._openings: dict[str, InitialObservation] = {}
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
            raise InputError(
                f"{task.origin}: {self._config.factory}: {describe_error(error)}"
            ) from error
        finally:
            await episode.close()

    def check(self, task: Task) -> InitialObservation | None:
        return self._openings.get(task.id)

    def open(self, task: Task, group_seed: int, seed: int) -> Session | Harness:
        # numpy takes no larger seed.
        task_seed = group_seed % 2**32 if self._config.has_rows else task.row["seed"]
        given = {"task": task.row, "seed": task_seed}
        keywords = {name: given[name] for name in self._wanted} | self._config.options
        own = _UserEpisode(lambda: self._factory(**copy.deepcopy(keywords)))
        return PythonHarness(own) if self._is_harness else PythonSession(own, task)


class _UserEpisode:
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
                await self.caller.abandon_stuck_call(CLOSE_WAIT_S)
                await self.call("close")
        finally:
            self.caller.close()


class PythonSession(Session):
    def __init__(self, own: _UserEpisode, task: Task) -> None:
        self._own, self._task = own, task

    async def prepare(self) -> InitialObservation:
        await self._own.make()
        check_methods(self._own.value)
        messages = as_prompt(await self._own.call("prepare"))
        self._toolbox = Toolbox(tools_of(self._own.value))
        if not self._own.has("advance") and not self._own.has("grade"):
            raise InputError("nothing gives a reward; add a method `advance` or `grade`")
        reject_misnamed_methods(self._own.value)
        return InitialObservation(messages, self._toolbox.schemas)

    async def advance(self, turn: Turn) -> StepResult:
        called = await self._toolbox.answer(
            turn.tool_calls, self._task, self._own.caller, self.tool_timeout_s
        )
        if not self._own.has("advance"):
            return called
        outcome = as_step_result(await self._own.call("advance", turn))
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
    def __init__(self, own: _UserEpisode) -> None:
        self._own = own

    async def run(self, chat: ChatEndpointInfo) -> Grade:
        await self._own.make()
        return as_grade(await self._own.call("run", chat.url))

    async def close(self) -> None:
        await self._own.close()


def _wanted_keywords(factory: Callable[..., Any], config: PythonEnvironmentConfig) -> list[str]:
    signature = inspect.signature(factory)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    for name in config.options:
        if name in RUN_KEYWORDS:
            raise InputError(f"environment.options: `{name}` is given by the run; remove it")
        if name not in signature.parameters and not takes_any:
            hint = did_you_mean(name, set(signature.parameters) - set(RUN_KEYWORDS))
            raise InputError(f"environment.options: {config.factory} takes no `{name}`{hint}")
    wanted = [name for name in RUN_KEYWORDS if takes_any or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys([*wanted, *config.options]))
    except TypeError as error:
        raise InputError(
            f"{config.factory}: {error}; it is given `task`, `seed` and the environment's `options`"
        ) from None
    return wanted
