"""The `python` grader: calls the user's own reward function, in the convention that it follows."""

import copy
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import JsonValue, PositiveFloat, PositiveInt, model_validator

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.graders import GraderConfig
from orchestrator.config.issues import Issue
from orchestrator.config.section import ImportPath, Text
from orchestrator.data.rows import ABSENT, list_columns
from orchestrator.errors import (
    GraderError,
    GraderTimeoutError,
    InputError,
    NoScoreError,
    closest_match,
    describe_error,
    did_you_mean,
)
from orchestrator.graders.base import BatchGrader, Grader, TaskAttempt
from orchestrator.graders.conventions import (
    CONVENTIONS,
    GROUP,
    ONLY_IF_NAMED,
    RLRUN,
    SIGNS,
    TRL,
    Convention,
    GroupMember,
    Parameters,
    convention_of,
    parameters_of,
)
from orchestrator.graders.returned_scores import ScoreReader
from orchestrator.heartbeat import beat
from orchestrator.images.nested import with_pil_images
from orchestrator.plain_data import to_plain_data
from orchestrator.python_source import read_signature
from orchestrator.records import Attempt, Grade, Task
from orchestrator.redaction import redact_data

if TYPE_CHECKING:
    from orchestrator.sandbox.pool import SandboxPool


UNEXPECTED_KEYWORD = re.compile(r"got an unexpected keyword argument '(.*?)'")
UNKNOWN_KEYWORD = "rlrun_unknown_keyword"


class PythonGraderConfig(GraderConfig):
    """Calls your own reward function, which may be written for rlrun, for TRL or for verl."""

    kind: Literal["python"]
    function: ImportPath
    """The function, as `./file.py:name` or `package.module:name`. It may also be a class or a
    factory that makes the function."""
    kwargs: dict[str, JsonValue] | None = None
    """Keyword arguments for the class or factory. A reward function gets them on every call, like
    verl's `reward_kwargs`."""
    reward_key: Text | None = None
    """The entry of a returned dict that is the grader's score. Default: `score`, or else `reward`,
    or else the sum of its numbers."""
    convention: Literal["rlrun", "group", "trl", "verl", "verl_batch"] | None = None
    """How the function is called. Default: as its signature shows."""
    relative: bool | None = None
    """Whether its scores only compare the rollouts of a group. It then gets one whole group in each
    call, and no evaluation runs it. Default: only if it takes `rollouts`."""
    conversational: bool | None = None
    """Whether a TRL function gets prompts and completions as messages, or as text. Default: as the
    row's prompt is."""
    batch_size: PositiveInt | None = None
    """The most replies in one call of a batch function. A group is never split. Default: one group
    in each call."""
    timeout_s: PositiveFloat = 60.0
    """The time limit for one call. A call that exceeds it has failed."""
    concurrency: PositiveInt | None = None
    """The most calls at once. Default: one for a plain function, and no limit for an async one."""

    @model_validator(mode="after")
    def _infer_relative(self) -> Self:
        """The saved config keeps the result, since reports must not depend on the user's file."""
        if self.relative is None:
            signature = None if self.convention else read_signature(self.function)
            parameters = Parameters.of(signature) if signature else Parameters()
            self.relative = self.convention_for(parameters) is GROUP or None
        return self

    @property
    def is_relative(self) -> bool:
        return bool(self.relative)

    @property
    def own_name(self) -> str:
        return self.function.rpartition(":")[2]

    @property
    def needed_columns(self) -> list[tuple[str, tuple[str, ...]]]:
        signature = read_signature(self.function)
        if signature is None or self.is_factory(parameters := Parameters.of(signature)):
            return []
        return [("function", columns) for columns in self.required_columns(parameters).values()]

    @requires(Access.FILES)
    def check_signature(self, context: CheckContext) -> Iterator[Issue]:
        if (signature := read_signature(self.function)) is not None:
            parameters = Parameters.of(signature)
            if problem := next(self.problems(parameters, self.is_factory(parameters)), None):
                yield context.error(".function", problem, ".kwargs")

    def build(self, sandboxes: "SandboxPool") -> Grader:
        from orchestrator.plugins import load_function

        function = load_function(self.function)
        parameters = parameters_of(function)
        is_factory = self.is_factory(parameters, inspect.isclass(function))
        self._require_no_problem(parameters, is_factory)
        if is_factory and (made := self._call_factory(function)):
            without_arguments = self.model_copy(update={"kwargs": None})
            without_arguments._require_no_problem(parameters := parameters_of(made), False)
            return without_arguments._grader(made, parameters)
        return self._grader(function, parameters)

    def is_factory(self, parameters: Parameters, is_class: bool = False) -> bool:
        """A callable that cannot be given a reply must be there to make one that can."""
        if convention_of(self._open_keywords(parameters.named)):
            return False
        takes_arguments = bool(parameters.named) or self.kwargs is not None
        return is_class or (takes_arguments and not parameters.takes_any)

    def convention_for(self, parameters: Parameters) -> Convention:
        shown = convention_of(self._open_keywords(parameters.named)) or RLRUN
        return CONVENTIONS[self.convention] if self.convention else shown

    def required_columns(self, parameters: Parameters) -> dict[str, tuple[str, ...]]:
        """For each required keyword that comes from the row, the columns that may supply it."""
        convention = self.convention_for(parameters)
        required = self._open_keywords(parameters.required)
        return {k: convention.columns_for(k) for k in required if k not in convention.keywords}

    def problems(self, parameters: Parameters, is_factory: bool) -> Iterator[str]:
        """Yields the reasons why the function cannot be called."""
        name, convention = f"`{self.own_name}`", self.convention_for(parameters)
        for argument in parameters.positional:
            yield f"{name} takes `{argument}` only by position, but is called with keywords"
        for key in () if parameters.takes_any else self.kwargs or ():
            if key not in (known := {*parameters.named, *parameters.fixed}):
                yield f"{name} takes no `{key}`, which `kwargs` has{did_you_mean(key, known)}"
        if is_factory:
            for argument in self._open_keywords(parameters.required):
                meant = closest_match(argument, SIGNS, cutoff=0.8)
                fix = f"did you mean `{meant}`?" if meant else f"give `{argument}` in `kwargs`"
                yield (
                    f"{name} takes no `completion`, `completions` or `solution_str`, so it is "
                    f"called as a factory, and needs `{argument}`; {fix}"
                )
        elif self.conversational is not None and convention is not TRL:
            yield f"{name} is not in TRL's convention, so `conversational` has no effect; remove it"
        elif self.batch_size and not convention.is_batched:
            yield f"{name} scores one reply at a time, so `batch_size` has no effect; remove it"
        elif self.relative and not convention.is_batched:
            yield f"{name} scores one reply at a time, so it cannot be `relative`; take `rollouts`"
        elif self.batch_size and (self.relative or convention is GROUP):
            yield f"{name} gets one group in each call, so `batch_size` has no effect; remove it"
        elif self.relative is None and convention is GROUP:
            yield (
                f"{name} takes `rollouts`, which its source does not show; set `relative = true`, "
                "or false if its scores can be compared across groups"
            )

    def _open_keywords(self, keywords: Iterable[str]) -> list[str]:
        return [keyword for keyword in keywords if keyword not in (self.kwargs or ())]

    def _require_no_problem(self, parameters: Parameters, is_factory: bool) -> None:
        if problem := next(self.problems(parameters, is_factory), None):
            raise InputError(f"{self.function.rpartition(':')[0]}: {problem}")

    def _call_factory(self, factory: Callable[..., Any]) -> Callable[..., Any] | None:
        """Returns None for a reward function that only happens not to look at the reply."""
        try:
            made: object = factory(**copy.deepcopy(self.kwargs or {}))
        except (Exception, SystemExit) as error:
            problem = f"was called as a factory, and raised {describe_error(error)}"
            raise InputError(f"{self.function} {problem}") from error
        if not callable(made) and self.kwargs is not None:
            raise InputError(f"{self.function} returned {made!r:.80} instead of a reward function")
        return made if callable(made) else None

    def _grader(self, function: Callable[..., Any], parameters: Parameters) -> Grader:
        convention = self.convention_for(parameters)
        if convention is GROUP:
            return PythonGroupGrader(self, function, parameters)
        kind = PythonBatchGrader if convention.is_batched else PythonGrader
        return kind(self, function, parameters)


class PythonGrader(Grader):
    """A user's function, plain or async, called with the keywords that it names."""

    def __init__(
        self, config: PythonGraderConfig, function: Callable[..., Any], parameters: Parameters
    ) -> None:
        import asyncio  # slow to import, and validating a config does not need it

        from orchestrator.runtime.user_calls import SpareLoops

        self._config, self._function, self._parameters = config, function, parameters
        self._convention = convention = config.convention_for(parameters)
        self._required = config.required_columns(parameters)
        self._withheld = {*parameters.fixed, *(config.kwargs or ())}
        self._withheld |= {*ONLY_IF_NAMED} - {*parameters.named}
        self._reader = ScoreReader(
            config.name or config.own_name,
            config.reward_key,
            may_sum=convention in (RLRUN, GROUP, TRL),
            may_skip=convention is TRL,
        )
        # A plain function may not be safe to call from two threads.
        self._concurrency = config.concurrency or (sys.maxsize if _is_async(function) else 1)
        self._slots = asyncio.Semaphore(self._concurrency)
        self._loops = SpareLoops()

    def read_columns(self, tasks: Iterable[Task]) -> None:
        missing, example = dict(self._required), None
        for task in tasks:
            beat()
            example = example or task
            missing = {k: v for k, v in missing.items() if self._is_absent(k, task)}
            if not missing:
                return
        if missing and example:
            raise GraderError(self._explain_missing(next(iter(missing)), "no row has a", example))

    def check(self, task: Task) -> None:
        for keyword in self._required:
            if self._is_absent(keyword, task):
                raise GraderError(self._explain_missing(keyword, "the row has no", task))

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        self.check(task)
        return self._reader.read(await self._call(lambda: self._arguments(task, attempt)))

    async def close(self) -> None:
        self._loops.close()

    def _arguments(self, task: Task, attempt: Attempt) -> dict[str, Any]:
        """They are copies, so that one call cannot change what the next one sees."""
        convention = self._convention
        keywords = convention.column_keywords(self._parameters, task.row)
        found = {keyword: convention.look_up(keyword, task.row) for keyword in keywords}
        values = convention.values(task, attempt)
        values |= {keyword: value for keyword, value in found.items() if value is not ABSENT}
        return dict(with_pil_images(copy.deepcopy(self._accepted(values))))

    def _accepted(self, values: dict[str, Any]) -> dict[str, Any]:
        takes_any, named = self._parameters.takes_any, self._parameters.named
        wanted = (k for k in values if (takes_any or k in named) and k not in self._withheld)
        return {keyword: values[keyword] for keyword in wanted}

    async def _call(self, make_arguments: Callable[[], dict[str, Any]]) -> object:
        while True:
            arguments = make_arguments()
            try:
                return await self._call_once(arguments)
            except TypeError as error:
                # A decorator takes any keyword, but the function within it may not.
                refused = _refused_keyword(error)
                is_optional = refused in arguments.keys() - self._parameters.named
                if not is_optional or not await self._passes_keywords_on(make_arguments()):
                    raise
                self._withheld.add(refused)

    async def _passes_keywords_on(self, arguments: dict[str, Any]) -> bool:
        """A reply can cause the same error, as with a tool call whose argument has the name of a
        column. That must not take the column from all later replies. Python names the first keyword
        that it refuses, so an unknown one in front tells the two apart."""
        try:
            await self._call_once({UNKNOWN_KEYWORD: None} | arguments)
        except Exception as error:
            return _refused_keyword(error) == UNKNOWN_KEYWORD
        return False

    async def _call_once(self, arguments: dict[str, Any]) -> object:
        from orchestrator.runtime.concurrency import holding_slot
        from orchestrator.runtime.user_calls import (
            AbortedCallError,
            CallTimeoutError,
            FunctionCaller,
        )

        arguments = arguments | copy.deepcopy(self._config.kwargs or {})

        def call() -> object:
            with nullcontext() if self._convention is RLRUN else self._loops.lent():
                returned = self._function(**arguments)
                # The work of a generator belongs in the thread, and under the time limit.
                return list(returned) if isinstance(returned, Iterator) else returned

        function = partial(self._function, **arguments) if _is_async(self._function) else call
        async with holding_slot(self._slots):
            try:
                with closing(FunctionCaller()) as caller:
                    async with caller.time_limit(self._config.timeout_s):
                        return await caller.call(function)
            except AbortedCallError as error:
                raise NoScoreError(str(error)) from None
            except CallTimeoutError:
                late = f"no result within timeout_s ({self._config.timeout_s:g})"
                raise GraderTimeoutError(late) from None

    def _is_absent(self, keyword: str, task: Task) -> bool:
        return self._convention.look_up(keyword, task.row) is ABSENT

    def _explain_missing(self, keyword: str, lack: str, task: Task) -> str:
        columns = " or ".join(f"`{column}`" for column in self._required[keyword])
        meant = closest_match(keyword, [*task.row, *self._convention.keywords])
        fix = f"; did you mean `{meant}`?" if meant else ""
        return (
            f"`{self._config.own_name}` needs `{keyword}`, but {lack} column {columns}, only "
            f"{list_columns(task.row)}{fix}"
        )


class PythonGroupGrader(BatchGrader, PythonGrader):
    """A function that takes a group's `rollouts` and its task's columns, and returns a list."""

    takes_groups = needs_full_size = True

    def __init__(
        self, config: PythonGraderConfig, function: Callable[..., Any], parameters: Parameters
    ) -> None:
        super().__init__(config, function, parameters)
        self.is_serial = self._concurrency == 1

    async def grade_batch(self, batch: Sequence[TaskAttempt]) -> list[Grade]:
        def arguments() -> dict[str, Any]:
            rollouts = [GroupMember.of(attempt) for _, attempt in batch]
            return self._arguments(*batch[0]) | {"rollouts": rollouts}

        self.check(batch[0][0])
        return self._reader.read_batch(await self._call(arguments), len(batch))


class PythonBatchGrader(BatchGrader, PythonGrader):
    """A function that takes a list for each keyword, and returns a list."""

    def __init__(
        self, config: PythonGraderConfig, function: Callable[..., Any], parameters: Parameters
    ) -> None:
        super().__init__(config, function, parameters)
        self.batch_size, self.is_serial = config.batch_size, self._concurrency == 1
        self.takes_groups = self.needs_full_size = config.is_relative
        self._columns: dict[str, None] = {}

    def read_columns(self, tasks: Iterable[Task]) -> None:
        """In a `datasets.Dataset`, a column that only some rows have is None in the others."""
        if self._convention is not TRL:
            super().read_columns(tasks)
            return
        examples = []
        for task in tasks:
            beat()
            if not task.row.keys() <= self._columns.keys():
                self._columns |= dict.fromkeys(task.row)
                examples.append(task)
        super().read_columns(examples)

    def check(self, task: Task) -> None:
        if self._convention is not TRL:
            super().check(task)

    async def grade_batch(self, batch: Sequence[TaskAttempt]) -> list[Grade]:
        if (is_conversational := self._config.conversational) is not None:
            batch = [(t, replace(each, is_conversational=is_conversational)) for t, each in batch]
        for task, _ in batch:
            self.check(task)
        logs = _Logs()
        try:
            returned = await self._call(lambda: self._batch_arguments(batch, logs))
        except TypeError as error:
            if "string indices" in str(error) and not batch[0][1].is_conversational:
                error.add_note("the prompt is text; to get messages, set `conversational = true`")
            raise
        return logs.added_to(self._reader.read_batch(returned, len(batch)))

    def _batch_arguments(self, batch: Sequence[TaskAttempt], logs: "_Logs") -> dict[str, Any]:
        each = [self._arguments(replace(t, row=self._columns | t.row), a) for t, a in batch]
        keywords = dict.fromkeys(keyword for values in each for keyword in values)
        lists = {keyword: [values.get(keyword) for values in each] for keyword in keywords}
        if self._convention is not TRL:
            return lists
        state = batch[0][1].trainer_state
        own = {"trainer_state": state, "log_extra": logs.log_extra, "log_metric": logs.log_metric}
        return lists | self._accepted(own)


class _Logs:
    """Collects what one call of a TRL function logs."""

    def __init__(self) -> None:
        self._extras: dict[str, list[Any]] = defaultdict(list)
        self._metrics: dict[str, list[float]] = defaultdict(list)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._extras[str(column)].extend(values)

    def log_metric(self, name: str, value: float) -> None:
        self._metrics[str(name)].append(float(value))

    def added_to(self, grades: list[Grade]) -> list[Grade]:
        means = to_plain_data({name: sum(own) / len(own) for name, own in self._metrics.items()})
        metrics = redact_data({name: mean for name, mean in means.items() if mean is not None})

        def extras(position: int) -> Any:
            own = {k: v[position] for k, v in self._extras.items() if position < len(v)}
            return redact_data(to_plain_data(own))

        numbered = enumerate(grades)
        return [replace(g, extras=g.extras | extras(n), metrics=metrics) for n, g in numbered]


def _refused_keyword(error: Exception) -> str:
    return found[1] if (found := UNEXPECTED_KEYWORD.search(str(error))) else ""


def _is_async(function: Callable[..., Any]) -> bool:
    while isinstance(function, partial):
        function = function.func
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
