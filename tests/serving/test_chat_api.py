import asyncio
import json
from contextlib import asynccontextmanager

import httpx
import pytest

from orchestrator.inference.builtin.engine import BuiltinEngine
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.tape import TokenChatModel
from orchestrator.serving.address import is_loopback, listen, url_of
from orchestrator.serving.http_server import MAX_BODY_BYTES
from orchestrator.serving.model_server import ChatService, run_model_server
from tests import templates, tiny
from tests.model_server import CALL, DOUBLE, HELLO, Reciting, byte_tokenizer

CHAT = Renderer(byte_tokenizer(), {})
ROUTE = "/v1/chat/completions"
JSON = {"Content-Type": "application/json"}


@asynccontextmanager
async def client_of(policy, key="", context=1000):
    listener = listen("127.0.0.1", 0, "host", "port")
    async with (
        run_model_server(ChatService(policy, context), listener, key),
        httpx.AsyncClient(base_url=url_of(listener), timeout=30, verify=False) as client,
    ):
        yield client


def send(engine, *requests, chat=CHAT, **settings):
    async def main():
        async with client_of(TokenChatModel(engine, chat, "tiny"), **settings) as client:
            given = ({"method": "POST", "url": ROUTE} | each for each in requests)
            return [await client.request(**each) for each in given]

    return asyncio.run(main())


def body(**fields):
    return {"json": {"messages": HELLO} | fields}


def events(response):
    *lines, last = response.text.removesuffix("\n\n").split("\n\n")
    assert last == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def deltas(response, index=0):
    choices = (choice for event in events(response) for choice in event["choices"])
    return [choice["delta"] for choice in choices if choice["index"] == index]


def streamed_text(response, index=0):
    return "".join(delta.get("content", "") for delta in deltas(response, index))


def test_a_request_reaches_the_engine_as_it_was_meant():
    engine = Reciting(CHAT, "hello")
    call = {"id": "c", "type": "function", "function": {"name": "double", "arguments": '{"a":1}'}}
    messages = [
        {"role": "developer", "content": "be brief"},
        {"role": "user", "content": [{"type": "text", "text": t} for t in ("one", "two")]},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    ]
    settings = {"temperature": 0.5, "top_p": 0.9, "stop": "x", "max_completion_tokens": 3}
    idle = {"presence_penalty": 0, "logprobs": False, "n": None, "thinking_mode": "think"}
    idle |= {"store": True, "reasoning_effort": "none", "verbosity": "low", "model": "gpt-4.1"}
    (response,) = send(engine, body(messages=messages, **settings, **idle))
    ((prompt, params),) = engine.asked
    assert prompt.startswith("<s><system>be brief</s><user>one\ntwo</s><assistant><tool_call>")
    assert '"arguments": {"a": 1}' in prompt
    assert (params.temperature, params.top_p, params.stop) == (0.5, 0.9, ("x",))
    reply, size = response.json(), len(CHAT.encode(prompt))
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": "hel"}
    assert (reply["model"], reply["choices"][0]["finish_reason"]) == ("tiny", "length")
    assert list(reply["usage"].values()) == [size, 3, size + 3]


@pytest.mark.parametrize(
    ("text", "fields", "content", "calls"),
    [
        ("Grüß 🦦 dich ", {}, "Grüß 🦦 dich ", 0),
        ("one ENE two END three", {"stop": ["END"]}, "one ENE two ", 0),
        ("é🦦", {"max_tokens": 4}, "é\N{REPLACEMENT CHARACTER}", 0),
        (CALL, {"tools": [DOUBLE]}, None, 1),
        (CALL, {"tools": [{"function": {"name": "double", "strict": True}}], "stop": ""}, None, 1),
        (f"So: {CALL}\n{CALL} ok", {"tools": [DOUBLE]}, "So: \n ok", 2),
        (CALL * 2, {"tools": [DOUBLE], "parallel_tool_calls": False}, None, 1),
        (CALL, {"tools": [DOUBLE], "tool_choice": "none"}, CALL, 0),
        ("a <tool_call>{bad", {"tools": [DOUBLE]}, "a <tool_call>{bad", 0),
        (f"<think>{CALL}</think>{CALL}", {"tools": [DOUBLE]}, f"<think>{CALL}</think>", 1),
        (' {"a": 21}}', {"tools": [DOUBLE], "tool_choice": DOUBLE}, None, 1),
        (
            ' "double", "arguments": {"a": 21}}',
            {"tools": [DOUBLE], "tool_choice": "required"},
            None,
            1,
        ),
    ],
)
def test_a_stream_adds_up_to_the_whole_reply(text, fields, content, calls):
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    requests = body(seed=1, **fields), body(seed=1, **fields, **streaming)
    whole, streamed = send(Reciting(CHAT, text), *requests)
    choice = whole.json()["choices"][0]
    assert choice["message"]["content"] == content
    assert streamed_text(streamed) == (content or "")
    made = choice["message"].get("tool_calls", [])
    assert [call["function"]["arguments"] for call in made] == ['{"a": 21}'] * calls
    assert [call for delta in deltas(streamed) for call in delta.get("tool_calls", ())] == [
        {"index": number, **call} for number, call in enumerate(made)
    ]
    assert (choice["finish_reason"] == "tool_calls") == bool(calls)
    *_, ending, usage = events(streamed)
    assert ending["choices"][0]["finish_reason"] == choice["finish_reason"]
    assert (usage["choices"], usage["usage"]) == ([], whole.json()["usage"])


def test_a_bare_call_after_thinking_is_not_streamed_as_text():
    chat = Renderer(byte_tokenizer(templates.LLAMA), {})
    engine = Reciting(chat, '<think>hm</think>{"name": "double", "parameters": {}}')
    (response,) = send(engine, body(tools=[DOUBLE], stream=True), chat=chat)
    assert streamed_text(response) == "<think>hm</think>"


def test_choices_differ_and_a_seed_repeats_them():
    engine, chat = BuiltinEngine(tiny.model(), tiny.detokenize), Renderer(tiny.tokenizer(), {})
    seeded, free = {"n": 3, "seed": 5, "max_tokens": 8}, body(max_tokens=8)
    whole, streamed, *others = send(
        engine, body(**seeded), body(**seeded, stream=True), free, free, chat=chat
    )
    texts = [choice["message"]["content"] for choice in whole.json()["choices"]]
    assert texts == [streamed_text(streamed, index) for index in range(3)]
    assert len({*texts, *(r.json()["choices"][0]["message"]["content"] for r in others)}) == 5


def call_with(arguments, **fields):
    call = {"id": "c", "function": {"name": "double", "arguments": arguments}} | fields
    return [{"role": "assistant", "tool_calls": [call]}]


def raw(content):
    return {"content": content, "headers": JSON}


def test_bad_requests_are_refused_by_name():
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    long = [{"role": "user", "content": "x" * 1000}]
    cases = [
        (body(messages=[]), 400, "messages"),
        (body(messages=["hi"]), 400, "messages.0: must be an object"),
        (body(messages=[{"role": "king"}]), 400, "messages.0.role"),
        (body(messages=image), 400, "messages.0.content.0: the image must be a `data:` URL"),
        (body(messages=call_with("{}", type="custom")), 400, "messages.0.tool_calls.0.type"),
        (body(messages=call_with("{}", function={})), 400, "tool_calls.0.function.name"),
        (body(messages=call_with("{")), 400, "tool_calls.0.function.arguments"),
        (body(messages=call_with("[" * 5000)), 400, "nested too deeply"),
        (body(messages=long), 400, "context_length_exceeded"),
        (body(messages=long, stream=True), 400, "context_length_exceeded"),
        (body(response_format={"type": "grammar"}), 400, "response_format"),
        (body(frequency_penalty=0.5), 400, "frequency_penalty"),
        (body(logit_bias={"7": 1}), 400, "logit_bias"),
        (body(top_logprobs=2), 400, "needs `logprobs`"),
        (body(logprobs=True, top_logprobs=21), 400, "top_logprobs"),
        (body(tools=[{"type": "web_search"}]), 400, "tools.0.type"),
        (body(tools=[{"function": 3}]), 400, "tools.0"),
        (body(tool_choice=DOUBLE), 400, "not among `tools`"),
        (body(tool_choice=[]), 400, "tool_choice"),
        (body(max_tokens=0), 400, "max_tokens"),
        (body(temperature=-1), 400, "temperature"),
        (body(stop=[""]), 400, "stop.0"),
        (body(n=129), 400, '"n"'),
        (raw('{"temperature": NaN}'), 400, "not a finite number"),
        (raw('{"temperature": 1e999}'), 400, "not a finite number"),
        (raw("[]"), 400, "must be an object"),
        (raw(b"\xff{"), 400, "not valid JSON"),
        (raw("[" * 50 + "]" * 50), 400, "nested"),
        (raw("[" * 100_000), 400, "nested"),
        (raw(" " * (MAX_BODY_BYTES + 1)), 413, "larger than"),
        (body() | {"url": "/v1/completions"}, 404, "needs the model's weights"),
        ({"method": "GET"}, 405, "takes POST"),
        (body() | {"headers": {"Host": "example.test"}}, 403, "Host"),
        (body() | {"headers": {"Content-Type": "text/plain"}}, 415, "application/json"),
    ]
    engine = Reciting(CHAT, "x")
    *responses, last = send(engine, *(request for request, _, _ in cases), body())
    for response, (_, status, words) in zip(responses, cases, strict=True):
        assert (response.status_code, words in response.text) == (status, True), response.text
        assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert (last.status_code, len(engine.asked)) == (200, 1)


def test_a_key_is_required_for_all_but_health():
    def bearing(key, **more):
        return body() | {"headers": {"Authorization": key, **more}}

    refused = [body(), bearing("Bearer wrong"), bearing("secret"), bearing(b"Bearer \xe9")]
    refused.append({"method": "GET", "url": "/v1/models"})
    allowed = [bearing("bearer secret", Host="example.test"), {"method": "GET", "url": "/health"}]
    responses = send(Reciting(CHAT, "x"), *refused, *allowed, key="secret")
    assert [each.status_code for each in responses] == [401] * 5 + [200] * 2


def test_only_loopback_counts_as_loopback():
    assert all(map(is_loopback, ["127.0.0.1", "127.8.0.1", "::1", "LocalHost"]))
    assert not any(map(is_loopback, ["", "0.0.0.0", "::", "localhost.test", "127.0.0.1.test"]))


def test_odd_requests_share_a_batch_and_break_no_other():
    model, tokenizer, widths = tiny.model(), tiny.tokenizer(), []
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: widths.append(len(ids[0]))
    )
    tokenizer.add_tokens(["<new>"])
    engine = BuiltinEngine(model, tiny.detokenize)
    policy = TokenChatModel(engine, Renderer(tokenizer, {}), "tiny", len(tiny.VOCABULARY))
    odd = [{"temperature": 1e-45}, {"top_p": 0}, {"temperature": 0}, {"seed": -(10**30)}]
    odd += [{"messages": [{"role": "user", "content": text}]} for text in ("\ud800", "<new>")]

    sample, admitted = engine.sample, []
    engine.sample = lambda *request: admitted.append(request) or sample(*request)

    async def main():
        async with client_of(policy) as client:
            await engine.sleep()
            texts = (json.dumps({"messages": HELLO, "max_tokens": 9} | each) for each in odd)
            sending = asyncio.gather(*(client.post(ROUTE, **raw(text)) for text in texts))
            while len(admitted) < 5 and not sending.done():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            await engine.wake()
            return await sending

    responses = asyncio.run(main())
    assert [each.status_code for each in responses] == [200] * 5 + [400]
    assert "which the model lacks" in responses[-1].text
    assert responses[0].json()["choices"] == responses[1].json()["choices"]
    assert widths[1] == 5  # the first pass after the prefill


class Failing(Reciting):
    async def sample(self, *arguments):
        await super().sample(*arguments)
        raise MemoryError("full")


def test_an_engine_failure_is_an_error_also_within_a_stream():
    whole, streamed = send(Failing(CHAT, "ab"), body(), body(stream=True))
    assert (whole.status_code, whole.json()["error"]["type"]) == (500, "server_error")
    assert events(streamed)[-1] == whole.json()


def test_text_arrives_before_the_end_and_a_hang_up_cancels_the_rest():
    class Endless:
        cancelled = asyncio.Event()

        async def sample(self, prompt, params, affinity, cache, on_token):
            on_token(CHAT.encode("a")[0])
            try:
                await asyncio.Event().wait()
            finally:
                self.cancelled.set()

    async def main():
        async with client_of(TokenChatModel(Endless(), CHAT)) as client, asyncio.timeout(30):
            async with client.stream("POST", ROUTE, **body(stream=True)) as response:
                async for line in response.aiter_lines():
                    if '"content": "a"' in line:
                        break
            await Endless.cancelled.wait()

    asyncio.run(main())


class Measuring(Renderer):
    """Counts the characters that the tokenizer is given."""

    encoded = 0

    def encode(self, text):
        self.encoded += len(text)
        return super().encode(text)


@pytest.mark.parametrize(
    "messages",
    [[{"role": "user", "content": "word " * 1_400_000}], HELLO * 40_000],
    ids=["long", "many"],
)
def test_an_oversized_prompt_is_refused_without_being_tokenised(messages):
    chat = Measuring(byte_tokenizer(), {})
    (response,) = send(Reciting(chat, "no"), body(messages=messages, n=128), chat=chat)
    assert response.status_code == 400
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert chat.encoded < 100_000


def test_a_long_prompt_that_just_fits_is_answered():
    """Some of its special tokens are cut in two where it is counted in pieces."""
    messages = [{"role": "user", "content": "<assistant>" * 20_000}]
    size = len(CHAT.encode(CHAT.render(messages, [])))
    replies = [
        send(Reciting(CHAT, "a"), body(messages=messages), context=size + room)[0]
        for room in (1, 0)
    ]
    assert [reply.status_code for reply in replies] == [200, 400]
