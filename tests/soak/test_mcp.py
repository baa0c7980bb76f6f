"""Real MCP servers in training, and what is left of them after a run."""

import json
import os
import signal
import subprocess
import sys
from functools import partial

import pytest
import tomli_w
import torch
from torch.nn.utils.rnn import pad_sequence

from orchestrator.rollout.chat_templates import Renderer
from tests import tiny
from tests.environments.agents import running_in
from tests.model_server import byte_tokenizer
from tests.project import ROOT, Run, rlrun, write_lines
from tests.sandbox.driving import eventually
from tests.serving.dialects import TEMPLATE
from tests.soak.peers import peer_python, peer_server

pytestmark = pytest.mark.soak

# A model this small can learn only a few prompts, so it is shown only the names of the tools.
TOOL_NAMES = "{% for t in tools %}{{ t.function.name }}{% endfor %}"
SHORT = TEMPLATE.replace("{{ tools | tojson }}", TOOL_NAMES).replace("{{ m.tool_call_id }} ", "")
CHAT = Renderer(byte_tokenizer(SHORT), {})
QUERY = "read_query", {"query": "SELECT 6*7 AS n"}, "[{'n': 42}]"
CLOCK = "get_current_time", {"timezone": "Asia/Tokyo"}, None
SERVER = """
import sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("numbers")

@server.tool()
def read_query(query: str) -> str:
    return "[{'n': 42}]"

server.run(sys.argv[1], port=int(sys.argv[2]))
"""


def first_turn(name, arguments):
    prompt = CHAT.render([{"role": "user", "content": "Ask"}], [{"type": "function", "function": {"name": name}}])  # fmt: skip
    return (
        f"{prompt}<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call></s>"
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has learnt by heart to call either tool, and to tell a query's result half of the time."""
    asked = f"{first_turn(*QUERY[:2])}<user>read_query: {QUERY[2]}</s><assistant>"
    texts = f"{asked}42</s>", f"{asked}no</s>", first_turn(*CLOCK[:2])
    pad = partial(pad_sequence, batch_first=True, padding_value=-100)
    labels = pad([torch.tensor(CHAT.encode(text)) for text in texts])
    weights = tiny.model(vocab_size=len(CHAT.tokenizer), hidden_size=64, max_position_embeddings=1024)  # fmt: skip
    optimizer = torch.optim.Adam(weights.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps := 250)
    for _ in range(steps):
        optimizer.zero_grad()
        weights(labels.clamp(min=0), labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.parameters(), 0.1)
        optimizer.step()
        schedule.step()
    weights.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    CHAT.tokenizer.save_pretrained(folder)
    return folder


def program(name):
    """The SQLite server was written for the package's first release."""
    needs = ["mcp<2"] * (name == "mcp-server-sqlite")
    return str(peer_python(name, ["install", name, *needs]).with_name(name))


def sqlite(**keys):
    command = [program("mcp-server-sqlite"), "--db-path", "notes.db"]
    return {"command": command, "tools": ["read_query"]} | keys


def configured(folder, model, server, steps=1):
    for name in ("train", "eval"):
        write_lines(folder / f"{name}.jsonl", [{"prompt": "Ask", "answer": "42"}])
    config = {
        "model": {"base": str(model)},
        "environment": {"kind": "dataset", "train": "train.jsonl", "eval": "eval.jsonl", "mcp": [server], "graders": [{"kind": "exact"}]},
        "rollout": {"prompts_per_step": 1, "group_size": 6, "max_new_tokens": 100, "max_turns": 2, "temperature": 0.7},
        "training": {"steps": steps, "learning_rate": 1e-4},
    }  # fmt: skip
    (folder / "config.toml").write_text(tomli_w.dumps(config))
    return "launch", folder / "config.toml", "--run-dir", folder / "run"


def results(rollout):
    return [each["content"] for each in rollout["messages"] if each["role"] == "tool"]


def assert_trains(folder, model, server):
    result = rlrun(*configured(folder, model, server))
    assert result.exit_code == 0, result.output
    rollouts, (step,) = Run(folder / "run").rollouts("train"), Run(folder / "run").metrics
    assert [results(each) for each in rollouts] == [[QUERY[2]]] * 6
    assert {each["grade"]["reward"] for each in rollouts} == {0, 1}
    assert step["grad_norm"] > 0
    tiny.assert_logprobs_reproduce(model, rollouts, 0.7)
    assert running_in(folder) == []


@pytest.mark.parametrize("scope", ["run", "episode"])
def test_the_sqlite_server_is_called_in_training(tmp_path, model, scope):
    assert_trains(tmp_path, model, sqlite(scope=scope))


def test_the_time_server_is_called_in_training(tmp_path, model):
    server = {"command": [program("mcp-server-time")], "tools": [CLOCK[0]]}
    result = rlrun(*configured(tmp_path, model, server))
    assert result.exit_code == 0, result.output
    told = [json.loads(results(each)[0]) for each in Run(tmp_path / "run").rollouts("train")]
    assert [each["datetime"][-6:] for each in told] == ["+09:00"] * 6
    assert running_in(tmp_path) == []


@pytest.mark.parametrize(("transport", "path"), [("streamable-http", "mcp"), ("sse", "sse")])
def test_a_server_on_the_package_is_called_over_http(tmp_path, model, transport, path):
    (home := tmp_path / "home").mkdir()
    with peer_server([sys.executable, "-c", SERVER, transport, "{port}"], home) as url:
        for scope in ("run", "episode"):
            (folder := tmp_path / scope).mkdir()
            assert_trains(folder, model, {"url": f"{url}/{path}", "scope": scope})


def test_no_server_outlives_a_run_that_fails(tmp_path, model):
    (tmp_path / "rewards.py").write_text("def score(completion): raise ConnectionRefusedError(111, 'down')")  # fmt: skip
    grader = f"environment.graders=[{{kind='python', function='{tmp_path}/rewards.py:score'}}]"
    result = rlrun(*configured(tmp_path, model, sqlite()), "--set", grader)
    assert result.exit_code == 1, result.output
    assert (tmp_path / "notes.db").exists()
    assert running_in(tmp_path) == []


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
@pytest.mark.parametrize("scope", ["run", "episode"])
def test_no_server_outlives_a_run_that_gets_a_signal(tmp_path, model, scope, ending):
    server = sqlite(scope=scope)
    # The daemon would not end with the server's stdin.
    server["command"] = ["sh", "-c", 'setsid sleep 600 >/dev/null & exec "$@"', "sh", *server["command"]]  # fmt: skip
    arguments = configured(tmp_path, model, server, steps=10_000)
    with subprocess.Popen([sys.executable, "-m", "orchestrator", *arguments], cwd=ROOT) as launch:
        try:
            has_trained = (tmp_path / "run/rollouts/train").exists
            eventually(lambda: has_trained() and ["sleep", "600"] in running_in(tmp_path), 300)
            launch.send_signal(ending)
            launch.wait(120)
        finally:
            launch.kill()
    eventually(lambda: running_in(tmp_path) == [], 0 if ending == signal.SIGINT else 10)


@pytest.mark.parametrize("release", ["1.30.0", "2.0.0"])
def test_the_quick_tests_pass_on_older_releases_of_the_package(release):
    python = peer_python(f"mcp-{release}", ["install", f"mcp=={release}"])
    (packages,) = python.parents[1].glob("lib/*/site-packages")
    variables = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{packages}"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/environments/test_mcp.py"]
    assert subprocess.run(command, cwd=ROOT, env=variables).returncode == 0
