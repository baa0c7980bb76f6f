import asyncio
import itertools
import threading

import pytest
from pydantic import ValidationError

from orchestrator.errors import InputError
from orchestrator.integrations import remote
from orchestrator.integrations.synth import crafter
from orchestrator.integrations.synth.config import SynthEnvConfig
from orchestrator.integrations.synth.hosted_episode import ReplayError
from orchestrator.records import ToolCall, Turn
from tests.integrations.harness import start
from tests.integrations.synth.fakes import KEY, TOOL, Hosted, first
from tests.loopback import HANG_UP, Reply
from tests.pictures import encoded, shown, url


@pytest.fixture(autouse=True)
def _key_and_short_pauses(monkeypatch):
    monkeypatch.setenv("ENVIRONMENT_API_KEY", KEY)
    monkeypatch.setattr(remote, "FIRST_DELAY_S", 0.001)


def turn(*calls):
    calls = [ToolCall("add", {"n": call}) if isinstance(call, int) else call for call in calls]
    return Turn("", 1, "stop", 0, tool_calls=calls)


def play(server, work, **settings):
    """`work` gets the environment and a session of seed 7. Nothing may be left open."""

    async def run():
        keys = {"env_name": "sums", "tools": [TOOL], "eval": {"seeds": [7]}} | settings
        environment = SynthEnvConfig(kind="synth_env", url=server.url, **keys).build(None)
        session = environment.open(environment.eval_tasks[0], 0, 0)
        try:
            return await work(environment, session)
        finally:
            await session.close()
            await environment.close()

    with server:
        try:
            return asyncio.run(run())
        finally:
            assert not server.worlds


def turns(*each):
    async def work(_, session):
        return [await session.prepare(), *[await session.advance(one) for one in each]]

    return work


def said(outcome):
    return [message["content"] for message in outcome.observations]


def test_an_episode_is_text_and_rewards():
    opening, nothing, last = play(Hosted(), turns(turn(0), turn(3, 990, 5)), system="Add.")
    assert [message["content"] for message in opening.messages] == ["Add.", "total: 7"]
    assert opening.tools[0]["function"]["parameters"] == TOOL["parameters"]
    assert (nothing.reward, nothing.done, last.reward, last.done) == (0, False, 993, True)
    assert said(last)[1:] == ["total: 1000\nterminated: true", "The episode is over."]
    assert nothing.info["steps"] == [{"note": "key [key]"}]


@pytest.mark.parametrize(
    ("calls", "answer"),
    [
        ([], "calls no tool; call add"),
        ([ToolCall("", fault="unreadable")], "unreadable"),
        ([ToolCall("ad")], "did you mean `add`"),
        ([ToolCall("add")], "'n' is a required property"),
        ([ToolCall("add", {"n": "x"})], "not of type 'integer'"),
    ],
)
def test_a_bad_call_is_answered_and_not_sent(calls, answer):
    _, outcome = play(server := Hosted(), turns(turn(*calls)))
    assert answer in said(outcome)[0]
    assert (outcome.done, outcome.reward, server.bodies("/env/step")) == (False, 0, [])


def test_a_template_writes_the_observation_and_is_tried_before_the_run():
    assert play(Hosted(), turns(), observation="{{ total }}!")[0].messages[0]["content"] == "7!"
    with pytest.raises(InputError, match="'sum' is undefined; the fields are total"):
        play(Hosted(), lambda e, _: e.self_test(e.eval_tasks[0]), observation="{{ sum }}")


def test_an_unknown_environment_is_found_before_the_run():
    server = Hosted(lambda request, serve: Reply(500) if request.body else serve())
    with pytest.raises(InputError, match="answers 500; check that it has the `env_name` sums"):
        play(server, lambda environment, _: environment.self_test(environment.eval_tasks[0]))


@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        ({"env_name": "sokoban", "system": "Push."}, "only Crafter's tools"),
        ({"tools": [TOOL, TOOL]}, "same name"),
        ({"tools": [{"name": "a", "parameters": {"type": "thing"}}]}, "not a JSON Schema"),
        ({"observation": "{{ a"}, "not valid Jinja"),
    ],
)
def test_a_bad_config_is_refused(keys, fault):
    with pytest.raises(ValidationError, match=fault):
        SynthEnvConfig(kind="synth_env", **keys)


def test_crafter_is_shown_as_a_small_map():
    observation = {
        "inventory": {"health": 9, "food": 0, "wood": 2, "stone": 0},
        "achievements_status": {"collect_wood": True, "eat_cow": False},
        "player_direction": [-1, 0],
        "semantic_map_patch7": [[6, 13], [2, 14]],
    }
    assert crafter.crafter_view(observation) == (
        "Status: health 9, food 0\nInventory: wood 2\nAchievements: collect_wood\nFacing: left\n"
        "tree you\ngrass cow"
    )


@pytest.mark.parametrize("takes_one_call", [False, True])
@pytest.mark.parametrize(
    "lost", [HANG_UP, Reply(404), Reply(body={"observation": {}, "step_idx": 3, "done": True})]
)
def test_a_step_whose_reply_is_lost_counts_once(lost, takes_one_call):
    async def work(_, session):
        await turns(turn(1), turn(2))(_, session)
        server.spoil = first("/env/step", lambda serve: serve() and lost)
        return await session.advance(turn(4))

    server = Hosted()
    server.takes_one_call = takes_one_call
    outcome = play(server, work)
    assert (said(outcome), outcome.reward) == (["total: 14\nterminated: false"], 4)


def test_a_replay_that_differs_is_an_error():
    server, noise = Hosted(first("/env/step", lambda _: HANG_UP)), itertools.count()
    server.observe = lambda _: {"weather": next(noise)}
    with pytest.raises(ReplayError, match=server.url):
        play(server, turns(turn(1)))


@pytest.mark.parametrize("restores", [False, True])
def test_a_snapshot_is_restored_by_the_service_or_else_by_replay(restores):
    async def work(environment, session):
        await turns(turn(1), turn(2))(environment, session)
        snapshot = await session.snapshot()
        await session.advance(turn(100))
        await session.restore(snapshot)
        assert await session.snapshot() == snapshot
        return await session.advance(turn(4))

    server = Hosted()
    server.restores = restores
    assert said(play(server, work)) == ["total: 14\nterminated: false"]
    assert len(server.bodies("/env/create")) == (1 if restores else 2)


def test_a_create_that_arrives_after_its_deadline_is_terminated():
    server = Hosted(first("/env/create", lambda serve: threading.Event().wait(1) or serve()))
    play(server, turns(), request_timeout_s=0.5)
    assert len(server.bodies("/env/terminate")) >= 2


def test_a_create_that_arrives_after_a_cancellation_is_terminated():
    asked, cancelled = threading.Event(), threading.Event()

    async def work(_, session):
        preparing = asyncio.create_task(session.prepare())
        await asyncio.to_thread(asked.wait)
        preparing.cancel()
        await asyncio.wait([preparing])
        cancelled.set()

    server = Hosted(
        first("/env/create", lambda serve: asked.set() or (cancelled.wait() and serve()))
    )
    play(server, work)
    assert server.bodies("/env/terminate") == [{"env_id": "env0"}]


def test_a_hosted_environment_gets_its_config_and_seeds_and_shows_its_tools():
    own = {"env_name": "sums", "env_config": {"level": 2}, "train": {"first_seed": 500, "count": 2}}
    tools = [TOOL | {"description": "Adds."}]
    with Hosted() as server:
        environment = start(kind="synth_env", url=server.url, tools=tools, **own)
    (created,) = server.bodies("/env/create")
    assert (created["env_name"], created["config"], created["seed"]) == ("sums", {"level": 2}, 500)
    assert len(environment.train_tasks) == 2
    assert environment.check_task(environment.train_tasks[0]).tools[0]["function"] == tools[0]


def test_synths_own_service_needs_the_tools_described():
    with Hosted() as server, pytest.raises(InputError, match="only Crafter's tools"):
        start(kind="synth_env", url=server.url, env_name="sokoban")


class Drawn(Hosted):
    def observe(self, total):
        screen = {
            "observation_image_base64": encoded(total),
            "observation_image_data_url": url(total),
        }
        return {"total": total} | screen


@pytest.mark.parametrize(
    ("settings", "first_seen", "later"),
    [
        ({}, ["total: 7"], ["total: 8\nterminated: false"]),
        ({"use_vision": True}, ["total: 7", 7], ["total: 8\nterminated: false", 8]),
        ({"image_only_mode": True}, [7], [8]),
        ({"observation": "{{ observation_image_base64 }} Go."}, [7, " Go."], [8, " Go."]),
    ],
)
def test_the_screen_is_shown_once_if_the_config_asks_for_it(settings, first_seen, later):
    opening, step = play(Drawn(), turns(turn(1)), **settings)
    assert (shown(opening.messages[0]), shown(step.observations[0])) == (first_seen, later)


def test_use_vision_needs_an_image():
    with pytest.raises(InputError, match="the first observation has no image, only total"):
        play(Hosted(), turns(), use_vision=True)
