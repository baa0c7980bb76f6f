import asyncio
import random

import pytest
import torch

from orchestrator.environments.base import Environment, InitialObservation, Session, StepResult
from orchestrator.errors import RunError
from orchestrator.inference.builtin.engine import BuiltinEngine
from orchestrator.inference.engine import Sample, SamplingParams
from orchestrator.records import Grade, Task
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.rollout.tape import TokenChatModel
from orchestrator.runtime.concurrency import holding_slot
from tests import tiny

A, B, AB = (tiny.VOCABULARY.index(token) for token in ("a", "b", "ab"))
FORGETFUL = tiny.TEMPLATE.replace("m.content", "m.content if m.role != 'assistant' else 'x'")
HELLO = [{"role": "user", "content": "hi"}]


class Conversation(Environment):
    """An environment that is its own session: it answers each turn and pays a little for it."""

    name = "conversation"

    def __init__(self, turns=3, observation="go on", delay=lambda: 0, broken=None):
        self.turns, self.observation, self.delay, self.broken = turns, observation, delay, broken
        self.opened = self.closed = 0

    def open(self, task, group_seed, seed):
        self.opened += 1
        return ConversationSession(self)


class ConversationSession(Session):
    def __init__(self, environment):
        self.environment, self.turn = environment, 0

    async def wait(self, operation):
        await asyncio.sleep(self.environment.delay())
        if self.environment.broken == operation:
            raise ConnectionError("gone")

    async def prepare(self):
        await self.wait("prepare")
        return InitialObservation(HELLO)

    async def advance(self, turn):
        await self.wait("advance")
        self.turn += 1
        observation = {"role": "user", "content": self.environment.observation}
        return StepResult([observation], reward=0.25, done=self.turn == self.environment.turns)

    async def grade(self, messages):
        await self.wait("grade")
        return Grade(1.0)

    async def close(self):
        self.environment.closed += 1


class Scripted:
    async def sample(self, prompt, params, *_):
        return Sample([A, B, tiny.EOS], [-1.0, -2.0, -3.0], "stop", weights_version=4)


def play(environment, engine=None, template=tiny.TEMPLATE, player=None, size=1, **changes):
    rules = {"max_turns": 5, "max_total_tokens": 200, "timeout_s": 60} | changes
    rules = EpisodeLimits(SamplingParams(6, 0.8, stop_token_ids=frozenset({tiny.EOS})), **rules)
    chat = Renderer(tiny.tokenizer(template), {})
    player = RolloutRunner(
        TokenChatModel(engine or Scripted(), chat), **({"concurrency": 64} | (player or {}))
    )
    draws = [GroupRequest(environment, Task(f"t{n}", {}), seed=n) for n in range(size)]
    return [r for group in asyncio.run(player.run(draws, size, rules)) for r in group.rollouts]


def test_sampled_ids_are_kept_and_observations_are_masked():
    (rollout,) = play(Conversation(turns=2))
    (segment,) = rollout.segments
    observation = tiny.tokenizer().encode("<user>go on</s><assistant>", add_special_tokens=False)
    assert tiny.tokenizer().encode("ab", add_special_tokens=False) == [AB]
    assert segment.response_token_ids == [A, B, tiny.EOS, *observation, A, B, tiny.EOS]
    assert segment.loss_mask == [1] * 3 + [0] * len(observation) + [1] * 3
    assert rollout.messages[1] == {"role": "assistant", "content": "ab"}
    assert (rollout.grade.reward, rollout.stop_reason, rollout.weights_version) == (1.5, "done", 4)


@pytest.mark.parametrize(("template", "segments"), [(tiny.TEMPLATE, 1), (FORGETFUL, 3)])
def test_each_turn_is_recorded_in_the_context_it_saw(template, segments):
    model = tiny.model()
    rollouts = play(Conversation(), BuiltinEngine(model, tiny.detokenize), template, size=2)
    for rollout in rollouts:
        assert len(rollout.segments) == segments
        for s in rollout.segments:
            fresh = tiny.plain_logprobs(model, s.prompt_token_ids, s.response_token_ids, 0.8)
            assert (
                (fresh - torch.tensor(s.logprobs)) * torch.tensor(s.loss_mask)
            ).abs().max() < 1e-4


def test_timing_does_not_change_a_bit():
    def run(delay, **player):
        engine = BuiltinEngine(tiny.model(), tiny.detokenize)
        return play(Conversation(delay=delay), engine, player=player, size=3)

    def jitter():
        return random.random() / 50

    steady = run(lambda: 0)
    assert run(jitter) == steady
    assert len({str(rollout.messages) for rollout in steady}) == 9
    for placement in ({"in_lockstep": False}, {"concurrency": 2}):
        assert [r.messages for r in run(jitter, **placement)] == [r.messages for r in steady]


def test_the_turn_limit_and_the_context_end_an_episode_with_their_reasons():
    (limited,) = play(Conversation(), max_turns=2)
    assert (limited.stop_reason, len(limited.turns), limited.truncated) == ("max_turns", 2, False)
    (flooded,) = play(Conversation(observation="z" * 500))
    assert (flooded.stop_reason, len(flooded.turns), flooded.truncated) == ("length", 1, True)
    assert flooded.segments[0].loss_mask == [1, 1, 1]


def test_a_long_observation_is_cut():
    (rollout,) = play(Conversation(observation="z" * 500), max_observation_tokens=3)
    assert (rollout.stop_reason, rollout.messages[2]["content"]) == ("done", "zzz")


@pytest.mark.parametrize("operation", ["prepare", "advance", "grade"])
def test_a_failing_session_gives_no_reward_and_is_closed(operation):
    environment = Conversation(broken=operation)
    for rollout in play(environment, size=2):
        grade = rollout.grade
        assert (grade.reward, grade.detail) == (None, f"{operation}: ConnectionError: gone")
        assert f"in {operation}" in grade.traceback
    assert environment.closed == 4


def test_a_run_error_in_a_session_ends_the_batch():
    def give_up():
        raise RunError("no more restarts")

    with pytest.raises(RunError, match="no more restarts"):
        play(Conversation(delay=give_up))


def test_a_stalled_session_times_out():
    (rollout,) = play(Conversation(delay=lambda: 60), timeout_s=0.05)
    assert (rollout.stop_reason, rollout.grade.reward) == ("timeout", None)


def test_a_failing_engine_ends_the_batch_and_closes_every_session():
    class Broken:
        async def sample(self, *_):
            raise MemoryError

    environment = Conversation()
    with pytest.raises(MemoryError):
        play(environment, Broken(), size=2)
    assert environment.closed == environment.opened == 4


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_a_prompt_has_exactly_one_bos(template):
    chat = Renderer(tiny.tokenizer(template), {})
    ids = chat.encode_prompt(chat.render(HELLO, []))
    assert (ids[0], ids.count(tiny.BOS)) == (tiny.BOS, 1)


def test_thinking_that_the_template_opened_shows_in_the_reply():
    template = tiny.TEMPLATE + "{% if thinking %}<think>\n{% endif %}"
    for thinking, expected in ((True, "<think>\nab"), (False, "ab")):
        chat = Renderer(tiny.tokenizer(template), {"thinking": thinking})
        assert chat.reply_text([A, B], chat.render(HELLO, []), stop=()) == expected


def test_a_reply_ends_before_its_stop_string_or_any_declared_eos():
    chat = Renderer(tiny.tokenizer(), {}, declared_eos_ids=[2])
    assert chat.reply_text([A, A, B, A], "", stop=("ba", "z")) == "aa"
    assert (
        chat.reply_text([A, 2], "", stop=()) == chat.reply_text([A, tiny.EOS], "", stop=()) == "a"
    )


def test_a_cohort_is_graded_while_the_next_one_samples():
    samples, seen_by_graders = [], []

    class Counting(Scripted):
        async def sample(self, *request):
            samples.append(request)
            return await super().sample(*request)

    class Graded(Conversation):
        def open(self, *arguments):
            session = super().open(*arguments)
            session.grade = grade
            return session

    async def grade(messages):
        for _ in range(99):
            await asyncio.sleep(0)
        seen_by_graders.append(len(samples))
        return Grade(1.0)

    play(Graded(turns=1), Counting(), player={"concurrency": 3}, size=3)
    assert seen_by_graders[:3] == [6, 6, 6]


def test_waiting_in_line_is_not_on_an_episodes_clock():
    slots = asyncio.Semaphore(1)

    class Graded(Conversation):
        def open(self, *arguments):
            session = super().open(*arguments)
            session.grade = grade
            return session

    async def grade(messages):
        async with holding_slot(slots):
            await asyncio.sleep(0.05)
        return Grade(1.0)

    rollouts = play(Graded(turns=1), size=5, timeout_s=0.7)
    assert [rollout.stop_reason for rollout in rollouts] == ["done"] * 25


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_batch_that_is_cancelled_cancels_the_grading_under_way(deterministic):
    grading, all_began = [], asyncio.Event()

    class Graded(Conversation):
        def open(self, *arguments):
            session = super().open(*arguments)
            session.grade = grade
            return session

    async def grade(messages):
        grading.append(asyncio.current_task())
        if len(grading) == 4:
            all_began.set()
        await asyncio.sleep(5)

    async def scenario():
        policy = TokenChatModel(Scripted(), Renderer(tiny.tokenizer(), {}))
        draws, rules = (
            [GroupRequest(environment, Task("t", {}), 0)],
            EpisodeLimits(SamplingParams(6), 1, 200, 60),
        )
        batch = asyncio.create_task(RolloutRunner(policy, 64, deterministic).run(draws, 4, rules))
        await asyncio.wait_for(all_began.wait(), 60)
        batch.cancel()
        await asyncio.wait([batch])
        return [task.cancelled() for task in grading], environment.closed

    environment = Graded(turns=1)
    assert asyncio.run(scenario()) == ([True] * 4, 4)
