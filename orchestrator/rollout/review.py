"""Decides whether episodes that broke off failed by their own replies, or met an outage.

The evidence comes from replays. A replay gives an episode's recorded replies to a fresh session, so
it needs no model.
"""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.environments.protocol import ToolRun
from orchestrator.errors import RunError
from orchestrator.grading.failures import Triage
from orchestrator.processes.tasks import map_concurrently
from orchestrator.records import Grade
from orchestrator.rollout.episode import Played, failed_grade
from orchestrator.wording import counted

Replay = Callable[[Played], Awaitable[Played]]

# A tool is suspected of being broken after so many calls with one error, or so many with any.
SAME_ERRORS, ANY_ERRORS = 4, 32


@dataclass
class Evidence:
    """What a run has seen of one environment."""

    episodes: Triage[Played] = field(default_factory=Triage)
    tools: dict[str, Triage[Played]] = field(default_factory=lambda: defaultdict(Triage))
    """For each tool, from the episodes in which it gave a result."""
    tool_errors: dict[str, Counter[ToolRun]] = field(default_factory=lambda: defaultdict(Counter))
    """Of the tools that have yet to give a result."""


class Reviewer:
    def __init__(self) -> None:
        self._evidence: dict[str, Evidence] = defaultdict(Evidence)
        self._working_tools: set[str] = set()

    def note(self, batch: Sequence[Played]) -> None:
        for played in batch:
            evidence, grade = self._evidence[played.rollout.environment], played.rollout.grade
            # A control is kept for long, and a replay has no use for the tokens.
            control = replace(played, rollout=replace(played.rollout, segments=[]))
            if grade.status == "ok":
                evidence.episodes.note_success(control, grade.reward or 0.0)
            for tool in played.tools_that_worked:
                self._working_tools.add(tool)
                if not played.error:
                    evidence.tools[tool].note_success(control, grade.reward or 0.0)
            for run in played.tools_run:
                if run.tool not in self._working_tools:
                    evidence.tool_errors[run.tool][replace(run, traceback="")] += 1

    def lacks_controls(self, batch: Sequence[Played]) -> bool:
        """Whether there is a failure that only other replies could shed light on."""
        unscored = (each for each in batch if each.replies and each.rollout.grade.reward is None)
        evidence = (self._evidence[each.rollout.environment] for each in unscored)
        return any(not each.episodes.controls for each in evidence) or bool(self._broken_tool())

    async def review(self, batch: Sequence[Played], replay: Replay, width: int) -> None:
        """Gives each rollout the grade that the evidence calls for. Call `note` first."""
        if broken := self._broken_tool():
            raise RunError(broken)
        unscored = [each for each in batch if each.replies and each.rollout.grade.reward is None]
        await map_concurrently(lambda each: self._examine(each, replay), unscored, width)
        await self._find_tool_outages(batch, replay)

    async def _examine(self, played: Played, replay: Replay) -> None:
        rollout, error = played.rollout, played.error
        if error and error.is_outage:
            return
        if not error:  # its graders have weighed the evidence, but may have more of it by now
            _adopt(played, await replay(played))
            return

        async def fails_again() -> bool:
            again = await replay(played)
            _adopt(played, again)
            is_same = again.error and again.error.operation == error.operation
            return bool(is_same) and len(again.replies) == len(played.replies)

        async def works_on(control: Played) -> bool:
            return not (await replay(control)).error

        evidence = self._evidence[rollout.environment]
        triage = evidence.tools[error.tool] if error.tool else evidence.episodes
        is_timeout = error.stop_reason == "timeout"
        if await triage.blames_input(fails_again, works_on, is_timeout=is_timeout):
            rollout.grade = failed_grade(error, rollout.turns)

    def _broken_tool(self) -> str | None:
        for evidence in self._evidence.values():
            for tool, errors in evidence.tool_errors.items():
                ((commonest, _),) = errors.most_common(1)
                # An endless query is a common mistake of models, and always reads the same.
                is_always_same = len(errors) == 1 and not commonest.timed_out
                limit = SAME_ERRORS if is_always_same else ANY_ERRORS
                if tool not in self._working_tools and errors.total() >= limit:
                    return (
                        f"the tool `{tool}` has failed on each of its "
                        f"{counted(errors.total(), 'call')}, most often with: "
                        f"{commonest.error:.500}\nIf the tool works and the calls were wrong, have "
                        "it return its complaint instead of raising"
                    )
        return None

    async def _find_tool_outages(self, batch: Sequence[Played], replay: Replay) -> None:
        """The model was told of these errors as if its calls were wrong. A frequent one is an
        outage if calls that worked now get it, or if the calls that got it now work."""
        affected: dict[tuple[str, str, str], list[Played]] = defaultdict(list)
        for played in batch:
            for tool, error in _errors(played) if played.rollout.grade.reward is not None else ():
                affected[played.rollout.environment, tool, error].append(played)
        for (environment, tool, error), episodes in affected.items():
            controls = self._evidence[environment].tools[tool].controls
            if len(episodes) < SAME_ERRORS or not controls:
                continue
            control = next((each for each in controls if (tool, error) not in _errors(each)), None)
            is_outage = bool(control and (tool, error) in _errors(await replay(control)))
            if not is_outage:
                again = await replay(episodes[0])
                is_outage = _successes(again, tool) > _successes(episodes[0], tool)
            for played in episodes if is_outage else ():
                run = _errors(played)[tool, error]
                played.rollout.grade = Grade.error(f"the tool `{tool}`: {error}", run.traceback)
                played.rollout.failed_operation = "advance"


def _errors(played: Played) -> dict[tuple[str, str], ToolRun]:
    return {(run.tool, run.error): run for run in played.tools_run if run.error}


def _successes(played: Played, tool: str) -> int:
    return sum(run.tool == tool and not run.error for run in played.tools_run)


def _adopt(played: Played, again: Played) -> None:
    """A replay that was graded counts, if it is the same conversation from start to end."""
    first, second = played.rollout, again.rollout
    is_same = second.messages[: len(first.messages)] == first.messages
    is_same &= (again.requests, len(again.replies)) == (played.requests, len(played.replies))
    if second.grade.reward is not None and is_same:
        played.rollout = replace(second, segments=first.segments)
        played.error = again.error
