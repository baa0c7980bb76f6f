"""Decides whether an episode that broke off failed because of its own replies, or met an outage.

The evidence comes from replays. A replay gives an episode's recorded replies to a fresh session, so
it needs no model. A control is an episode that worked: if its replay fails too, there is an
outage."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

from orchestrator.environments.base import Environment, ToolRun
from orchestrator.errors import RunError, indented
from orchestrator.graders.failures import FailureClassifier
from orchestrator.records import Grade, Rollout
from orchestrator.rollout.episode import EpisodeResult, SessionError
from orchestrator.runtime.concurrency import map_concurrently
from orchestrator.wording import counted

log = logging.getLogger(__name__)

Replay = Callable[[EpisodeResult], Awaitable[EpisodeResult]]

FEW_ERRORS, MANY_ERRORS, COUNTED_CALLS = 4, 32, 1000
NEARLY_ALL = 0.95
MAX_LOGGED_TRACEBACKS = 5
FRAME = re.compile(r'^[ |]+File ".*', re.MULTILINE)
ARGUMENT_ERRORS = (
    "ValueError",
    "TypeError",
    "KeyError",
    "IndexError",
    "NameError",
    "SyntaxError",
    "JSONDecodeError",
    "AssertionError",
    "ZeroDivisionError",
)


@dataclass
class ToolEvidence:
    """What this process has seen of one tool."""

    triage: FailureClassifier[EpisodeResult] = field(default_factory=FailureClassifier)
    """Its controls are episodes in which the tool gave a result."""
    runs: Counter[ToolRun] = field(default_factory=Counter)
    """Counts the first `COUNTED_CALLS` calls, without their tracebacks."""
    has_worked: bool = False
    has_crashed: bool = False

    def record(self, run: ToolRun) -> None:
        if run.is_returned:  # a tool that rejects a call is not broken
            run = ToolRun(run.tool)
        self.has_worked |= not run.error
        self.has_crashed |= run.is_crash
        if self.runs.total() < COUNTED_CALLS:
            self.runs[replace(run, traceback="")] += 1

    def is_broken(self, raised_in_every_episode: bool) -> bool:
        """A weak model may get its first few calls wrong, so those alone prove nothing."""
        ((most_common, count),), calls = self.runs.most_common(1), self.runs.total()
        # An endless query is a common mistake of models, and always reads the same.
        is_raised = bool(most_common.error) and not most_common.timed_out
        if self.has_worked:  # perhaps only by rejecting a call before it did anything
            is_tools_bug = is_raised and _error_type(most_common) not in ARGUMENT_ERRORS
            return is_tools_bug and count >= max(MANY_ERRORS, NEARLY_ALL * calls)
        is_always_same = is_raised and count == calls >= FEW_ERRORS
        return is_always_same or raised_in_every_episode or calls >= MANY_ERRORS


@dataclass
class EnvironmentEvidence:
    """What this process has seen of one environment."""

    environment: Environment
    episodes: FailureClassifier[EpisodeResult] = field(default_factory=FailureClassifier)
    tools: dict[str, ToolEvidence] = field(default_factory=lambda: defaultdict(ToolEvidence))
    has_given_reward: bool = False

    def witness_of(self, name: str) -> ToolEvidence:
        """The tool whose working calls show that there is no outage. If a tool has only ever ended
        its server, which came back, that is another one: the reply chose which to call."""
        tool = self.tools[name]
        if tool.has_crashed and not tool.has_worked:
            return next((each for each in self.tools.values() if each.triage.controls), tool)
        return tool

    def broken_tool(self, batch: Sequence[EpisodeResult]) -> str | None:
        for name, tool in self.tools.items():
            raised = [any(r.tool == name and not r.timed_out for r in _errors(p)) for p in batch]
            if self.witness_of(name) is tool and tool.is_broken(len(batch) > 1 and all(raised)):
                errors = Counter({run: count for run, count in tool.runs.items() if run.error})
                return (
                    f"the tool `{name}` has failed on {errors.total()} of its "
                    f"{counted(tool.runs.total(), 'call')}, most often with: "
                    f"{errors.most_common(1)[0][0].error:.500}\nIf the tool works and the calls "
                    "were wrong, have it return an error message instead of raising"
                )
        return None


class FailureReviewer:
    def __init__(self) -> None:
        self._evidence: dict[int, EnvironmentEvidence] = {}
        self._logged: set[tuple[str, ...]] = set()

    def log_new_tracebacks(self, rollouts: Sequence[Rollout]) -> None:
        """Logs the first exception from each place in the user's code, up to a limit."""
        for rollout in rollouts:
            frames = tuple(FRAME.findall(traceback := rollout.grade.traceback))
            if frames and frames not in self._logged and len(self._logged) < MAX_LOGGED_TRACEBACKS:
                self._logged.add(frames)
                where = f"task {rollout.task_id} of `{rollout.environment}`"
                log.warning("an exception on %s:%s", where, indented(traceback))

    def record(self, batch: Sequence[EpisodeResult]) -> None:
        for result in batch:
            evidence, grade = self._evidence_for(result), result.rollouts[0].grade
            # A control is kept for long, and a replay has no use for the tokens.
            control = replace(result, rollouts=[replace(r, segments=[]) for r in result.rollouts])
            evidence.has_given_reward |= result.is_scored
            if all(rollout.grade.status == "ok" for rollout in result.rollouts):
                evidence.episodes.note_success(control, grade.reward or 0.0)
            for run in result.tools_run:
                evidence.tools[run.tool].record(run)
            for tool in () if result.error else result.tools_that_worked:
                evidence.tools[tool].triage.note_success(control, grade.reward or 0.0)

    def lacking_controls(self, batch: Sequence[EpisodeResult]) -> list[Environment]:
        """Returns the environments with a failure that cannot be classified without a control."""
        return [
            evidence.environment
            for evidence, own in self._by_environment(batch)
            if evidence.broken_tool(own) or (_unscored(own) and not evidence.episodes.controls)
        ]

    async def review(self, batch: Sequence[EpisodeResult], replay: Replay, width: int) -> None:
        """Gives each failed rollout the grade that the evidence supports. Call `record` first."""
        for evidence, own in self._by_environment(batch):
            if broken := evidence.broken_tool(own):
                raise RunError(broken)
            await map_concurrently(
                lambda each: self._review_one(each, replay), _unscored(own), width
            )
            await _find_tool_outages(evidence, own, replay, width)

    def _evidence_for(self, result: EpisodeResult) -> EnvironmentEvidence:
        """Goes by identity, since two stages may have different environments of the same name."""
        environment = result.request.environment
        if id(environment) not in self._evidence:
            self._evidence[id(environment)] = EnvironmentEvidence(environment)
        return self._evidence[id(environment)]

    def _by_environment(
        self, batch: Sequence[EpisodeResult]
    ) -> list[tuple[EnvironmentEvidence, list[EpisodeResult]]]:
        parts = defaultdict(list)
        for result in batch:
            parts[id(result.request.environment)].append(result)
        return [(self._evidence_for(own[0]), own) for own in parts.values()]

    async def _review_one(self, result: EpisodeResult, replay: Replay) -> None:
        error, evidence = result.error, self._evidence_for(result)
        if not error:  # a grader failed, and may have more evidence about that by now
            if evidence.has_given_reward:
                _adopt_replay(result, await replay(result))
            return
        if error.is_outage or not result.suspects:
            return

        async def fails_again() -> bool:
            again = await replay(result)
            _adopt_replay(result, again)
            is_same = again.error and again.error.operation == error.operation
            return bool(is_same) and _ends_at_same_turn(result, again)

        async def works_on(control: EpisodeResult) -> bool:
            return not (await replay(control)).error

        triage = evidence.witness_of(error.tool).triage if error.tool else evidence.episodes
        is_timeout = error.stop_reason == "timeout"
        if await triage.blames_input(fails_again, works_on, is_timeout=is_timeout):
            result.charge_error()


class NoReview(FailureReviewer):
    """For the episodes of a person or a script, which are run once and taken as they end."""

    def lacking_controls(self, batch: Sequence[EpisodeResult]) -> list[Environment]:
        return []

    async def review(self, batch: Sequence[EpisodeResult], replay: Replay, width: int) -> None:
        pass

    def log_new_tracebacks(self, rollouts: Sequence[Rollout]) -> None:
        pass


async def review_unanswered_call(
    result: EpisodeResult, error: SessionError, replay: Replay
) -> None:
    """A replay holds the call. A harness that then ends as before had no need of the reply, and
    keeps its reward. One that waits for it had timed out, which is an outage."""
    if not _ends_at_same_turn(result, await replay(result)):
        result.break_off(replace(error, is_outage=True))


async def _find_tool_outages(
    evidence: EnvironmentEvidence, batch: Sequence[EpisodeResult], replay: Replay, width: int
) -> None:
    """Finds tool errors that were shown to the model as its own mistakes, but were outages.

    A frequent type of error is an outage if calls that worked now raise it, or if the calls that
    raised it now work."""
    affected: dict[tuple[str, str], dict[int, tuple[EpisodeResult, ToolRun]]] = defaultdict(dict)
    for position, result in enumerate(batch):
        for run in _errors(result) if result.is_scored else ():
            affected[run.tool, _error_type(run)][position] = result, run

    async def has_recovered(met: tuple[EpisodeResult, ToolRun]) -> bool:
        return _count_errors(await replay(met[0]), met[1]) < _count_errors(*met)

    for (tool, _), by_position in affected.items():
        met, controls = list(by_position.values()), evidence.tools[tool].triage.controls
        if len(met) < FEW_ERRORS or not controls:
            continue
        example = met[0][1]
        control = min(controls, key=lambda each: _count_errors(each, example))
        if _count_errors(await replay(control), example) > _count_errors(control, example):
            lost = met
        elif await has_recovered(met[0]):
            lost = [
                met[0],
                *compress(met[1:], await map_concurrently(has_recovered, met[1:], width)),
            ]
        else:
            continue
        for result, run in lost:
            for rollout in result.rollouts:
                rollout.grade = Grade.error(f"the tool `{tool}`: {run.error}", run.traceback)
                rollout.failed_operation = "advance"


def _unscored(batch: Sequence[EpisodeResult]) -> list[EpisodeResult]:
    return [each for each in batch if each.reply_count and not each.is_scored]


def _errors(result: EpisodeResult) -> list[ToolRun]:
    return [run for run in result.tools_run if run.error]


def _error_type(run: ToolRun) -> str:
    """The message is left out, since it may quote the arguments or the id of a request."""
    return run.error.partition(":")[0]


def _count_errors(result: EpisodeResult, like: ToolRun) -> int:
    return sum(
        (run.tool, _error_type(run)) == (like.tool, _error_type(like)) for run in _errors(result)
    )


def _ends_at_same_turn(result: EpisodeResult, again: EpisodeResult) -> bool:
    """A replay that gets further than the episode did asks for a reply that was never made."""
    return (again.request_count, again.reply_count) == (result.request_count, result.reply_count)


def _adopt_replay(result: EpisodeResult, again: EpisodeResult) -> None:
    """Uses the replay's grade, if it has one and the conversation is the same from start to end."""
    pairs = list(zip(result.rollouts, again.rollouts, strict=True))
    is_same = all(new.messages[: len(old.messages)] == old.messages for old, new in pairs)
    if again.is_scored and is_same and _ends_at_same_turn(result, again):
        result.rollouts = [replace(new, segments=old.segments) for old, new in pairs]
        result.error, result.suspects = again.error, again.suspects
