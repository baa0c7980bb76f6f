"""Agents on the real packages, which know nothing of rlrun, in training and against its server."""

import asyncio
import json
import os
import subprocess
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import pytest
import tomli_w
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from orchestrator.environments.base import Harness
from orchestrator.records import Grade
from orchestrator.rollout.chat_templates import Renderer
from tests import tiny
from tests.model_server import DOUBLE, Reciting, byte_tokenizer, rlrun_serve
from tests.project import Run, rlrun, write_lines
from tests.serving.dialects import TEMPLATE
from tests.serving.test_reasoning_content import play_on
from tests.soak.peers import peer_python

pytestmark = pytest.mark.soak

AGENTS, KEY = Path(__file__).parent / "agents", "a-test-token"
PACKAGES = ["openai-agents", "anthropic", "langgraph", "langchain", "langchain-openai", "langchain-anthropic"]  # fmt: skip
NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
# Each framework writes a tool's schema its own way, and a model this small can learn only one prompt.
TOOL_NAMES = "{% for t in tools %}{{ t.function.name }}{% endfor %}"
SHORT = TEMPLATE.replace("{{ tools | tojson }}", TOOL_NAMES).replace("{{ m.tool_call_id }} ", "")
CHAT = Renderer(byte_tokenizer(SHORT), {})
SYSTEM, TEMPERATURE = {"role": "system", "content": "Be brief."}, 0.7


@pytest.fixture(scope="module")
def python():
    python = peer_python("agents", ["install", *PACKAGES])
    (packages,) = python.parents[1].glob("lib/*/site-packages")
    found = {each.name: each.version for each in distributions(path=[str(packages)])}
    print({name: found[name] for name in ("openai", *PACKAGES)})
    return python


def calling(number):
    """Its spelling is not the template's, so it survives only as the tokens that were sampled."""
    return f'[THINK] Ask.[/THINK]So: <tool_call>{{"arguments":{{"a":{number}}},"name":"double"}}</tool_call>'  # fmt: skip


def sent_back(thinking):
    """A server keeps no episode, so it shows an earlier reply in the template's spelling."""
    call = {"id": "c", "function": {"name": "double", "arguments": {"a": 21}}}
    reply = {"role": "assistant", "content": "So:", "reasoning_content": thinking, "tool_calls": [call]}  # fmt: skip
    return CHAT.render([reply], [], False).removeprefix("<s><assistant>").removesuffix("</s>")


def conversation(number, answer, first_reply=None):
    prompt = CHAT.render([SYSTEM, {"role": "user", "content": f"Double {number}"}], [DOUBLE])
    result = f"<user>double: {2 * number}</s><assistant>"
    return f"{prompt}{first_reply or calling(number)}</s>{result}[THINK]Done.[/THINK]{answer}</s>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has learnt by heart to call the tool, and then to tell the result half of the time."""
    texts = [conversation(n, answer) for n in (21, 12) for answer in (2 * n, "no")]
    sampled = [CHAT.encode(text) for text in texts]
    served = [CHAT.encode(conversation(21, 42, sent_back(thinking))) for thinking in ("Ask.", "")]
    pad = partial(pad_sequence, batch_first=True, padding_value=-100)
    labels = pad(list(map(torch.tensor, sampled + served)))
    rows = labels.clamp(min=0)
    for row in labels[len(sampled) :]:  # only their second reply is learnt
        row[: (row >= 0).sum() - len(CHAT.encode("[THINK]Done.[/THINK]42</s>"))] = -100
    weights = tiny.model(vocab_size=len(CHAT.tokenizer), hidden_size=64, max_position_embeddings=512)  # fmt: skip
    optimizer = torch.optim.Adam(weights.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps := 300)
    for _ in range(steps):
        optimizer.zero_grad()
        weights(rows, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.parameters(), 0.1)
        optimizer.step()
        schedule.step()
    weights.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    CHAT.tokenizer.save_pretrained(folder)
    return folder


def chance_of_the_right_answer(folder):
    ids = CHAT.encode(conversation(21, 42))
    with torch.no_grad():
        weights = AutoModelForCausalLM.from_pretrained(folder)
        return tiny.plain_logprobs(weights, ids[:-3], ids[-3:]).sum().exp().item()


@pytest.mark.parametrize("name", ["openai_agents_sdk", "anthropic_client", "langgraph_graph"])
def test_an_unchanged_agent_trains_and_then_runs_against_the_server(name, python, model, tmp_path):
    command = [str(python), str(AGENTS / f"{name}.py")]
    write_lines(tmp_path / "train.jsonl", [row := {"prompt": "Double 21", "answer": "42"}])
    write_lines(tmp_path / "eval.jsonl", [{"prompt": "Double 12", "answer": "24"}])
    environment = {"kind": "agent", "command": command, "env": NO_TELEMETRY, "graders": [{"kind": "exact"}]}  # fmt: skip
    config = {
        "model": {"base": str(model)},
        "environment": environment | {"train": "train.jsonl", "eval": "eval.jsonl"},
        "rollout": {"prompts_per_step": 1, "group_size": 4, "max_new_tokens": 100, "temperature": TEMPERATURE},
        "training": {"steps": 1, "learning_rate": 1e-4},
    }  # fmt: skip
    (tmp_path / "config.toml").write_text(tomli_w.dumps(config))
    result = rlrun("launch", tmp_path / "config.toml", "--run-dir", tmp_path / "run")
    assert result.exit_code == 0, result.output
    rollouts = Run(tmp_path / "run").rollouts("train")
    for rollout in rollouts:
        (segment,) = rollout["segments"]
        text = CHAT.decode(segment["prompt_token_ids"] + segment["response_token_ids"])
        assert text == conversation(21, 42 if rollout["grade"]["reward"] else "no")
    assert {rollout["grade"]["reward"] for rollout in rollouts} == {0, 1}
    tiny.assert_logprobs_reproduce(model, rollouts, TEMPERATURE)
    before, after = map(chance_of_the_right_answer, (model, tmp_path / "run/model"))
    print(f"{name}: the chance of the right answer went from {before:.3f} to {after:.3f}")
    assert after > before

    flags = "--api-key-env", "TOKEN"
    with rlrun_serve(tmp_path / "run", *flags, variables={"TOKEN": KEY}) as (_, url):
        urls = {"OPENAI_BASE_URL": url, "ANTHROPIC_BASE_URL": url.removesuffix("/v1")}
        variables = urls | NO_TELEMETRY | {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY}
        options = {"capture_output": True, "text": True, "timeout": 300}
        done = subprocess.run(command, input=json.dumps(row), env=variables, **options)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() in ("42", "no")


class TakingTurns(Reciting):
    def __init__(self, *replies):
        super().__init__(CHAT, "")
        self.replies = list(replies)

    async def sample(self, *request):
        self.text = self.replies.pop(0)
        return await super().sample(*request)


class Asking(Harness):
    def __init__(self, clients, way):
        self.clients, self.way, self.answer = clients, way, None

    async def run(self, chat):
        print(self.way, chat.url, file=self.clients.stdin, flush=True)
        self.answer = json.loads(await asyncio.to_thread(self.clients.stdout.readline))
        return Grade(1.0)


def test_the_other_ways_of_those_packages_keep_an_episode_in_one_segment(python):
    calls = calling(21) + calling(3).partition("So:")[2]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    faults, variables = {}, NO_TELEMETRY | {"PATH": os.defpath}
    with subprocess.Popen([python, AGENTS / "other_ways.py"], env=variables, **pipes) as clients:
        ways = json.loads(clients.stdout.readline())
        for way in ways:
            is_typed = way.endswith("typed")  # the client then takes any text for JSON
            first = calls.replace("So: ", "") if is_typed else calls
            replies = first, '[THINK]Done.[/THINK]{"result": 42}'
            rollout = play_on(TakingTurns(*replies), harness := Asking(clients, way), CHAT, turns=2)
            texts = [CHAT.decode(segment.token_ids) for segment in rollout.segments]
            is_whole = len(texts) == 1 and all(reply in texts[0] for reply in replies)
            is_told = bool(texts) and ("JSON Schema" in texts[0]) == is_typed
            if not (is_whole and is_told and harness.answer in ('{"result": 42}', {"result": 42})):
                faults[way] = harness.answer, texts
    print(f"{len(ways)} ways")
    assert not faults, "\n".join(f"{way}: {a}\n{texts}" for way, (a, texts) in faults.items())
