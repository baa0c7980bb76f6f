"""However a client sends a reply back, the episode stays one segment with the same tokens."""

import json
from functools import cache

import httpx
import pytest

from orchestrator.environments.base import Harness
from orchestrator.records import Grade
from tests.model_server import HELLO
from tests.serving.dialects import CHAT, CHAT_COMPLETIONS, DIALECTS, MESSAGES, RESPONSES
from tests.serving.test_reasoning_content import play

CALLS = [
    '<tool_call>{ "arguments":{"b":null,"a":1.0,"c":"é"},"name":"double" }</tool_call>',
    '<tool_call>{"name": "double", "arguments": {"a": 2}}</tool_call>',
]
REPLIES = f"[THINK] One.\n[/THINK] So: {CALLS[0]}\n{CALLS[1]} ok", "[THINK]Two.[/THINK]\n4 ", "Bye"
THANKS = {"role": "user", "content": "Thanks"}


class Talking(Harness):
    def __init__(self, talk):
        self.talk = talk

    async def run(self, chat):
        async with httpx.AsyncClient(base_url=chat.url, verify=False) as client:

            async def post(request):
                return (await client.post(**request)).raise_for_status().json()

            await self.talk(post)
        return Grade(1.0)


def episode(talk, *replies):
    rollout = play(Talking(talk), *replies, chat=CHAT, turns=3)
    assert rollout.grade.reward == 1, rollout.grade.detail
    return rollout


def respelt(arguments):
    """As JavaScript may write them."""
    return json.loads(json.dumps(arguments, sort_keys=True).replace("1.0", "1"))


def chatting():
    async def talk(post):
        messages = list(HELLO)
        for _ in REPLIES:
            reply = await post(CHAT_COMPLETIONS.post(messages, tools=[CHAT_COMPLETIONS.tool]))
            messages.append(message := reply["choices"][0]["message"])
            calls = message.get("tool_calls", ())
            results = [{"role": "tool", "tool_call_id": c["id"], "content": "2"} for c in calls]
            messages += results or [THANKS]

    return talk


def responding(way):
    def result(call):
        return {"type": "function_call_output", "call_id": call["call_id"], "output": "2"}

    async def talk(post):
        items, earlier = list(HELLO), {}
        for _ in REPLIES:
            reply = await post(RESPONSES.post(items, tools=[RESPONSES.tool], **earlier))
            output = reply["output"]
            calls = [item for item in output if item["type"] == "function_call"]
            said, results = [item for item in output if item not in calls], list(map(result, calls))
            if way == "by response":
                items, output, earlier = [], [], {"previous_response_id": reply["id"]}
            elif way == "by item":
                output = [{"type": "item_reference", "id": item["id"]} for item in output]
            elif way == "each call with its result":
                items += [*said, *(each for call in calls for each in (call, result(call)))]
                items += [THANKS] * (not calls)
                continue
            elif way == "bare":
                text = {"role": "assistant", "content": said[-1]["content"][0]["text"].strip()}
                output = [*calls, text]
                for call in calls:
                    call["arguments"] = json.dumps(respelt(json.loads(call["arguments"])))
            items += output + (results or [THANKS])

    return talk


def messaging(way):
    async def talk(post):
        messages, thinking = list(HELLO), {"type": "disabled" if way == "bare" else "adaptive"}
        fields = {"tools": [MESSAGES.tool], "thread": {"type": "create"} if way == "by thread" else None}  # fmt: skip
        for _ in REPLIES:
            reply = await post(MESSAGES.post(messages, thinking=thinking, **fields))
            calls = [block for block in reply["content"] if block["type"] == "tool_use"]
            for number, call in enumerate(calls if way == "bare" else ()):
                call |= {"id": f"toolu_{number}", "input": respelt(call["input"])}
            results = [{"type": "tool_result", "tool_use_id": c["id"], "content": "2"} for c in calls]  # fmt: skip
            messages.append({"role": "assistant", "content": reply["content"]})
            messages.append({"role": "user", "content": results} if calls else THANKS)
            if way == "by thread":
                messages = messages[-1:]
                fields = {"thread": {"type": "continue", "previous_message_id": reply["id"]}}

    return talk


@cache
def as_sampled():
    (segment,) = episode(chatting(), *REPLIES).segments
    assert all(reply in CHAT.decode(segment.token_ids) for reply in REPLIES)
    return segment


WAYS = ["as given", "bare", "by response", "by item", "each call with its result"]
TALKS = {f"responses, {way}": responding(way) for way in WAYS}
TALKS |= {f"messages, {way}": messaging(way) for way in ("as given", "bare", "by thread")}


@pytest.mark.parametrize("name", TALKS)
def test_an_episode_has_the_same_tokens_in_every_dialect(name):
    rollout = episode(TALKS[name], *REPLIES)
    assert rollout.segments == [as_sampled()]
    roles = [message["role"] for message in rollout.messages]
    assert roles == ["user", "assistant", "tool", "tool", "assistant", "user", "assistant"]


def test_a_reply_that_the_client_has_changed_is_shown_as_changed():
    async def talk(post):
        (call,) = (await post(RESPONSES.post(HELLO, tools=[RESPONSES.tool])))["output"]
        await post(RESPONSES.post([*HELLO, call | {"arguments": '{"a": 3}'}, THANKS], tools=[RESPONSES.tool]))  # fmt: skip

    _, second = episode(talk, CALLS[1], "ok").segments
    assert '{"a": 3}' in CHAT.decode(second.prompt_token_ids)


def test_a_prefill_is_not_trained_on_and_counting_takes_no_turn():
    async def talk(post):
        messages = [*HELLO, {"role": "assistant", "content": "It is"}]
        rest = (await post(MESSAGES.post(messages)))["content"]
        messages += [{"role": "assistant", "content": rest}, THANKS]
        count = await post(MESSAGES.post(messages) | {"url": "/v1/messages/count_tokens"})
        assert count["input_tokens"] == (await post(MESSAGES.post(messages)))["usage"]["input_tokens"]  # fmt: skip

    rollout = episode(talk, " 41", "Bye")
    (segment,) = rollout.segments
    assert [each["content"] for each in rollout.messages] == ["hi", "It is 41", "Thanks", "Bye"]
    assert CHAT.decode(segment.prompt_token_ids).endswith("<assistant>It is")


def test_a_second_call_is_withheld_if_the_client_takes_only_one():
    async def talk(post):
        fields = {"tools": [RESPONSES.tool], "parallel_tool_calls": False}
        (call,) = (await post(RESPONSES.post(HELLO, **fields)))["output"]
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "2"}
        await post(RESPONSES.post([*HELLO, call, result], **fields))

    assert len(episode(talk, "".join(CALLS), "4").segments) == 1


SCHEMA = {"type": "json_schema", "schema": {"required": ["n"]}}


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("chat", {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}),
        ("responses", {"text": {"format": SCHEMA}}),
        ("messages", {"output_config": {"format": SCHEMA}}),
        ("messages", {"output_format": SCHEMA}),
    ],
)
def test_a_schema_reaches_the_model(name, fields):
    rollout = episode(lambda post: post(DIALECTS[name].post(HELLO, **fields)), "no JSON")
    assert '{"required": ["n"]}' in CHAT.decode(rollout.segments[0].prompt_token_ids)
