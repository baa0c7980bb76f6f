"""Episodes with tools, resets and harnesses, on an engine that says what it is told to."""

import asyncio
import sys
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from orchestrator.environments.base import (
    Environment,
    Harness,
    InitialObservation,
    Session,
    StepResult,
)
from orchestrator.inference.engine import ContextLimitError, Sample, SamplingParams
from orchestrator.records import Grade, Task
from orchestrator.rollout import lockstep
from orchestrator.rollout.chat_model import ChatRequest
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.rollout.tape import TokenChatModel
from tests import templates, tiny

TOOLS = [{"type": "function", "function": {"name": "f"}}]
HELLO = [{"role": "user", "content": "hi"}]
ODD_CALL = 'hm <tool_call>{ "arguments":{"a":1},"name":"f" }</tool_call>'


class Saying:
    def __init__(self, chat, replies, seconds=0):
        self.chat, self.replies, self.seconds, self.requests = chat, list(replies), seconds, []

    async def sample(self, prompt, params, *_):
        prompt_ids = list(prompt.token_ids)
        self.requests.append((self.chat.decode(prompt_ids), params))
        await asyncio.sleep(self.seconds)
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        if isinstance(reply, BaseException):
            raise reply
        ids = [*self.chat.encode(reply), tiny.EOS]
        return Sample(ids, [-1.0] * len(ids), "stop", 0)


class Made(Environment):
    name = "made"

    def __init__(self, make, capacity=None):
        self.make, self.capacity = make, capacity

    def open(self, task, group_seed, seed):
        return self.make(task)


class Answering(Session):
    def __init__(self, respond):
        self.respond = respond

    async def prepare(self):
        return InitialObservation(HELLO, TOOLS)

    async def advance(self, turn):
        outcome = self.respond(turn)
        return await outcome if asyncio.iscoroutine(outcome) else outcome


def run_tools(turn):
    results = [call.result(call.fault or "ok") for call in turn.tool_calls]
    return StepResult(results, done=not results)


ANSWERS = {}


@asynccontextmanager
async def recorder(answer):
    ANSWERS[url := f"secret-{id(answer)}"] = answer
    yield url


class Driving(Harness):
    def __init__(self, drive):
        self.drive = drive

    async def run(self, chat):
        async def ask(messages, sampling=None, **options):
            request = ChatRequest(messages, sampling or SamplingParams(sys.maxsize), **options)
            return await ANSWERS[chat.url](request, None)

        ask.url = chat.url
        return await self.drive(ask)


def play(
    make,
    replies,
    template=templates.HERMES,
    tasks=1,
    seconds=0,
    capacity=None,
    deterministic=True,
    **changes,
):
    chat = Renderer(tiny.agent_tokenizer(template), {})
    engine = Saying(chat, replies, seconds)
    rules = {"max_turns": 4, "max_total_tokens": 4000, "timeout_s": 60} | changes
    player = RolloutRunner(TokenChatModel(engine, chat), 64, deterministic, recorder=recorder)
    environment = Made(make, capacity)
    draws = [GroupRequest(environment, Task(str(n), {}), n) for n in range(tasks)]
    playing = player.run(draws, 1, EpisodeLimits(SamplingParams(99, 0.7), **rules))
    groups = asyncio.run(asyncio.wait_for(playing, 30))
    return [group.rollouts[0] for group in groups], engine.requests


def test_a_result_has_the_id_that_the_model_wrote_unless_it_wrote_that_twice():
    template = templates.HERMES.replace("c.function | tojson", "dict(c.function, id=c.id) | tojson")
    call = '<tool_call>{"name": "f", "arguments": {}, "id": "mine"}</tool_call>'
    (rollout,), _ = play(lambda _: Answering(run_tools), [call * 2, "bye"], template)
    first, second = (each["tool_call_id"] for each in rollout.messages if each["role"] == "tool")
    assert first == "mine"
    assert second.startswith("call_")


@pytest.mark.parametrize("template", [templates.HERMES, tiny.TEMPLATE])
def test_a_call_stays_as_it_was_sampled_and_a_malformed_one_is_answered(template):
    (rollout,), requests = play(
        lambda _: Answering(run_tools), [ODD_CALL, "<tool_call>{", "bye"], template
    )
    assert (len(rollout.segments), rollout.stop_reason, rollout.tools) == (1, "done", TOOLS)
    assert ODD_CALL in requests[-1][0]
    assert "not valid JSON" in requests[-1][0]
    (call,) = rollout.messages[1]["tool_calls"]
    assert (rollout.messages[1]["content"], call["function"]) == (
        "hm",
        {"name": "f", "arguments": {"a": 1}},
    )
    assert rollout.messages[2]["tool_call_id"] == call["id"]
    assert rollout.messages[3] == {"role": "assistant", "content": "<tool_call>{"}


def test_a_reset_starts_a_new_context_and_keeps_the_old_turns():
    def respond(turn):
        return StepResult(
            [{"role": "user", "content": "anew"}], 1.0, turn.text == "c", resets=turn.text == "a"
        )

    (rollout,), requests = play(lambda _: Answering(respond), "abc")
    assert "hi" not in requests[1][0]
    assert [sum(segment.loss_mask) for segment in rollout.segments] == [2, 4]
    assert [turn.context_start for turn in rollout.turns] == [0, 2, 2]
    assert (rollout.grade.reward, len(rollout.messages)) == (3.0, 7)


def test_an_interrupted_episode_keeps_its_turns_and_names_the_operation():
    (rollout,), _ = play(
        lambda _: Answering(lambda t: StepResult(HELLO, 1 / len(t.text), False)), ["a", ""]
    )
    assert (rollout.failed_operation, rollout.stop_reason) == ("advance", "error")
    assert (rollout.grade.reward, [turn.reward for turn in rollout.turns]) == (None, [1.0, 0.0])


def test_a_conversation_that_the_template_refuses_costs_only_its_reward():
    picky = "{% if messages | length > 2 %}{{ raise_exception('too many') }}{% endif %}"
    (rollout,), _ = play(lambda _: Answering(run_tools), [ODD_CALL], picky + tiny.TEMPLATE + "")
    assert (rollout.failed_operation, rollout.grade.reward) == ("model", None)
    assert "too many" in rollout.grade.detail


def test_without_waves_a_slow_tool_holds_up_no_other_episode():
    others_done = asyncio.Event()

    def make(task):
        turns = []

        async def respond(turn):
            turns.append(turn)
            if task.id == "0":
                await others_done.wait()
            elif len(turns) == 3:
                others_done.set()
            return StepResult(HELLO, done=len(turns) == 3)

        return Answering(respond)

    rollouts, _ = play(make, ["a"], tasks=2, deterministic=False)
    assert [len(rollout.turns) for rollout in rollouts] == [3, 3]


@pytest.mark.parametrize("deterministic", [True, False])
def test_no_more_episodes_are_open_than_an_environment_holds(deterministic):
    counts = [0]

    class Counted(Answering):
        async def prepare(self):
            counts.append(counts[-1] + 1)
            return await super().prepare()

        async def close(self):
            await asyncio.sleep(0.01)
            counts.append(counts[-1] - 1)

    rollouts, _ = play(
        lambda _: Counted(run_tools), [ODD_CALL], tasks=7, capacity=2, deterministic=deterministic
    )
    assert (max(counts), counts[-1], {r.stop_reason for r in rollouts}) == (2, 0, {"max_turns"})


def test_a_harness_is_recorded_in_one_segment_and_held_to_the_runs_sampling():
    async def drive(ask):
        greedy = SamplingParams(500, temperature=0, stop=("zz",), seed=1)
        first = await ask(HELLO, greedy, tools=TOOLS)
        result = first.turn.tool_calls[0].result("ok")
        await ask([*HELLO, first.message, result], replace(greedy, max_new_tokens=5), tools=TOOLS)
        await ask([{"role": "user", "content": "other"}])
        return Grade(1.0)

    (rollout,), requests = play(lambda _: Driving(drive), [ODD_CALL, "bye"])
    assert [(p.temperature, p.max_new_tokens) for _, p in requests] == [
        (0.7, 99),
        (0.7, 5),
        (0.7, 99),
    ]
    assert len({params.seed for _, params in requests}) == 3
    assert (len(rollout.segments), [turn.context_start for turn in rollout.turns]) == (2, [0, 0, 4])
    assert [m["role"] for m in rollout.messages] == [
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
        "assistant",
    ]


def test_the_start_of_a_required_call_is_given_and_not_trained_on():
    async def drive(ask):
        reply = await ask(HELLO, tools=TOOLS, tool_choice="required", required_tool="f")
        return Grade(float(reply.turn.tool_calls[0].arguments["a"]))

    (rollout,), ((prompt, _),) = play(lambda _: Driving(drive), [' {"a": 7}}'])
    assert prompt.endswith('<assistant><tool_call>\n{"name": "f", "arguments":')
    assert (rollout.grade.reward, sum(rollout.segments[0].loss_mask)) == (7, 11)


async def shrugging(ask):
    """Takes any failure for a wrong answer."""
    try:
        while True:
            await ask(HELLO)
    except Exception:
        return Grade(-1.0)


def test_a_harness_that_is_stopped_at_the_turn_limit_keeps_its_reward():
    (rollout,), _ = play(lambda _: Driving(shrugging), ["a"], max_turns=2)
    assert (rollout.stop_reason, rollout.grade.reward, len(rollout.turns)) == ("max_turns", -1, 2)


def test_a_harness_cannot_hide_a_failure_behind_a_reward():
    with pytest.raises(MemoryError):
        play(lambda _: Driving(shrugging), ["a", MemoryError()])
    (unanswered,), _ = play(lambda _: Driving(shrugging), ["a"], max_total_tokens=2)
    assert unanswered.grade.reward is None


def test_a_harness_that_fails_at_a_limit_is_told_which():
    async def drive(ask):
        with pytest.raises(ContextLimitError):
            await ask(HELLO)
        raise ConnectionError("400")

    (rollout,), _ = play(lambda _: Driving(drive), ["a"], max_total_tokens=2)
    assert (rollout.stop_reason, rollout.grade.reward) == ("length", None)
    assert "rollout.max_total_tokens" in rollout.grade.detail


def test_a_rollouts_url_is_kept_out_of_its_error():
    async def drive(ask):
        raise ConnectionError(ask.url)

    (rollout,), _ = play(lambda _: Driving(drive), ["a"])
    assert rollout.grade.detail == "run: ConnectionError: [chat URL]"


def test_sampling_is_not_on_a_harnesss_clock_and_its_own_time_is():
    async def drive(ask):
        await ask(HELLO)
        await asyncio.sleep(60)

    (rollout,), _ = play(lambda _: Driving(drive), ["a"], seconds=0.4, timeout_s=0.2)
    assert (rollout.stop_reason, len(rollout.turns)) == ("timeout", 1)


def test_a_harness_that_plays_one_episode_at_a_time_does_not_hang_the_waves(monkeypatch):
    monkeypatch.setattr(lockstep, "HARNESS_WAIT_S", 0.05)
    lock = asyncio.Lock()

    async def drive(ask):
        async with lock:
            await ask(HELLO)
        return Grade(1.0)

    rollouts, _ = play(lambda _: Driving(drive), ["a"], tasks=5)
    assert [rollout.grade.reward for rollout in rollouts] == [1.0] * 5
