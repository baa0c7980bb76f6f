"""A group judge on loopback, which reads its request as a model would."""

import json
import re

from tests.openai_api.providers import completion


def group_judge(server):
    keys = {"url": f"{server.url}/v1", "model": "m", "rubric": "The answer is {{ answer }}."}
    return {"kind": "group_judge", **keys}


def attempts_in(request):
    """The last message of each, by id. It is empty for one that was cut."""
    lines = request.body["messages"][-1]["content"].splitlines()
    entries = [json.loads(line) for line in lines if line.startswith('{"id"')]
    return {e["id"]: e["messages"][-1]["content"] if "messages" in e else "" for e in entries}


def by_length(request, score=lambda reply: min(len(reply), 10), after=""):
    """Gives the scores in reverse order."""
    labels = re.findall(r"^(SCORE-(\d+)-\w+): N$", request.body["messages"][-1]["content"], re.M)
    attempts = attempts_in(request)
    lines = [f"**{label}:** {score(attempts[int(number)])}" for label, number in labels]
    return completion("\n".join(["Longer is better.", *reversed(lines), after]))
