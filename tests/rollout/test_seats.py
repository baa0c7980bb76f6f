"""Episodes with several seats, on an engine whose replies are scripted."""

import asyncio
import sys
import textwrap
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import pytest

from orchestrator.config.model import ModelConfig
from orchestrator.environments.base import Harness
from orchestrator.environments.python.config import PythonEnvironmentConfig
from orchestrator.errors import RunError
from orchestrator.inference.engine import Sample, SamplingParams
from orchestrator.records import Grade, Task
from orchestrator.rollout.chat_model import ChatRequest
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.rollout.tape import TokenChatModel
from orchestrator.stages.fixed_seats import FixedPlayers
from tests import templates, tiny
from tests.endpoints import endpoint
from tests.loopback import Reply

HANDLERS = {}


class Engine:
    def __init__(self, renderer, reply):
        self.renderer, self.reply = renderer, reply

    async def sample(self, prompt, params, *_):
        text = self.reply(self.renderer.decode(list(prompt.token_ids)))
        ids = [*self.renderer.encode(text), tiny.EOS]
        return Sample(ids, [-1.0] * len(ids), "stop", 0)


@asynccontextmanager
async def recorder(handler):
    HANDLERS[url := f"url-{len(HANDLERS)}"] = handler
    yield url


async def ask(url, *texts):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return (await HANDLERS[url](ChatRequest(messages, SamplingParams(sys.maxsize)), None)).content


@pytest.fixture
def play(tmp_path):
    def play(source, reply=lambda _: "x", tasks=1, samples=1, evaluates=False, max_turns=2, **keys):
        file = tmp_path / "game.py"
        file.write_text(f"from {__name__} import ask\n{textwrap.dedent(source)}")
        if function := keys.pop("opponent", None):
            keys["opponent"] = {"function": f"{file}:{function}"}
        config = {"kind": "python", "factory": f"{file}:Game", "seats": ["a", "b"]} | keys
        environment = PythonEnvironmentConfig(**config).build(None)
        renderer = Renderer(tiny.agent_tokenizer(templates.HERMES), {})
        players = FixedPlayers(ModelConfig(base="none"), None, datetime.now(UTC))
        model = TokenChatModel(Engine(renderer, reply), renderer)
        runner = RolloutRunner(model, 64, recorder=recorder, players=players)
        requests = [
            GroupRequest(environment, Task(str(n), {"seed": n}), n, is_evaluation=evaluates)
            for n in range(tasks)
        ]

        async def run():
            try:
                limits = EpisodeLimits(SamplingParams(99), max_turns, 4000, 60)
                return await runner.run(requests, samples, limits)
            finally:
                await players.close()

        return asyncio.run(run())

    return play


def said(rollout):
    return [message["content"] for message in rollout.messages]


def outcomes(group):
    return [(each.seat, each.grade.status, each.grade.reward) for each in group.rollouts]


TALK = """
class Game:
    def prepare(self):
        return {"a": "you start", "b": "you answer"}
    def advance(self, turn):
        return turn.text, {"a": 1, "b": 0.25}, False
"""


def test_seats_take_turns_in_their_own_conversations_and_see_no_thinking(play):
    (group,) = play(TALK, lambda _: "<think>plan</think>hi")
    a, b = group.rollouts
    reply = "<think>plan</think>hi"
    assert said(a) == ["you start", reply, "hi", reply, "hi"]
    assert said(b) == ["you answer\n\nhi", reply, "hi", reply]
    assert [turn.reward for turn in a.turns] == [2, 2]
    assert [turn.reward for turn in b.turns] == [0.5, 0.25]
    assert outcomes(group) == [("a", "ok", 4), ("b", "ok", 1)]
    assert a.seat_rewards == {"a": 4, "b": 1}
    assert (a.sample, a.stop_reason) == (b.sample, b.stop_reason) == (0, "max_turns")
    assert sum(b.token_rewards) == 1


def test_a_seat_whose_thinking_never_ends_gains_nothing_from_any_move(play):
    (group,) = play(TALK, lambda prompt: "<think>plan" if "start" in prompt else "hi")
    assert outcomes(group) == [("a", "ok", 0), ("b", "ok", 1)]
    assert "plan" not in str(said(group.rollouts[1]))


def test_the_object_may_name_the_next_seat_by_number_and_give_each_its_tools(play):
    game = """
    class Game:
        def __init__(self):
            self.tools, self.seat = {1: [self.look]}, 1
        def look(self):
            '''Looks.'''
            return "a card"
        def prepare(self):
            return "go"
        def advance(self, turn):
            return None, 0, not turn.tool_calls
        def grade(self, messages):
            return {0: {"won": 1, "time": -0.5}}
    """
    call = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
    (group,) = play(game, lambda prompt: "done" if "a card" in prompt else call, seats=2)
    idle, mover = group.rollouts
    assert (said(mover), len(mover.tools)) == (["go", "", "a card", "done"], 1)
    assert (idle.turns, idle.tools, idle.grade.components) == ([], [], {"won": 1, "time": -0.5})
    assert outcomes(group) == [("0", "ok", 0.5), ("1", "ok", 0)]
    assert group.trainable == [mover]


@pytest.mark.parametrize(
    ("advance", "grade", "message"),
    [
        ("'x', 1, True", "0", "did not say whose it is"),
        ("'x', {'A': 1}, True", "0", "a reward names `A`, which is no seat; did you mean `a`"),
        ("{'a': 'x', 'c': 'y'}, 0, True", "0", "an observation names `c`"),
        ("'x', {'b': [1, 2]}, True", "0", "the tokens are those of `a`"),
        ("'x', 0, True", "{'won': 1, 'lost': -1}", "the final reward names `won`"),
        ("None, 0, False", "0", "`b` is to move, but has been told nothing"),
    ],
)
def test_a_reward_or_an_observation_without_a_seat_stops_the_run(play, advance, grade, message):
    game = f"""
    class Game:
        def prepare(self):
            return "go"
        def advance(self, turn):
            return {advance}
        def grade(self, messages):
            return {grade}
    """
    with pytest.raises(RunError, match=message):
        play(game)


FRAGILE = """
class Game:
    def __init__(self, seed):
        self.seed = seed
    def prepare(self):
        return {"a": f"first {self.seed}", "b": f"second {self.seed}"}
    def advance(self, turn):
        int(turn.text)
        return turn.text, 0, turn.seat == "b"
    def grade(self, messages):
        return {"a": 2, "b": -2}

def rambles(messages, task):
    return "no" if task["seed"] else "1"

def chokes(messages):
    return str(1 // ("7" not in messages[-1]["content"]))

def is_down(messages, task):
    if task["seed"]:
        raise ConnectionRefusedError(111, "refused")
    return "1"
"""


def test_a_failure_is_charged_to_the_seat_whose_move_caused_it(play):
    def reply(prompt):
        return "no" if "first 1" in prompt or "second 2" in prompt else "1"

    fine, first, second = play(FRAGILE, reply, tasks=3)
    assert outcomes(fine) == [("a", "ok", 2), ("b", "ok", -2)]
    assert outcomes(first)[0] == ("a", "failed", -2)
    assert outcomes(second)[1] == ("b", "failed", -2)
    assert [each.seat for each in (*first.trainable, *second.trainable)] == ["a", "b"]


def test_an_evaluation_rotates_the_seats_and_an_opponents_fault_is_no_score(play):
    fine, broken = play(FRAGILE, lambda _: "1", 2, 2, evaluates=True, opponent="rambles")
    assert outcomes(fine) == [("a", "ok", 2), ("b", "ok", -2)] * 2
    assert [each.sample for each in fine.rollouts] == [0, 1, 2, 3]
    assert outcomes(broken) == [("a", "error", None), ("b", "error", None)] * 2
    assert "after a reply of the fixed seat `b`" in broken.rollouts[0].grade.detail


def test_a_function_that_is_down_is_an_outage(play):
    _, down = play(FRAGILE, lambda _: "1", tasks=2, evaluates=True, opponent="is_down")
    assert outcomes(down) == [("a", "error", None), ("b", "error", None)]


def test_a_reply_cannot_escape_its_score_by_breaking_a_function(play):
    def reply(prompt):
        return "7" if "first 1" in prompt else "1"

    _, broken = play(FRAGILE, reply, tasks=2, evaluates=True, opponent="chokes")
    assert outcomes(broken) == [("a", "failed", -2), ("b", "ok", -2)]


def test_an_endpoint_that_refuses_is_an_outage(play):
    with endpoint(lambda _: Reply(401, {"error": {"message": "bad key"}})) as server:
        (group,) = play(TALK, fixed_seats={"b": {"url": f"{server.url}/v1", "model": "m"}})
    assert outcomes(group) == [("a", "error", None)]
    assert "the fixed seat `b`" in group.rollouts[0].grade.detail


def test_a_harness_gets_a_url_for_each_seat(play):
    game = """
    class Game:
        async def run(self, urls):
            await ask(urls["b"], "after " + await ask(urls["a"], "go"))
            return {"a": 1, "b": -1}
    """
    (group,) = play(game, samples=2)
    assert outcomes(group) == [("a", "ok", 1), ("b", "ok", -1)] * 2
    assert [said(each) for each in group.rollouts[:2]] == [["go", "x"], ["after x", "x"]]
    assert not group.has_signal


@pytest.mark.parametrize(
    ("calls", "reward", "sign"),
    [
        ([["go"], ["go", "x", "on"]], {"A": 1, "B": 0}, "its keys look like players"),
        ([["buy"], ["sell"]], {"buyer": 1, "seller": -1}, "its values cancel"),
        ([["buy"], ["sell"]] * 2, {"buyer": 0.7, "seller": 0.3}, "conversations took turns"),
        ([["go"], ["go", "x", "on"]], {"right": 1, "length": -1}, None),
        ([["plan"], ["help"], ["plan"]], {"right": 1, "length": -0.5}, None),
        ([["plan"], ["solve"]], {"correct": 1, "penalty": -1}, None),
        ([["solve"], ["check"]] * 2, {"answer": 1, "format": 0.5}, None),
        ([["go"], ["go", "x", "on"]], {"first": 0, "second": 1}, None),
        ([["one"], ["two"]], {"1": 1, "2": 0}, None),
        ([["go"], ["go", "x", "on"]], {"0": 1, "1": -1}, "its keys look like players"),
    ],
)
def test_rewards_by_seat_are_not_added_up_where_no_seats_were_declared(play, calls, reward, sign):
    game = f"""
    class Game:
        async def run(self, url):
            for texts in {calls}:
                await ask(url, *texts)
            return {reward}
    """
    if sign:
        with pytest.raises(RunError, match=f"{sign}.*Set seats = "):
            play(game, seats=None, max_turns=4)
    else:
        (group,) = play(game, seats=None, max_turns=4)
        assert group.rewards == [sum(reward.values())]


def test_parts_that_may_be_players_get_one_warning(play, caplog):
    game = """
    class Game:
        async def run(self, url):
            await ask(url, "for"), await ask(url, "against")
            return {"alice": 1, "bob": -1}
    """
    play(game, seats=None, samples=2)
    assert caplog.text.count('the rewards "alice", "bob" are added up') == 1


def test_a_session_that_plays_both_sides_in_one_conversation_is_stopped_too(play):
    game = """
    class Game:
        def prepare(self):
            return "go"
        def advance(self, turn):
            return "on", 0, False
        def grade(self, messages):
            return {"white": 1, "black": -1}
    """
    with pytest.raises(RunError, match=r"read `turn\.seat`"):
        play(game, seats=None)


def test_a_call_that_names_no_seat_stops_the_run(play, monkeypatch):
    class Unchanged(Harness):
        async def run(self, chat):
            await ask(chat.url, "go")
            return dict.fromkeys(chat.seat_urls, Grade(1.0))

    target = "orchestrator.environments.python.environment.PythonEnvironment.open"
    monkeypatch.setattr(target, lambda *_: Unchanged())
    with pytest.raises(RunError, match="a URL that names none of them"):
        play(TALK)
