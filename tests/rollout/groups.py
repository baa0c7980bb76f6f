"""Groups of episodes in an environment of any kind, with scripted replies in place of a model."""

import asyncio
from contextlib import AsyncExitStack

from pydantic import TypeAdapter

from orchestrator.config.environment import Environments
from orchestrator.config.rollout import EndpointConfig
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.environments.grading import build_environment, start_with_graders
from orchestrator.inference.engine import SamplingParams
from orchestrator.records import Turn
from orchestrator.rollout.chat_model import Reply
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.sandbox.pool import SandboxPool


class Scripted:
    """Gives the next of its replies to each seed that it has not met. With one episode at a time,
    that is the order of the samples."""

    name, thinks, sees_images, segments = "scripted", False, False, ()

    def __init__(self, replies):
        self._replies, self._said = iter(replies), {}

    def start_conversation(self, *_, **__):
        return self

    def count_tokens(self, request):
        return 1

    def prepare_observation(self, message, max_tokens):
        return message

    async def reply(self, request, on_text=None):
        if (seed := request.sampling.seed) not in self._said:
            self._said[seed] = next(self._replies)
        if on_text:
            on_text(self._said[seed])
        return Reply(Turn(self._said[seed], 1, "stop", 0), self._said[seed], prompt_tokens=1)


def play_groups(settings, replies, evaluations=(False,), turns=1, seed=0, seats=1):
    """The rollouts of a group on the first task, for each of the `evaluations`."""

    async def playing():
        from orchestrator.serving.recording_proxy import RecordingProxy

        async with AsyncExitStack() as stack:
            (config,) = TypeAdapter(Environments).validate_python(settings)
            environment = build_environment(config, sandboxes := SandboxPool(SandboxConfig()))
            proxy = RecordingProxy(EndpointConfig(), "scripted")
            for each in filter(None, (sandboxes, proxy, environment, environment.graders)):
                stack.push_async_callback(each.close)
            await start_with_graders(environment)
            runner = RolloutRunner(Scripted(replies), 1, in_lockstep=False, recorder=proxy.record)
            limits = EpisodeLimits(SamplingParams(99), turns, 9999, timeout_s=120)
            task, size = environment.train_tasks[0], len(replies) // turns // seats
            requests = (GroupRequest(environment, task, seed, is_evaluation=e) for e in evaluations)
            return [(await runner.run([each], size, limits))[0].rollouts for each in requests]

    return asyncio.run(playing())


def rewards(rollouts):
    return [each.grade.reward for each in rollouts]
