"""Against OpenEnv's own server."""

from pathlib import Path

import pytest

from orchestrator.runtime.http import HttpError
from tests.integrations.harness import play_session, said, start
from tests.soak.hub_training import train_on
from tests.soak.peers import peer_python, peer_server

pytestmark = pytest.mark.soak

APP = Path(__file__).parent / "packages" / "openenv_app.py"


def serve(kind, sessions, folder):
    python = peer_python("openenv", ["install", "openenv==0.10.0"])
    return peer_server([python, APP, kind, "{port}", sessions], folder)


@pytest.fixture(scope="module")
def game(tmp_path_factory):
    with serve("game", 1, tmp_path_factory.mktemp("game")) as url:
        yield {"kind": "openenv", "url": url}


def test_training_on_a_server_with_one_session(game, tmp_path):
    for rollout in train_on(game, tmp_path):
        assert rollout["grade"]["reward"] == pytest.approx(
            sum(t["reward"] for t in rollout["turns"])
        )
        assert "hush" not in str(rollout)


def test_the_limit_of_sessions_is_found(tmp_path):
    with serve("game", 5, tmp_path) as url:
        assert start(kind="openenv", url=url).capacity == 5


def test_the_episode_goes_on_after_invalid_actions(game):
    replies = ["ab", "a", "rude", "abcde"]
    opening, outcomes = play_session(replies, seed=1, reset={"shortest": 4}, **game)
    assert opening.messages == [{"role": "user", "content": "Say something of 5 letters."}]
    assert said(outcomes) == [
        "Guess 1 is off by 3.",
        "Error: `word`: String should have at least 2 characters",
        "Error: the action is invalid",
        "Guess 2 is off by 0.",
    ]
    assert [(o.reward, o.done) for o in outcomes] == [
        (0.25, False),
        (0, False),
        (0, False),
        (1, True),
    ]


def test_actions_as_calls(game):
    replies = [[("act", {})], [("act", {"word": "abc", "more": 1})], [("act", {"word": "abc"})]]
    opening, outcomes = play_session(replies, actions="tools", **game)
    assert list(opening.tools[0]["function"]["parameters"]["properties"]) == ["word"]
    assert [text[:13] for text in said(outcomes)] == [
        "Error: `word`",
        "Error: `more`",
        "Guess 1 is of",
    ]


@pytest.mark.parametrize("word", ["crash", "bug"])
def test_a_fault_of_the_server_is_no_observation(game, word):
    with pytest.raises(HttpError, match=game["url"]):
        play_session([word], **game)


def test_mcp_tools(tmp_path):
    replies = [[("height", {"hill": 3}), ("height", {"hill": "high"})], "21"]
    with serve("tools", 1, tmp_path) as url:
        opening, outcomes = play_session(replies, seed=3, kind="openenv", url=url)
    assert "How high is hill 3?" in opening.messages[0]["content"]
    assert [tool["function"]["name"] for tool in opening.tools] == ["height"]
    assert said(outcomes)[0] == "21"
    assert said(outcomes)[1].startswith("Error: ")
    assert [outcome.done for outcome in outcomes] == [False, True]
