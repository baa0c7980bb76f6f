"""A harness's calls may overlap, be given up on and be retried."""

import asyncio
from contextlib import suppress

from orchestrator.inference.engine import SamplingParams
from orchestrator.records import Grade
from orchestrator.rollout.chat_model import ChatRequest
from tests.rollout.test_agents import ANSWERS, HELLO, Driving, Saying, play


def saying(text):
    return [{"role": "user", "content": text}]


async def give_up(call):
    task = asyncio.ensure_future(call)
    await asyncio.sleep(0)
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


def test_concurrent_calls_are_each_one_turn_in_their_own_context():
    async def drive(ask):
        replies = await asyncio.gather(*(ask(saying(text)) for text in "xyy"))
        return Grade(float([each.content for each in replies] == ["a", "b", "c"]))

    (rollout,), _ = play(lambda _: Driving(drive), "abc")
    assert [message["content"] for message in rollout.messages] == list("xaybyc")
    assert (rollout.grade.reward, len(rollout.segments)) == (1, 3)


def test_a_retry_adds_a_turn_only_if_the_first_try_made_none():
    heard = []

    async def drive(ask):
        heard.extend([await ask(HELLO), await ask(HELLO, is_retry=True), await ask(HELLO)])
        await give_up(ask(HELLO))
        heard.append(await ask(HELLO, is_retry=True))
        return Grade(1.0)

    (rollout,), _ = play(lambda _: Driving(drive), "abcd")
    assert [each.content for each in heard] == list("aabc")
    assert [turn.text for turn in rollout.turns] == list("abc")


def test_a_client_that_always_gives_up_runs_out_of_time():
    async def drive(ask):
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(ask(HELLO), 0.02)

    (rollout,), requests = play(lambda _: Driving(drive), "a", seconds=60, timeout_s=0.2)
    assert (rollout.stop_reason, rollout.grade.reward) == ("timeout", None)
    assert len(requests) < 40


def statuses(drive, replies, tasks):
    """Only the last task is driven in this way. The others give the controls."""

    async def works(ask):
        await ask(HELLO)
        return Grade(1.0)

    def make(task):
        return Driving(drive if int(task.id) == tasks - 1 else works)

    rollouts, _ = play(make, ["a"] * (tasks - 1) + replies, tasks=tasks)
    return [each.grade.status for each in rollouts]


def test_a_reply_does_not_escape_its_failure_when_calls_arrive_in_another_order():
    prompts = ["x", "y"]

    async def drive(ask):
        said = {text: (await ask(saying(text))).content for text in prompts}
        prompts[:] = ["y", "x"]
        return Grade(float(said["x"]))

    assert statuses(drive, ["oops", "1"], tasks=9) == ["ok"] * 8 + ["failed"]


def test_a_reply_does_not_escape_its_failure_when_another_call_is_still_waiting():
    async def drive(ask):
        first, second = (asyncio.ensure_future(ask(saying(text))) for text in "xy")
        try:
            return Grade(float((await first).content))
        finally:
            second.cancel()
            await asyncio.gather(second, return_exceptions=True)

    assert statuses(drive, ["oops", "1"], tasks=9) == ["ok"] * 8 + ["failed"]


def test_a_clients_timeout_is_not_blamed_on_the_reply_before_it():
    tries = []

    async def drive(ask):
        await ask(HELLO)
        tries.append(None)
        if len(tries) == 1:
            await give_up(ask(saying("slow")))
            raise TimeoutError
        await ask(saying("slow"))

    assert statuses(drive, ["a"], tasks=9) == ["ok"] * 8 + ["error"]


def test_a_reply_counts_if_the_client_hangs_up_on_its_stream(monkeypatch):
    sample = Saying.sample

    async def streaming(engine, prompt, params, affinity, cache, on_token):
        done = await sample(engine, prompt, params)
        for token in done.token_ids:
            on_token(token)
            await asyncio.sleep(0)
        return done

    async def drive(ask):
        request = ChatRequest(HELLO, SamplingParams(99))
        call = asyncio.create_task(ANSWERS[ask.url](request, lambda *_: call.cancel()))
        await asyncio.wait([call])
        return Grade(-1.0)

    monkeypatch.setattr(Saying, "sample", streaming)
    (rollout,), _ = play(lambda _: Driving(drive), ["a bad start, and more"])
    assert (rollout.grade.reward, rollout.turns[0].text) == (-1, "a bad start, and more")
