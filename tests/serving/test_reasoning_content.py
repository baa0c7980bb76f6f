"""A model with thinking marks of its own, behind the chat API and in a run's files."""

import asyncio
import json
from functools import partial

import httpx
import pytest

from orchestrator.config.rollout import EndpointConfig
from orchestrator.environments.base import Harness, InitialObservation, StepResult
from orchestrator.inference.engine import SamplingParams
from orchestrator.records import Grade, Task
from orchestrator.reporting.rollouts import conversations
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.demonstrations import encode_demonstration
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.rollout.tape import TokenChatModel
from orchestrator.serving.recording_proxy import RecordingProxy
from orchestrator.store.files import fields_of
from tests.model_server import CALL, DOUBLE, HELLO, Reciting, byte_tokenizer
from tests.rollout.test_agents import Answering, Made, Saying
from tests.serving.test_chat_api import ROUTE, body, deltas, send

TEMPLATE = """<s>{% for m in messages %}<{{ m.role }}>
{%- if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}
{{- m.content }}</s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"""
CHAT = Renderer(byte_tokenizer(TEMPLATE), {})


@pytest.mark.parametrize(
    ("text", "thinking", "content"),
    [
        ("[THINK]a < b [x][/THINK]Grüß 41", "a < b [x]", "Grüß 41"),
        ("[THINK]It is 41", "It is 41", ""),
        (f"[THINK]Look.[/THINK]{CALL}", "Look.", None),
        ("41", None, "41"),
    ],
)
def test_thinking_comes_apart_from_the_answer_whole_and_streamed(text, thinking, content):
    requests = body(tools=[DOUBLE]), body(tools=[DOUBLE], stream=True)
    whole, streamed = send(Reciting(CHAT, text), *requests, chat=CHAT)
    message = whole.json()["choices"][0]["message"]
    assert (message.get("reasoning_content"), message["content"]) == (thinking, content)
    for key, expected in (("reasoning_content", thinking), ("content", content)):
        pieces = [delta[key] for delta in deltas(streamed) if delta.get(key)]
        assert "".join(pieces) == (expected or "")
        assert (len(pieces) > 1) == bool(expected)


class Chatting(Harness):
    """Asks twice, and pays for anything. It sends back only the `keys` of the first reply."""

    def __init__(self, keys):
        self.keys = keys

    async def run(self, chat):
        messages = list(HELLO)
        async with httpx.AsyncClient(verify=False) as client:
            for _ in range(2):
                response = await client.post(chat.url + ROUTE, json={"messages": messages})
                message = response.json()["choices"][0]["message"]
                messages += [{key: message[key] for key in self.keys}, *HELLO]
        return Grade(1.0)


def play(episode, *replies, chat=CHAT, turns=2):
    return play_on(Saying(chat, replies), episode, chat, turns)


def play_on(engine, episode, chat, turns):
    async def main():
        proxy = RecordingProxy(EndpointConfig(), "tiny")
        model = TokenChatModel(engine, chat)
        runner = RolloutRunner(
            model, 64, recorder=partial(proxy.record, count_tokens=model.count_tokens)
        )
        draws = [GroupRequest(Made(lambda _: episode), Task("t", {}), 0)]
        try:
            return await runner.run(draws, 1, EpisodeLimits(SamplingParams(300), turns, 999, 60))
        finally:
            await proxy.close()

    return asyncio.run(main())[0].rollouts[0]


@pytest.mark.parametrize("keys", [("role", "content"), ("role", "content", "reasoning_content")])
def test_a_harness_stays_on_one_tape_and_its_rollout_feeds_sft(keys):
    rollout = play(Chatting(keys), "[THINK]One.[/THINK]a", "[THINK]Two.[/THINK]b")
    (segment,) = rollout.segments
    saved = json.loads(json.dumps(rollout, default=fields_of))
    assert rollout.grade.reward == 1
    assert "THINK" not in json.dumps(saved)
    (messages,) = conversations(saved)
    assert [each["content"] for each in messages[1::2]] == [
        "<think>One.</think>a",
        "<think>Two.</think>b",
    ]
    (learned,) = encode_demonstration(CHAT, Task("t", {"messages": messages})).segments
    assert (learned.token_ids, learned.loss_mask) == (segment.token_ids, segment.loss_mask)


def test_a_harness_cannot_pay_for_unfinished_thinking():
    rollout = play(Chatting(("role", "content")), "[THINK]One.[/THINK]a", "[THINK]41")
    assert (rollout.grade.reward, "never ends" in rollout.grade.detail) == (0, True)


def test_the_start_of_a_reply_is_part_of_it_and_is_not_trained_on():
    class Started(Answering):
        async def prepare(self):
            start = {"role": "assistant", "content": "It is", "reasoning_content": "Hm."}
            return InitialObservation.continuing([*HELLO, start], [])

    rollout = play(Started(lambda turn: StepResult(reward=turn.answer == "It is 41")), " 41")
    assert rollout.messages[1:] == [{"role": "assistant", "content": "<think>Hm.</think>It is 41"}]
    assert rollout.grade.reward == 1
    assert CHAT.decode(rollout.segments[0].response_token_ids) == " 41</s>"
