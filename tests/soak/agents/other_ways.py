"""The other ways in which the same packages hold a conversation. For each line `WAY URL` of its
input, it runs that one and prints the answer, so that the packages are imported only once."""

import asyncio
import json
import sys
import traceback
from functools import partial

import agents
import anthropic
import openai
import pydantic
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

SYSTEM, PROMPT = "Be brief.", "Double 21"
HELLO = [{"role": "user", "content": PROMPT}]
GPT, CLAUDE, THINKING = "gpt-4.1", "claude-sonnet-4-6", {"type": "adaptive"}


def double(a: int) -> str:
    """Doubles a number."""
    return str(2 * a)


class Double(pydantic.BaseModel):
    a: int


class Answer(pydantic.BaseModel):
    result: int


def openai_at(url):
    return {"base_url": f"{url}/v1", "api_key": "none", "max_retries": 0}


def anthropic_at(url):
    return {"base_url": url, "api_key": "none", "max_retries": 0}


def agents_sdk(url, kind=agents.OpenAIResponsesModel, output_type=None, **options):
    async def run():
        async with openai.AsyncOpenAI(**openai_at(url)) as client:
            tools, model = [agents.function_tool(double)], kind(GPT, client)
            agent = agents.Agent("a", instructions=SYSTEM, tools=tools, model=model, output_type=output_type)  # fmt: skip
            result = agents.Runner.run_streamed(agent, PROMPT, **options)
            async for _ in result.stream_events():
                pass
            return result.final_output.model_dump() if output_type else result.final_output

    return asyncio.run(run())


def responses_checked(url):
    """The client checks each body and event against its own types."""
    client = openai.OpenAI(**openai_at(url), _strict_response_validation=True)
    tools = [openai.pydantic_function_tool(Double, name="double")]
    settings = {"model": GPT, "instructions": SYSTEM, "tools": tools}
    with client.responses.stream(input=HELLO, **settings) as stream:
        first = stream.get_final_response()
    assert client.responses.retrieve(first.id).output_text == first.output_text
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": double(item.parsed_arguments.a)}
        for item in first.output
        if item.type == "function_call"
    ]  # fmt: skip
    with client.responses.stream(input=HELLO + first.output + results, **settings) as stream:
        return stream.get_final_response().output_text


def anthropic_runner(url, **options):
    client = anthropic.Anthropic(**anthropic_at(url), _strict_response_validation=True)
    assert client.models.list().data[0].id == client.models.retrieve(CLAUDE).id
    assert client.beta.messages.count_tokens(model=CLAUDE, messages=HELLO).input_tokens > 9
    runner = client.beta.messages.tool_runner(
        model=CLAUDE,
        max_tokens=16_000,
        system=[{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}],
        tools=[anthropic.beta_tool(double)],
        messages=HELLO,
        **options,
    )
    return runner.until_done().content[-1].text


def langchain(kind, url, **options):
    at, name = (openai_at, GPT) if kind is ChatOpenAI else (anthropic_at, CLAUDE)
    agent = create_agent(kind(model=name, **at(url), **options), [double], system_prompt=SYSTEM)
    return agent.invoke({"messages": HELLO})["messages"][-1].text


with_responses = partial(langchain, ChatOpenAI, use_responses_api=True)
WAYS = {
    "agents-streamed": agents_sdk,
    "agents-by-response": partial(agents_sdk, auto_previous_response_id=True),
    "agents-chat": partial(agents_sdk, kind=agents.OpenAIChatCompletionsModel),
    "agents-typed": partial(agents_sdk, output_type=Answer),
    "openai-checked": responses_checked,
    "anthropic-runner": partial(anthropic_runner, thinking=THINKING),
    "anthropic-streamed": partial(anthropic_runner, thinking=THINKING, stream=True),
    "anthropic-typed": partial(anthropic_runner, output_format=Answer),
    "langchain-streamed": partial(langchain, ChatOpenAI, streaming=True),
    "langchain-responses": with_responses,
    "langchain-responses-streamed": partial(with_responses, streaming=True, store=False),
    "langchain-by-response": partial(with_responses, use_previous_response_id=True),
    "langchain-anthropic": partial(langchain, ChatAnthropic),
    "langchain-anthropic-streamed": partial(langchain, ChatAnthropic, streaming=True, thinking=THINKING),
}  # fmt: skip

print(json.dumps(list(WAYS)), flush=True)
for line in sys.stdin:
    way, url = line.split()
    try:
        answer = WAYS[way](url)
    except Exception:
        answer = traceback.format_exc()
    print(json.dumps(answer), flush=True)
