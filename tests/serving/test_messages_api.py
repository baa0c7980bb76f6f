import json

import pytest

from tests.model_server import CALL, HELLO, Reciting
from tests.serving.dialects import CHAT, CHAT_COMPLETIONS, MESSAGES, named_events
from tests.serving.test_chat_api import Failing, send

THINKING = {"thinking": {"type": "adaptive"}}
TOOLS = {"tools": [MESSAGES.tool]}
USE = {"type": "tool_use", "name": "double", "input": {"a": 21}}


def text(words):
    return {"type": "text", "text": words}


def thought(words):
    return {"type": "thinking", "thinking": words, "signature": "unsigned"}


def ask(engine, *requests, **settings):
    return send(engine, *requests, chat=CHAT, **settings)


def assembled(response):
    """The message, as a client puts it together from a stream."""
    start, *middle, end, stop = named_events(response)
    assert [each["type"] for each in (start, end, stop)] == ["message_start", "message_delta", "message_stop"]  # fmt: skip
    message, block = start["message"], None
    assert message["usage"]["input_tokens"] == end["usage"]["input_tokens"]
    for event in middle:
        assert event["index"] == len(message["content"])
        match event:
            case {"type": "content_block_start", "content_block": block}:
                pass
            case {"delta": {"type": "input_json_delta", "partial_json": arguments}}:
                block["input"] = json.loads(arguments)
            case {"delta": {"type": kind} as delta}:
                key = kind.removesuffix("_delta")
                block[key] += delta[key]
            case {"type": "content_block_stop"}:
                message["content"].append(block)
    return message | end["delta"] | {"usage": end["usage"]}


@pytest.mark.parametrize(
    ("said", "fields", "blocks", "reason"),
    [
        ("Grüß 🦦 ", {}, [text("Grüß 🦦 ")], "end_turn"),
        ("", {}, [text("")], "end_turn"),
        ("one END two", {"stop_sequences": ["two", "END"]}, [text("one ")], "stop_sequence"),
        ("hello", {"max_tokens": 2}, [text("he")], "max_tokens"),
        ("[THINK]Hm.[/THINK]41", THINKING, [thought("Hm."), text("41")], "end_turn"),
        ("[THINK]Hm.[/THINK]41", {}, [text("41")], "end_turn"),
        ("[THINK]41", {}, [text("")], "end_turn"),
        (f"[THINK]Hm.[/THINK]So: {CALL}{CALL}", THINKING | TOOLS, [thought("Hm."), text("So:"), USE, USE], "tool_use"),
        (CALL * 2, TOOLS | {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, [USE], "tool_use"),
        (CALL, TOOLS | {"tool_choice": {"type": "none"}}, [text(CALL)], "end_turn"),
        (' {"a": 21}}', TOOLS | {"tool_choice": {"type": "tool", "name": "double"}}, [USE], "tool_use"),
        (' "double", "arguments": {"a": 21}}', TOOLS | {"tool_choice": {"type": "any"}}, [USE], "tool_use"),
        (" 41", {"messages": [*HELLO, {"role": "assistant", "content": "It is"}]}, [text(" 41")], "end_turn"),
        ('```json\n{"n": 1}\n```', {"output_format": {"type": "json_schema", "schema": {}}}, [text('{"n": 1}')], "end_turn"),
    ],
)  # fmt: skip
def test_a_reply_comes_as_blocks_whole_and_streamed(said, fields, blocks, reason):
    engine = Reciting(CHAT, said)
    whole, streamed = ask(
        engine, *(MESSAGES.post(HELLO, **fields, stream=s) for s in (False, True))
    )
    for message in (whole.json(), assembled(streamed)):
        ids = [block.pop("id") for block in message["content"] if block["type"] == "tool_use"]
        assert len(set(ids)) == blocks.count(USE)
        assert (message["content"], message["stop_reason"]) == (blocks, reason)
        assert message["stop_sequence"] == ("END" if reason == "stop_sequence" else None)
        assert message["usage"]["input_tokens"] == len(CHAT.encode(engine.asked[0][0]))


def test_what_claude_code_sends_gives_the_prompt_of_chat_completions_and_is_counted():
    cached = {"cache_control": {"type": "ephemeral"}}
    system = [text("x-anthropic-billing-header: cc_version=2; cch=fa690;"), text("Be"), text("brief") | cached]  # fmt: skip
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text("42")], "is_error": False}
    conversation = [
        {"role": "user", "content": [text("hi") | cached]},
        {"role": "assistant", "content": [thought("Hm."), {"type": "redacted_thinking", "data": "x"}, text("So")]},
        {"role": "assistant", "content": [USE | {"id": "c", "input": {"a": 21, "b": None}}]},
        {"role": "user", "content": [text("Go on"), result]},
        {"role": "system", "content": "9 tokens left"},
    ]  # fmt: skip
    idle = {"metadata": {"user_id": "u"}, "top_k": 5, "output_config": {"effort": "high"}}
    own = MESSAGES.post(conversation, system=system, max_tokens=10**30, **TOOLS, **THINKING, **idle)
    call = {"id": "c", "function": {"name": "double", "arguments": '{"a": 21, "b": null}'}}
    same = [
        {"role": "system", "content": "Be\nbrief"},
        *HELLO,
        {"role": "assistant", "content": "So", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "42"},
        {"role": "user", "content": "Go on\n\n9 tokens left"},
    ]
    engine, counting = Reciting(CHAT, "x"), own | {"url": "/v1/v1/messages/count_tokens"}
    reply, _, count = ask(engine, own, CHAT_COMPLETIONS.post(same, tools=[CHAT_COMPLETIONS.tool]), counting)  # fmt: skip
    (prompt, _), (other, _) = engine.asked
    assert prompt == other
    assert count.json() == {"input_tokens": reply.json()["usage"]["input_tokens"]}


def test_a_prompt_beyond_the_context_is_still_counted():
    long = [{"role": "user", "content": "x" * 300_000}]
    (count,) = ask(None, MESSAGES.post(long) | {"url": "/v1/messages/count_tokens"})
    assert count.json() == {"input_tokens": 300_004}


def test_bad_requests_are_refused_by_name_in_anthropics_shape():
    def user(*blocks):
        return MESSAGES.post([{"role": "user", "content": list(blocks)}])

    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    started = [*HELLO, {"role": "assistant", "content": "{"}]
    wanted = {"type": "json_schema", "schema": {"type": "object"}}
    cases = [
        (MESSAGES.post([]), "messages"),
        (MESSAGES.post([{"role": "tool", "content": "x"}]), "messages.0.role"),
        (user(image), "messages.0.content.0: the image"),
        (user({"type": "document"}), "messages.0.content.0: a block of type `document`"),
        (user({"type": "tool_result", "tool_use_id": "c", "content": [image]}), "content.0.content.0"),
        (user({"type": "tool_result"}), "lacks a field"),
        (user({"type": ["text"]}), "not supported"),
        (user(text("x" * 1000)), "prompt is too long"),
        (MESSAGES.post([*HELLO, {"role": "assistant", "content": [USE | {"id": "c"}]}]), "must follow"),
        (MESSAGES.post(HELLO, system=[image]), "system.0"),
        (MESSAGES.post(HELLO, tools=[{"type": "web_search_20250305", "name": "web_search"}]), "tools.0.type"),
        (MESSAGES.post(HELLO, tools=[{"input_schema": {}}]), "tools.0.name"),
        (MESSAGES.post(HELLO, **TOOLS, thread={"type": "continue"}), "leave them out"),
        (MESSAGES.post(HELLO, mcp_servers=[{"name": "x"}]), "mcp_servers"),
        (MESSAGES.post(HELLO, tool_choice={"type": "any"}), "not among `tools`"),
        (MESSAGES.post(started, output_config={"format": wanted}), "prefilled"),
        (MESSAGES.post(HELLO, output_config={"format": wanted}), "output_config.format: the model's reply is not JSON"),
    ]  # fmt: skip
    responses = ask(Reciting(CHAT, "x"), *(request for request, _ in cases))
    for response, (_, words) in zip(responses, cases, strict=True):
        body = response.json()
        assert (response.status_code, body["type"]) == (400, "error"), body
        assert body["error"]["type"] == "invalid_request_error"
        assert words in body["error"]["message"]


def test_a_thread_that_is_not_kept_has_the_code_on_which_clients_start_another():
    (lost,) = ask(
        None, MESSAGES.post(HELLO, thread={"type": "continue", "previous_message_id": "m"})
    )
    assert (lost.status_code, lost.json()["error"]["details"]) == (404, {"error_code": "thread_not_found"})  # fmt: skip


def test_an_engine_failure_is_an_error_also_within_a_stream():
    requests = MESSAGES.post(HELLO), MESSAGES.post(HELLO, stream=True)
    whole, streamed = ask(Failing(CHAT, "ab"), *requests)
    assert (whole.status_code, whole.json()["error"]["type"]) == (500, "api_error")
    assert named_events(streamed)[-1] == whole.json()


def test_the_key_may_come_in_either_header_and_models_are_listed():
    own = {"x-api-key": "secret", "anthropic-version": "2023-06-01"}
    headers = [
        {"x-api-key": "wrong"},
        own,
        {"x-api-key": "other", "Authorization": "Bearer secret"},
    ]
    requests = [MESSAGES.post(HELLO) | {"headers": each} for each in headers]
    lookups = [{"method": "GET", "url": f"/v1/models{n}", "headers": own} for n in ("", "/a/b")]
    refused, *others, listed, one = ask(Reciting(CHAT, "x"), *requests, *lookups, key="secret")
    assert (refused.status_code, refused.json()["error"]["type"]) == (401, "authentication_error")
    assert [each.status_code for each in others] == [200, 200]
    assert (listed.json()["data"], listed.json()["has_more"]) == ([one.json()], False)
    assert (one.json()["type"], one.json()["id"]) == ("model", "tiny")
