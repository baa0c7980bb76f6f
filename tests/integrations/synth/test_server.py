"""The routes of `rlrun serve-env`, as synth-ai's clients call them."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("uvicorn")

from orchestrator.errors import InputError
from orchestrator.integrations.games.wordle import WordleConfig, split_words
from orchestrator.integrations.synth.server import service
from tests.integrations.harness import chat_server
from tests.integrations.synth.serving import GAMES, OWN, served, write_config
from tests.loopback import Loopback, Reply
from tests.project import rlrun, write_lines

WORDS, HELD_OUT_WORDS = split_words(WordleConfig(kind="wordle"))
COUNTER = """
    import pathlib, random
    class Own:
        def __init__(self): self.total = 0
        def prepare(self): return "Add."
        def advance(self, turn):
            if turn.answer == "raise": raise KeyError("hidden-gold")
            if turn.answer == "down": raise ConnectionRefusedError(111, "hidden-gold")
            self.total += random.random() if turn.answer == "random" else 1
            return str(self.total), 1, False, {"gold": "hidden-gold"}
        def grade(self, messages): return 10
        def close(self):
            with pathlib.Path(__file__).with_name("closed").open("a") as file: file.write("x")
"""
SAVES = """
        def snapshot(self): return repr(self.total).encode()
"""
RESTORES = """
        def restore(self, state): self.total = float(state)
"""


@pytest.fixture(scope="module")
def games(tmp_path_factory):
    with served(write_config(tmp_path_factory.mktemp("games"), GAMES)) as client:
        yield client


def closed(folder):
    """The server tries one episode as it starts."""
    return len((folder / "closed").read_text()) - 1


def policy(client, url, env=None, expect=200, **config):
    config |= {"inference_url": url, "model": "m"}
    body = {"policy_name": "wordle-react", "rl_run_id": "run", "config": config}
    return client.call("/policy/create", expect, bound_env_id=env and env["env_id"], **body)


def rollout(client, url, name, turns, expect=200, run="rollout"):
    policy = {"config": {"inference_url": url, "model": "m"}}
    body = {"env": {"env_name": name}, "policy": policy, "ops": ["agent", "env"] * turns}
    return client.call("/rollout", expect, run_id=run, **body)


def test_wordle_is_won_and_its_word_is_told_only_by_the_winning_guess(games):
    games.heard = ""
    env = games.create("Wordle", seed=3, config={"word_length": 5, "max_guesses": 6})
    first = games.step(env, guess=WORDS[3][:4] + "q")
    saved = games.call("/env/snapshot", env_id=env["env_id"])
    assert WORDS[3] not in games.heard
    assert first["observation"]["feedback"] == ["GGGGB"]
    assert (first["reward"], first["done"], first["step_idx"]) == (0.4, False, 1)
    won = games.step(env, guess=WORDS[3])
    assert (won["reward"], won["done"], won["truncated"]) == (pytest.approx(1.1), True, False)
    assert won["observation"]["status"] == "won"
    assert games.step(env, guess=WORDS[3])["reward"] == 0
    copy = games.call("/env/restore", snapshot_id=saved["snapshot_id"])
    assert copy["observation"] == first["observation"]
    assert games.step(copy, guess=WORDS[3]) == won


def test_a_seed_picks_a_task_of_its_split_and_a_reset_keeps_the_split(games):
    env = games.create("wordle", seed=len(HELD_OUT_WORDS) + 1, config={"split": "test"})
    assert games.step(env, guess=HELD_OUT_WORDS[1])["done"]
    assert games.call("/env/reset", env_id=env["env_id"], seed=2)["step_idx"] == 0
    assert games.step(env, guess=HELD_OUT_WORDS[2])["done"]


@pytest.mark.parametrize(
    "calls",
    [
        [{"tool": "interact", "args": {"action": "move_left"}}, {"name": "go", "args": {"to": "up"}}],
        [{"tool_name": "interact_many", "arguments": '{"actions": [3, 5], "why": "x"}'}],
        [{"tool": "rlrun_reply", "args": {"content": f"I go {way}."}} for way in ("left", "up")],
    ],
)  # fmt: skip
def test_moves_are_read_from_each_form_of_call(games, calls):
    env, plain = (games.create("Sokoban", config={"difficulty": "easy"}) for _ in range(2))
    state = games.call("/env/step", env_id=env["env_id"], tool_calls=calls)
    expected = [games.step(plain, action=way)["observation"]["text"] for way in ("left", "up")]
    told = [each["content"] for each in state["observation"]["messages"][2::2]]
    assert told == expected
    assert not any("Invalid" in each for each in told)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ({"env_name": "wordel"}, "did you mean `wordle`"),
        ({"config": {"word_length": 4}}, "config.word_length: can only be 5"),
        ({"config": {"target_word": "crane"}}, "`target_word` is not a setting"),
        ({"config": {"split": "dev"}}, "no `dev` tasks"),
        ({"seed": "1"}, "seed"),
        ({"rl_run_id": None}, "rl_run_id"),
    ],
)
def test_a_bad_request_is_named(games, body, fault):
    body = {"env_name": "wordle", "rl_run_id": "run"} | body
    assert fault in games.call("/env/create", 422, **body)["detail"]


def test_unknown_ids_routes_and_methods_have_their_statuses(games):
    env = games.create("wordle")
    assert games.call("/env/terminate", env_id=env["env_id"]) == {"ok": True}
    games.call("/env/terminate", 404, env_id=env["env_id"])
    games.step(env, 404, guess="crane")
    games.call("/env/restore", 404, snapshot_id="../../etc")
    games.call("/run/abort", 404, run_id="unknown")
    games.call("/branch", 404)
    games.call("/info", 405)
    assert games.get("/env/create").status_code == 405


def test_without_a_token_web_pages_are_refused(games):
    assert games.get("/info", headers={"Host": "example.org"}).status_code == 403
    assert games.post("/env/create", content=b"{}").status_code == 415


def test_a_token_is_needed_by_all_but_health_and_is_never_sent_on(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", token := "quartz0badger1willow2")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-heron3maple4otter5")
    config = write_config(tmp_path, GAMES)
    with served(config, "TOKEN", ["wordle"]) as client, chat_server("crane") as model:
        assert client.get("/health").json() == {"status": "healthy", "authorized": False}
        client.create("wordle", 401)
        assert client.get("/info", headers={"X-API-Key": token[:-1]}).status_code == 401
        client.headers["X-API-Key"] = token
        assert list(client.get("/info").json()["environments"]) == ["wordle"]
        rollout(client, model.url, "wordle", turns=1)
    assert [each.authorization for each in model.requests] == [None]
    result = rlrun("serve-env", config, "--host", "0.0.0.0")
    assert (result.exit_code, "needs a token" in result.stderr) == (2, True)


@pytest.mark.parametrize("first", ["I guess crane.", ("interact", {"guess": "crane"})])
@pytest.mark.parametrize("route", ["", "/v1", "/v1/chat/completions"])
def test_a_policy_plays_by_text_or_by_calls(games, first, route):
    with chat_server(first, WORDS[0]) as model:
        state = env = games.create("wordle")
        made = policy(games, model.url + route, env, use_tools=True, temperature=0.5)
        for _ in range(2):
            calls = games.call("/policy/step", observation=state["observation"], **made)
            state = games.call("/env/step", env_id=env["env_id"], tool_calls=calls["tool_calls"])
            saved = games.call("/policy/snapshot", **made)
            games.call("/policy/terminate", **made)
            made = games.call("/policy/restore", snapshot_id=saved["snapshot_id"])
        assert games.call("/policy/step", observation={}, dry_run=True, **made)["tool_calls"] == []
    assert state["observation"]["guesses"] == ["crane", WORDS[0]]
    assert [each.path for each in model.requests] == ["/v1/chat/completions"] * 2
    last = model.requests[-1].body
    assert (last["temperature"], len(last["messages"])) == (0.5, 3)
    assert last["tools"][0]["function"]["parameters"]["required"] == ["guess"]


def test_a_policy_refuses_settings_that_it_would_ignore(games):
    assert "top_k" in policy(games, "http://127.0.0.1", expect=422, top_k=3)["detail"]
    assert "inference_url" in policy(games, "file:///model", expect=422)["detail"]


def test_a_model_that_refuses_gives_an_error_and_no_reward(games):
    with Loopback(lambda _: Reply(401)) as model:
        assert "gave no reply" in rollout(games, model.url, "wordle", 2, expect=502)["detail"]
    assert games.status("rollout") == "completed"


def test_a_rollout_that_runs_out_of_turns_or_context_is_graded(tmp_path):
    with served(write_config(tmp_path, OWN, COUNTER)) as client, chat_server("a", "b") as model:
        for turns, rewards in ((1, [11]), (5, [1, 11])):
            played = rollout(client, model.url, None, turns)
            assert [step["reward"] for step in played["trajectories"][0]["steps"]] == rewards
            assert played["metrics"]["mean_return"] == sum(rewards)
        assert closed(tmp_path) == 2


def test_an_abort_ends_a_rollout_that_waits_for_its_model(tmp_path):
    asked, released = threading.Event(), threading.Event()
    model = Loopback(lambda _: (asked.set(), released.wait(), Reply(401))[-1])
    with (
        served(write_config(tmp_path, OWN, COUNTER)) as client,
        model,
        ThreadPoolExecutor() as pool,
    ):
        playing = pool.submit(rollout, client, model.url, None, 2)
        try:
            assert asked.wait(60)
            assert client.status("rollout") == "running"
            client.call("/run/abort", run_id="rollout")
            assert playing.result()["aborted"]
        finally:
            released.set()
        assert (client.status("rollout"), closed(tmp_path)) == ("aborted", 1)


@pytest.mark.parametrize(
    ("methods", "move", "status"),
    [("", "one", 200), ("", "random", 409), (SAVES, "one", 200), (SAVES + RESTORES, "random", 200)],
)
def test_a_restore_gives_the_same_state_or_says_that_it_cannot(tmp_path, methods, move, status):
    with served(write_config(tmp_path, OWN, COUNTER + methods)) as client:
        client.step(env := client.create("python"), answer=move)
        saved = client.call("/env/snapshot", env_id=env["env_id"])
        copy = client.call("/env/restore", status, snapshot_id=saved["snapshot_id"])
        if status == 200:
            assert client.step(copy, answer="one") == client.step(env, answer="one")


def test_failures_are_statuses_whose_causes_stay_in_the_log(tmp_path, caplog):
    with served(write_config(tmp_path, OWN, COUNTER)) as client:
        for move, status in (("one", 200), ("raise", 500), ("down", 503)):
            client.step(client.create("python"), status, answer=move)
        assert closed(tmp_path) == 2
    assert "hidden-gold" not in client.heard
    assert "KeyError: 'hidden-gold'" in caplog.text


def test_a_data_set_is_graded_and_its_gold_is_kept(tmp_path):
    rows = [{"prompt": f"Question {n}", "answer": "zebra"} for n in range(20)]
    write_lines(tmp_path / "rows.jsonl", rows)
    text = '[environment]\nkind = "dataset"\ntrain = "rows.jsonl"\ngraders = [{ kind = "exact" }]'
    with served(write_config(tmp_path, text)) as client:
        assert client.step(client.create("dataset"), answer="horse")["reward"] == 0
        assert "zebra" not in client.heard
        assert client.step(client.create("dataset"), tool="submit", x="zebra")["reward"] == 1


def test_episodes_are_bounded_and_those_that_are_over_make_room(tmp_path):
    with served(write_config(tmp_path, OWN, COUNTER), max_episodes=2) as client:
        first, second = client.create("python"), client.create("python", run="other")
        assert "--max-episodes" in client.create("python", 429)["detail"]
        client.step(first, answer="one")
        assert client.step(first, tool="rlrun_end")["reward"] == 10
        client.create("python")
        client.step(first, 404, answer="one")
        client.call("/run/abort", run_id="other")
        client.step(second, 404, answer="one")
        assert (client.status(), closed(tmp_path)) == ("running", 2)
    assert closed(tmp_path) == 3


def test_an_environments_own_limit_holds(tmp_path):
    with served(write_config(tmp_path, OWN + "max_episodes = 1", COUNTER)) as client:
        env = client.create("python")
        assert "`max_episodes`" in client.create("python", 429)["detail"]
        client.call("/env/reset", env_id=env["env_id"])


def test_what_is_idle_is_closed(tmp_path):
    with served(write_config(tmp_path, OWN, COUNTER), idle_s=0.02) as client:
        env, deadline = client.create("python"), time.monotonic() + 60
        while client.status() == "running" or not closed(tmp_path):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        client.step(env, 404, answer="one")


def test_the_oldest_snapshots_give_way(games, monkeypatch):
    def snapshot():
        return games.call("/env/snapshot", env_id=env["env_id"])

    env = games.create("wordle")
    monkeypatch.setattr(service, "MAX_SNAPSHOT_BYTES", 2 * snapshot()["size"])
    for saved, status in zip([snapshot() for _ in range(3)], (404, 200, 200), strict=True):
        games.call("/env/restore", status, snapshot_id=saved["snapshot_id"])


@pytest.mark.parametrize(
    ("text", "source", "reason"),
    [
        (OWN, "class Own:\n def run(self, url): return 1", "calls the model itself"),
        ('[environment]\nkind = "synth_task_app"', None, "calls the model itself"),
        (OWN + "seats = 2", COUNTER, "several seats"),
        (OWN, "class Own:\n def prepare(self): return 1 / 0", "ZeroDivisionError"),
    ],
)
def test_what_cannot_be_served_is_refused_at_the_start(tmp_path, text, source, reason):
    with pytest.raises(InputError, match=reason), served(write_config(tmp_path, text, source)):
        pass
