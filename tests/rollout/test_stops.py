"""What graders read of a reply that a stop string ended."""

import asyncio
import json

import pytest

from orchestrator.inference.protocol import SamplingParams
from orchestrator.rollout.chat import Chat
from orchestrator.rollout.policy import ChatRequest
from orchestrator.rollout.stops import cut_at_stop
from orchestrator.rollout.token_policy import TokenPolicy
from tests import templates, tiny
from tests.configs import write
from tests.project import rlrun, write_lines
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
    chat = Chat(tiny.agent_tokenizer(templates.HERMES), {})
    conversation = TokenPolicy(Saying(chat, ["<a>7</a>x"]), chat).converse(999)
    sampling = SamplingParams(99, stop=("</a>",), kept_stop=kept)
    reply = asyncio.run(conversation.reply(ChatRequest(HELLO, sampling)))
    assert reply.turn.text == reply.content == read
    assert conversation.segments[0].response_token_ids[:-1] == chat.encode("<a>7</a>x")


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
