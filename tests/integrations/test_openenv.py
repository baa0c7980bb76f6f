"""With a stand-in for the server. `tests/soak/test_openenv.py` has the real one."""

import asyncio
import json

import pytest
import tomli_w

from orchestrator.environments.base import Session
from orchestrator.environments.tools import BadCallError
from orchestrator.errors import InputError
from orchestrator.integrations.openenv.actions import ObservationFormatter
from orchestrator.runtime.http import HttpError
from tests import tiny
from tests.integrations.harness import play_session, said, start, started
from tests.integrations.openenv_fake import FakeOpenEnv
from tests.pictures import encoded, shown
from tests.sandbox.driving import eventually

MOVE = {
    "title": "Action",
    "properties": {
        "metadata": {},
        "square": {"$ref": "#/$defs/Square"},
        "game": {"type": "string"},
    },
    "required": ["square", "game"],
    "$defs": {"Square": {"type": "integer", "enum": [1, 2]}},
}


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    for module in ("remote", "openenv.client"):
        monkeypatch.setattr(f"orchestrator.integrations.{module}.FIRST_DELAY_S", 0.01)


def launch(project, environment, *overrides, expect=0):
    settings = {
        "model": {"base": str(project.model)},
        "environment": environment | {"held_out": 2, "connections": 4},
        "rollout": {"prompts_per_step": 2, "group_size": 3, "max_new_tokens": 2},
        "training": {"steps": 2},
    }
    project.config.write_text(tomli_w.dumps(settings))
    return project.run(*overrides, expect=expect)


def sent(server, kind):
    return [message["data"] for message in server.received if message["type"] == kind]


@pytest.mark.parametrize(("sessions", "deterministic"), [(1, "true"), (2, "false")])
def test_a_run_trains_on_a_server_with_few_sessions(project, sessions, deterministic):
    with FakeOpenEnv(sessions) as server:
        arguments = {"reset": {"split": "train", "size": 3}, "eval_reset": {"split": "test"}}
        run = launch(project, server.settings | arguments, f"rollout.deterministic={deterministic}")
        eventually(lambda: server.open == 0)
    first = [each for each in run.rollouts("train") if each["weights_version"] == 0]
    assert [(len(each["turns"]), each["grade"]["reward"]) for each in first] == [(2, 2)] * 6
    tiny.assert_logprobs_reproduce(project.model, first)
    resets = {
        (each["seed"] >= 10**6, each["split"], each["size"]) for each in sent(server, "reset")
    }
    assert resets == {(False, "train", 3), (True, "test", 3)}


def test_no_failure_is_scored_where_a_fifth_of_the_replies_fail(project):
    with FakeOpenEnv(sessions=4, fault_rate=0.2) as server:
        run = launch(project, server.settings | {"request_timeout_s": 0.5}, "training.steps=4")
        eventually(lambda: server.open == 0)
    rollouts = run.rollouts("train") + run.rollouts("eval")
    assert server.faults >= 6
    assert {each["grade"]["reward"] for each in rollouts} == {None, 2}
    assert all(each["advantage"] is None for each in rollouts if each["grade"]["reward"] is None)


def test_a_server_that_is_gone_stops_the_run(project):
    with FakeOpenEnv(lifetime=25) as server:
        run = launch(project, server.settings | {"outage_timeout_s": 0.5}, expect=1)
    assert server.url in run.result.output
    with pytest.raises(InputError, match=server.url):
        start(**server.settings, health_timeout_s=0.1)


def test_the_episode_goes_on_after_invalid_actions():
    with FakeOpenEnv() as server:
        replies = ["<think>invalid</think> a\n", "invalid", "illegal", "rude", "b"]
        opening, outcomes = play_session(replies, seed=5, rejections=["Illegal"], **server.settings)
    assert opening.messages == [{"role": "user", "content": "seed 5"}]
    errors = ["Error: `word`: no", "Error: Illegal move", "Error: the action is invalid"]
    assert said(outcomes) == ["step 1", *errors, "step 2"]
    assert [(o.reward, o.done) for o in outcomes] == [(1, False), *[(0, False)] * 3, (1, True)]


@pytest.mark.parametrize("word", ["bug", "illegal"])
def test_a_fault_of_the_server_is_no_observation(word):
    with FakeOpenEnv() as server:
        with pytest.raises(HttpError, match=server.url):
            play_session([word], **server.settings)
        eventually(lambda: server.open == 0)
        assert len(sent(server, "step")) == 1


def test_a_server_that_ignores_the_seed_is_named_and_not_replayed(caplog):
    with FakeOpenEnv(is_seeded=False) as server:
        start(**server.settings)
        assert "ignores the seed" in caplog.text
        with pytest.raises(ValueError, match="replay went another way"):
            play_session(["rude"], **server.settings)


def test_an_action_of_several_fields_is_a_tool():
    move = {"square": 1, "game": "go"}
    with FakeOpenEnv(schema=MOVE) as server:
        replies = ["no call", [("cat", move), ("", {}, "", "unreadable")], [("act", move)] * 3]
        opening, outcomes = play_session(replies, **server.settings)
    assert list(opening.tools[0]["function"]["parameters"]["properties"]) == ["square", "game"]
    assert [text[:6] for text in said(outcomes)] == [*["Error:"] * 3, "step 1", "step 2", "Error:"]
    assert [outcome.reward for outcome in outcomes] == [0, 0, 2]
    assert sent(server, "step") == [move, move]


@pytest.mark.parametrize("depth", [1, 23, 28, 31])
def test_a_deeply_nested_action_is_an_invalid_one_and_no_failure(depth):
    move = {"square": json.loads("[" * depth + "1" + "]" * depth)}
    with FakeOpenEnv(schema=MOVE) as server:
        _, outcomes = play_session([[("act", move)]], **server.settings)
    assert said(outcomes)[0].startswith("Error: ")


def test_fixed_fields_leave_one_for_the_text():
    with FakeOpenEnv(schema=MOVE) as server:
        play_session([" 2 ", "two"], fixed_action={"game": "go"}, **server.settings)
    assert sent(server, "step") == [{"game": "go", "square": 2}, {"game": "go", "square": "two"}]


def test_templates_and_the_key(monkeypatch):
    monkeypatch.setenv("KEY", "sk-secret")
    templates = {
        "system": "{{ metadata.secret }}",
        "prompt": "go: {{ hint }}",
        "observation": "<{{ hint }}>",
    }
    with FakeOpenEnv() as server:
        opening, outcomes = play_session(["a"], api_key_env="KEY", **templates, **server.settings)
    assert [message["content"] for message in opening.messages] == ["1", "go: seed 0"]
    assert said(outcomes) == ["<step 1>"]
    assert server.authorizations == {"Bearer sk-secret"}


def test_a_tools_error_is_the_models_unless_the_tool_was_not_reached():
    show = ObservationFormatter().tool_result
    assert show({"result": {"content": [{"text": "21"}]}, "error": None}) == "21"
    with pytest.raises(BadCallError, match="no such hill"):
        show({"error": {"error_type": "execution_error", "message": "no such hill"}})
    with pytest.raises(ConnectionError):
        show({"error": {"error_type": "timeout", "message": "late"}})


def test_places_that_another_client_takes_are_given_up():
    async def crowd(server):
        async with started(**server.settings, outage_timeout_s=0.2) as environment:
            assert environment.capacity == 3
            server.limit = 1
            first, second = (environment.open(environment.train_tasks[0], 0, 0) for _ in "12")
            await first.prepare()
            with pytest.raises(HttpError, match="CAPACITY_REACHED"):
                await second.prepare()
            await first.close()
            return environment.capacity

    with FakeOpenEnv(sessions=3) as server:
        assert asyncio.run(crowd(server)) == 1


@pytest.mark.parametrize(
    ("fake", "settings", "message"),
    [
        ({}, {"text_field": "wrod"}, "did you mean `word`"),
        ({}, {"prompt": "{{ hnit }}"}, "cannot fill in `prompt`.*hint"),
        ({"schema": MOVE}, {"actions": "text"}, "name one as `text_field`"),
        ({"schema": MOVE}, {"text_field": "square"}, "fixed_action"),
        ({"schema": {"properties": 3}}, {}, "cannot be read"),
        ({"sessions": 0}, {"health_timeout_s": 1.0}, "CAPACITY_REACHED"),
    ],
)
def test_refusals(fake, settings, message):
    with FakeOpenEnv(**fake) as server, pytest.raises(InputError, match=message):
        start(**server.settings, **settings)


@pytest.mark.parametrize("key", ["max_episodes", "connections"])
def test_the_server_is_asked_for_only_so_many_sessions_and_seeds(key):
    with FakeOpenEnv(sessions=9) as server:
        environment = start(**server.settings, **{key: 2}, seeds=3)
    assert environment.capacity == 2
    assert [task.row["seed"] for task in environment.train_tasks] == [0, 1, 2]


@pytest.mark.parametrize(
    ("settings", "reply", "field"),
    [
        ({}, "a", "word"),
        ({"text_field": "note"}, "a", "note"),
        ({"actions": "tools"}, [("act", {"note": "a"})], "note"),
    ],
)
def test_the_action_is_made_as_the_config_says(settings, reply, field):
    schema = {"properties": {name: {"type": "string"} for name in ("word", "note")}}
    schema["required"] = [] if "text_field" in settings else ["word"]
    with FakeOpenEnv(schema=schema) as server:
        play_session([reply], **server.settings, **settings)
    assert [each["data"] for each in server.received if each["type"] == "step"] == [{field: "a"}]


def test_the_servers_pings_are_answered_while_a_forward_pass_holds_the_loop():
    async def playing(server):
        async with started(**server.settings) as environment:
            session = environment.open(environment.train_tasks[0], 0, 0)
            await session.prepare()
            is_answered = server.connections[-1].ping().wait(30)
            await session.close()
            return is_answered

    with FakeOpenEnv() as server:
        assert asyncio.run(playing(server))


@pytest.mark.parametrize(
    ("fields", "template", "sees", "seen"),
    [
        ({"pixels": encoded(7)}, None, True, ['{"hint": "step 1", "pixels": ', 7, "}"]),
        ({"pixels": encoded(7)}, "{{ hint }}", True, ["step 1"]),
        ({"pixels": encoded(7)}, "A {{ pixels }}", False, ["A [image, which cannot be shown]"]),
        ({"screenshot": [[[7, 99, 0]] * 20] * 16}, "A {{ screenshot }}", True, ["A ", 7]),
        ({"screen": [7, 99, 0] * 320, "screen_shape": [16, 20, 3]}, "{{ screen }}", True, [7]),
        ({"image": [[[7, 0, 0]] * 19] * 19}, "{{ image[0][0] }}", True, ["[7, 0, 0]"]),
    ],
)
def test_an_observations_images_are_shown_to_a_model_that_sees(
    monkeypatch, fields, template, sees, seen
):
    monkeypatch.setattr(Session, "sees_images", sees)
    with FakeOpenEnv() as server:
        server.more_fields = fields
        _, (step,) = play_session(["a"], observation=template, **server.settings)
    assert shown(step.observations[0]) == seen
