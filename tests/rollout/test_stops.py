"""What graders read of a reply that a stop string ended."""

import asyncio
import json

import pytest

from orchestrator.inference.engine import SamplingParams
from orchestrator.rollout.chat_model import ChatRequest, cut_at_stop
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.tape import TokenChatModel
from tests import templates, tiny
from tests.configs import write
from tests.loopback import Loopback, Reply
from tests.project import Project, rlrun, write_lines
from tests.rollout.test_agents import HELLO, Saying


@pytest.mark.parametrize(
    ("text", "stop", "read"),
    [
        ("<answer>7</answer> and", ["</answer>"], "<answer>7</answer>"),
        ("<answer>7", ["</answer>"], "<answer>7"),
        ("7</answer>", ["</answer>"], "7"),
        ("<answers>7</answer>", ["</answer>"], "<answers>7"),
        ("<code lang='c'>\nx\n</code>\nmore", ["\n</code>\n"], "<code lang='c'>\nx\n</code>\n"),
        ("<a>1</a> 2</a>\n", ["</a>\n"], "<a>1</a> 2"),
        ("[PYTHON]x[/PYTHON]y", ["[/PYTHON]"], "[PYTHON]x[/PYTHON]"),
        ("<a>1\n\n</a>", ["</a>", "\n\n"], "<a>1"),
        ("<a>1</a>\n", ["</a>\n", "</a>"], "<a>1</a>"),
    ],
)
def test_a_stop_string_stays_only_where_it_closes_an_open_tag(text, stop, read):
    assert cut_at_stop(text, stop, kept=stop) == read


@pytest.mark.parametrize(("kept", "read"), [(("</a>",), "<a>7</a>"), ((), "<a>7")])
def test_the_sampled_tokens_are_trained_on_whatever_is_read(kept, read):
    chat = Renderer(tiny.agent_tokenizer(templates.HERMES), {})
    conversation = TokenChatModel(Saying(chat, ["<a>7</a>x"]), chat).start_conversation(999)
    sampling = SamplingParams(99, stop=("</a>",), kept_stop=kept)
    reply = asyncio.run(conversation.reply(ChatRequest(HELLO, sampling)))
    assert reply.turn.text == reply.content == read
    assert conversation.segments[0].response_token_ids[:-1] == chat.encode("<a>7</a>x")


HARNESS = """
    import httpx

    class Own:
        def __init__(self, task):
            pass

        def run(self, chat_url):
            def ask(**more):
                body = {"model": "m", "messages": [{"role": "user", "content": "hi"}], **more}
                answer = httpx.post(f"{chat_url}/v1/chat/completions", json=body, verify=False)
                return answer.json()["choices"][0]["message"]["content"]

            return float([ask(), ask(stop="</answer>")] == ["<answer>7</answer>", "<answer>7"])
"""


def evaluated(folder, reply, *overrides):
    """Against a server that, like OpenAI's, removes the stop string and does not say so."""

    def answer(request):
        if not request.body:
            return Reply(404)
        text = reply
        for stop in request.body.get("stop", ()):
            text = text.partition(stop)[0]
        choice = {"message": {"content": text}, "finish_reason": "stop"}
        return Reply(body={"choices": [choice], "usage": {"completion_tokens": len(text)}})

    project = Project(folder, "far-away:8b")
    project.reward("return float(completion.endswith('</answer>'))")
    with Loopback(answer) as server:
        remote = f"topology={{engine='openai', url='{server.url}/v1'}}"
        stop = "rollout.stop=['</answer>', 'User:']"
        return project.run(remote, stop, *overrides, command=("eval",)).rollouts("eval")[0]


@pytest.mark.parametrize(
    ("reply", "read", "reward"),
    [
        ("<answer>7</answer> or 8", "<answer>7</answer>", 1),
        ("<answer>7", "<answer>7", 0),
        ("<answer>7 User: </answer>", "<answer>7 ", 0),
        ("7</answer>", "7", 0),
    ],
)
def test_an_endpoints_reply_is_cut_as_a_sampled_one_is(tmp_path, reply, read, reward):
    rollout = evaluated(tmp_path, reply)
    (turn,) = rollout["turns"]
    assert (turn["text"], turn["token_count"]) == (read, len(read))
    assert rollout["grade"]["reward"] == reward


def test_a_harness_does_not_get_back_its_own_stop_string(tmp_path):
    write(tmp_path / "own.py", HARNESS)
    files = f"factory='{tmp_path}/own.py:Own', train='{tmp_path}/train.jsonl'"
    environment = f"environment={{kind='python', {files}}}"
    assert evaluated(tmp_path, "<answer>7</answer>.", environment)["grade"]["reward"] == 1


def test_rlrun_grade_cuts_a_reply_as_a_run_does(tmp_path):
    config = """
        [rollout]
        stop = ["</answer>", "User:"]
        [environment]
        kind = "dataset"
        graders = [{ kind = "regex", pattern = "^<answer>7</answer>$" }]
    """
    replies = ["<answer>7</answer> or 8", "<answer>User:7</answer>", "<answer>7"]
    rows = write_lines(tmp_path / "rows.jsonl", [{"completion": each} for each in replies])
    printed = rlrun("grade", write(tmp_path / "config.toml", config), rows).stdout
    assert [json.loads(line)["reward"] for line in printed.splitlines()] == [1, 0, 0]
