"""Every chat template that trl ships: an agent's episode has the same prompts in each dialect as in
rlrun's own loop, and as many segments."""

import asyncio
import json

import httpx
import pytest

from orchestrator.config.rollout import EndpointConfig
from orchestrator.environments.base import Harness
from orchestrator.records import Grade, Task
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.rollout.tape import TokenChatModel
from orchestrator.serving.recording_proxy import RecordingProxy
from tests.conformance.checkpoints import Checkpoint, fixed_date
from tests.conformance.families import template_names
from tests.conformance.lessons import ANSWER, THINK_CALL_ANSWER, count
from tests.conformance.replay import LIMITS, Pupil, run_episode, taught, tools_of
from tests.rollout.test_agents import Made

QUESTION = THINK_CALL_ANSWER[:1]


async def responding(client, function):
    async def output(items):
        body = {"input": items, "tools": [{"type": "function", **function}]}
        return (await client.post("/v1/responses", json=body)).json()["output"]

    *_, call = first = await output(QUESTION)
    result = {"call_id": call["call_id"], "output": count(**json.loads(call["arguments"]))}
    last = await output([*QUESTION, *first, {"type": "function_call_output", **result}])
    return last[-1]["content"][0]["text"]


async def messaging(client, function):
    async def blocks(messages):
        tools = [function | {"input_schema": function["parameters"]}]
        body = {"messages": messages, "tools": tools, "thinking": {"type": "adaptive"}}
        return (await client.post("/v1/messages", json=body)).json()["content"]

    *_, call = first = await blocks(QUESTION)
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": count(**call["input"])}
    turns = {"role": "assistant", "content": first}, {"role": "user", "content": [result]}
    return (await blocks([*QUESTION, *turns]))[-1]["text"]


class Agent(Harness):
    def __init__(self, talk):
        self.talk = talk

    async def run(self, chat):
        (tool,) = tools_of(THINK_CALL_ANSWER)
        async with httpx.AsyncClient(base_url=chat.url, verify=False) as client:
            return Grade(float((await self.talk(client, tool["function"])).endswith(ANSWER)))


async def episode(model, talk):
    proxy = RecordingProxy(EndpointConfig(), "tiny")
    request = GroupRequest(Made(lambda _: Agent(talk)), Task("task", {}), seed=0)
    try:
        (group,) = await RolloutRunner(model, 1, recorder=proxy.record).run([request], 1, LIMITS)
    finally:
        await proxy.close()
    return group.rollouts[0]


@pytest.mark.soak
@pytest.mark.parametrize("name", [n for n in template_names() if not n.endswith("_training")])
def test_an_agent_gets_the_tokens_of_rlruns_own_loop(name):
    with fixed_date():
        checkpoint = Checkpoint.named(name)
        renderer = checkpoint.thinking_renderer
        exchanges = taught(renderer, THINK_CALL_ANSWER)
        own = run_episode(renderer, Pupil(checkpoint, exchanges), THINK_CALL_ANSWER)
        for talk in (responding, messaging):
            model = TokenChatModel(Pupil(checkpoint, exchanges), renderer)
            rollout = asyncio.run(episode(model, talk))
            assert rollout.grade.reward == 1, rollout.grade.detail
            assert rollout.segments == own.segments
