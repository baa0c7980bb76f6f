"""Finds the depot for a parcel. It knows nothing of rlrun, and could use any client library."""

import json
import os
import sys
from urllib.request import Request, urlopen

DEPOTS = {"Boston": "BOS", "Cairo": "CAI", "Dublin": "DUB", "Lima": "LIM", "Oslo": "OSL"}


def ask(messages):
    body = json.dumps({"model": "any", "messages": messages}).encode()
    key = os.environ["OPENAI_API_KEY"]
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    with urlopen(Request(url, body, headers)) as response:
        return json.load(response)["choices"][0]["message"]


def find_depot(order):
    messages = [{"role": "user", "content": f"{order}\nWhich city does the parcel go to?"}]
    for _ in range(2):
        reply = ask(messages)
        cities = [city for city in DEPOTS if city in (reply["content"] or "")]
        if len(cities) == 1:
            return DEPOTS[cities[0]]
        print(f"the reply names {len(cities)} cities", file=sys.stderr)
        messages += [reply, {"role": "user", "content": "Name that city alone."}]
    return "unknown"


print(find_depot(json.load(sys.stdin)["prompt"]))
