"""A tool loop on Anthropic's client."""

import json
import sys

import anthropic

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
TOOLS = [{"name": "double", "description": "Doubles a number.", "input_schema": SCHEMA}]

client = anthropic.Anthropic()
messages = [{"role": "user", "content": json.load(sys.stdin)["prompt"]}]
while True:
    reply = client.messages.create(
        model="claude-sonnet-4-6",
        max_tokens=4096,
        system="Be brief.",
        tools=TOOLS,
        messages=messages,
    )
    if reply.stop_reason != "tool_use":
        break
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": str(2 * block.input["a"])}
        for block in reply.content
        if block.type == "tool_use"
    ]
    messages.append({"role": "assistant", "content": reply.content})
    messages.append({"role": "user", "content": results})
print(reply.content[0].text)
