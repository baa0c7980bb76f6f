"""Runs episodes of integrated environments, with scripted replies in place of a model."""

import asyncio
import json
from contextlib import asynccontextmanager

from pydantic import TypeAdapter

from orchestrator.config.environment import Environments
from orchestrator.environments.base import ChatEndpointInfo
from orchestrator.records import ToolCall, Turn
from tests.loopback import Loopback, Reply


@asynccontextmanager
async def started(**settings):
    environment = TypeAdapter(Environments).validate_python(settings)[0].build(None)
    try:
        await environment.start()
        yield environment
    finally:
        await environment.close()


def start(**settings):
    async def starting():
        async with started(**settings) as environment:
            await environment.self_test(environment.train_tasks[0])
            return environment

    return asyncio.run(starting())


def play_session(replies, seed=0, **settings):
    """A reply is text, or a list of calls. Gives the opening and the outcomes."""

    async def playing():
        async with started(**settings) as environment:
            session = environment.open(environment.train_tasks[seed], 0, 0)
            try:
                return await session.prepare(), [await session.advance(_turn(r)) for r in replies]
            finally:
                await session.close()

    return asyncio.run(playing())


def _turn(reply):
    if isinstance(reply, str):
        return Turn(reply, 1, "stop", 0)
    return Turn("", 1, "stop", 0, tool_calls=[ToolCall(*call) for call in reply])


def said(outcomes):
    return [message["content"] for outcome in outcomes for message in outcome.observations]


async def run_harness(environment, task, url):
    harness = environment.open(task, 0, 0)
    try:
        return await harness.run(ChatEndpointInfo(url, "model", 1.0, 1.0, 16, 8))
    finally:
        await harness.close()


def chat_server(*replies):
    """Each conversation gets these in turn: text, or a tool's name and arguments."""

    def answer(request):
        turn = sum(message["role"] == "assistant" for message in request.body["messages"])
        if turn == len(replies):
            return Reply(400, {"error": {"message": "no room", "code": "context_length_exceeded"}})
        message, reply = {"role": "assistant", "content": replies[turn]}, replies[turn]
        if not isinstance(reply, str):
            function = {"name": reply[0], "arguments": json.dumps(reply[1])}
            call = {"index": 0, "id": "call", "type": "function", "function": function}
            message |= {"content": None, "tool_calls": [call]}
        head, choice = (
            {"id": "c", "created": 0, "model": "m"},
            {"index": 0, "finish_reason": "stop"},
        )
        if not request.body.get("stream"):
            return Reply(
                200,
                head | {"object": "chat.completion", "choices": [choice | {"message": message}]},
            )
        chunk = head | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
        events = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode()
        return Reply(200, events, {"Content-Type": "text/event-stream"})

    return Loopback(answer)
