import asyncio

import pytest

from orchestrator.rollout.tape import TokenChatModel
from orchestrator.serving import response_store
from tests.model_server import CALL, HELLO, Reciting
from tests.serving.dialects import CHAT, CHAT_COMPLETIONS, RESPONSES, named_events
from tests.serving.test_chat_api import Failing, client_of, send

TOOLS = {"tools": [RESPONSES.tool]}
USE = "function_call", '{"a": 21}'
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: LINE"}}  # fmt: skip
SPACE = {"type": "namespace", "name": "maths", "description": "", "tools": [RESPONSES.tool]}


def ask(engine, *requests):
    return send(engine, *requests, chat=CHAT, context=2000)


def gist(item):
    if parts := item.get("summary") or item.get("content"):
        return item["type"], parts[0]["text"]
    return item["type"], item.get("arguments", item.get("input"))


def assembled(response):
    """The last event's response, once the events before it have been seen to add up to it."""
    created, _, *middle, last = events = named_events(response)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (created["type"], created["response"]["output"]) == ("response.created", [])
    assert last["type"] == f"response.{last['response']['status']}"
    items, added, streamed = [], None, ""
    for event in middle:
        if event["type"] == "response.in_progress":
            continue
        assert event["output_index"] == len(items)
        if event["type"] == "response.output_item.added":
            added, streamed = event["item"], ""
        elif event["type"] == "response.output_item.done":
            items.append(event["item"])
            assert (items[-1]["id"], gist(items[-1])) == (added["id"], (added["type"], streamed))
        else:
            assert event["item_id"] == added["id"]
            streamed += event.get("delta", "")
    assert last["response"]["output"] == items
    return last["response"]


@pytest.mark.parametrize(
    ("said", "fields", "items", "status"),
    [
        ("Grüß 🦦 ", {}, [("message", "Grüß 🦦 ")], "completed"),
        ("", {}, [("message", "")], "completed"),
        ("hello", {"max_output_tokens": 2.0}, [("message", "he")], "incomplete"),
        ("[THINK]Hm.[/THINK]41", {}, [("reasoning", "Hm."), ("message", "41")], "completed"),
        ("[THINK]41", {}, [("reasoning", "41"), ("message", "")], "completed"),
        (f"[THINK]Hm.[/THINK]So: {CALL}{CALL}", TOOLS, [("reasoning", "Hm."), ("message", "So:"), USE, USE], "completed"),
        (CALL * 2, TOOLS | {"parallel_tool_calls": False}, [USE], "completed"),
        (' {"a": 21}}', TOOLS | {"tool_choice": {"type": "function", "name": "double"}}, [USE], "completed"),
        ('<tool_call>{"name": "patch", "arguments": {"input": "+a\\n"}}</tool_call>', {"tools": [PATCH]}, [("custom_tool_call", "+a\n")], "completed"),
        ('```json\n{"n": 1}\n```', {"text": {"format": {"type": "json_object"}}}, [("message", '{"n": 1}')], "completed"),
    ],
)  # fmt: skip
def test_a_reply_comes_as_items_whole_and_streamed(said, fields, items, status):
    engine = Reciting(CHAT, said)
    whole, streamed = ask(
        engine, *(RESPONSES.post("hi", **fields, stream=s) for s in (False, True))
    )
    for response in (whole.json(), assembled(streamed)):
        assert (list(map(gist, response["output"])), response["status"]) == (items, status)
        assert (response["incomplete_details"] is None) == (status == "completed")
        assert response["usage"]["input_tokens"] == len(CHAT.encode(engine.asked[0][0]))


def test_what_codex_sends_gives_the_prompt_of_chat_completions_and_is_counted():
    def said(role, kind, text):
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    items = [
        said("developer", "input_text", "brief"),
        said("user", "input_text", "hi"),
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": None, "encrypted_content": "x"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        said("assistant", "output_text", "So") | {"phase": "commentary"},
        {"type": "function_call", "call_id": "c", "name": "double", "arguments": '{"a":21}'},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "42"}]},
    ]  # fmt: skip
    idle = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
    idle |= {"reasoning": {"effort": "low", "summary": "auto"}, "text": {"verbosity": "low"}}
    own = RESPONSES.post(items, instructions="Be", **TOOLS, **idle)
    call = {"id": "c", "function": {"name": "double", "arguments": '{"a": 21}'}}
    same = [
        {"role": "developer", "content": "Be\n\nbrief"},
        *HELLO,
        {"role": "assistant", "content": "So", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "42"},
    ]
    engine, counting = Reciting(CHAT, "x"), own | {"url": "/v1/responses/input_tokens"}
    reply, _, count = ask(engine, own, CHAT_COMPLETIONS.post(same, tools=[CHAT_COMPLETIONS.tool]), counting)  # fmt: skip
    (prompt, _), (other, _) = engine.asked
    assert prompt == other
    assert count.json()["input_tokens"] == reply.json()["usage"]["input_tokens"]


def test_tools_in_a_namespace_and_a_grammar_reach_the_model():
    engine = Reciting(CHAT, CALL.replace("double", "maths__double"))
    added = {"type": "additional_tools", "role": "developer", "tools": [PATCH]}
    (first,) = ask(engine, RESPONSES.post([added, *HELLO], tools=[SPACE]))
    (call,) = first.json()["output"]
    assert (call["namespace"], call["name"]) == ("maths", "double")
    assert '"name": "maths__double"' in engine.asked[0][0]
    assert "start: LINE" in engine.asked[0][0]
    ask(engine, RESPONSES.post([*HELLO, call]))
    assert CALL.replace("double", "maths__double") in engine.asked[1][0]


@pytest.mark.parametrize("dialect", [RESPONSES, CHAT_COMPLETIONS], ids=["responses", "chat"])
def test_only_the_allowed_tools_are_offered(dialect):
    other, allowed = (
        {"type": "function", "name": "halve"},
        {"mode": "auto", "tools": [dialect.tool]},
    )
    choice = {"type": "allowed_tools"} | (allowed if dialect is RESPONSES else {"allowed_tools": allowed})  # fmt: skip
    ask(engine := Reciting(CHAT, "x"), dialect.post(HELLO, tools=[dialect.tool, other], tool_choice=choice))  # fmt: skip
    assert ("double" in engine.asked[0][0], "halve" in engine.asked[0][0]) == (True, False)


def test_a_response_is_kept_until_it_is_deleted_or_must_make_room(monkeypatch):
    monkeypatch.setattr(response_store, "MAX_STORED_BYTES", 10_000)
    engine = Reciting(CHAT, "yes")

    async def main():
        async with client_of(TokenChatModel(engine, CHAT)) as client:

            async def post(given="hi", **fields):
                return (await client.post(**RESPONSES.post(given, **fields))).json()

            first = await post(instructions="Only now.")
            second = await post("and?", previous_response_id=first["id"])
            await post("so?", previous_response_id=second["id"])
            assert engine.asked[-1][0] == "<s><user>hi</s><assistant>yes</s><user>and?</s><assistant>yes</s><user>so?</s><assistant>"  # fmt: skip
            assert (await client.get(url := f"/v1/responses/{first['id']}")).json() == first

            monkeypatch.setattr(response_store, "MAX_BODY_BYTES", 5000)
            references = [{"id": first["output"][0]["id"]}] * 100
            assert (await post(references))["error"]["code"] == "request_too_large"
            assert (await client.delete(url)).json()["deleted"]
            assert (await client.get(url)).status_code == 404
            assert (await post(references))["error"]["code"] == "item_not_found"

            for _ in range(12):
                last = await post()
            assert not (await post(previous_response_id=last["id"]))["error"]
            for gone in (second, await post(store=False)):
                error = (await post(previous_response_id=gone["id"]))["error"]
                assert error["code"] == "previous_response_not_found"

    asyncio.run(main())


def test_bad_requests_are_refused_by_name():
    image = {"type": "input_image", "image_url": "data:,"}
    call = {"type": "function_call", "call_id": "c", "name": "double"}
    wanted = {"format": {"type": "json_schema", "name": "a", "schema": {"type": "object"}}}
    cases = [
        (RESPONSES.post([]), "input"),
        (RESPONSES.post(3), "input"),
        (RESPONSES.post([{"role": "king", "content": "x"}]), "input.0.role"),
        (RESPONSES.post([{"role": "user", "content": [image]}]), "input.0.content.0"),
        (RESPONSES.post([{"role": "user", "content": 3}]), "input.0.content"),
        (RESPONSES.post([{"type": "function_call_output", "call_id": "c", "output": [image]}]), "input.0.output.0"),
        (RESPONSES.post([{"type": "function_call_output"}]), "input.0.call_id"),
        (RESPONSES.post([call | {"arguments": "{"}]), "input.0.arguments"),
        (RESPONSES.post([{"type": "web_search_call", "id": "w"}]), "input.0.type"),
        (RESPONSES.post("x" * 2000), "messages"),
        (RESPONSES.post("hi", tools=[{"type": "web_search"}]), "tools.0.type"),
        (RESPONSES.post("hi", tools=[{"type": "function"}]), "tools.0.name"),
        (RESPONSES.post("hi", tools=[SPACE | {"tools": 3}]), "tools.0.tools"),
        (RESPONSES.post("hi", tool_choice={"type": "web_search"}), "tool_choice"),
        (RESPONSES.post("hi", background=True), "background"),
        (RESPONSES.post("hi", conversation="conv_1"), "conversation"),
        (RESPONSES.post("hi", text={"format": {"type": "json_schema"}}), "text.format"),
        (RESPONSES.post("hi", text=wanted), "text.format"),
    ]  # fmt: skip
    refusals = ask(Reciting(CHAT, "x"), *(request for request, _ in cases))
    found = [(each.status_code, each.json()["error"]["param"]) for each in refusals]
    assert found == [(400, parameter) for _, parameter in cases]


def test_an_engine_failure_is_an_error_also_within_a_stream():
    requests = RESPONSES.post("hi"), RESPONSES.post("hi", stream=True)
    whole, streamed = ask(Failing(CHAT, "ab"), *requests)
    *_, error, failed = named_events(streamed)
    assert (whole.status_code, error["type"], failed["type"]) == (500, "error", "response.failed")
    messages = whole.json()["error"], error, error["error"], failed["response"]["error"]
    assert len({each["message"] for each in messages}) == 1
