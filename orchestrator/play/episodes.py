"""Opens an environment without a run, and plays one group of episodes in it."""

import logging
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.config.evaluation import Measurement
from orchestrator.config.rollout import RolloutConfig
from orchestrator.config.run import PLACEHOLDER_MODEL, Config
from orchestrator.config.settings import Settings
from orchestrator.environments.grading import open_environment
from orchestrator.environments.history import SplitHistory
from orchestrator.errors import InputError, require_extra
from orchestrator.graders.local_models import LocalModels, device_without_policy
from orchestrator.inference.engine import SamplingParams
from orchestrator.play.choice import (
    Choice,
    check_seat,
    choose_environment,
    choose_stage,
    choose_task,
)
from orchestrator.play.player import Player
from orchestrator.play.replies import Replies
from orchestrator.play.transcript import Transcript
from orchestrator.records import Rollout, TrainerState
from orchestrator.rollout.episode import EpisodeLimits, EpisodeRequest, EpisodeResult
from orchestrator.rollout.failure_review import NoReview
from orchestrator.rollout.harness import ChatHandler
from orchestrator.rollout.openai_model import remote_chat_model
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.runtime.concurrency import task_group
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.seeding import derive_seed, seed_global_generators
from orchestrator.stages.fixed_seats import FixedPlayers
from orchestrator.store.inputs import input_files

if TYPE_CHECKING:
    from orchestrator.serving.recording_proxy import RecordingProxy

log = logging.getLogger(__name__)


class NoMoreRepliesError(Exception):
    """The replies ended where the episode could not be graded."""


@dataclass(frozen=True, slots=True)
class _PlayedGroup(GroupRequest):
    seat: str | None = None
    """The player's only seat. Without it, the player has all those of the model."""

    def episodes(self, samples: int) -> list[EpisodeRequest]:
        return [
            EpisodeRequest(self.environment, self.task, self.seed, number, self.seat)
            for number in range(samples)
        ]


async def play_group(
    config: Config, path: Path, choice: Choice, replies: Replies, transcript: Transcript
) -> list[Rollout]:
    """Plays the episodes one after another. `path` is the config's file."""
    stage = choose_stage(config, choice.stage)
    settings = stage.settings
    table, measurement = choose_environment(settings, choice.environment)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(LocalModels(device_without_policy(config.compute)).shared())
        history = SplitHistory.of(path, config.model.base)
        sandboxes = SandboxPool(settings.sandbox, input_files(config))
        environment = await open_environment(table, sandboxes, history, stack)
        task, split = choose_task(environment, choice)
        if choice.seat is not None:
            check_seat(environment, choice.seat)
        environment.check_task(task)
        if environment.graders:
            environment.graders.check_task(task)

        is_evaluation = choice.split == "eval" or not environment.train_tasks
        names = environment.name, task.id
        if choice.seed is not None:
            seed = choice.seed
        elif split == "eval":  # as in the run's evaluations, and otherwise as in its first step
            seed = derive_seed(measurement.seed(settings.seed), "eval", *names)
        else:
            seed = derive_seed(settings.seed, stage.name, 1, *names, 1)
        steps = settings.training.steps
        state = TrainerState.for_evaluation(steps) if is_evaluation else TrainerState(0, steps)
        group = _PlayedGroup(environment, task, seed, state, is_evaluation, choice.seat)
        heading = f"{environment.name}, task {task.id} ({split})"
        if task.id not in task.origin:
            heading += f", {task.origin}"
        limits = _limits(settings.rollout, measurement if is_evaluation else settings.rollout)
        seed_global_generators(seed)
        return await _Play(
            settings, replies, transcript, stack, group, heading, choice.episodes
        ).run(limits)


def _limits(rollout: RolloutConfig, sampling: RolloutConfig | Measurement) -> EpisodeLimits:
    """Without a tokenizer, a conversation's length has no limit."""
    stop, most = tuple(sampling.stop or ()), sampling.max_new_tokens or rollout.max_new_tokens
    return EpisodeLimits(
        SamplingParams(most, sampling.temperature, sampling.top_p, stop=stop, kept_stop=stop),
        rollout.max_turns,
        sys.maxsize,
        rollout.timeout_s,
        rollout.max_observation_tokens,
        tool_timeout_s=rollout.tool_timeout_s,
    )


class _Play:
    """Connects a player and its transcript to the runner."""

    def __init__(
        self,
        settings: Settings,
        replies: Replies,
        transcript: Transcript,
        stack: AsyncExitStack,
        group: GroupRequest,
        heading: str,
        episodes: int,
    ) -> None:
        self._settings, self._transcript, self._stack = settings, transcript, stack
        self._group, self._heading, self._episodes = group, heading, episodes
        self._player = Player(settings.model.base, replies, transcript)

    async def run(self, limits: EpisodeLimits) -> list[Rollout]:
        runner = RolloutRunner(
            self._player,
            concurrency=1,
            in_lockstep=False,
            recorder=self._record,
            reviewer=NoReview(),
            players=self._fixed_players(),
            on_episode=self._end_episode,
        )
        self._begin_episode(0)
        async with task_group() as tasks:
            watching = tasks.create_task(self._stop_if_stuck())
            (group,) = await runner.run([self._group], self._episodes, limits)
            watching.cancel()
        self._transcript.show_grades(group.rollouts, self._episodes > 1)
        return group.rollouts

    async def _stop_if_stuck(self) -> None:
        await self._player.is_stuck.wait()
        raise NoMoreRepliesError

    def _begin_episode(self, sample: int) -> None:
        number = f", episode {sample + 1} of {self._episodes}" if self._episodes > 1 else ""
        self._transcript.begin_episode(self._heading + number)

    def _end_episode(self, result: EpisodeResult) -> None:
        self._transcript.end_episode(result.rollouts)
        if self._player.has_run_out:
            log.warning("the replies ended before the episode did, so it is graded as it stands")
            for rollout in result.rollouts:
                if rollout.stop_reason == "length":
                    rollout.stop_reason = "max_turns"
        if (following := result.request.sample + 1) < self._episodes:
            graders = self._group.environment.graders
            if not (graders and graders.grades_groups):
                self._transcript.show_grades(result.rollouts, is_group=True)
            self._begin_episode(following)

    @asynccontextmanager
    async def _record(self, handler: ChatHandler) -> AsyncIterator[str]:
        self._transcript.has_harness = True
        async with self._proxy.record(handler) as url:
            yield url

    @cached_property
    def _proxy(self) -> "RecordingProxy":
        require_extra("eval", "starlette", "uvicorn")
        from orchestrator.serving.recording_proxy import RecordingProxy

        proxy = RecordingProxy(self._settings.rollout.endpoint, self._player.name)
        self._stack.push_async_callback(proxy.close)
        return proxy

    def _fixed_players(self) -> FixedPlayers:
        settings, seats = self._settings, self._group.episodes(1)[0].seats
        frozen = [name for name, each in seats.items() if each and each.is_starting_model]
        if frozen and settings.model.base == PLACEHOLDER_MODEL:
            raise InputError(
                f"the starting model plays the seat `{frozen[0]}`, but the config has no [model]; "
                "add one, or name another player in `opponent` or `fixed_seats`"
            )
        remote = remote_chat_model(settings) if frozen and settings.topology.is_remote else None
        if remote:
            self._stack.push_async_callback(remote.close)
        start = (lambda: remote) if remote else None
        players = FixedPlayers(settings.model, start, datetime.now(UTC))
        self._stack.push_async_callback(players.close)
        return players
