"""An episode on `rlrun serve-env`, which writes the conversation itself, as a local one would."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from orchestrator.environments.base import InitialObservation, Session, StepResult, ToolRun
from orchestrator.environments.image_finder import ImageFinder
from orchestrator.environments.tools import ToolUnavailableError
from orchestrator.errors import NoScoreError, OutageError, RunError
from orchestrator.images.messages import with_pieces
from orchestrator.integrations.synth.hosted_episode import HostedEpisode
from orchestrator.integrations.synth.protocol import (
    REPLY_TOOL,
    FinalGrade,
    Observation,
    StepInfo,
    WholeReply,
)
from orchestrator.records import Grade, Message, Turn

Fields = TypeVar("Fields", bound=BaseModel)

GRADED_THERE = "the service keeps the details"


class ServedSession(Session):
    def __init__(self, episode: HostedEpisode) -> None:
        self._episode = episode

    async def prepare(self) -> InitialObservation:
        await self._episode.create()
        seen, info = self._read_state()
        self.reads_tokens, self.grades_actions = info.reads_tokens, info.grades_actions
        return InitialObservation(
            list(map(self._message, seen.messages)), seen.tools, seen.continue_final_message
        )

    async def advance(self, turn: Turn) -> StepResult:
        reply = WholeReply.of(turn, turn.message or {"content": turn.text})
        state = await self._episode.step({"tool": REPLY_TOOL, "args": reply.arguments})
        seen, info = self._read_state()
        return StepResult(
            list(map(self._message, seen.messages[len(seen.messages) - seen.new_messages :])),
            info.turn_reward,
            state.done,
            seen.resets,
            info.turn_info,
            [ToolRun(run.tool, run.error, timed_out=run.timed_out) for run in info.tools_run],
        )

    async def grade(self, messages: list[Message]) -> Grade:
        await self._episode.end()
        _, info = self._read_state()
        if info.failure:
            return Grade.error(f"{self._episode.url}: {info.failure.message}")
        grade = self._read(FinalGrade, info.grade)
        return Grade(**dict(grade), detail=GRADED_THERE * (grade.status == "failed"))

    async def snapshot(self) -> bytes:
        return await self._episode.snapshot()

    async def restore(self, snapshot: bytes) -> None:
        await self._episode.restore(snapshot)

    async def close(self) -> None:
        await self._episode.close()

    def _message(self, sent: Message) -> Message:
        """The service cannot know whether the model sees. One that does not gets a note for a
        tool's image, as it would from an MCP server here."""
        if not isinstance(parts := sent.get("content"), list):
            return sent
        finder = ImageFinder()
        if sent.get("role") == "tool" and not self.sees_images:
            text = "".join(part.get("text") or finder.added(part) for part in parts)
            return with_pieces(sent, finder.shown(text, self.sees_images))
        return with_pieces(sent, (part.get("text") or finder.read(part) for part in parts))

    def _read_state(self) -> tuple[Observation, StepInfo]:
        """Raises what the environment raised there, so that it is reviewed as a local one's is."""
        state = self._episode.state
        info = self._read(StepInfo, state.info)
        if (failure := info.failure) and failure.kind != "no_score":
            kind = {"error": NoScoreError, "outage": OutageError, "fatal": RunError}[failure.kind]
            error = kind(f"{self._episode.url}: {failure.message}")
            if failure.tool:
                raise ToolUnavailableError(failure.tool) from error
            raise error
        return self._read(Observation, state.observation), info

    def _read(self, shape: type[Fields], value: object) -> Fields:
        try:
            return shape.model_validate(value)
        except ValidationError:
            raise OutageError(f"{self._episode.url} sent a state that is not valid") from None
