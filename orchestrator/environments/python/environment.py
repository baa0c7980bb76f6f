"""Runs the episodes of a class or function that the user has written."""

import copy
import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from orchestrator.config.seats import SeatsConfig
from orchestrator.data.row_images import row_images
from orchestrator.data.tasks import SeedList
from orchestrator.environments.base import (
    ChatEndpointInfo,
    Environment,
    Harness,
    InitialObservation,
    Session,
    StepResult,
)
from orchestrator.environments.observations import as_grade, as_prompt, as_step_result
from orchestrator.environments.seats import as_seat, as_seat_grades, as_seat_steps, by_seat
from orchestrator.environments.tools import Toolbox
from orchestrator.errors import (
    InputError,
    RunError,
    describe_error,
    did_you_mean,
    indented,
    user_traceback,
)
from orchestrator.images.messages import images_in
from orchestrator.images.nested import with_pil_images
from orchestrator.plugins import load_function
from orchestrator.records import Grade, Message, Task, Turn
from orchestrator.runtime.user_calls import StatefulCaller
from orchestrator.thinking import after_thinking

log = logging.getLogger(__name__)


RUN_KEYWORDS = ("task", "seed")
CLOSE_WAIT_S = 3.0
"""How long `close` waits for a call that has timed out. Closing may be what ends that call."""


class EpisodeFactory:
    """The user's class or function, with the keywords that it is called with."""

    def __init__(self, import_path: str, options: Mapping[str, Any]) -> None:
        self.import_path, self._options = import_path, options
        self._factory = load_function(import_path)
        self.is_harness = hasattr(self._factory, "run") and not hasattr(self._factory, "prepare")
        signature = inspect.signature(self._factory)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        for name in options:
            if name not in signature.parameters and not takes_any:
                hint = did_you_mean(name, set(signature.parameters) - set(RUN_KEYWORDS))
                raise InputError(f"environment.options: {import_path} takes no `{name}`{hint}")
        self._wanted = [name for name in RUN_KEYWORDS if takes_any or name in signature.parameters]
        try:
            signature.bind(**dict.fromkeys([*self._wanted, *options]))
        except TypeError as error:
            raise InputError(
                f"{import_path}: {error}; it is given `task`, `seed` and the environment's "
                "`options`"
            ) from None

    def __call__(self, row: dict[str, Any], seed: int) -> Any:
        given = {"task": row, "seed": seed}
        keywords = {name: given[name] for name in self._wanted} | dict(self._options)
        return self._factory(**with_pil_images(copy.deepcopy(keywords)))


class PythonEnvironment(Environment):
    tasks_to_check = 4
    takes_seats = True

    def __init__(
        self,
        name: str,
        train_tasks: Sequence[Task],
        eval_tasks: Sequence[Task],
        factory: EpisodeFactory,
        capacity: int | None,
        continue_final_message: bool = False,
        seating: SeatsConfig | None = None,
    ) -> None:
        if continue_final_message and factory.is_harness:
            raise InputError(
                f"environment.continue_final_message: {factory.import_path} sends its own "
                "requests, so there is no prompt to continue; remove the key"
            )
        self._may_continue, self.seating = continue_final_message, seating
        self.name, self.train_tasks, self.eval_tasks = name, train_tasks, eval_tasks
        self._factory, self.capacity = factory, capacity
        self._tasks_are_seeds = isinstance(eval_tasks, SeedList)
        self._initial: dict[str, InitialObservation] = {}
        self._has_shown_traceback = self._has_warned_of_images = False

    async def self_test(self, task: Task) -> None:
        episode = self.open(task, group_seed=0, seed=0)
        try:
            if isinstance(episode, Session):
                episode.sees_images = self.sees_images
                self._note_prompt(task, await episode.prepare(), episode.seat)
        except Exception as error:
            reason = f"{self._factory.import_path}: {describe_error(error)}"
            traceback = "" if self._has_shown_traceback else indented(user_traceback(error))
            self._has_shown_traceback |= bool(traceback)  # preflight lists several tasks' errors
            raise InputError(f"{task.origin}: {reason}{traceback}") from error
        finally:
            await episode.close()

    def _note_prompt(self, task: Task, opening: InitialObservation, first: str | None) -> None:
        """With several seats, preflight checks the longest prompt that the policy is given."""
        prompts = [opening]
        if self.seating:
            own = {str(first): opening} | opening.others
            prompts = [own[seat] for seat in self.seating.trained_seats if own[seat].messages]
        is_unseen = row_images(task.row) and not any(images_in(p.messages) for p in prompts)
        if is_unseen and not self._has_warned_of_images:
            self._has_warned_of_images = True
            log.warning(
                "%s: the prompt that `prepare` returns has none of the row's images; unless a "
                "later turn shows them, return them from `task`, as in [image, text]",
                task.origin,
            )
        if prompts:
            self._initial[task.id] = max(
                prompts, key=lambda each: (len(images_in(each.messages)), len(str(each.messages)))
            )

    def check_task(self, task: Task) -> InitialObservation | None:
        return self._initial.get(task.id)

    def open(self, task: Task, group_seed: int, seed: int) -> Session | Harness:
        # NumPy accepts only 32-bit seeds.
        task_seed = task.row["seed"] if self._tasks_are_seeds else group_seed % 2**32
        episode = _UserEpisode(lambda: self._factory(task.row, task_seed))
        if self._factory.is_harness:
            return PythonHarness(episode, bool(self.graders))
        if self.seating and self.seating.seats:
            return SeatedSession(episode, task, self.seating.seats)
        return PythonSession(episode, task, self._may_continue, bool(self.graders))


class _UserEpisode:
    """The object that the user's factory makes for one episode, and calls to its methods."""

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
        given = map(with_pil_images, copy.deepcopy(arguments))
        return await self.caller.call(getattr(self.value, method), *given)

    async def close(self) -> None:
        try:
            if self.has("close"):
                await self.caller.abandon_stuck_call(CLOSE_WAIT_S)
                await self.call("close")
        finally:
            self.caller.close()


class PythonSession(Session):
    def __init__(
        self, episode: _UserEpisode, task: Task, may_continue: bool, has_graders: bool
    ) -> None:
        self._has_graders = has_graders
        self._episode, self._task, self._may_continue = episode, task, may_continue

    async def prepare(self) -> InitialObservation:
        await self._episode.make()
        _check_methods(self._episode.value)
        messages = self._as_prompt(await self._episode.call("prepare"))
        tools = _as_tools(getattr(self._episode.value, "tools", None))
        self._toolbox = self._toolbox_of(tools)
        if not (self._has_graders or self._episode.has("advance") or self._episode.has("grade")):
            raise InputError(
                "nothing gives a reward; add a method `advance` or `grade`, or "
                "[[environment.graders]]"
            )
        _reject_misnamed_methods(self._episode.value, tools)
        self.reads_tokens, self.gives_reward = map(self._episode.has, ("advance", "grade"))
        if self._may_continue:
            return InitialObservation.continuing(messages, self._toolbox.schemas)
        return InitialObservation(messages, self._toolbox.schemas)

    async def advance(self, turn: Turn) -> StepResult:
        called = await self._toolbox.answer(
            turn.tool_calls, self._task, self._episode.caller, self.tool_timeout_s, self.sees_images
        )
        if not self._episode.has("advance"):
            return called
        given = await self._episode.call("advance", turn)
        return _with_results(as_step_result(given, bool(self.sees_images)), called)

    async def grade(self, messages: list[Message]) -> Grade:
        return as_grade(
            await self._episode.call("grade", messages) if self._episode.has("grade") else 0
        )

    async def snapshot(self) -> bytes | None:
        state = await self._episode.call("snapshot") if self._episode.has("snapshot") else None
        if not isinstance(state, bytes | None):
            raise InputError(f"`snapshot` returned {state!r:.80} instead of bytes")
        return state

    async def restore(self, snapshot: bytes) -> None:
        await self._episode.call("restore", snapshot)

    async def close(self) -> None:
        await self._episode.close()

    def _as_prompt(self, given: Any) -> list[Message]:
        return as_prompt(given, row_images(self._task.row), bool(self.sees_images))

    def _toolbox_of(self, tools: list[object]) -> Toolbox:
        has_runner = self._episode.has("call_tool")
        return Toolbox(tools, self._episode.value.call_tool if has_runner else None)


class SeatedSession(PythonSession):
    """The object's `seat` says who moves next. Without it, the seats take turns in order."""

    reads_tokens = True

    def __init__(self, episode: _UserEpisode, task: Task, seats: list[str]) -> None:
        super().__init__(episode, task, may_continue=False, has_graders=False)
        self._seats = seats

    async def prepare(self) -> InitialObservation:
        await self._episode.make()
        _check_methods(game := self._episode.value)
        if not self._episode.has("advance"):
            raise InputError("with several seats, the factory's object needs a method `advance`")
        self.gives_reward = self._episode.has("grade")
        self._all_see = bool(self.sees_images)  # later, it is only that of the seat that moved
        given = await self._episode.call("prepare")
        self.seat = first = self._named_seat() or self._seats[0]
        prompts = by_seat(given, self._seats, "`prepare`") or {first: given}
        listed = getattr(game, "tools", None)
        own = by_seat(listed, self._seats, "`tools`") or dict.fromkeys(self._seats, listed)
        tools = {seat: _as_tools(own.get(seat)) for seat in self._seats}
        _reject_misnamed_methods(game, [tool for each in tools.values() for tool in each])
        self._toolboxes = {seat: self._toolbox_of(each) for seat, each in tools.items()}
        openings = {
            seat: InitialObservation(
                [] if prompts.get(seat) is None else self._as_prompt(prompts[seat]), toolbox.schemas
            )
            for seat, toolbox in self._toolboxes.items()
        }
        return replace(openings.pop(first), others=openings)

    async def advance(self, turn: Turn) -> StepResult:
        mover = turn.seat
        assert mover is not None
        called = await self._toolboxes[mover].answer(
            turn.tool_calls, self._task, self._episode.caller, self.tool_timeout_s, self.sees_images
        )
        # Passing the text on to another seat must not give away this one's thinking.
        given = await self._episode.call("advance", replace(turn, text=after_thinking(turn.text)))
        in_order = self._seats[(self._seats.index(mover) + 1) % len(self._seats)]
        self.seat = self._named_seat() or (mover if turn.tool_calls else in_order)
        steps = as_seat_steps(given, self._seats, mover, self.seat, self._all_see)
        return replace(_with_results(steps.pop(mover), called), others=steps)

    async def grade_seats(self, messages: dict[str, list[Message]]) -> dict[str, Grade]:
        given = await self._episode.call("grade", messages) if self._episode.has("grade") else 0
        return as_seat_grades(given, self._seats)

    def _named_seat(self) -> str | None:
        seat = getattr(self._episode.value, "seat", None)
        if callable(seat):
            raise RunError("`seat` is a method; make it an attribute or a property")
        return None if seat is None else as_seat(seat, self._seats, "`seat`")


def _with_results(step: StepResult, called: StepResult) -> StepResult:
    """Puts the results of a reply's calls before what `advance` returned."""
    results = [] if step.resets else called.observations
    return replace(
        step,
        observations=results + step.observations,
        info=called.info | step.info,
        tools_run=called.tools_run,
    )


class PythonHarness(Harness):
    def __init__(self, episode: _UserEpisode, has_graders: bool) -> None:
        self._episode, self._has_graders = episode, has_graders

    async def run(self, chat: ChatEndpointInfo) -> Grade | dict[str, Grade]:
        await self._episode.make()
        reward = await self._episode.call("run", chat.seat_urls or chat.url)
        if reward is None and self._has_graders:
            reward, self.gives_reward = 0, False
        return as_seat_grades(reward, chat.seat_urls) if chat.seat_urls else as_grade(reward)

    async def close(self) -> None:
        await self._episode.close()


# Mistakes in the user's class that would otherwise show only during a run, or never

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


def _check_methods(episode: object) -> None:
    kind = type(episode).__name__
    methods = {
        name: each for name in METHOD_ARGUMENTS if callable(each := getattr(episode, name, None))
    }
    if "prepare" not in methods:
        raise InputError(
            f"the factory's {kind} has no method `prepare`; add one to give the prompt"
        )
    for name, method in methods.items():
        _check_arguments(kind, name, method)


def _as_tools(given: Any) -> list[object]:
    tools = given or ()
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        raise InputError(
            f"`tools` is a {type(tools).__name__}; make it a list, as in `self.tools = [self.look]`"
        )
    return list(tools)


def _reject_misnamed_methods(episode: object, tools: list[object]) -> None:
    """A reward method under the wrong name is never called, which would leave every reward 0."""
    kind: type = type(episode)
    for name, meant in MISTAKEN_METHOD_NAMES.items():
        method = getattr(episode, name, None)
        is_unused = callable(method) and not hasattr(episode, meant) and method not in tools
        if is_unused and not _is_mentioned(kind, name):
            raise InputError(
                f"{kind.__name__}.{name} is never called; rlrun calls "
                f"`{meant}({', '.join(METHOD_ARGUMENTS[meant])})`, so rename it, or call it from "
                "there"
            )


@cache
def _is_mentioned(kind: type, name: str) -> bool:
    """Whether the class's source uses an attribute of this name. True if it has no source."""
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
