"""A model that thinks and calls tools, and requests in each dialect."""

import json
from dataclasses import dataclass

from orchestrator.rollout.chat_templates import Renderer
from tests.model_server import DOUBLE, PARAMETERS, byte_tokenizer

# It shows the ids of calls, so that a change to one would change the tokens.
TEMPLATE = """<s>{% if tools %}<system>{{ tools | tojson }}</s>{% endif %}
{%- for m in messages %}{% if m.role == 'tool' %}<user>{{ m.tool_call_id }} {{ m.name }}: {% else %}<{{ m.role }}>{% endif %}
{%- if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>
{{ c.function | tojson }}
</tool_call>{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"""
CHAT = Renderer(byte_tokenizer(TEMPLATE), {})


def named_events(response):
    """The data of a stream in which each event is named after its type."""
    events = []
    for text in response.text.removesuffix("\n\n").split("\n\n"):
        if not text.startswith(":"):
            name, data = text.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return [event for event in events if event["type"] != "ping"]


@dataclass
class Dialect:
    route: str
    key: str
    tool: dict

    def post(self, conversation, /, **fields):
        body = {"model": "gpt-4.1", self.key: conversation} | fields
        return {"url": f"/v1/{self.route}", "json": body}


CHAT_COMPLETIONS = Dialect("chat/completions", "messages", DOUBLE)
RESPONSES = Dialect("responses", "input", {"type": "function", "name": "double", "parameters": PARAMETERS, "strict": True})  # fmt: skip
MESSAGES = Dialect("messages?beta=true", "messages", {"name": "double", "input_schema": PARAMETERS, "cache_control": {"type": "ephemeral"}})  # fmt: skip
DIALECTS = {"chat": CHAT_COMPLETIONS, "responses": RESPONSES, "messages": MESSAGES}
