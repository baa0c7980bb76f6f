"""No secret, and no control character of a model's, gets out of a whole run."""

import json
import os
import subprocess
import sys
import time

import pytest

from orchestrator.store.run_folder import RunFolder
from tests import tiny
from tests.loopback import Loopback, Reply
from tests.project import ROOT, Run, rlrun, write_lines

TOKEN, LATE_KEY, PASSWORD = "made-up-4f9a1c77e2b05d63", "made-up-late-81d0c5e39a", "n0t/a&real+one"
STEERING = "\x1b[2J\N{RIGHT-TO-LEFT OVERRIDE}"
CONFIG = """
[model]
base = "scripted"
[topology]
engine = "openai"
url = "{url}/v1"
[environment]
kind = "dataset"
eval = "rows.jsonl"
tools = ["./plugin.py:look_up"]
graders = [{{ kind = "python", function = "./plugin.py:score" }}]
[rollout]
max_turns = 2
"""
PLUGIN = """
import os, pathlib, subprocess, urllib.parse
os.environ["LATE_API_KEY"] = pathlib.Path(__file__).with_name(".env").read_text()
print("loaded", os.environ["LATE_API_KEY"])

def look_up() -> str:
    '''Asks a client.'''
    client = ["sh", "-c", 'echo "client: refused $1 $LATE_API_KEY"; exit 1', "--token", os.environ["MY_TOKEN"]]
    subprocess.run(client, check=True)

def score(completion, task):
    print("grading", completion, os.environ["DATABASE_URL"])
    if "odd" in completion:
        password = urllib.parse.urlsplit(os.environ["DATABASE_URL"]).password
        raise ValueError(f"{completion} {os.environ['LATE_API_KEY']} {urllib.parse.unquote(password)}")
    return 1.0
"""


def answer(request):
    if request.method == "GET":
        return Reply(body={"data": [{"id": "scripted"}]})
    messages = request.body["messages"]
    message = {"content": f"odd {STEERING}" if "row 1" in str(messages) else "fine"}
    if "row 0" in str(messages) and messages[-1]["role"] == "user":
        call = {"id": "1", "type": "function", "function": {"name": "look_up", "arguments": "{}"}}
        message = {"content": None, "tool_calls": [call]}
    choice = {"message": {"role": "assistant"} | message, "finish_reason": "stop"}
    return Reply(body={"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 2}})


@pytest.mark.extras
@pytest.mark.parametrize("options", [[], ["--detach"]])
def test_no_secret_reaches_the_model_a_file_or_the_terminal(tmp_path, options):
    variables = {"MY_TOKEN": TOKEN, "DATABASE_URL": "postgres://ann:n0t%2Fa%26real%2Bone@db/main"}
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / ".env").write_text(LATE_KEY)
    write_lines(
        tmp_path / "rows.jsonl", [{"prompt": f"row {n} has {TOKEN * (n == 2)}"} for n in range(10)]
    )
    run = tmp_path / "run"
    with Loopback(answer) as endpoint:
        (tmp_path / "config.toml").write_text(CONFIG.format(url=endpoint.url))
        command = ["-m", "orchestrator", "eval", tmp_path / "config.toml", "--run-dir", run]
        result = subprocess.run(
            [sys.executable, *command, *options],
            cwd=ROOT,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stderr
        deadline = time.monotonic() + 300
        while RunFolder.open(run).lock.owner() and time.monotonic() < deadline:
            time.sleep(0.1)
    texts = {file.name: file.read_text() for file in run.rglob("*") if file.is_file()}
    texts |= {"terminal": result.stdout + result.stderr, "endpoint": str(endpoint.requests)}
    for name, text in texts.items():
        for unwanted in (TOKEN, LATE_KEY, PASSWORD, "n0t%2F", "\x1b", STEERING[-1]):
            assert unwanted not in text, name
    printed = texts["console.log" if options else "terminal"]
    assert "client: refused [MY_TOKEN] [LATE_API_KEY]" in printed
    assert "'--token', '[MY_TOKEN]'" in json.dumps([each.body for each in endpoint.requests])
    assert "[LATE_API_KEY] [DATABASE_URL]" in str(Run(run).rollouts("eval"))


def test_saved_token_ids_hold_no_secret(project, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", secret := "7x31y9x0452y8")
    write_lines(
        project.folder / "train.jsonl", [{"prompt": f"{n} {secret}"} for n in range(100, 200)]
    )
    assert secret in tiny.detokenize(tiny.tokenizer().encode(secret))
    for rollout in project.run("training.steps=1").rollouts("train"):
        assert secret not in tiny.detokenize(rollout["segments"][0]["prompt_token_ids"])


def test_a_config_that_holds_a_variables_secret_is_refused(project, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    result = rlrun("validate", project.config, "--set", f"environment.system='Use {TOKEN}'")
    assert result.exit_code == 2
    assert "system: holds a secret from the environment (Use [MY_TOKEN])" in result.output
    assert TOKEN not in result.output
