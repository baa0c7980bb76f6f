import asyncio
from dataclasses import replace

import pytest

from orchestrator.errors import RunError
from orchestrator.inference.engine import Sample
from orchestrator.inference.server import ServerGoneError
from orchestrator.inference.vllm.client import VllmClient
from orchestrator.launch.run import explain_failure
from orchestrator.progress import Progress
from orchestrator.records import ModelInput
from tests.inference.vllm.mock import KEY, PARAMS, PROMPT, STOP
from tests.loopback import HANG_UP, Reply, in_turn


def sample(client):
    return client.sample(ModelInput.from_tokens(PROMPT), PARAMS)


def logprobs(*values):
    return {"logprobs": {"token_logprobs": list(values)}}


def test_a_sample_is_the_servers_ids_and_logprobs(server):
    seen, params = [], replace(PARAMS, seed=-1, stop=("a",))
    hints = {"wave": 3, "model": "other"}
    got = server.play(
        lambda client: client.sample(
            ModelInput.from_tokens(PROMPT), params, on_token=seen.append, hints=hints
        ),
        version=4,
    )
    assert got == Sample([40, STOP], [-0.3, -0.3], "stop", 4)
    assert seen == got.token_ids
    expected = {"model": "base", "prompt": PROMPT, "seed": 2**63 - 1, "stop": ["a"], "wave": 3}
    assert server.requests[-1].body.items() >= (expected | {"stop_token_ids": [STOP]}).items()


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"token_ids": None}, "no valid `choices.0.token_ids`"),
        ({"token_ids": ["40", "9"]}, "no valid `choices.0.token_ids.0`"),
        ({"logprobs": None}, "no valid `choices.0.logprobs`"),
        (logprobs(-0.1, None), "no valid `choices.0.logprobs.token_logprobs.1`"),
        ({"prompt_token_ids": [0, *PROMPT]}, "other token ids than were sent"),
        (logprobs(-0.1), "2 ids and 1 logprobs"),
        ({"token_ids": [], **logprobs()}, "0 ids"),
        ({"token_ids": [1, 1, 1, STOP], **logprobs(*[-1.0] * 4)}, "1 to 3 were asked for"),
        (logprobs(-0.1, -9999.0), "not finite"),
        (logprobs(-0.1, float("nan")), "not finite"),
        (logprobs(-0.1, 7.5), "logits for logprobs"),
        ({"token_ids": [40, 41], "finish_reason": "length"}, "cut off after 2 of 3"),
        ({"token_ids": [40, 41]}, "no stop token"),
        ({"token_ids": [STOP, STOP]}, "goes on after a stop token"),
        ({"finish_reason": "repetition"}, "another reason"),
        ({"finish_reason": "error"}, "another reason"),
    ],
)
def test_a_200_that_is_not_what_was_asked_for_is_a_failure(server, changes, said):
    server.change_choice(**changes)
    with pytest.raises(RunError, match=said) as raised:
        server.play(sample)
    assert not isinstance(raised.value, ServerGoneError)


@pytest.mark.parametrize("body", [b"<html>", [], {"model": "base", "choices": []}])
def test_a_200_that_is_no_completion_is_a_failure(server, body):
    server.faults["/v1/completions"] = Reply(200, body)
    with pytest.raises(RunError, match=r"not JSON|no valid"):
        server.play(sample)


def test_an_aborted_reply_is_sampled_again_but_not_forever(server):
    aborted = Reply(200, {"choices": [{"finish_reason": "abort", "token_ids": [40]}]})
    aborts = [aborted, aborted]
    server.faults["/v1/completions"] = lambda usual: aborts.pop() if aborts else usual
    assert server.play(sample).token_ids == [40, STOP]
    server.faults["/v1/completions"] = aborted
    with pytest.raises(ServerGoneError, match="aborted a request 3 times"):
        server.play(sample)


def test_a_reply_that_the_context_would_cut_short_is_not_asked_for(server):
    assert server.play(lambda client: client.sample(ModelInput.from_tokens([1] * 5), PARAMS))
    with pytest.raises(RunError, match="--max-model-len"):
        server.play(lambda client: client.sample(ModelInput.from_tokens([1] * 6), PARAMS))
    assert server.posts == ["/v1/completions"]


@pytest.mark.parametrize(
    ("reply", "health", "is_gone"),
    [
        (HANG_UP, 200, True),
        (Reply(503), 200, True),
        (Reply(500), 503, True),
        (Reply(500), 200, False),
        (Reply(400), 503, False),
    ],
)
def test_only_a_dead_server_is_gone(server, reply, health, is_gone):
    server.faults = {"/v1/completions": reply, "/health": Reply(health)}
    with pytest.raises(RunError) as raised:
        server.play(sample)
    assert isinstance(raised.value, ServerGoneError) == is_gone


def test_a_server_that_hangs_is_gone(server):
    server.flowing.clear()
    with pytest.raises(ServerGoneError, match="no answer within"):
        server.play(sample, timeout_s=0.05)


def test_one_hang_up_is_forgiven(server):
    hang_ups = in_turn(HANG_UP, None)
    server.faults["/v1/completions"] = lambda usual: hang_ups(usual) or usual
    assert server.play(sample)


def test_a_refusal_is_quoted_without_the_key(server):
    said = f"bad\n\x1b{KEY} " + "x" * 5000
    server.faults["/v1/completions"] = Reply(400, {"error": {"message": said, "code": 400}})
    with pytest.raises(RunError, match=r"answers 400: bad \[key\] x{1,400}$"):
        server.play(sample)
    with pytest.raises(RunError, match=r"Unauthorized; .* topology\.api_key_env"):
        asyncio.run(VllmClient(server.url, "another", 1).start())


def test_logprobs_from_before_the_temperature_are_noticed(server):
    server.play(VllmClient.check_logprobs)
    server.change_choice(**logprobs(-0.5))
    with pytest.raises(RunError, match="--logprobs-mode processed_logprobs"):
        server.play(VllmClient.check_logprobs)


def test_a_server_is_alive_until_its_health_check_fails(server):
    async def act(client):
        assert await client.is_alive()
        server.faults["/health"] = Reply(503)
        assert not await client.is_alive()

    server.play(act)


def test_no_sampling_setting_is_left_to_the_servers_defaults(server):
    server.play(sample)
    neutral = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    neutral |= {"presence_penalty": 0, "frequency_penalty": 0, "ignore_eos": True}
    assert (
        server.requests[-1].body.items()
        >= (neutral | {"temperature": 0.6, "max_tokens": 3}).items()
    )


def test_any_stop_token_is_a_stop_even_as_the_last_that_fits(server):
    server.change_choice(token_ids=[40, 41], finish_reason="length")
    params = replace(PARAMS, max_new_tokens=2, stop_token_ids=frozenset({STOP, 41}))
    assert (
        server.play(
            lambda client: client.sample(ModelInput.from_tokens(PROMPT), params)
        ).finish_reason
        == "stop"
    )
    assert server.requests[-1].body["stop_token_ids"] == [STOP, 41]


@pytest.mark.parametrize(
    ("said", "explained"),
    [
        (
            "CUDA out of memory. Tried to allocate 2 GiB",
            "out of memory in rl while sampling; lower",
        ),
        ("MemoryError", "out of memory in rl while sampling; lower"),
        ("KeyError: 'x'", "the sampling server failed"),
    ],
)
def test_a_servers_lack_of_memory_is_known_by_its_words(server, tmp_path, said, explained):
    server.faults["/v1/completions"] = Reply(500, {"error": {"message": said}})
    with pytest.raises(RunError) as raised:
        server.play(sample)
    assert explain_failure(raised.value, Progress("rl", "sampling"), tmp_path).startswith(explained)
