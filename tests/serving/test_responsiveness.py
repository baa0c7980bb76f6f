"""The built-in engine computes on its caller's event loop. Here a forward pass does not end until
a client has been answered, so a server on that loop would never answer."""

import asyncio
import threading
from contextlib import asynccontextmanager

import httpx
import pytest

from orchestrator.config.rollout import EndpointConfig
from orchestrator.inference.builtin.served import ServedEngine
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.tape import TokenChatModel
from orchestrator.serving import jobs
from orchestrator.serving.address import listen, url_of
from orchestrator.serving.model_server import ChatService, run_model_server
from orchestrator.serving.recording_proxy import RecordingProxy
from orchestrator.serving.token_api import ServedModel, TokenApi
from tests import tiny
from tests.model_server import HELLO
from tests.serving.dialects import CHAT_COMPLETIONS, MESSAGES, RESPONSES

CHAT, GIVE_UP_S = Renderer(tiny.tokenizer(), {}), 30
STREAMS = [
    (CHAT_COMPLETIONS.post(HELLO, stream=True, max_tokens=2), ": ping", "[DONE]"),
    (RESPONSES.post(HELLO, stream=True, max_output_tokens=2), "event: response.in_progress", '"total_tokens"'),
    (MESSAGES.post(HELLO, stream=True, max_tokens=2), "event: ping", "message_stop"),
]  # fmt: skip


@asynccontextmanager
async def served(model):
    listener = listen("127.0.0.1", 0, "", "")
    tokens = TokenApi(ServedModel("tiny", model.engine, CHAT, len(tiny.VOCABULARY), 64), False)
    async with run_model_server(ChatService(model, 64), listener, "", tokens):
        yield url_of(listener)


@asynccontextmanager
async def recorded(model):
    def reply(request, _):
        return model.start_conversation(64).reply(request)

    proxy = RecordingProxy(EndpointConfig(), "tiny")
    try:
        async with proxy.record(reply, model.count_tokens) as url:
            yield url
    finally:
        await proxy.close()


@pytest.mark.parametrize("endpoint", [served, recorded])
def test_clients_are_answered_and_streams_kept_alive_during_a_forward_pass(endpoint, monkeypatch):
    monkeypatch.setattr(jobs, "PING_S", 0.01)
    weights, in_pass, may_end = tiny.model(), threading.Event(), threading.Event()

    @weights.get_input_embeddings().register_forward_hook
    def hold(*_):
        in_pass.set()
        may_end.wait()

    def clients(url):
        with httpx.Client(base_url=url, timeout=GIVE_UP_S, verify=False) as client:
            streams = []
            try:
                for request, ping, _ in STREAMS:  # each takes a new connection
                    response = client.send(client.build_request("POST", **request), stream=True)
                    streams.append(lines := response.iter_lines())
                    assert in_pass.wait(GIVE_UP_S)
                    assert all(ping in lines for _ in range(3))
                assert client.get("/health").json() == {"status": "ok"}
                assert client.get("/v1/models").json()["data"][0]["id"] == "tiny"
                assert client.post("/v1/messages/count_tokens", json={"messages": HELLO}).is_success
            finally:
                may_end.set()
            for lines, (_, _, ending) in zip(streams, STREAMS, strict=True):
                assert ending in "".join(lines)

    async def main():
        model = TokenChatModel(ServedEngine(weights, tiny.detokenize, 8), CHAT, "tiny")
        async with endpoint(model) as url:
            await asyncio.to_thread(clients, url)

    asyncio.run(main())
