"""Small agents, and a project that evaluates them on a scripted endpoint."""

import json
import sys
import textwrap

import psutil

from tests.scripted import ScriptedProject

# It starts in a few milliseconds, unlike `urllib` and the real clients.
CLIENT = """
import json, os, socket, sys, time

def send(messages, timeout=None, **headers):
    _, _, address, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    body, server = json.dumps({"messages": messages}), socket.socket()
    server.settimeout(timeout)
    server.connect((address.split(":")[0].encode(), int(address.split(":")[1])))
    head = "".join(f"{name.replace('_', '-')}: {value}\\r\\n" for name, value in headers.items())
    head = f"POST /{path}/chat/completions HTTP/1.0\\r\\n{head}Content-Length: {len(body)}"
    server.sendall(f"{head}\\r\\n\\r\\n{body}".encode())
    return server

def receive(server):
    with server, server.makefile("rb") as file:
        return json.loads(file.read().partition(b"\\r\\n\\r\\n")[2])["choices"][0]["message"]["content"]

def ask(*given, **options):
    return receive(send(*given, **options))

def reward(value):
    with open(os.environ["RLRUN_REWARD_FILE"], "w") as file:
        file.write(value if isinstance(value, str) else json.dumps(value))

row = json.load(sys.stdin)
"""

SHELL_AGENT = r"""
prompt=$(sed 's/.*"prompt": "\([^"]*\)".*/\1/')
reply=$(curl -sf "$OPENAI_BASE_URL/chat/completions" -d "{\"messages\": [{\"role\": \"user\", \"content\": \"$prompt\"}]}" |
    sed 's/.*"content": "\([^"]*\)".*/\1/')
"""
EXACT = [{"kind": "exact"}]


def inline(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {inline(each)}" for key, each in value.items()) + "}"
    return f"[{', '.join(map(inline, value))}]" if isinstance(value, list) else json.dumps(value)


class AgentProject(ScriptedProject):
    def agent(self, source, graders=EXACT, **keys):
        """Writes an agent in Python, and returns the override that names it."""
        script = self.write("agent.py", CLIENT + textwrap.dedent(source))
        return self.table([sys.executable, "-S", str(script)], graders, **keys)

    def table(self, command, graders=EXACT, **keys):
        table = {"kind": "agent", "command": command, "cwd": str(self.folder)} | keys
        return f"environment={inline(table | ({'graders': graders} if graders else {}))}"


def running_in(folder):
    """The processes that an agent of this project has left, by their commands."""
    found = psutil.process_iter(["cwd", "cmdline", "status"])
    here = (each.info for each in found if each.info["cwd"] == str(folder))
    return [each["cmdline"] for each in here if each["status"] != psutil.STATUS_ZOMBIE]
