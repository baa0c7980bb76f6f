"""Runs an episode in the usual loop, with a client in the model's place."""

import asyncio
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.environments.base import InitialObservation, Session, StepResult
from orchestrator.errors import describe_error
from orchestrator.images.files import data_url
from orchestrator.images.messages import images_in, text_without_images
from orchestrator.images.nested import with_data_urls
from orchestrator.inference.engine import ContextLimitError
from orchestrator.integrations.games.base import Game
from orchestrator.integrations.synth.protocol import (
    Failure,
    FinalGrade,
    Observation,
    StepInfo,
    ToolOutcome,
    WholeReply,
)
from orchestrator.integrations.synth.server import games
from orchestrator.integrations.synth.server.environment import EpisodeStart
from orchestrator.records import Grade, Message, Rollout, TrainerState, Turn, rounded_sum
from orchestrator.redaction import redact_data
from orchestrator.rollout.chat_model import (
    CHARACTERS_PER_TOKEN,
    ChatRequest,
    OnText,
    Reply,
    TextChatModel,
)
from orchestrator.rollout.episode import Episode, EpisodeRequest, SessionError, run_session
from orchestrator.rollout.grading import EndedGroup, add_grades, add_group_grades
from orchestrator.rollout.lockstep import LockstepBarrier
from orchestrator.runtime.concurrency import clean_up
from orchestrator.serving.http_server import ApiError, Json

log = logging.getLogger(__name__)

SEE_THE_LOG = "the server's log has the cause"
FAILURE_STATUSES = {"error": 500, "fatal": 500, "outage": 503, "no_score": 503}


@dataclass(frozen=True)
class SavedState:
    """A session's own snapshot, with what the session had said until then."""

    state: bytes
    opening: InitialObservation
    outcomes: Sequence[StepResult]


@dataclass(frozen=True)
class EpisodeSnapshot:
    """It never leaves the server, so no client can read or forge a state."""

    start: EpisodeStart
    replies: Sequence[WholeReply | None]
    messages: Sequence[Message]
    rewards: Sequence[float]
    saved: SavedState | None

    @property
    def size(self) -> int:
        said = [each.arguments for each in self.replies if each]
        text = json.dumps([said, with_data_urls(list(self.messages))])
        return len(text) + len(self.saved.state if self.saved else b"")


class ClientModel(TextChatModel):
    """A chat model whose replies the client sends. Only the client can cut observations to a
    number of tokens."""

    name, thinks = "the client", False

    def __init__(self) -> None:
        self.is_asked = asyncio.Event()
        self._replies: asyncio.Queue[WholeReply | None] = asyncio.Queue()

    def send(self, reply: WholeReply | None) -> None:
        self.is_asked.clear()
        self._replies.put_nowait(reply)

    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        self.is_asked.set()
        if (given := await self._replies.get()) is None:
            raise ContextLimitError("the client has no further reply")
        text = given.content if given.text is None else given.text
        estimate = -(-len(text) // CHARACTERS_PER_TOKEN)
        turn = Turn(
            text,
            estimate if given.token_count is None else given.token_count,
            given.finish_reason,
            weights_version=0,
            tool_calls=list(given.tool_calls),
            special_tokens=given.special_tokens,
            token_texts=given.token_texts,
        )
        return Reply(turn, given.content, 0, reasoning_content=given.reasoning_content)


class RecordedSession(Session):
    """Keeps what a session says. Given a saved state, it repeats what was said before that."""

    opening: InitialObservation

    def __init__(self, session: Session, saved: SavedState | None) -> None:
        self.own, self._saved = session, saved
        self.outcomes: list[StepResult] = []

    async def prepare(self) -> InitialObservation:
        self.own.tool_timeout_s, self.own.sees_images = self.tool_timeout_s, self.sees_images
        self.opening = await self.own.prepare()
        self.reads_tokens, self.grades_actions = self.own.reads_tokens, self.own.grades_actions
        if self._saved:
            await self.own.restore(self._saved.state)
            self.opening = self._saved.opening
        return self.opening

    async def advance(self, turn: Turn) -> StepResult:
        said = self._saved.outcomes[len(self.outcomes) :] if self._saved else ()
        self.outcomes.append(said[0] if said else await self.own.advance(turn))
        return self.outcomes[-1]

    async def grade(self, messages: list[Message]) -> Grade:
        return await self.own.grade(messages)


class ServedEpisode:
    """Its methods must not overlap, apart from `close`."""

    def __init__(self, start: EpisodeStart, saved: SavedState | None = None) -> None:
        self.start, self._task, self._client = start, start.task, ClientModel()
        environment = start.served.environment
        session = environment.open(self._task, start.group_seed, start.episode_seed)
        assert isinstance(session, Session)
        self._session = RecordedSession(session, saved)
        request = EpisodeRequest(environment, self._task, start.group_seed, sample=0)
        self._episode = Episode(
            request, {None: self._client}, start.served.limits, LockstepBarrier(1), position=0
        )
        self._episode.seed = start.episode_seed
        self._seat = self._episode.seats[None]
        self._replies: list[WholeReply | None] = []
        self._rollout: Rollout | None = None
        self.failure: Failure | None = None
        self._running: asyncio.Task[None] | None = None

    @property
    def is_over(self) -> bool:
        return bool(self._running and self._running.done())

    @property
    def is_truncated(self) -> bool:
        is_done = any(each.done for each in self._session.outcomes)
        return self.is_over and not (is_done or self.failure)

    @property
    def tools(self) -> list[dict[str, Any]]:
        return self._seat.tools

    @property
    def total_reward(self) -> float:
        final = self._rollout.grade.reward if self._rollout else None
        return self._seat.earned if final is None else final

    async def open(self) -> None:
        self._running = asyncio.create_task(self._run())
        await self._wait()
        self.raise_failure()

    async def play(self, replies: Sequence[WholeReply | None]) -> None:
        """Takes a turn for each reply, until the episode is over. None ends it."""
        for reply in replies:
            if not self.is_over:
                self._replies.append(reply)
                self._client.send(reply and reply.numbered(len(self._replies)))
                await self._wait()

    def raise_failure(self) -> None:
        if self.failure:
            raise ApiError(FAILURE_STATUSES[self.failure.kind], self.failure.message)

    def state(self) -> Json:
        return {
            "observation": self._observation(),
            "info": self._info().model_dump(exclude_defaults=True),
            "step_idx": len(self._seat.turns),
        }

    async def snapshot(self) -> EpisodeSnapshot:
        self.raise_failure()
        session, seat, saved = self._session, self._seat, None
        if not self.is_over:
            try:
                state = await self._episode.wait_for("snapshot", session.own.snapshot())
            except SessionError as error:
                raise ApiError(500, self._reported(error).message) from None
            if state is not None:
                saved = SavedState(state, session.opening, tuple(session.outcomes))
        rewards = [turn.reward for turn in seat.turns]
        return EpisodeSnapshot(self.start, [*self._replies], [*seat.messages], rewards, saved)

    async def catch_up(self, snapshot: EpisodeSnapshot) -> None:
        """Takes the snapshot's turns. Raises `ApiError` unless they lead to the same state."""
        await self.play(snapshot.replies)
        self.raise_failure()
        rewards = [turn.reward for turn in self._seat.turns]
        if (self._seat.messages, rewards) != (snapshot.messages, snapshot.rewards):
            message = (
                "the environment does not repeat an episode from its seed; make it do so, or give "
                "it the methods `snapshot` and `restore`"
            )
            raise ApiError(409, message)

    async def close(self) -> None:
        if self._running and self._running.cancel():
            await asyncio.wait([self._running])

    async def _wait(self) -> None:
        """Waits until the episode needs a reply, or is over."""
        assert self._running
        asked = asyncio.ensure_future(self._client.is_asked.wait())
        try:
            await asyncio.wait([asked, self._running], return_when=asyncio.FIRST_COMPLETED)
        finally:
            asked.cancel()
        if self._running.cancelled():
            raise ApiError(404, "the environment has been terminated")

    async def _run(self) -> None:
        episode, environment = self._episode, self.start.served.environment
        try:
            try:
                result = await episode.record(run_session(episode, self._session))
            finally:
                await clean_up(self._session.own.close(), "a session")
            await add_grades(episode, result, self._session.own.gives_reward)
            group = EndedGroup(self._task, self.start.group_seed, TrainerState(), result.rollouts)
            await add_group_grades(environment, [group])
        except Exception as error:
            log.error("`%s` cannot continue: %s", environment.name, describe_error(error))
            message = f"the environment cannot continue; {SEE_THE_LOG}"
            self.failure = Failure(kind="fatal", message=message)
            return
        (self._rollout,) = result.rollouts
        if result.error:
            self.failure = self._reported(result.error)
        elif not self._seat.turns:
            self.failure = Failure(kind="no_score", message="the episode has no turn to grade")
        elif self._rollout.grade.reward is None:
            log.warning("%s got no reward: %s", self._task.origin, self._rollout.grade.detail)
            self.failure = Failure(kind="no_score", message=f"there is no reward; {SEE_THE_LOG}")

    def _reported(self, error: SessionError) -> Failure:
        log.warning("%s", f"{self._task.origin}: {error}\n{error.traceback}".rstrip())
        return Failure(
            kind="outage" if error.is_outage else "error",
            message=f"the environment failed in `{error.operation}`; {SEE_THE_LOG}",
            tool=error.tool,
        )

    def _observation(self) -> Json:
        seat, outcomes = self._seat, self._session.outcomes
        if len(outcomes) < len(seat.turns):  # the last turn has failed
            new, resets = 0, False
        elif outcomes:
            new, resets = (
                min(len(outcomes[-1].observations), len(seat.context)),
                outcomes[-1].resets,
            )
        else:
            new, resets = len(seat.context), False
        latest = seat.context[len(seat.context) - new :]
        seen = Observation(
            text="\n\n".join(map(text_without_images, latest)),
            messages=with_data_urls(seat.context),
            new_messages=new,
            resets=resets,
            tools=seat.tools,
            continue_final_message=self._session.opening.continue_final_message and not seat.turns,
        )
        before, images = sum(turn.reward for turn in seat.turns[:-1]), images_in(latest)
        return {
            **seen.model_dump(),
            **({"observation_image_data_url": data_url(images[-1])} if images else {}),
            **games.observation_fields(self.start.served.config, self._task, seat.turns),
            "reward_last": rounded_sum([self.total_reward, -before]),
            "total_reward": self.total_reward,
            "terminated": self.is_over,
        }

    def _info(self) -> StepInfo:
        """A turn's own `info` is kept back but for a few keys, since it may hold hidden state."""
        session, turns = self._session, self._seat.turns
        info = StepInfo(
            reads_tokens=session.reads_tokens,
            grades_actions=session.grades_actions,
            grade=self._final_grade(),
            failure=self.failure,
        )
        if turns and not (self.failure and self.failure.kind != "no_score"):
            last, shown = session.outcomes[-1], "move" if isinstance(session.own, Game) else None
            info.turn_reward = last.reward
            info.turn_info = {
                k: v for k, v in turns[-1].info.items() if k in ("tool_errors", shown)
            }
            info.tools_run = [
                ToolOutcome(tool=run.tool, error=redact_data(run.error), timed_out=run.timed_out)
                for run in last.tools_run
            ]
        return info

    def _final_grade(self) -> FinalGrade | None:
        if self.failure or not self._rollout:
            return None
        grade, earned = self._rollout.grade, self._seat.earned
        has_failed = grade.status == "failed"
        return FinalGrade(
            reward=self.total_reward - (min(earned, 0.0) if has_failed else earned),
            status="failed" if has_failed else "ok",
            components={k: v for k, v in grade.components.items() if k != "turns" or not earned},
            failed_components=grade.failed_components,
            is_skipped=grade.is_skipped,
        )
