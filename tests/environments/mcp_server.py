"""A small MCP server that starts in milliseconds. Run as a script, it speaks over stdio.

`tests/soak/test_mcp.py` has real ones."""

import json
import os
import sys
from itertools import count

SPOT = {"type": "object", "properties": {"x": {"type": "integer"}}}
NAMES = ("act", "count", "echo", "move", "variable")
MOVE = {"properties": {"to": {"$ref": "#/$defs/Spot", "description": "Where."}}, "$defs": {"Spot": SPOT}}  # fmt: skip
calls = count(1)


def text(content, **more):
    return {"result": {"content": [{"type": "text", "text": str(content)}], **more}}


def send(message):
    print(json.dumps({"jsonrpc": "2.0"} | message), flush=True)


def act(how):
    print("asked to", how, os.environ.get("SEARCH_KEY"), file=sys.stderr, flush=True)
    if how == "exit_once" and not os.path.exists("exited"):  # noqa: PTH110
        os.mkdir("exited")  # noqa: PTH102
        how = "exit"
    if how == "exit":
        os._exit(1)
    if how == "block":
        sys.exit(len(sys.stdin.read()))
    if how == "daemon" and not os.fork():
        os.setsid()
        os.execvp("sleep", ["sleep", "600"])
    if how == "ping":
        send({"id": "ping", "method": "ping"})
    if how == "print":
        print("a stray line", flush=True)
    answers = {
        "ignore": None,
        "refuse": text("no such table", isError=True),
        "reject": {"error": {"code": -32000, "message": "too many"}},
        "flood": text("x" * 2_000_000),
    }
    return answers.get(how, text("done"))


def answer(request):
    method, params = request.get("method"), request.get("params") or {}
    if request.get("id") == "ping":
        os.mkdir("pinged")  # noqa: PTH102
    if "id" not in request or not method:
        return None
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "small", "version": "1"}}
        return {"result": about | {"protocolVersion": "2025-06-18"}}
    if method == "tools/list":
        name = NAMES[page := int(params.get("cursor", 0))]
        schema = {"type": "object"} | (MOVE if name == "move" else {})
        more = {"nextCursor": str(page + 1)} if name != NAMES[-1] else {}
        return {"result": {"tools": [{"name": name, "inputSchema": schema}], **more}}
    tools = {
        "act": act,
        "count": lambda: text(next(calls)),
        "echo": lambda **result: {"result": result},
        "variable": lambda name: text(os.environ.get(name, "unset")),
    }
    return tools[params["name"]](**params["arguments"])


if __name__ == "__main__":
    with open("starts", "a") as file:  # noqa: PTH123
        print(os.getpid(), file=file)
    for request in map(json.loads, sys.stdin):
        if reply := answer(request):
            send({"id": request["id"]} | reply)
