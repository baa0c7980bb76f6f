import asyncio
import json
import logging
import signal
import socket
import sys
from contextlib import asynccontextmanager
from dataclasses import asdict
from urllib.parse import urlsplit

import httpx
import pytest

from orchestrator.config.rollout import EndpointConfig
from orchestrator.environments.base import Environment, Harness
from orchestrator.inference.builtin.engine import BuiltinEngine
from orchestrator.inference.engine import SamplingParams
from orchestrator.records import Grade, Task, Turn
from orchestrator.rollout.chat_model import Reply
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.episode import EpisodeLimits, SessionError
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.rollout.tape import TokenChatModel
from orchestrator.serving.recording_proxy import RecordingProxy
from tests import tiny
from tests.model_server import HELLO

ROUTE, BODY = "/v1/chat/completions", {"messages": HELLO}


@asynccontextmanager
async def endpoint_and_client(**settings):
    endpoint = RecordingProxy(EndpointConfig(**settings), "tiny")
    try:
        async with asyncio.timeout(60), httpx.AsyncClient(timeout=None, verify=False) as client:
            yield endpoint, client
    finally:
        await endpoint.close()


def saying(text):
    async def answer(request, on_text):
        return Reply(Turn(text, 1, "stop", 0), text, 1)

    return answer


class Stuck:
    def __init__(self):
        self.begun, self.ended = asyncio.Event(), asyncio.Event()

    async def __call__(self, request, on_text):
        self.begun.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            self.ended.set()


def test_each_rollout_has_its_own_url_until_it_ends(caplog):
    async def main():
        handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
        async with endpoint_and_client() as (endpoint, client):
            async with endpoint.record(saying("a")) as a, endpoint.record(saying("b")) as b:
                for url, text in ((a + ROUTE, "a"), (f"{b}/chat/completions", "b")):
                    reply = (await client.post(url, json=BODY)).json()
                    assert reply["choices"][0]["message"]["content"] == text
                assert (await client.get(f"{a}/v1/models")).json()["data"][0]["id"] == "tiny"
                assert (await client.post(a[:-1] + ROUTE, json=BODY)).status_code == 404
                assert handlers == [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)]
            assert (await client.post(a + ROUTE, json=BODY)).status_code == 404
            await endpoint.close()
            with pytest.raises(httpx.TransportError):
                await client.post(a + ROUTE, json=BODY)

    with caplog.at_level(logging.INFO):
        asyncio.run(main())
    assert [record for record in caplog.records if record.name != "httpx"] == []


def test_the_model_is_told_of_the_format_that_a_harness_asks_for():
    async def repeat(request, on_text):
        return await saying(request.messages[0]["content"])(request, on_text)

    async def main(response_format):
        async with endpoint_and_client() as (endpoint, client), endpoint.record(repeat) as url:
            reply = await client.post(url + ROUTE, json=BODY | {"response_format": response_format})
            return reply.json()["choices"][0]["message"]["content"]

    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"required": ["n"]}}}
    assert asyncio.run(main(schema)).endswith('JSON Schema: {"required": ["n"]}')
    assert asyncio.run(main({"type": "json_object"})).endswith("a JSON object.")
    assert asyncio.run(main({"type": "text"})) == "hi"


def test_the_configured_url_is_handed_out():
    async def main():
        async with (
            endpoint_and_client(url="https://trainer.test/rl/") as (endpoint, _),
            endpoint.record(saying("a")) as url,
        ):
            return url

    assert asyncio.run(main()).startswith("https://trainer.test/rl/r/")


def test_the_end_of_a_rollout_cancels_a_request_and_leaves_no_reward():
    async def main():
        async with endpoint_and_client() as (endpoint, client):
            with pytest.raises(SessionError, match="hung up"):  # noqa: PT012
                async with endpoint.record(stuck := Stuck()) as url:
                    request = asyncio.create_task(client.post(url + ROUTE, json=BODY))
                    await stuck.begun.wait()
            assert stuck.ended.is_set()
            assert (await request).status_code == 404

    asyncio.run(main())


def test_a_hang_up_cancels_a_request_and_costs_the_reward_unless_it_is_repeated():
    async def main(asks_again):
        stuck = Stuck()
        answers = [saying("a"), stuck]
        async with (
            endpoint_and_client() as (endpoint, client),
            endpoint.record(lambda *asked: answers.pop()(*asked)) as url,
        ):
            request = asyncio.create_task(client.post(url + ROUTE, json=BODY))
            await stuck.begun.wait()
            request.cancel()
            await stuck.ended.wait()
            if asks_again:
                await client.post(url + ROUTE, json=BODY)

    asyncio.run(main(asks_again=True))
    with pytest.raises(SessionError, match="hung up"):
        asyncio.run(main(asks_again=False))


def test_thousands_of_requests_wait_at_once():
    content = json.dumps(BODY)

    async def episode(endpoint, barrier, number):
        async def answer(request, on_text):
            await barrier.wait()
            return await saying(f"<{number}>")(request, on_text)

        async with endpoint.record(answer) as url:
            parts = urlsplit(url)
            reader, writer = await asyncio.open_connection(parts.hostname, parts.port)
            head = f"POST {parts.path}{ROUTE} HTTP/1.1\r\nHost: x\r\nConnection: close"
            writer.write(f"{head}\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode())
            assert f"<{number}>".encode() in await reader.read()
            writer.close()

    async def main():
        async with endpoint_and_client() as (endpoint, _):
            barrier = asyncio.Barrier(2000)
            await asyncio.gather(*(episode(endpoint, barrier, n) for n in range(barrier.parties)))

    asyncio.run(main())


class Chatting(Environment, Harness):
    """Two turns, and a reward whatever becomes of the second."""

    name = "chatting"

    def __init__(self, client, fields):
        self.client, self.fields = client, fields

    def open(self, task, group_seed, seed):
        return self

    async def run(self, chat):
        reply = (await self.client.post(chat.url + ROUTE, json=BODY)).json()
        messages = [*HELLO, reply["choices"][0]["message"], {"role": "user", "content": "more"}]
        await self.client.post(chat.url + ROUTE, json={"messages": messages} | self.fields)
        return Grade(1.0)


def play(**fields):
    async def main():
        async with endpoint_and_client() as (endpoint, client):
            engine = BuiltinEngine(tiny.model(), tiny.detokenize)
            policy = TokenChatModel(engine, Renderer(tiny.tokenizer(), {}))
            draws = [GroupRequest(Chatting(client, fields), Task("t", {}), seed=0)]
            rules = EpisodeLimits(SamplingParams(6, 0.8), 3, 200, 60)
            return await RolloutRunner(policy, 8, recorder=endpoint.record).run(draws, 3, rules)

    return asyncio.run(main())[0].rollouts


def test_a_harness_is_recorded_under_the_sampling_of_the_run(tiny_model, caplog):
    rollouts = play(temperature=0, presence_penalty=1, thinking_mode="think", stream=True)
    assert [(len(each.turns), each.grade.reward) for each in rollouts] == [(2, 1.0)] * 3
    tiny.assert_logprobs_reproduce(tiny_model, list(map(asdict, rollouts)), 0.8)
    assert caplog.text.count("presence_penalty") == 1


@pytest.mark.parametrize(("field", "value"), [("n", 2), ("tool_choice", "required")])
def test_a_refused_request_leaves_no_reward(field, value):
    for rollout in play(**{field: value}):
        assert rollout.grade.reward is None
        assert f"was refused: {field}:" in rollout.grade.detail


def test_a_taken_port_is_refused_at_preflight(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run = project.run(f"rollout.endpoint.port={taken.getsockname()[1]}", expect=2)
    assert "already in use; choose another rollout.endpoint.port" in run.result.stderr


def test_a_request_that_is_too_large_counts_as_reaching_the_token_limit():
    rollouts = play(padding="x" * 9 * 2**20)
    assert {(r.stop_reason, r.grade.status) for r in rollouts} == {("length", "failed")}


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a second loopback address")
def test_harnesses_are_served_at_the_host_named():
    async def url():
        endpoint = RecordingProxy(EndpointConfig(host="127.0.0.2"), "m")
        try:
            async with endpoint.record(None) as given:
                return given
        finally:
            await endpoint.close()

    assert asyncio.run(url()).startswith("http://127.0.0.2:")
